"""Grouped matmuls, and mixtures of experts whose routing changes from call to call."""

import random

import pytest
import torch
import torch.nn.functional as F
from oracle import compare, compiled_graphs, compiled_variants, steps, strict
from test_matmuls import threads

import foregrad
from foregrad.backends.cpu.library.instructions import matrix_instruction

pytestmark = pytest.mark.slow
GROUPED = "aten._grouped_mm.default"
SHAPES = {  # by the dimension that is cut
    "rows": lambda groups, cut, a, b: ((cut, a), (groups, a, b)),
    "columns": lambda groups, cut, a, b: ((groups, a, b), (b, cut)),
    "k": lambda groups, cut, a, b: ((a, cut), (cut, b)),
}


def grouped(left, right, ends):
    return torch._grouped_mm(left, right, ends)


def integers(shape, dtype, is_transposed):
    """Sums of their products are exact in float32."""
    matrix = torch.randint(-3, 4, shape).to(dtype)
    return (matrix.mT.contiguous().mT if is_transposed else matrix).requires_grad_()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("cut", SHAPES)
def test_any_groups(cut, dtype):
    chance = random.Random(f"{cut} {dtype}")
    foregrad.kernel_times()
    for groups in (1, 3, 8, 30):
        size = chance.choice([8, 200, 1104])
        shapes = SHAPES[cut](groups, size, *chance.choices([8, 24, 136], k=2))
        operands = [integers(shape, dtype, chance.random() < 0.5) for shape in shapes]
        compiled = strict(grouped, profile=True)
        for count in (1, 2, 3):  # some groups are empty, and with a high power one takes nearly all
            ends = sorted(int(size * chance.random() ** count**2) for _ in range(groups - 1))
            ends = torch.tensor([*ends, size], dtype=torch.int32)
            wide = [operand.detach().float().requires_grad_() for operand in operands]
            tangent = integers((want := grouped(*wide, ends)).shape, dtype, False).detach()
            with threads(count):
                got = compiled(*operands, ends)
                gots = got, *torch.autograd.grad(got, operands, tangent)
            wants = want, *torch.autograd.grad(want, wide, tangent.float())
            assert all(torch.equal(got, want.to(dtype)) for got, want in zip(gots, wants, strict=True))
    if matrix_instruction().beats_aten:
        assert not any("aten" in row.kernel for row in foregrad.kernel_times())


def test_a_padded_result_and_a_varying_number_of_rows():
    weight, compiled = torch.randn(3, 6, 8).mT, strict(grouped, dynamic=True)
    with compiled_variants() as variants:
        for rows in (20, 31, 57):
            x, ends = torch.randn(rows, 8), torch.tensor([4, 9, rows], dtype=torch.int32)
            got, want = compiled(x, weight, ends), grouped(x, weight, ends)
            compare(want, got)
            assert got.stride() == want.stride() == (8, 1)
    assert len(variants) == 1


def test_eagers_error_for_unaligned_rows():
    with pytest.raises(RuntimeError, match="multiple of 16 bytes"):
        foregrad.aot_function(grouped)(torch.ones(4, 3), torch.ones(1, 3, 4), torch.tensor([4], dtype=torch.int32))


@torch.library.custom_op("test_grouped::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)


def is_compiling():
    return torch.compiler.is_compiling()


def plain(x):
    return x * 2


def branching(x):
    return x * 2 if x.sum() > 0 else x + x


def untraceable(x):
    return torch.from_numpy(x.numpy() * 2)


@pytest.mark.parametrize("in_eager", [plain, branching, untraceable])
def test_code_that_hides_in_a_custom_operator_when_compiled(in_eager):
    def library(x):
        if not is_compiling():
            assert x.isfinite().all().item() is True  # which a compiled call goes on skipping
        x = x.sin()
        return doubled(x.flatten()) if is_compiling() else in_eager(x.flatten())

    with compiled_graphs() as graphs:
        compare(library(x := torch.rand(4, 5)), strict(library)(x))
    assert [*steps(graphs[-1])] == ["kernel"] + ["test_grouped.doubled.default"] * (in_eager is not plain)


@pytest.mark.parametrize("entry", ["direct", "dynamo"])
def test_experts_are_compiled_once_for_any_routing(entry):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    model = MixtralForCausalLM(MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, use_cache=False))

    def loss(ids):
        return F.cross_entropy(model(ids).logits.flatten(0, 1), ids.flatten())

    compiled, weights = strict(loss, entry), [*model.parameters()]
    with compiled_variants() as variants, compiled_graphs() as graphs:
        for most in (64, 64, 2, 1):  # with one token, six of the eight experts get nothing
            ids = torch.randint(most, (2, 24))
            compare(*(torch.autograd.grad(function(ids), weights) for function in (loss, compiled)))
    assert len(variants) == 1
    assert entry == "dynamo" or all(GROUPED in steps(graph) for graph in graphs)
