import pytest
import torch
import torch.nn.functional as F
from oracle import as_eager, check_scenario, compare, compiled_graphs, leaf, steps, strict, unrolled

from foregrad.backends.cpu.kernels import generate


def train(function, *makers):
    """The steps of the forward and of the backward, having checked both against eager."""

    def scenario(wrap):
        inputs = [make() for make in makers]
        result = wrap(function)(*inputs)
        needed = [tensor for tensor in inputs if tensor.requires_grad]
        return result, torch.autograd.grad(result, needed, torch.randn_like(result))

    return [steps(graph) for graph in check_scenario(scenario, "direct")]


def rows():
    return leaf(4, 24, 100)


def columns():
    return leaf(100)


def hand_written_rms_norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


ONE_KERNEL_EACH_WAY = {
    "softmax": (lambda x: x.softmax(-1), rows),
    "softmax over a middle dimension": (lambda x: x.softmax(1), rows),
    "log_softmax": (lambda x: x.log_softmax(-1), rows),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (100,), w, b), rows, columns, columns),
    "rms norm": (lambda x, w: F.rms_norm(x, (100,), w), rows, columns),
    "hand-written rms norm": (hand_written_rms_norm, rows, columns),
    "cross-entropy": (F.cross_entropy, lambda: leaf(96, 100), lambda: torch.randint(100, (96,))),
    "residual, bias and gelu": (lambda x, y, b: F.gelu(x + b) + y, rows, rows, columns),
    "through a reshape": (lambda x: (x.sin().view(96, 100) * 2).tanh(), rows),
    "through a transpose": (lambda x: x.exp().transpose(0, 1).contiguous().cos(), rows),
    "batch norm and relu": (
        lambda x, w: F.batch_norm(x, None, None, w, training=True).relu(),
        lambda: leaf(4, 6, 5, 5),
        lambda: leaf(6),
    ),
}


@pytest.mark.parametrize("name", ONE_KERNEL_EACH_WAY)
def test_one_kernel_each_way(name):
    # On a GPU, the mean of the rows' losses is a kernel of its own.
    forward = 1 + (name == "cross-entropy" and torch.get_default_device().type == "cuda")
    assert train(*ONE_KERNEL_EACH_WAY[name]) == [["kernel"] * forward, ["kernel"]]


def test_views_are_no_steps():
    forward, backward = train(
        lambda x, w: x.flatten(0, 1)[8:].t().t() @ w.t(), lambda: rows().detach(), lambda: leaf(5, 100)
    )
    assert forward == backward == ["prim.dot"]


def test_operators_outside_the_table_are_called_in_aten():
    forward, _ = train(lambda x: (x * 2).cumsum(1).sin(), rows)
    assert forward == ["kernel", "aten.cumsum.default", "kernel"]


@pytest.mark.cpu_only
def test_equal_layers_share_their_kernels():
    def layers(x, w):
        for _ in range(6):
            x = F.layer_norm(F.gelu(x @ w), (100,))
        return x

    with compiled_graphs() as graphs, torch.no_grad():
        strict(layers)(rows(), leaf(100, 100))
    kernels = [step for step, name in zip(graphs[0].calls, steps(graphs[0]), strict=True) if name == "kernel"]
    assert len(kernels) == 6
    assert len({generate(kernel, 64, {}).source for kernel in kernels}) == 1


def test_a_long_sum_of_large_matmuls_does_not_keep_them_all():
    inputs = torch.randn(30, 512, 2), torch.randn(2, 512)
    with compiled_graphs() as graphs, unrolled():
        strict(lambda xs, w: sum(x @ w for x in xs))(*inputs)
    assert steps(graphs[0]).count("kernel") >= 4
    with compiled_graphs() as graphs:
        strict(lambda xs, w: sum(x @ w for x in xs))(*inputs)
    assert max(value.type.numel for node in graphs[0].graph.nodes for value in node.results) == 512 * 512


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_large_kernels_at_any_thread_count(threads):
    def scenario(wrap):
        def model(x, w, flat):
            return F.layer_norm(x, (301,), w), x.amax(0), x.sum((0, 1)), (flat - flat.mean()).exp(), flat.min()

        inputs = leaf(37, 29, 301), leaf(301), leaf(400_003)
        results = wrap(model)(*inputs)
        return results, torch.autograd.grad(results, inputs, [torch.rand_like(result) for result in results])

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check_scenario(scenario, "direct", rtol=1e-4, atol=1e-4)  # sums of a thousand terms that nearly cancel
    finally:
        torch.set_num_threads(before)


@as_eager
def test_joining_and_splitting(wrap):
    def rotate(x, angle):
        first, second = x.chunk(2, -1)
        turned = torch.cat((-second, first), -1) * angle.sin() + x * angle.cos()
        return torch.stack([turned[:, 0], F.pad(turned[:, 1, 2:], (1, 1), value=3.0)])

    x, angle = leaf(3, 5, 18), leaf(5, 18)
    result = wrap(rotate)(x, angle)
    return result, torch.autograd.grad(result.square().sum(), (x, angle))


def test_a_kernel_that_is_needed_early_does_not_let_later_work_run_first():
    def function(x, y, w):
        first = x.sin() @ w
        unrelated = y.t() @ y
        return first, unrelated, x.cos()  # the cosine joins the sine

    with compiled_graphs() as graphs:
        strict(function)(torch.randn(8, 8), torch.randn(4, 3), torch.randn(8, 5))
    kernel, first, unrelated = graphs[0].calls
    assert len(kernel.stored) == 2
    assert (first.output.type.shape, unrelated.output.type.shape) == ((8, 5), (3, 3))


@pytest.mark.parametrize(("count", "length", "kernels"), [(2048, 16, 2), (2048, 100, 1), (50, 16, 1)])
def test_a_function_of_one_number_for_each_of_many_short_rows_gets_its_own_kernel(count, length, kernels):
    forward, _ = train(lambda x, y: x * y.tanh(), lambda: leaf(count, length), lambda: leaf(count, 1))
    assert len(forward) == kernels


def test_a_function_of_the_sum_of_a_short_row_stays_in_its_kernel():
    forward, _ = train(lambda x: x.log_softmax(1), lambda: leaf(2048, 16))
    assert len(forward) == 1


@pytest.mark.parametrize(("through", "kernels"), [(torch.int64, 1), (torch.int8, 2)])
def test_integers_that_are_widened_and_narrowed_again_are_not_copied(through, kernels):
    def function(x):
        return x.to(through).to(torch.int16).flip(0) + 1

    x = torch.arange(500, dtype=torch.int16)
    with compiled_graphs() as graphs:
        compare(function(x), strict(function)(x))
    assert steps(graphs[0]).count("kernel") == kernels
