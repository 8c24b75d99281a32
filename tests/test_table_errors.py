"""Bodies as people first write them, and tables that are small only until their calls are expanded."""

import itertools
from unittest import mock

import pytest
import torch
from oracle import compare

import foregrad
from foregrad.toolkit.table_formula import Formula

HEAD = "- func: f(Tensor x, Tensor y, float p=0.5) -> Tensor\n  body: "
_numbers = itertools.count()


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "ops.yaml").write_text(text)
        return foregrad.ops.load(tmp_path / "ops.yaml", namespace=f"mistaken{next(_numbers)}")

    return load


@pytest.mark.parametrize(
    ("body", "line", "cause"),
    [
        ("x^2\n  dtypes: floating", 2, r"exclusive or.*Write \*\*"),
        ("sqrt(x^2 + y^2)\n  dtypes: floating", 2, r"exclusive or.*Write \*\*"),
        ("x if x > 0 else 0", 2, r"cannot test a tensor. Write where\("),
        ("x if p > 0 else (x if y > 0 else 0)", 2, r"Write where\("),
        ("|\n\n    a = x + 1\n    b = a if a > 0 else y\n    b", 5, r"Write where\("),
        ("x\n  derivatives:\n    x: grad if result > 0 else 0", 4, r"Write where\("),
        ("x > 0 and y > 0", 2, "Write &"),
        ("0 < x < 1", 2, "in parentheses"),
        ("var(x, -1)", 2, r"calls 'var', which torch has and a body cannot use. Write mean\("),
        ("cumsum(x, -1)", 2, "calls 'cumsum', which torch has and a body cannot use"),
        ("varr(x)", 2, "which is unknown. A body can call"),
        ("max(x, 0)", 2, r"Write maximum\("),
        ("|\n    a = x\n    a +", 4, "not an expression"),
        ("x[0]", 2, "index them before"),
    ],
)
def test_a_mistake_has_its_file_line_and_cause(load, body, line, cause):
    with pytest.raises(foregrad.ForegradError, match=f"ops.yaml:{line}: .*{cause}"):
        load(HEAD + body)


@pytest.mark.parametrize(
    ("body", "line", "cause"),
    [
        ("x^p", 2, r"given floats. Write \*\*"),
        ("x^y", 2, r"given floats. Write \*\*"),
        ("x & y", 2, "given floats. Compare them first"),
        ("|\n    a = x + y\n    (a > 0) - (a < 0)", 4, "two bool tensors"),
        ("sum(x, 3) * y", 2, "Dimension out of range"),
        ("x + y / (1 / (p - 0.5))", 2, "division by zero"),
        ("x * y\n  derivatives:\n    x: sigmoid(grad, x, x)", 4, "cannot be computed: sigmoid"),
        ("|\n    a = x, y\n    b = a, a\n    b", 4, "cannot hold another"),
    ],
)
def test_what_fails_only_in_a_call_has_its_file_line_and_cause(load, body, line, cause):
    f, x = load(HEAD + body).f, torch.ones(3, requires_grad=True)
    with pytest.raises(Exception, match=f"ops.yaml:{line}: .*{cause}"):
        f(x, x).sum().backward()


def test_a_false_power_warns_and_then_raises_on_floats(load):
    with pytest.warns(UserWarning, match=r"ops.yaml:2: \^ is exclusive or") as caught:
        f = load(HEAD + "x^2").f
    assert caught[0].filename == __file__
    a = torch.arange(4)
    compare(a ^ 2, f(a, a))
    with pytest.raises(foregrad.ForegradError, match=r"ops.yaml:2: .*given floats. Write \*\*"):
        f(a.float(), a)


def test_a_body_that_fails_only_on_the_loaders_example_loads(load):
    a, b = torch.arange(4), torch.arange(4) + 2
    compare((a // (b - 1)) & 1, load(HEAD + "(x // (y - 1)) & 1").f(a, b))
    compare(a.masked_fill(a > 1, 7), load(HEAD + "masked_fill(x, x > 1, y)").f(a, torch.tensor(7)))


def test_bitwise_operators_serve_integers_and_name_their_line_on_floats(load):
    a, b = torch.arange(4), torch.arange(4).flip(0)
    compare(a ^ 2, load(HEAD + "x ^ 2\n  dtypes: integer").f(a, b))
    compare(a.float() * (b & 1), load(HEAD + "lerp(x, x, p) * (y & 1)").f(a.float(), b))
    f = load(HEAD + "x ^ y ^ 255").f
    compare(a ^ b ^ 255, f(a, b))
    with pytest.raises(foregrad.ForegradError, match=r"ops.yaml:2: .*given floats. Write \*\*"):
        f(a.float(), b)


def chain(count, body):
    entries = ["x + 1", *(body.format(f"f{n}") for n in range(count))]
    return "".join(f"- func: f{n}(Tensor x) -> Tensor\n  body: {text}\n" for n, text in enumerate(entries))


WIDE = chain(11, "{0}({0}(x))") + "".join(f"- func: g{n}(Tensor x) -> Tensor\n  body: f11(x)\n" for n in range(100))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (chain(30, "{0}(x) + {0}(x)"), "ops.yaml:25: f12 has [\\d,]+ terms .* the limit is 20,000"),
        (chain(11, "{0}({0}(x))") + "  derivatives:\n    x: f10(f10(grad))", "ops.yaml:23: .*the limit is 20,000"),
        (chain(500, "{0}(x)"), "ops.yaml:101: .*limit of 50 levels"),
        (WIDE, "limit of 1,000,000 terms"),
    ],
    ids=["doubling", "derivatives", "deep", "wide"],
)
def test_a_table_that_expands_too_far_is_refused_before_any_body_is_computed(load, text, message):
    with (
        mock.patch.object(Formula, "evaluate", side_effect=AssertionError),
        pytest.raises(foregrad.ForegradError, match=message),
    ):
        load(text)


def test_entries_within_the_limits_call_each_other(load):
    compare(torch.full((2,), 9.0), load(chain(3, "{0}({0}(x))")).f3(torch.ones(2)))
