"""Python's complex numbers as operands, arguments and fill values."""

import cmath

import pytest
import torch
from oracle import ENTRIES, as_eager, check_scenario, leaf

STATIC_AND_DYNAMIC = [False, pytest.param(True, marks=pytest.mark.slow)]
USES = {
    "operand": lambda x: (torch.exp(1j * x), x / (1 - 2j), 2j / x, x + 1j, 1j - x, x**1j, (1 + 1j) ** x),
    "operand of a complex tensor": lambda x: ((z := torch.polar(x.abs(), x)) * 2j, z / 1j, z == 1j, z.clone().mul_(3j)),
    "operand of a number": lambda x: (x.sum() * 1j, x.sum() / 2j, x.double() * 0.1j),
    "argument": lambda x: (
        torch.add(z := x * 1j, x, alpha=2j),
        torch.addcmul(z, z, z, value=1j),
        torch.lerp(z, z * z, 0.5j),
        torch.addmv(z, z.outer(z), z, beta=1j, alpha=2 - 1j),
    ),
    "fill value": lambda x: (
        torch.full((4,), 1 - 1j) * x,
        torch.full_like(z := x * 1j, 2j) * z,
        z.clone().fill_(3j),
        z.masked_fill(x > 0, 1 + 1j),
        torch.where(x > 0, 1j, x),
        torch.nn.functional.pad(z, (1, 1)).index_fill(0, torch.tensor([1]), 2j),
        torch.tensor([1j, 2, 3, 4]) * torch.linspace(0, 1j, 4) * x,
    ),
}


@pytest.mark.parametrize("dynamic", STATIC_AND_DYNAMIC)
@pytest.mark.parametrize("entry", [*ENTRIES, *(pytest.param(own, marks=pytest.mark.slow) for own in ("fx", "stored"))])
@pytest.mark.parametrize("name", USES)
def test_uses(name, entry, dynamic):
    def scenario(wrap):
        x = leaf(4)
        results = wrap(USES[name])(x)
        sum((result.abs() + result.real).sum() for result in results if result.requires_grad).backward()
        return results, x.grad

    check_scenario(scenario, entry, dynamic=dynamic)


@pytest.mark.parametrize("dynamic", STATIC_AND_DYNAMIC)
@pytest.mark.parametrize("entry", [*ENTRIES, "stored"])
def test_each_number_that_is_passed_counts(entry, dynamic):
    def scenario(wrap):
        x, scaled, seen = leaf(4), wrap(lambda x, factor: x * factor), []
        for factor in (1j, 2j, 1 + 0j, 1.0, complex(-1, 0.0), complex(-1, -0.0), complex("inf+nanj")):
            result = scaled(x, factor)
            seen += [result, torch.autograd.grad(result.real.sum(), x)]
        return seen

    check_scenario(scenario, entry, dynamic=dynamic)


@pytest.mark.parametrize("entry", ["direct", "stored"])
def test_item(entry):
    def scenario(wrap):
        x, scaled = leaf(4), wrap(lambda x, z: (x * z.item(), x * complex(z), x * (z * 2).item()))
        return [scaled(x, torch.tensor(number)) for number in (1j, 2 - 1j, 1j)]

    check_scenario(scenario, entry)


@as_eager
def test_the_gradient_of_a_phase(wrap):
    angle = leaf(4)
    wrap(lambda angle: torch.exp(1j * angle))(angle).real.sum().backward()
    return angle.grad


@pytest.mark.parametrize("entry", ENTRIES)
def test_an_attribute_that_changes(entry):
    class Evolves(torch.nn.Module):
        def forward(self, x):
            return torch.exp(-1j * self.time * x) * self.phase.conjugate() + cmath.exp(self.phase) * abs(self.phase)

    def scenario(wrap):
        x, compiled, seen = leaf(4), wrap(model := Evolves()), []
        for model.time, model.phase in [(0.1, 1j), (0.2, 1j), (0.3, 1 - 1j)]:
            seen += [result := compiled(x), torch.autograd.grad(result.imag.sum(), x)]
        return seen

    check_scenario(scenario, entry)
