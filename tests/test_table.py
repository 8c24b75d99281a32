from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from foregrad import torch_compat
from foregrad.errors import TableError
from foregrad.operators import RULES
from foregrad.table import document
from foregrad.table.body import Body
from foregrad.table.loader import BUILTIN_FILES, builtin_table, load_table
from foregrad.table.schema import Alias, Parameter, Schema, Type, parse_schema

seeded = settings(max_examples=200, deadline=None, database=None, derandomize=True)
SWIGLU = """\
# Gated – as in the paper.
- func: swiglu(Tensor gate, Tensor up, *, Scalar beta=1) -> Tensor
  body: gate * sigmoid(beta * gate) * up
"""  # noqa: RUF001


@pytest.fixture(params=["as installed", "without libyaml"])
def parser(request, monkeypatch):
    if request.param == "without libyaml":
        monkeypatch.delattr(yaml, "CBaseLoader", raising=False)


def load(tmp_path, content):
    path = tmp_path / "ops.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_table([path], "myops")


def test_builtin_entries_have_the_arguments_of_the_real_operators():
    for name, entry in builtin_table().operators.items():
        real = torch_compat.schema_of(torch_compat.operator_named(name)).arguments
        assert [(p.name, p.keyword_only) for p in entry.schema.parameters] == [(p.name, p.kwarg_only) for p in real]


def test_the_builtin_table_loads_without_libyaml(monkeypatch):
    usual = builtin_table().operators
    monkeypatch.delattr(yaml, "CBaseLoader", raising=False)
    assert [own.text for own in builtin_table.__wrapped__().operators.values()] == [own.text for own in usual.values()]


def test_no_operator_has_both_a_body_and_a_rule():
    assert all(map(torch_compat.operator_named, RULES))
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
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content, parser):
    entry = load(tmp_path, content).operators["myops.swiglu.default"]
    assert entry.body.evaluate(entry.schema.bind((2.0, 3.0), {"beta": 5}), lambda name, x: x + 1) == 2 * 11 * 3


