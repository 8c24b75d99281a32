"""The hand-written attention gives what ATen's flash attention does, and what its separate operators do."""

import contextlib
import functools
import itertools
from unittest import mock

import pytest
import torch
from oracle import check_scenario, compare, compiled_graphs, steps, strict, uncached
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.utils.checkpoint import checkpoint

from foregrad.backends.cpu.library import attention
from foregrad.backends.cpu.library.registry import RULES
from foregrad.operators import attention as attention_operators

pytestmark = pytest.mark.cpu_only
INF, NAN, LOWEST = float("inf"), float("nan"), torch.finfo(torch.float32).min
FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
BOTH = {"attention_forward", "attention_backward"}


@contextlib.contextmanager
def library_kernels(expected=BOTH):
    """Checks which library kernels are compiled in. They are used whether or not they are faster."""
    with (
        mock.patch.object(attention, "_call", wraps=attention._call) as spy,
        mock.patch.object(attention, "is_faster", return_value=True),
        uncached(),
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

    with library_kernels(expected):
        check_scenario(lambda compile: with_gradients(compile(function), tensors, mask), entry)


def future(queries, keys, fill):
    return torch.full((queries, keys), fill).triu(1)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (3, 70, 5), (64, 64, 64), (65, 17, 40), (130, 201, 24), (200, 131, 128), (47, 47, 512)]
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

    with library_kernels():
        check_scenario(scenario, "direct", dynamic=True)


@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient(wanted):
    def scenario(compile):
        *inputs, gradient = operands(70, 70)
        inputs[wanted].requires_grad_()
        return torch.autograd.grad(compile(attend)(*inputs), inputs[wanted], gradient)

    with library_kernels():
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


@pytest.mark.parametrize("shape", [(2, 2, 150, 140), (2, 1, 1, 140), (1, 2, 150, 1)])
def test_masks_in_patches(shape):
    fills = torch.tensor([0, -INF, -INF, -2, -1e4])[torch.randint(5, (2, 2, 10, 10))]
    fills[..., 0] = 0
    mask = fills.repeat_interleave(16, 2).repeat_interleave(16, 3)
    check(operands(150, 140), mask[tuple(map(slice, shape))])
    check(operands(150, 140), torch.full((150, 140), -INF).triu(-20))


def test_scores_that_outweigh_the_mask():
    query, key, value, _ = operands(64, 128)
    query[..., 0], key[..., 0] = 32, 0
    key[:, :, 64:, 0] = 32
    mask = torch.zeros(64, 128)
    mask[:, 64:] = -256
    with library_kernels(["attention_forward"]):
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


@pytest.mark.parametrize("masking", [None, "causal", "mask"])
def test_an_infinite_score_among_the_last_keys(masking):
    """ATen's logsumexp is then NaN, where for a key in a whole vector it may be infinite."""
    tensors, mask = operands(70, 70, batch=3, heads=1), torch.zeros(3, 1, 70, 70)
    tensors[1][0, 0, 69, 3], tensors[0][1, 0, 69, 3], mask[2, 0, 40, 66] = INF, INF, INF
    check(tensors, mask if masking == "mask" else None, is_causal=masking == "causal")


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
    with library_kernels(["attention_forward"]):
        check_scenario(lambda compile: compile(lambda *x: FORWARD(*x, attn_mask=mask)[1])(query, key, value), "direct")


@pytest.mark.parametrize("mask_dtype", [None, torch.bfloat16, torch.float32])
def test_bfloat16(mask_dtype):
    """Sums are in float32, so the results are nearer than eager's to those of float32."""
    tensors = [tensor.bfloat16() for tensor in operands(70, 90, 24)]
    mask = mask_dtype and (future(70, 90, -INF) + torch.randn(70, 90).bfloat16()).to(mask_dtype)
    exact = with_gradients(attend, [tensor.float() for tensor in tensors], mask_dtype and mask.float())
    eager = with_gradients(attend, tensors, mask)
    with library_kernels(), mock.patch.object(attention.torch_compat, "has_amx", return_value=False):
        ours = with_gradients(strict(attend), tensors, mask)
    for want, theirs, got in zip(*((out, *gradients) for out, gradients in (exact, eager, ours)), strict=True):
        assert got.dtype == torch.bfloat16 and (got - want).norm() <= (theirs - want).norm()


