"""What only a real GPU shows: its own operators, tensors beyond 32-bit positions, and failed assertions."""

import subprocess
import sys

import pytest
import test_models
import torch
import torch.nn.functional as F
from kernel_cases import check_against_eager, numbers, results_and_gradients
from oracle import compare, compiled_graphs, steps, strict
from torch.nn.attention import SDPBackend, sdpa_kernel

import foregrad


def operators_left(function, *makers, **options):
    with compiled_graphs() as graphs:
        check_against_eager(function, [make("cuda") for make in makers], strict(function, **options))
    return {step for graph in graphs for step in steps(graph)} - {"kernel"}


def check_with_the_same_draws(function, inputs, entry, **tolerance):
    def observe(run):
        torch.manual_seed(1)
        return *results_and_gradients(run, inputs), torch.rand(3, device="cuda")

    torch.compiler.reset()
    with compiled_graphs() as graphs:
        compare(observe(function), observe(strict(function, entry)), **tolerance)
    return [step for graph in graphs for step in steps(graph)]


@pytest.mark.parametrize("entry", ["direct", "dynamo"])
def test_dropout_draws_eagers_numbers(entry):
    inputs = [numbers(300, 500)("cuda")]
    taken = check_with_the_same_draws(lambda x: F.dropout(x.sin(), 0.3).cos(), inputs, entry)
    assert taken == ["kernel", "aten.native_dropout.default", "kernel", "kernel"]


def test_fused_dropout_uses_one_mask_both_ways():
    x = torch.ones(1000, 1000, device="cuda", requires_grad=True)
    dropout = strict(lambda x: F.dropout(x, 0.25), random="fused")
    first, second = dropout(x), dropout(x)
    assert abs((first == 0).float().mean().item() - 0.25) < 0.003 and not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("name", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"])
def test_attention(name, dropout):
    def attend(*parts):
        heads = ((part * 0.5).view(2, 128, 4, 64).transpose(1, 2) for part in parts)
        return F.scaled_dot_product_attention(*heads, dropout_p=dropout, is_causal=True).transpose(1, 2).flatten(2) * 2

    inputs = [numbers(2, 128, 256, dtype=torch.float16)("cuda") for _ in range(3)]
    with sdpa_kernel(getattr(SDPBackend, name)):
        taken = check_with_the_same_draws(attend, inputs, "direct", rtol=2e-3, atol=2e-2)
    assert name == "MATH" or sum(name.lower() in step for step in taken) == 2


MASKS = {
    "idle": lambda at: (at[:, None] >= 0).expand(2, 1, 128, 128).contiguous(),
    "causal": lambda at: at[:, None] >= at,
    "window": lambda at: (at[:, None] - at).abs() < 9,
}


@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("asks", [False, True])
def test_a_mask_that_is_constant_goes_only_if_it_is_built_for_a_compiler(asks, name, dtype, dropout):
    def attend(*heads):
        if asks and not torch.compiler.is_compiling() and name != "window" and not dropout:
            return F.scaled_dot_product_attention(*heads, is_causal=name == "causal")
        return F.scaled_dot_product_attention(*heads, MASKS[name](torch.arange(128, device="cuda")), dropout)

    inputs = [numbers(2, 4, 128, 64, dtype=dtype)("cuda") for _ in range(3)]
    tolerance = {"rtol": 2e-3, "atol": 2e-2} if dtype == torch.float16 else {"rtol": 1e-4, "atol": 1e-4}
    taken = check_with_the_same_draws(attend, inputs, "direct", **tolerance)
    assert dropout or ("kernel" in taken) == (name == "window" or not asks)


@pytest.mark.parametrize("entry", ["direct", "dynamo"])
@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_a_transformer_gets_eagers_fused_attention_and_its_dropout(name, entry):
    with torch.device("cuda"):
        model, inputs = getattr(test_models, name)(True)

    def observe(run):
        torch.manual_seed(1)
        return (loss := run(*inputs)), torch.autograd.grad(loss, [*model.parameters()])

    torch.compiler.reset()
    with compiled_graphs() as graphs:
        compare(observe(model), observe(strict(model, entry)), rtol=1e-3, atol=1e-4)
    taken = {step for graph in graphs for step in steps(graph)}
    assert "aten._scaled_dot_product_efficient_attention.default" in taken and "aten.cumsum.default" not in taken


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rms_norm_fuses(dtype):
    makers = numbers(7, 50, 256, dtype=dtype), numbers(256, dtype=dtype)
    assert not operators_left(lambda x, weight: F.rms_norm(x, (256,), weight), *makers)


def test_cudnns_recurrent_layers_fall_back():
    net, x = torch.nn.LSTM(4, 8).cuda(), torch.randn(5, 3, 4, device="cuda")
    with pytest.warns(foregrad.FallbackWarning):
        compare(net(x), foregrad.aot_module(net)(x))


def test_a_number_on_the_cpu_is_an_argument():
    assert not operators_left(lambda x, n: x * n.exp() + n, numbers(300, 200), lambda _: torch.tensor(0.5))


def test_matmuls_with_odd_sizes_are_padded():
    def head(x, weight, bias):
        return F.linear(x, weight, bias).float().log_softmax(1)

    makers = (numbers(*shape, dtype=torch.bfloat16) for shape in ((1024, 256), (4099, 256), (4099,)))
    assert operators_left(head, *makers) == {"prim.dot"}


def test_deterministic_algorithms_leave_scatters_to_aten():
    makers = numbers(10, 64), lambda device: torch.randint(10, (4000,), device=device)
    torch.use_deterministic_algorithms(True)
    try:
        assert operators_left(lambda w, i: F.embedding(i, w), *makers) == {"aten.embedding_dense_backward.default"}
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dynamic", [False, True])
def test_positions_beyond_32_bits(dynamic):
    function = strict(lambda x: (x + 1, x.amax(1)), dynamic=dynamic)
    function(torch.zeros(64, 4096, dtype=torch.int8, device="cuda"))
    x = torch.zeros(2**20 + 8, 4096, dtype=torch.int8, device="cuda")
    x[-1, -1] = 5
    more, largest = function(x)
    assert (more[-1, -1], more.min(), largest[-1], largest.sum()) == (6, 1, 5, 5)


def test_a_bad_index_ends_in_an_assertion():
    program = (
        "import torch, foregrad; w, i = torch.ones(4, 8, device='cuda'), torch.tensor([4], device='cuda');"
        "print(foregrad.aot_function(lambda w, i: w[i])(w, i))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode and "An index is out of range." in result.stdout + result.stderr