LAUGHS = "- &a0 [x, x, x, x, x, x, x, x]\n" + "".join(f"- &a{n + 1} [{f'*a{n}, ' * 8}]\n" for n in range(30))
WRONG = [
    ("func: f", "ops.yaml:1: a table is a list"),
    ("", "ops.yaml:1: a table is a list"),
    ("- func: [", "ops.yaml:1: not valid YAML"),
    (SWIGLU.replace("  body", "\tbody"), "ops.yaml:3: not valid YAML.*Indent with spaces"),
    (SWIGLU.encode("cp1252"), "ops.yaml:1: .*Save the file as UTF-8"),
    (SWIGLU + "  bodyy: up", "ops.yaml:4: unknown key 'bodyy'. Did you mean 'body'"),
    (SWIGLU + "  body: up", "ops.yaml:4: the key 'body' is given twice"),
    (SWIGLU + "  variants: methods", "ops.yaml:4: unknown variant 'methods'. Did you mean 'method'"),
    (SWIGLU + "  derivatives:\n    gat: grad", "ops.yaml:5: unknown tensor argument 'gat'. Did you mean 'gate'"),
    (SWIGLU + "  derivatives: grad", "ops.yaml:4: derivatives takes lines"),
    (SWIGLU + "  structured: True", "ops.yaml:2: a structured entry is an out= form"),
    (SWIGLU + "  ufunc_inner_loop:\n    Generic: f (Flaot)", "ops.yaml:5: unknown dtype 'Flaot'. Did you mean 'Float'"),
    ("- func: f(Tensor x) -> Tensor\n  structured_delegate: f.out", "ops.yaml:1: structured_delegate names 'f.out'"),
    (SWIGLU + SWIGLU, "ops.yaml:5: myops.swiglu.default is defined twice"),
    (SWIGLU + "---\n" + SWIGLU, "a second YAML document"),
    (SWIGLU.replace("Tensor up", "up"), "ops.yaml:2: 'up' is not a type"),
    (SWIGLU.replace("Tensor up", "Tesnor up"), "Did you mean 'Tensor'"),
    (SWIGLU.replace("Tensor up", "Tensor gate"), "two arguments are named 'gate'"),
    (SWIGLU.replace("beta=1", "beta=None"), "None is no default for Scalar beta"),
    (SWIGLU.replace(" -> Tensor", ""), "the schema needs '-> Tensor'"),
    (SWIGLU.replace("-> Tensor", "-> Tensor(a)"), "aliases no argument"),
    (SWIGLU.replace("* up", "* upp"), "ops.yaml:3: 'upp' is neither an argument.*Did you mean 'up'"),
    (SWIGLU.replace("body: ", "body:\u00a0"), r"ops.yaml:3: .*no-break space \(U\+00A0\)"),
    (SWIGLU.replace("func: ", "func:\u00a0"), "ops.yaml:2: .*no-break space"),
    (SWIGLU.replace("body", "\u200bbody"), "ops.yaml:3: .*zero width space.*Delete it"),
    (SWIGLU.replace("* up", "\u2212 up"), "ops.yaml:3: .*minus sign.*Type '-'"),
    (SWIGLU.replace("Tensor up", "Tensor\u00a0up").replace("* up", "* down"), "ops.yaml:3: 'down' is neither"),
    (SWIGLU.replace("body: ", "body:") + "\n\n", "ops.yaml:3: not valid YAML.*put one after ':'"),
    (SWIGLU.replace("* up", "\1"), r"ops.yaml:3: .*control character U\+0001"),
    (SWIGLU + '  tags: "\\UFFFFFFFF"', "ops.yaml:4: not valid YAML.*escape"),
    (f"```yaml\n{SWIGLU}```\n", "ops.yaml:1: .*Remove the Markdown fence"),
    (SWIGLU.replace("  body", "\tbody"), "ops.yaml:3: .*The line has a tab"),
    (SWIGLU.replace("body: gate *", "body: !gate +"), "ops.yaml:3: YAML takes '!gate' for a tag"),
    (SWIGLU.replace("sigmoid", "exec"), "calls 'exec'"),
    (SWIGLU.replace("sigmoid", "torch.sigmoid"), r"write sigmoid\(x\)"),
    (SWIGLU.replace("* up", "* up.__class__"), "cannot use 'up.__class__'"),
    (SWIGLU.replace("* up", "* up" * 500), "nested deeper than the limit"),
    (SWIGLU.replace("* up", "* " + "-" * 8000 + "up"), "nested deeper than the limit"),
    (SWIGLU.replace("* up", "* up" * 5000), "the limit is 8192"),
    ("- " + "[" * 100 + "]" * 100, "nested deeper than the limit of 16"),
    ("- " + "[" * 100_000, "ops.yaml:1: .*nest"),
    ("- &a [*a]", "no finished anchor"),
    (LAUGHS, "more than the limit of 200000 items"),
    ("#" * (document.MAX_BYTES + 1), "larger than the limit of 4 MiB"),
]


@pytest.mark.parametrize(("content", "message"), WRONG, ids=[message for _, message in WRONG])
def test_a_wrong_table_names_its_line_and_fault(tmp_path, content, message, parser):
    with pytest.raises(TableError, match=message):
        load(tmp_path, content)


def test_anchors_and_merges(tmp_path):
    text = "- &first\n  func: f(Tensor x) -> Tensor\n  body: x + 1\n- <<: *first\n  func: g(Tensor x) -> Tensor\n"
    assert load(tmp_path, text).operators["myops.g.default"].body.evaluate({"x": 2}, None) == 3


def test_all_of_native_functions_is_read_and_prints_back():
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = load_table([path], "aten").operators
    plain = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    assert [str(entry.schema) for entry in entries.values()] == [fields["func"] for fields in plain]
    assert len(entries) > 2500 and entries["aten.add.Tensor"].delegate == "add.out"
    assert entries["aten.relu.default"].dispatch["SparseCUDA"] == "relu_sparse"