def test_threads_change_no_bit():
    tensors, before = operands(330, 330, 32, batch=1, heads=2, key_heads=1), torch.get_num_threads()
    results = []
    with library_kernels():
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
    with library_kernels([]):  # in torch 2.16 the public function refuses a mask beside is_causal
        both, tensors = functools.partial(FORWARD, is_causal=True, attn_mask=torch.randn(40, 40)), operands(40, 40)
        check_scenario(lambda compile: with_gradients(compile(lambda *x: both(*x)[0]), tensors), "direct")
    assert not attention.is_faster(1, 1000, 64) and not attention.is_faster(64, 64, attention.MAX_HEAD_SIZE + 1)


# Attention that is traced as matmuls and a softmax


def matmuls_in(graphs):
    return sum(steps(graph).count("prim.dot") for graph in graphs)


def check_found(function, tensors, *rest, entry="direct", dynamic=None):
    """The next random numbers show the generator's state."""

    def scenario(compile):
        return with_gradients(compile(function), tensors, *rest), torch.rand(3)

    with library_kernels():
        assert not matmuls_in(check_scenario(scenario, entry, dynamic=dynamic))


def dropping(query, key, value, mask=None, **options):
    return attend(query, key, value, mask, dropout_p=0.25, **options)


def by_hand(query, key, value, mask):
    return (query @ key.mT / 3 + mask).softmax(-1) @ value


def filling(query, key, value, hidden, fill=-1e9):
    return torch.dropout((query @ key.mT * 0.25).masked_fill(hidden, fill).softmax(-1), 0.1, True) @ value


