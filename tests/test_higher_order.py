import pytest
import torch
import torch.nn.functional as F
import workloads
from oracle import ENTRIES, as_eager, check_scenario, compare, everywhere, leaf, outcome, sampled, steps, strict
from torch import no_grad as frozen
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.autograd.function import once_differentiable

FUNCTIONS = {
    "pointwise": lambda x, w: (x * w).tanh() * F.silu(x) + F.gelu(w),
    "matrix product": lambda x, w: (x @ w.t()).sigmoid() @ w,
    "softmax": lambda x, w: (x * w).softmax(-1),
    "layer norm": lambda x, w: F.layer_norm(x, (3,), w[0], w[1]),
    "batch norm": lambda x, w: F.batch_norm(x, None, None, w[0], w[1], training=True),
    "cross-entropy": lambda x, w: F.cross_entropy(x * w, torch.tensor([0, 2, 1])),
    "chained outputs": lambda x, w: ((h := (x * w).exp()), h[0], (h * x).sum(), w.cos()),
    "writes and views": lambda x, w: (x * 1).t()[1:].mul_(w[:2]).sin(),
    "convolution": lambda x, w: F.conv1d(x[None], w[..., None]).pow(3),
}


@pytest.mark.parametrize("name", sampled(FUNCTIONS, 5))
def test_gradcheck_and_gradgradcheck(name):
    function, inputs = strict(FUNCTIONS[name]), [leaf(3, 3, dtype=torch.float64) for _ in range(2)]
    assert gradcheck(function, inputs, check_batched_grad=True)
    assert gradgradcheck(function, inputs)


@as_eager
def test_five_orders(wrap):
    x = leaf(3, dtype=torch.float64)
    derivatives = [wrap(lambda x: (2 * x).sin() * x.exp())(x)]
    for _ in range(5):
        derivatives += grad(derivatives[-1].sum(), x, create_graph=True)
    return derivatives


@everywhere
def test_a_penalty_reaches_an_output_that_its_gradient_was_computed_from(wrap):
    x = leaf(3)
    y = wrap(lambda x: (x * 2).tanh())(x)
    (slope,) = grad(y.sum(), x, create_graph=True)
    return grad(slope.square().sum(), (y, x))


@everywhere
def test_a_gradient_that_is_constant_has_no_history(wrap):
    x = leaf(3)
    return grad(wrap(lambda x: (x * 3).sum())(x), x, create_graph=True)


@everywhere
def test_a_second_derivative_that_does_not_exist_raises_only_when_it_is_needed(wrap):
    x = leaf(4, 2)
    (slope,) = grad(wrap(lambda x: F.pdist(x).sum())(x), x, create_graph=True)
    return slope.detach(), outcome(slope.sum().backward)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3 * ctx.saved_tensors[0] ** 2


def second_derivative(function):
    x = leaf(3)
    return grad(grad(function(x).sum(), x, create_graph=True)[0].sum(), x)


@everywhere
def test_second_derivative_of_a_custom_function(wrap):
    return second_derivative(wrap(lambda x: Cube.apply(x.sin()) + x * x))


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(result := x.exp(), x.cos())
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] + ctx.saved_tensors[1]


class OnceCube(Cube):
    backward = staticmethod(once_differentiable(Cube.backward))


class QuietCube(Cube):
    backward = staticmethod(torch.no_grad()(Cube.backward))


@as_eager
def test_each_custom_backward_keeps_its_grad_mode_and_the_history_of_what_it_saved(wrap):
    x = leaf(3)
    several = wrap(lambda x: Exp.apply(x) * Rounded.apply(x) + QuietCube.apply(x))
    (slope,) = grad(wrap(lambda x: OnceCube.apply(x))(x).square().sum(), x, create_graph=True)
    return second_derivative(several), slope.detach(), outcome(slope.sum().backward)


def _scale(x):
    with frozen():
        return 3 * x**2


class FrozenCube(Cube):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * _scale(ctx.saved_tensors[0])


class NestingCube(Cube):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * Rounded.apply(ctx.saved_tensors[0])


@pytest.mark.parametrize("function", [FrozenCube, NestingCube])
def test_behind_dynamo_a_backward_that_depends_on_grad_mode_must_be_allowed_in_the_graph(function):
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="allow_in_graph"):
        second_derivative(strict(lambda x: function.apply(x) + x * x, "dynamo"))
    allowed = torch.compiler.allow_in_graph(type("AllowedCube", (function,), {}))
    check_scenario(lambda wrap: second_derivative(wrap(lambda x: allowed.apply(x) + x * x)), "dynamo")


def pinn_gradients(loss, model, points):
    loss.backward()
    return loss, points.grad, [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("entry", ENTRIES)
def test_pinn_compiled_whole(entry):
    def scenario(wrap):
        model, (points,) = workloads.pinn()
        return pinn_gradients(wrap(model)(points), model, points)

    with torch._dynamo.config.patch(trace_autograd_ops=True):
        assert len(check_scenario(scenario, entry, rtol=1e-4, atol=1e-8)) == 2


@pytest.mark.parametrize("entry", ENTRIES)
def test_pinn_with_only_the_network_compiled(entry):
    def scenario(wrap):
        model, (points,) = workloads.pinn()
        return pinn_gradients(workloads.burgers_residual(wrap(model.model), points), model, points)

    graphs = check_scenario(scenario, entry, rtol=1e-4, atol=1e-8)
    assert sum("kernel" in steps(graph) for graph in graphs) >= 6  # a forward and a backward at each of three orders


def test_a_result_whose_history_an_inner_gradient_has_freed():
    model, other = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)), leaf(2)

    def function(x):
        energy = model(x := x.detach().requires_grad_()).sum()
        return energy, -torch.autograd.grad(energy, x)[0], other.sin().sum()

    x = torch.randn(4, 3)
    compare(want := function(x), got := strict(function)(x))
    compare(*(torch.autograd.grad(results[2], other) for results in (want, got)))
    for results in want, got:
        with pytest.raises(RuntimeError, match="second time"):
            results[0].backward()


@pytest.mark.parametrize("entry", ["direct", "stored"])
def test_a_gradient_does_not_leave_out_a_term_whose_history_an_inner_backward_has_freed(entry):
    def function(x, y):
        (loss := x.sin().sum() + Square.apply(held).sum()).backward()
        return loss, x.sum() + held.sum() + y.cos().sum()

    x, y, held, found = leaf(3), leaf(3), leaf(3), []
    for run in function, strict(function, entry):
        found.append(torch.autograd.grad(sum(run(x, y)), y))
        for spent in x, held:
            with pytest.raises(RuntimeError, match="second time"):
                torch.autograd.grad(sum(run(x, y)), spent)
    compare(*found)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, tangent):
        return 2 * tangent * ctx.saved_tensors[0]


@pytest.mark.parametrize(
    "first", [torch.sin, Square.apply, lambda x: x[torch.arange(3)]], ids=["sin", "custom", "index"]
)
def test_the_paths_that_an_inner_gradient_has_not_freed_stay_usable(first):
    def function(x, y):
        slope = torch.autograd.grad((hidden := first(x)).sum(), x)[0]
        return hidden, hidden * y.cos() + slope

    x, y, found = leaf(3), leaf(3), []
    for run in function, strict(function):
        hidden, result = run(x, y)
        found.append(torch.autograd.grad(result.sum() + hidden.sum(), (hidden, y)))
        with pytest.raises(RuntimeError, match="second time"):
            torch.autograd.grad(run(x, y)[0].sum() + x.sum(), x)
    compare(*found)