names = st.from_regex(r"[a-z][a-z0-9_]{0,6}_x", fullmatch=True)
TYPES = {  # with some defaults
    Type("Tensor"): [],
    Type("Tensor", Alias("a")): [],
    Type("Tensor", Alias("b", True), length=""): [],
    Type("Tensor", Alias("c", after="*")): [],
    Type("Tensor", has_optional_items=True, length=""): [],
    Type("Tensor", is_optional=True): ["None"],
    Type("int", length="2"): ["1", "[1,2]", "[-1, 0]"],
    Type("SymInt", length="", is_optional=True): ["None"],
    Type("int", length=""): ["[]"],
    Type("float"): ["1e-05", "-0.5", "2"],
    Type("Scalar"): ["1", "True"],
    Type("str"): ['"a, b) -> *"', "'it\\'s'", '""'],
    Type("MemoryFormat"): ["contiguous_format"],
}


@st.composite
def schemas(draw):
    listed, parameters = draw(st.lists(names, max_size=6, unique=True)), []
    keywords_from = draw(st.integers(0, 6))
    for position, name in enumerate(listed):
        is_keyword = position >= keywords_from
        needs_default = not is_keyword and any(own.default for own in parameters)
        type = draw(st.sampled_from([type for type in TYPES if TYPES[type] or not needs_default]))
        default = draw(st.sampled_from([None] * (not needs_default) + TYPES[type]))
        parameters.append(Parameter(type, name, default, is_keyword))
    results = st.sampled_from([Type("Tensor"), Type("int"), *(own.type for own in parameters if own.type.alias)])
    returns = draw(st.lists(st.builds(Parameter, results, names | st.just("")), max_size=3))
    return Schema(draw(names), draw(names | st.just("")), tuple(parameters), tuple(returns))


@seeded
@given(schemas())
def test_a_printed_schema_parses_to_itself_and_torch_agrees(schema):
    assert parse_schema(str(schema)) == schema
    assert [
        (own.name, own.kwarg_only, own.has_default_value()) for own in torch._C.parse_schema(str(schema)).arguments
    ] == [(own.name, own.keyword_only, own.default is not None) for own in schema.parameters]


def damaged(texts):
    pieces = st.text("()[]{},.*=!?->:&#'\"\\ \n\0|a1é", max_size=3)
    edits = st.tuples(texts, st.integers(0, 120), st.integers(0, 3), pieces)
    return edits.map(lambda edit: edit[0][: edit[1]] + edit[3] + edit[0][edit[1] + edit[2] :])


@seeded
@given(damaged(schemas().map(str)))
def test_a_damaged_schema_is_refused_or_round_trips(text):
    try:
        schema = parse_schema(text)
    except TableError:
        return
    assert parse_schema(str(schema)) == schema


@seeded
@given(damaged(st.just(SWIGLU)))
def test_a_damaged_table_is_refused_with_its_line_or_read(tmp_path_factory, text):
    try:
        assert load(tmp_path_factory.getbasetemp(), text).operators
    except TableError as error:
        assert str(error).split("ops.yaml:")[1].split(":")[0].isdigit()


def combined(parts):
    signs = st.sampled_from(["+", "-", "*", "<", "=="])
    return st.builds("({} {} {})".format, parts, signs, parts) | st.builds(
        "max(-{}, {} if x else y)".format, parts, parts
    )


@seeded
@given(st.recursive(st.sampled_from(["x", "y", "2", "0.5"]), combined, max_leaves=12), st.integers(-3, 3))
def test_a_body_means_what_python_means(text, x):
    assert Body(text, {"x", "y"}).evaluate({"x": x, "y": 1.5}, lambda _, *args: max(args)) == eval(
        text, {"x": x, "y": 1.5}
    )


def test_the_builtin_table_is_valid_though_it_is_read_on_demand():
    whole, table = load_table(BUILTIN_FILES, "aten"), builtin_table()
    for entries, expected in (table.operators, whole.operators), (table.functions, whole.functions):
        assert {name: entry.place for name, entry in entries.items()} == {
            name: entry.place for name, entry in expected.items()
        }
