"""`flex_attention` is compiled with the graph around it, and has a backward on any device."""

import pytest
import torch
import torch.nn.functional as F
from oracle import ENTRIES, compare, compiled_graphs, leaf, steps, strict
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

from foregrad.backends.cpu.library.instructions import matrix_instruction

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def heads(count, size=16, length=24):
    return torch.randn(2, length, count, size).transpose(1, 2)


@pytest.mark.parametrize("entry", ENTRIES)
def test_it_gives_eagers_results(entry):
    slopes, documents = torch.rand(4), torch.arange(24) // 10
    mask = flex.create_block_mask(
        lambda b, h, q, k: (documents[q] == documents[k]) & (q > k), None, None, 24, 24, slopes.device
    )

    def attend(query, key, value):
        def change(score, batch, head, q, k):
            return (score / 3).tanh() * 3 + slopes[head] * (k - q)

        wanted = flex.AuxRequest(lse=query.is_cuda)  # torch refuses it on the CPU
        result, more = flex.flex_attention(query.sin(), key, value, change, mask, enable_gqa=True, return_aux=wanted)
        return result * 2, more.lse, result.stride()

    inputs = heads(4), heads(2), heads(2, 32)
    torch.compiler.reset()
    with torch.no_grad(), compiled_graphs() as graphs:
        compare(attend(*inputs), strict(attend, entry)(*inputs))
    is_fused = inputs[0].is_cpu and matrix_instruction().beats_aten
    assert len(graphs) == 1 and steps(graphs[0]).count("prim.dot") == (0 if is_fused else 2)


@pytest.mark.parametrize("entry", ENTRIES)
def test_gradients_reach_a_learned_bias(entry):
    query, key, value = inputs = [heads(4).requires_grad_(torch.empty(0).is_cuda) for _ in range(3)]
    bias, weight = leaf(4, 24, 24), leaf(16)

    def attend(query, key, value):
        return flex.flex_attention(query, key, value, lambda score, b, h, q, k: score + bias[h, q, k]) * weight

    def observe(result):
        wanted = [tensor for tensor in (*inputs, bias, weight) if tensor.requires_grad]
        return result, torch.autograd.grad(result.square().sum(), wanted)

    torch.compiler.reset()
    want = observe(F.scaled_dot_product_attention(query, key, value, bias) * weight)
    compare(want, observe(strict(attend, entry)(*inputs)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_whole_step", [False, True])
def test_inside_a_checkpoint(is_whole_step):
    inputs = [heads(2).requires_grad_() for _ in range(3)]

    def loss(*operands):
        return checkpoint(lambda *given: flex.flex_attention(*given).sin(), *operands, use_reentrant=False).sum()

    def gradients(loss):
        def step(*operands):
            for operand in operands:
                operand.grad = None
            (result := loss(*operands)).backward()
            return result.detach(), [operand.grad for operand in operands]

        return step

    want = gradients(lambda *operands: F.scaled_dot_product_attention(*operands).sin().sum())(*inputs)
    with compiled_graphs() as graphs:
        compare(want, (strict(gradients(loss)) if is_whole_step else gradients(strict(loss)))(*inputs))
    is_fused = inputs[0].is_cpu and matrix_instruction().beats_aten
    assert any("prim.dot" in steps(graph) for graph in graphs) != is_fused
