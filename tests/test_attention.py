"""The hand-written attention gives what ATen's flash attention does."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from oracle import check_scenario, compare, strict
from torch.nn.functional import scaled_dot_product_attention as attend

from foregrad.codegen.cpu.routines import attention
from foregrad.codegen.cpu.routines.registry import RULES

pytestmark = pytest.mark.cpu_only
INF, NAN, LOWEST = float("inf"), float("nan"), torch.finfo(torch.float32).min
FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
BOTH = {"attention_forward", "attention_backward"}


@contextlib.contextmanager
def routines(expected=BOTH):
    """Checks which routines are compiled in. They are used whether or not they are faster."""
    with (
        mock.patch.object(attention, "routine", wraps=attention.routine) as spy,
        mock.patch.object(attention, "is_faster", return_value=True),
        mock.patch("foregrad.runtime.step_cache.StepCache.get", return_value=None),
    ):
        yield
    assert {call.args[0] for call in spy.call_args_list} == set(expected)


def operands(queries, keys, size=16, batch=2, heads=2, key_heads=None):
    """Query, key, value and the output's gradient."""
    shapes = [(heads, queries), *[(key_heads or heads, keys)] * 2, (heads, queries)]
    return [torch.randn(batch, length, count, size).transpose(1, 2) for count, length in shapes]


def with_gradients(function, tensors, *rest):
    inputs = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
    out = function(*inputs, *rest)
    return out, torch.autograd.grad(out, inputs, tensors[3])


def check(tensors, mask=None, entry="direct", expected=BOTH, **options):
    def function(query, key, value, mask):
        return attend(query, key, value, mask, **options)

    with routines(expected):
        check_scenario(lambda compile: with_gradients(compile(function), tensors, mask), entry)


def future(queries, keys, fill):
    return torch.full((queries, keys), fill).triu(1)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (3, 70, 5), (64, 64, 64), (65, 17, 40), (130, 201, 24), (200, 131, 128), (47, 47, 256)]
)
def test_sizes(sizes, is_causal):
    check(operands(*sizes), is_causal=is_causal)


@pytest.mark.parametrize("entry", ["dynamo", "stored"])
def test_entries(entry):
    check(operands(70, 70), entry=entry, is_causal=True)


@pytest.mark.parametrize("key_heads", [1, 3])
def test_grouped_heads(key_heads):
    check(operands(80, 80, heads=6, key_heads=key_heads), is_causal=True, enable_gqa=True, scale=0.3)


def test_strides():
    query, key, value = torch.randn(2, 75, 3, 2, 21)[..., 1:].permute(2, 0, 3, 1, 4)
    for gradient in (torch.randn(()).expand(2, 2, 75, 20), torch.randn(2, 2, 20, 75).mT):
        check([query, key.contiguous(), value[:1].expand_as(key), gradient])


def test_sizes_that_vary():
    def scenario(compile):
        step = compile(lambda query, key, value, mask: attend(query, key, value + key, mask, enable_gqa=True))
        results = []
        for queries, keys, size in [(40, 50, 8), (90, 7, 20), (5, 130, 12)]:
            tensors = operands(queries, keys, size, batch=3, heads=4, key_heads=2)
            results.append(with_gradients(step, tensors, torch.randn(queries, keys)))
        return results

    with routines():
        check_scenario(scenario, "direct", dynamic=True)


@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient(wanted):
    def scenario(compile):
        *inputs, gradient = operands(70, 70)
        inputs[wanted].requires_grad_()
        return torch.autograd.grad(compile(attend)(*inputs), inputs[wanted], gradient)

    with routines():
        check_scenario(scenario, "direct")


@pytest.mark.parametrize("shape", [(70, 90), (2, 1, 1, 90), (1, 2, 70, 90), (2, 2, 70, 1), (1, 1)])
def test_broadcast_masks(shape):
    check(operands(70, 90), torch.randn(shape))


def test_masks_of_other_kinds():
    check(operands(70, 90), torch.randn(90, 70).t())
    check(operands(70, 90), torch.rand(2, 1, 70, 90) < 0.5)


@pytest.mark.parametrize("fill", [-INF, LOWEST, -1e4, -30.0])
def test_masked_blocks(fill):
    check(operands(150, 150), future(150, 150, fill))
    check(operands(150, 150), future(150, 150, fill).t().contiguous())


@pytest.mark.parametrize("fill", [-INF, LOWEST])
def test_queries_that_see_nothing(fill):
    mask = future(150, 150, fill)
    mask[:, :70] = fill
    tensors = operands(150, 150)
    tensors[3] /= 8  # with the lowest number, eager gives each key of such a query a weight of 1 in the backward
    check(tensors, mask)


def test_scores_that_outweigh_the_mask():
    query, key, value, _ = operands(64, 128)
    query[..., 0], key[..., 0] = 32, 0
    key[:, :, 64:, 0] = 32
    mask = torch.zeros(64, 128)
    mask[:, 64:] = -256
    with routines(["attention_forward"]):
        got = strict(attend)(query.round(), key.round(), value, mask)
    compare(attend(query.round(), key.round(), value, mask), got)


def test_scores_that_keep_rising():
    check(operands(70, 300), torch.arange(300.0).expand(70, 300) / 8 - 37)


@pytest.mark.parametrize("special", [NAN, INF, -INF])
@pytest.mark.parametrize(("length", "masking"), [(96, None), (96, "causal"), (784, "causal"), (144, "mask")])
def test_nan_and_infinity(special, length, masking):
    """Each batch has one in another operand. They spread through masked positions as they do in eager."""
    tensors = operands(length, length, batch=5, heads=1)
    for batch, tensor in enumerate(tensors):
        tensor[batch, 0, length - 20 if batch in (1, 2) else 5, 3] = special
    mask = None
    if masking == "mask":
        mask = future(length, length, -INF).repeat(5, 1, 1, 1)
        mask[4, 0, 3, 100] = special
    check(tensors, mask, is_causal=masking == "causal")


@pytest.mark.parametrize(("in_aten", "expected"), [(FORWARD, "attention_backward"), (BACKWARD, "attention_forward")])
def test_either_half_pairs_with_aten(in_aten, expected):
    mask = future(100, 100, -INF)
    mask[7] = -INF
    with mock.patch.dict(RULES):
        del RULES[str(in_aten)]
        check(operands(100, 100), mask, expected=[expected])


def test_logsumexp():
    query, key, value, _ = operands(100, 100)
    mask = future(100, 100, -INF)
    mask[7] = -INF
    with routines(["attention_forward"]):
        check_scenario(lambda compile: compile(lambda *x: FORWARD(*x, attn_mask=mask)[1])(query, key, value), "direct")


def test_threads_change_no_bit():
    tensors, before = operands(330, 330, 32, batch=1, heads=2, key_heads=1), torch.get_num_threads()
    results = []
    with routines():
        step = strict(lambda *inputs: attend(*inputs, is_causal=True, enable_gqa=True))
        try:
            for threads in (1, 2, 3, 5):
                torch.set_num_threads(threads)
                results.append(with_gradients(step, tensors))
        finally:
            torch.set_num_threads(before)
    for pair in itertools.pairwise(results):
        compare(*pair, rtol=0, atol=0)


def test_the_rest_is_left_to_aten():
    check([tensor.double() for tensor in operands(40, 40)], expected=[])
    check(operands(40, 40), expected=[], scale=-0.5)
    check(operands(40, 40), torch.randn(40, 40), expected=[], is_causal=True)
    assert not attention.is_faster(1, 1000, 64) and not attention.is_faster(64, 64, attention.MAX_HEAD_SIZE + 1)
