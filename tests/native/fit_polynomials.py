"""Prints src/foregrad/native/c/polynomials.h.

Each fit minimises the largest relative error of the function's result over Chebyshev nodes, by Lawson's iteration in
100-digit arithmetic. Coefficients are then rounded from the lowest up, and the rest are fitted again after each.
"""

from collections.abc import Callable
from dataclasses import dataclass

import mpmath as mp

mp.mp.dps = 100
NODES = 200
ROUNDS = 15
PRECISION = {"f32": 24, "f64r": 53}
LONGEST_CHAIN = 12


@dataclass(frozen=True)
class Fit:
    """P approximates `target`, and an error e in P(x) is a relative error of e * weight(x) in the function's result."""

    name: str
    meaning: str
    target: Callable
    weight: Callable
    cases: dict  # type -> (lower end, upper end, number of coefficients)


def sine_of_root(z):
    return mp.sin(mp.sqrt(z)) / mp.sqrt(z)


FITS = [
    Fit(
        "exp",
        "exp(x) = 1 + x + x^2 P(x)",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 / mp.expm1(x),
        {"f32": (-0.3467, 0.3467, 5), "f64r": (-0.3467, 0.3467, 10)},
    ),
    Fit(
        "log",
        "log(1 + x) = x + x^2 P(x)",
        lambda x: (mp.log1p(x) - x) / x**2,
        lambda x: x**2 / mp.log1p(x),
        {"f32": (-0.25, 0.5, 9), "f64r": (-0.25, 0.5, 20)},
    ),
    Fit(
        "sin",
        "sin(r) = r + r x P(x) with x = r^2",
        lambda x: (sine_of_root(x) - 1) / x,
        lambda x: x / sine_of_root(x),
        {"f32": (0, 0.63, 3), "f64r": (0, 0.62, 6)},
    ),
    Fit(
        "cos",
        "cos(r) = 1 + x P(x) with x = r^2",
        lambda x: (mp.cos(mp.sqrt(x)) - 1) / x,
        lambda x: x / mp.cos(mp.sqrt(x)),
        {"f32": (0, 0.63, 4), "f64r": (0, 0.62, 7)},
    ),
    Fit(
        "erf",
        "log(1 - erf(x)) = x P(x) - x",
        lambda x: mp.log(mp.erfc(x)) / x + 1,
        lambda x: x * mp.erfc(x) / mp.erf(x),
        {"f32": (0, 4, 9), "f64r": (0, 6, 24)},
    ),
]


def least_squares(xs, ys, weights, powers):
    moments, projections, terms = [], [], weights
    for _ in range(2 * powers[-1] + 1):
        moments.append(mp.fsum(terms))
        projections.append(mp.fdot(terms, ys))
        terms = [term * x for term, x in zip(terms, xs, strict=True)]
    return list(mp.lu_solve([[moments[i + j] for j in powers] for i in powers], [projections[i] for i in powers]))


def solve(fit, T):
    """The coefficients, lowest first, and the largest relative error that they leave at a node."""
    low, high, count = fit.cases[T]
    xs = [low + (high - low) * (1 + mp.cospi((i + mp.mpf(0.5)) / NODES)) / 2 for i in range(NODES)]
    ys, scales = [fit.target(x) for x in xs], [abs(fit.weight(x)) for x in xs]

    def errors(coefficients):
        return [abs(mp.polyval(coefficients[::-1], x) - y) * scale for x, y, scale in zip(xs, ys, scales, strict=True)]

    # Lawson's iteration: least squares, with ever more weight where the error is large, tends to the minimax fit.
    weights = [scale**2 for scale in scales]
    for _ in range(ROUNDS):
        found = errors(least_squares(xs, ys, weights, range(count)))
        largest = max(found)
        weights = [weight * error / largest for weight, error in zip(weights, found, strict=True)]

    # Round one coefficient at a time, and let the higher ones make up for it.
    coefficients, rest = [], ys
    for power in range(count):
        exact = least_squares(xs, rest, weights, range(power, count))[0]
        with mp.workprec(PRECISION[T]):
            coefficients.append(+exact)
        rest = [y - coefficients[-1] * x**power for x, y in zip(xs, rest, strict=True)]
    return coefficients, max(errors(coefficients))


def render(fit, T):
    coefficients, error = solve(fit, T)
    low, high, count = fit.cases[T]
    literals = [float(c).hex().replace("0000000p", "p") + "f" if T == "f32" else float(c).hex() for c in coefficients]
    body = []

    def chain(name, variable, values):
        body.append(f"v{T} {name} = splat_{T}({values[-1]});")
        body.extend(f"{name} = fma_{T}({name}, {variable}, splat_{T}({value}));" for value in values[-2::-1])

    if count <= LONGEST_CHAIN:
        chain("p", "x", literals)
    else:
        # Two chains halve the latency. The last two steps, which decide the rounding error, stay as in Horner's rule.
        body.append(f"v{T} square = x * x;")
        chain("odd", "square", literals[3::2])
        chain("p", "square", literals[2::2])
        body.append(f"p = fma_{T}(odd, x, p);")
        body.extend(f"p = fma_{T}(p, x, splat_{T}({value}));" for value in literals[1::-1])
    return "\n".join(
        [
            f"// {fit.meaning} on [{low}, {high}], to a relative error of {float(error):.1e}.",
            f"FG_INLINE v{T} fg_{fit.name}_polynomial_{T}(v{T} x) {{",
            *(f"    {line}" for line in body),
            "    return p;",
            "}",
        ]
    )


if __name__ == "__main__":
    print("// Written by tests/native/fit_polynomials.py: weighted minimax fits by Lawson's iteration in mpmath.")
    print("#pragma once")
    for fit in FITS:
        for T in fit.cases:
            print("\n" + render(fit, T))
