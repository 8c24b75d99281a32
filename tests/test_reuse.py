"""Kernels that store a result over an operand which nothing reads later."""

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import CASES, check_against_eager, check_case
from oracle import compiled_graphs, leaf, strict
from test_tiled_fusion import check_random_program

from foregrad.backends.buffers import BufferWriter
from foregrad.backends.cpu import memory, reuse


@pytest.fixture(autouse=True)
def taken(monkeypatch):
    """The size of each buffer that is taken over, however small."""
    sizes, take_over = [], BufferWriter.take_over

    def spy(self, buffer, *rest):
        sizes.append(buffer.type.numel)
        take_over(self, buffer, *rest)

    monkeypatch.setattr(reuse, "MIN_BYTES", 0)
    monkeypatch.setattr(BufferWriter, "take_over", spy)
    with compiled_graphs():
        yield sizes


def head(x, weight, labels):
    return F.cross_entropy(x @ weight, labels)


def head_inputs():
    return [leaf(40, 16), leaf(16, 101), torch.randint(101, (40,))]


def test_the_gradient_of_logits_takes_their_place(taken, monkeypatch):
    monkeypatch.setattr(memory, "duplicate", None)
    check_against_eager(head, head_inputs(), strict(head))
    assert 40 * 101 in taken


HOOKS = {
    "none": None,
    "the tensor": (lambda x: x.detach(), lambda x: x),
    "numpy": (lambda x: x.detach().numpy().copy(), torch.from_numpy),
    "the storage": (
        lambda x: (x.untyped_storage(), x.dtype, x.storage_offset(), x.shape, x.stride()),
        lambda kept: torch.empty(0, dtype=kept[1]).set_(kept[0], *kept[2:]),
    ),
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_retained_graph_keeps_what_it_saved(taken, name):
    inputs = head_inputs()
    with torch.autograd.graph.saved_tensors_hooks(*HOOKS[name]) if HOOKS[name] else torch.enable_grad():
        loss = strict(head)(*inputs)
    want = torch.autograd.grad(head(*inputs), inputs[:2])
    for _ in range(3):
        torch.testing.assert_close(torch.autograd.grad(loss, inputs[:2], retain_graph=True), want)
    assert taken


def test_a_tied_embedding_adds_to_the_other_gradient(taken):
    def tied(weight, ids):
        return F.embedding(ids, weight).sin() @ weight.T

    check_against_eager(tied, [leaf(70, 48), torch.randint(70, (30,))], strict(tied))
    assert 70 * 48 in taken


@pytest.mark.parametrize("name", [name for name in CASES if "norm" in name and "batch" not in name][:4])
def test_norms(name):
    check_case(name, "cpu", dynamic=False)


def test_random_programs(taken):
    for seed in range(20, 26):
        check_random_program(seed)
    assert taken


def test_an_early_result_waits_for_the_last_walk_that_reads_its_operand(taken):
    def function(x, w):
        h = x @ w
        return h * 2, h / h.square().sum(1, keepdim=True).sqrt().clamp_min(1) * h.amax(1, keepdim=True)

    def only_early(x, w):
        h = x @ w
        return h * 2, (h - h.amax(1, keepdim=True)).exp().sum(1)

    for each in (function, only_early):
        taken.clear()
        check_against_eager(each, [torch.randn(30, 8), torch.randn(8, 50)], strict(each))
        assert 30 * 50 in taken
