import pytest

from foregrad import torch_private
from foregrad.codegen.decompositions import RULES
from foregrad.errors import TableError
from foregrad.table.loader import builtin_table, load_table
from foregrad.table.schema import parse_schema

SWIGLU = """\
# Gated – as in the paper.
- func: swiglu(Tensor gate, Tensor up, *, Scalar beta=1) -> Tensor
  body: gate * sigmoid(beta * gate) * up
"""  # noqa: RUF001


def load(tmp_path, content):
    path = tmp_path / "ops.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_table([path], "myops")


def test_builtin_entries_have_the_arguments_of_the_real_operators():
    for name, entry in builtin_table().operators.items():
        real = torch_private.schema_of(torch_private.operator_named(name)).arguments
        assert [(p.name, p.keyword_only) for p in entry.schema.parameters] == [(p.name, p.kwarg_only) for p in real]


def test_no_operator_has_both_a_body_and_a_rule():
    assert all(map(torch_private.operator_named, RULES))
    assert not RULES.keys() & builtin_table().operators.keys()


@pytest.mark.parametrize(
    "text",
    [
        "add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor",
        'f(Tensor(a -> *) self, int[2] size=[1, 2], str mode="a, b") -> Tensor(a)[]',
        "max.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
        "nothing() -> ()",
    ],
)
def test_schemas_print_as_they_were_written(text):
    assert str(parse_schema(text)) == text


@pytest.mark.parametrize(
    "content",
    [SWIGLU, SWIGLU.encode("utf-8-sig"), SWIGLU.replace("\n", "\r\n"), SWIGLU.encode("utf-16"), SWIGLU.rstrip()],
    ids=["clean", "byte-order-mark", "crlf", "utf-16", "no-final-newline"],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    entry = load(tmp_path, content).operators["myops.swiglu.default"]
    assert entry.body.evaluate(entry.schema.bind((2.0, 3.0), {"beta": 5}), lambda name, x: x + 1) == 2 * 11 * 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("func: f", "ops.yaml:1: a table is a list"),
        ("- func: [", "not valid YAML"),
        (SWIGLU + "- func: f(Tensor x) -> Tensor", "ops.yaml:4: an entry needs both"),
        (SWIGLU + "  bodyy: up", "unknown key 'bodyy'"),
        (SWIGLU + SWIGLU, "ops.yaml:5: myops.swiglu.default is defined twice"),
        (SWIGLU.replace("Tensor up", "up"), "'up' is not of the form"),
        (SWIGLU.replace("* up", "* down"), "'down' is neither an argument"),
        (SWIGLU.replace("sigmoid", "exec"), "calls 'exec'"),
        (SWIGLU.replace("* up", "* up.__class__"), "cannot use 'up.__class__'"),
    ],
)
def test_a_wrong_table_names_its_line_and_fault(tmp_path, content, message):
    with pytest.raises(TableError, match=message):
        load(tmp_path, content)
