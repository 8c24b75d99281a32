"""Where torch takes another formula while it is traced, a compiled function still gives eager's numbers."""

import pytest
import torch
from oracle import ENTRIES, as_eager, check_scenario, directly, outcome
from torch import inf, nan
from torch.utils.checkpoint import checkpoint

ROWS = [
    [2, 3, -4, 0.5],
    [2, 0, -4, 0.5],
    [0, 0, nan, 2],
    [0, inf, 0, 2],
    [inf, 2, 3, 4],
    [1, nan, 3, nan],
    [1e-30, 1e-30, 4, 2],
    [1e30, 1e30, 4, 2],
]
FUNCTIONS = {
    "prod": torch.prod,
    "prod of rows": lambda x: x.view(2, 2).prod(1),
    "prod in float64": lambda x: x.prod(-1, keepdim=True, dtype=torch.float64),
    "cumprod": lambda x: x.cumprod(0),
    "max": torch.max,
    "min": torch.min,
    "median": torch.median,
    "nanmedian": torch.nanmedian,
}


def gradients(function, tangents=(2.0, inf), **options):
    found = []
    for row in ROWS:
        for tangent in tangents:
            result = function(x := torch.tensor(row, requires_grad=True))
            found += torch.autograd.grad(result, x, torch.full_like(result, tangent), **options)
    return found


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_zeros_infinities_and_nan(name, entry):
    check_scenario(lambda wrap: gradients(wrap(lambda x: FUNCTIONS[name](x))), entry)


@pytest.mark.parametrize("name", ["prod", "cumprod"])
def test_gradients_that_are_differentiated(name):
    def scenario(wrap):
        function, second = wrap(FUNCTIONS[name]), []
        for row in ([2, 3, -4, 0.5], [2, 0, -4, 0.5], [0, 3, 0, 0.5]):
            x = torch.tensor(row, requires_grad=True)
            (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
            second += torch.autograd.grad(slope @ x.detach().exp(), x)
        return gradients(function, [2.0], create_graph=True), second

    check_scenario(scenario, "direct")


@directly
def test_inside_the_function(wrap):
    """Under torch.func eager takes the general formula too."""

    def inner(x, tangent):
        return torch.autograd.grad(x.prod(), x, tangent)[0], torch.func.grad(torch.prod)(x.detach())

    function = wrap(inner)
    return [function(torch.tensor(row, requires_grad=True), torch.ones(())) for row in ROWS]


@as_eager
def test_in_a_checkpoint(wrap):
    return gradients(wrap(lambda x: checkpoint(lambda x: (x * 2).prod() * 3, x, use_reentrant=False)))


@pytest.mark.parametrize("dtype", [torch.float64, pytest.param(torch.complex128, marks=pytest.mark.slow)])
def test_the_second_derivative_of_a_determinant(dtype):
    """Of the identity, a singular matrix, an ordinary one and one with a NaN."""

    def scenario(wrap):
        x = torch.randn(4, 3, 3, dtype=dtype)
        x[0], x[1, 2], x[3, 0, 0] = torch.eye(3), 0, nan
        (slope,) = torch.autograd.grad(wrap(torch.linalg.det)(x.requires_grad_()).real.sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope, x, torch.randn_like(x))

    check_scenario(scenario, "direct")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eig", "eigh", "svd"])
def test_a_loss_that_depends_on_a_phase_is_refused(name):
    def scenario(wrap):
        function = wrap(lambda x: tuple(getattr(torch.linalg, name)(x)))
        x = torch.randn(3, 3 + (name == "svd"), dtype=torch.complex128, requires_grad=True)
        losses = (
            lambda *results: sum(result.abs().pow(3).sum() for result in results),
            lambda *results: sum(result.real.pow(3).sum() + result.sum().real.exp() for result in results[::-2]),
            lambda u, *rest: (u @ rest[-1][:3] if name == "svd" else u).real.sum(),
        )
        seen = [outcome(lambda loss=loss: torch.autograd.grad(loss(*function(x)), x)) for loss in losses]
        assert [item == "raised" for item in seen] == [False, True, False]
        return seen

    check_scenario(scenario, "direct")