@pytest.mark.parametrize("sizes", [(2, 1, 1), (3, 70, 5), (64, 128, 64), (130, 201, 24)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_dropout(sizes, is_causal):
    check_found(lambda *inputs: dropping(*inputs, is_causal=is_causal), operands(*sizes))


@pytest.mark.parametrize("entry", ["dynamo", "stored"])
def test_dropout_with_grouped_heads(entry):
    def function(*inputs):
        return dropping(*inputs, enable_gqa=True, scale=0.3).transpose(1, 2).contiguous().transpose(1, 2)

    check_found(function, operands(70, 70, heads=4, key_heads=2), entry=entry)


def test_dropout_with_sizes_that_vary():
    def scenario(compile):
        step = compile(lambda query, key, value, mask: dropping(query, key, value + key, mask))
        return [with_gradients(step, operands(*sizes, 8), torch.randn(sizes)) for sizes in [(40, 50), (90, 7)]]

    with library_kernels():
        assert not matmuls_in(check_scenario(scenario, "direct", dynamic=True))


@pytest.mark.parametrize("function", [dropping, by_hand])
@pytest.mark.parametrize("fill", [-INF, LOWEST])
def test_a_softmax_of_nothing(function, fill):
    """ATen's attention gives zeros and a plain softmax NaN. With the lowest number both weigh all keys alike."""
    mask = future(150, 150, fill).repeat(2, 1, 1, 1)
    mask[0, :, :, :70] = fill
    check_found(function, operands(150, 150), mask)


@pytest.mark.parametrize("special", [NAN, INF, -INF])
@pytest.mark.parametrize("masking", [None, "causal", "mask"])
def test_nan_and_infinity_with_dropout(special, masking):
    tensors = operands(144, 144, batch=5, heads=1)
    for batch, tensor in enumerate(tensors):
        tensor[batch, 0, 124 if batch in (1, 2) else 5, 3] = special
    mask = future(144, 144, -INF).repeat(5, 1, 1, 1)
    mask[4, 0, 3, 100] = special
    check_found(lambda *x: dropping(*x, is_causal=masking == "causal"), tensors, mask if masking == "mask" else None)


@pytest.mark.parametrize("sizes", [(3, 6, 8), (150, 140, 40)])
def test_a_key_with_all_the_weight_gives_the_scores_no_gradient(sizes):
    mask = torch.full(sizes[:2], -1e4).scatter(1, torch.randint(sizes[1], (sizes[0], 1)), 0)
    with library_kernels():
        for function in (by_hand, strict(by_hand)):
            _, (query, key, value) = with_gradients(function, operands(*sizes), mask)
            assert not query.any() and not key.any() and value.any()


def test_attention_by_hand():
    def twice(query, key, value, mask):
        query = torch.dropout((query @ key.mT * 0.2).softmax(-1), 0.5, True) @ value
        return by_hand(query, query, query, mask)

    check_found(twice, [tensor[0] for tensor in operands(70, 70)], torch.randn(2, 1, 70))


@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_with_dropout(wanted):
    def scenario(compile):
        *inputs, gradient = operands(70, 70)
        inputs[wanted].requires_grad_()
        return torch.autograd.grad(compile(dropping)(*inputs), inputs[wanted], gradient)

    with library_kernels():
        assert not matmuls_in(check_scenario(scenario, "direct"))


@pytest.mark.parametrize("entry", ["direct", "stored"])
def test_second_derivatives_compute_the_scores_again(entry):
    def scenario(compile):
        inputs = [tensor.requires_grad_() for tensor in operands(20, 20)[:3]]
        out = compile(lambda *inputs: dropping(*(t.sin() for t in inputs), is_causal=True))(*inputs)
        first = torch.autograd.grad(out, inputs, torch.randn(out.shape), create_graph=True)
        return first, torch.autograd.grad(sum(output.square().mean() for output in first), inputs)

    with mock.patch.object(attention, "is_faster", return_value=True):
        assert attention_operators.FORWARD in steps(check_scenario(scenario, entry)[0])


def test_dropout_in_a_checkpoint():
    def function(*inputs):
        return checkpoint(lambda *inputs: dropping(*inputs).sin(), *inputs, use_reentrant=False)

    tensors = operands(20, 20)
    check_found(function, tensors, entry="dynamo")
    check_scenario(lambda compile: with_gradients(compile(function), tensors), "direct")


def test_dropout_with_fused_draws():
    tensors, results = operands(70, 70), []
    for is_found in (True, False):
        torch.manual_seed(0)
        with mock.patch.object(attention, "is_faster", return_value=is_found), compiled_graphs() as graphs:
            results.append(with_gradients(strict(dropping, random="fused"), tensors))
        assert matmuls_in(graphs) == (0 if is_found else 6)
    compare(*results)


@pytest.mark.parametrize("function", [dropping, by_hand, filling])
def test_the_operators_need_no_library_kernel(function):
    tensors, mask = operands(20, 20), future(20, 20, -INF).repeat(2, 1, 1, 1)
    mask[0, 0, 7] = -INF
    mask = mask.bool() if function is filling else mask
    with mock.patch.dict(RULES, clear=True), library_kernels([]):
        graphs = check_scenario(lambda compile: with_gradients(compile(function), tensors, mask), "direct")
    assert attention_operators.BACKWARD in steps(graphs[1])


@pytest.mark.parametrize("fill", [-INF, -1e9, 0.5])
def test_scores_that_are_filled(fill):
    """Unlike a sum, filling hides a NaN, and passes no gradient to a query that sees nothing."""
    tensors, hidden = operands(150, 150), future(150, 150, 1).bool().repeat(2, 2, 1, 1)
    hidden[0, 0, 70], tensors[1][1, 1, 100, 3] = True, NAN
    check_found(lambda *inputs: filling(*inputs, fill), tensors, hidden)


@pytest.mark.parametrize("has_kernel", [True, False])
def test_a_mask_that_is_learnt(has_kernel):
    def scenario(compile):
        *inputs, gradient = operands(150, 130)
        inputs = [tensor.requires_grad_() for tensor in (*inputs, torch.randn(150, 130, 2))]
        step = compile(lambda q, k, v, bias: dropping(q, k, v, bias.permute(2, 0, 1) + future(150, 130, -INF)))
        return torch.autograd.grad(step(*inputs), inputs, gradient)

    with mock.patch.dict(RULES, clear=not has_kernel), library_kernels(BOTH if has_kernel else []):
        assert not matmuls_in(check_scenario(scenario, "direct"))


@pytest.mark.parametrize("is_contiguous", [False, True])
def test_the_caller_may_overwrite_what_eager_does_not_save(is_contiguous):
    def scenario(compile):
        *leaves, gradient = (tensor.contiguous() if is_contiguous else tensor for tensor in operands(20, 20))
        inputs = [tensor.requires_grad_() * 1 for tensor in leaves]
        out = compile(dropping)(*inputs)
        for tensor in (out, *inputs[:2]):
            tensor.mul_(3)
        return torch.autograd.grad(out, leaves, gradient)

    with library_kernels():
        assert not matmuls_in(check_scenario(scenario, "direct"))


def test_scores_that_are_needed_are_left_alone():
    def with_weights(query, key, value):
        weights = (query @ key.mT).softmax(-1)
        return weights @ value + weights.amax()

    def scenario(compile):
        tensors = operands(20, 20)
        across = compile(lambda query, key, value: (query @ key.mT).softmax(-2) @ value)
        return with_gradients(compile(with_weights), tensors), with_gradients(across, tensors)

    with library_kernels([]):
        check_scenario(scenario, "direct")
