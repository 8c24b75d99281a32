"""The rewriter runs its rules until none matches."""

from unittest import mock

import pytest
import torch
from oracle import compiled_graphs, strict

from foregrad.ir import prims
from foregrad.ir.graph import Node
from foregrad.passes import rewriter


@pytest.fixture(autouse=True)
def rules():
    with mock.patch.dict(rewriter.RULES, clear=True):
        yield


def test_a_rule_applies_to_what_it_has_made():
    @rewriter.rewrites("prim.neg")
    def cancel_negations(node, context):
        inner = context.made_by.get(node.args[0])
        return [Node(prims.COPY, inner.args, node.outputs, node.origin)] if inner and inner.op == "prim.neg" else None

    with compiled_graphs() as graphs:
        assert strict(lambda x: x.sin().neg().neg().neg().neg().neg())(x := torch.zeros(3)).equal(x)
    assert [node.op for node in graphs[0].graph.nodes] == ["prim.sin", "prim.neg"]


def test_rules_that_undo_each_other_are_a_fault():
    rewriter.rewrites("prim.sin")(lambda node, context: [node])
    with compiled_graphs(), pytest.raises(AssertionError, match="undo each other"):
        strict(torch.sin)(torch.ones(3))
