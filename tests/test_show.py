"""`foregrad ops show`."""

import linecache
import re

import pytest

from foregrad.errors import ForegradError
from foregrad.toolkit import show, tables
from foregrad.toolkit.registration import Library
from foregrad.toolkit.show import describe


def line_at(pattern, text):
    file, line = re.search(rf"{pattern} +(\S+):(\d+)", text).groups()
    return linecache.getline(file, int(line)).strip()


def test_a_builtin_has_its_schema_entries_and_kernels():
    text = describe("aten::relu")
    assert text.startswith("aten::relu(Tensor self) -> Tensor\n  Fused: yes, from the body")
    assert "aten::relu.out(" in text and "body:" in text
    for table in ("foregrad's table,", "torch's table,"):
        assert line_at(table, text) == "- func: relu(Tensor self) -> Tensor"
    assert re.search(r"CPU +at::native::relu +build/aten/src/ATen/RegisterCPU\w*\.cpp:\d+", text)
    assert re.search(r"SparseCPU +at::native::relu_sparse ", text)
    assert text == describe("aten.relu") == describe("relu") == describe("torch.ops.aten.relu")


def test_an_overload_is_shown_alone():
    text = describe("aten::add.Tensor")
    assert text.count("Fused:") == describe("aten.relu.default").count("Fused:") == 1
    assert re.search(r" CPU +at::native::ufunc::add ", text) and re.search(r"SparseCPU +at::native::add_sparse ", text)
    assert re.search(r" CPU +at::native::structured_mm_out_cpu::impl ", describe("aten::mm.default"))
    assert re.search(r"CompositeImplicitAutograd +at::native::linear ", describe("aten::linear.default"))


def test_every_native_entry_is_cut_out_whole():
    entries = show._native_entries()
    lines = linecache.getlines(entries["aten::relu"].place.rpartition(":")[0])
    starts = [number for number, line in enumerate(lines, 1) if line.startswith("- func:")]
    assert [int(entry.place.rpartition(":")[2]) for entry in entries.values()] == starts
    keys = sum(bool(re.match(r"(- |  )\w+:", line)) for line in lines)
    assert sum(len(entry.fields) for entry in entries.values()) == keys


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("native_layer_norm.default", r"yes, by the rule .*norms\.py:\d+"),
        ("avg_pool2d.default", r"it depends on the sizes. See the rule .*resampling\.py:\d+"),
        ("transpose.int", "yes. It is a view"),
        ("add_.Tensor", "yes, as the in-place form of aten::add.Tensor"),
        ("add.out", "yes, as the out= form of aten::add.Tensor"),
        ("zero_.default", "yes, as a copy"),
        ("linear.default", "through its parts"),
        ("_foreach_add_.List", "through its parts"),
        ("uniform_.default", "only with options"),
        ("mm.default", r"it becomes a library kernel, on cpu by the rule dot .*matmul\.py:\d+"),
        ("mm.out", "it becomes a library kernel"),
        ("convolution.default", r"it becomes a library kernel, .*convolutions\.py:\d+"),
        ("sort.default", "no. It is called in ATen"),
    ],
)
def test_says_whether_it_is_fused(name, answer):
    assert re.search(f"Fused: {answer}", describe(f"aten::{name}"))


def test_a_python_kernel_is_located():
    with Library("showtest") as lib:
        lib.define("f(Tensor x) -> Tensor")

        def kernel(x):
            return x + 1

        lib.impl("f", kernel, "SparseCPU")
        text = describe("showtest::f")
    assert line_at("Defined at", text).startswith("lib.define(") and line_at("SparseCPU", text) == "def kernel(x):"
    assert "Fused: no" in text and "TESTING" not in text
    with pytest.raises(ForegradError, match="no operator"):
        describe("showtest::f")


def test_a_table_operator_has_its_entry(tmp_path):
    path = tmp_path / "table.yaml"
    path.write_text("# One operator.\n- func: twice(Tensor self) -> Tensor\n  body: self * 2\n")
    tables.load(path, "showtable", lambda name: None)
    text = describe("showtable::twice.default")
    assert f"{path}:2\n    - func: twice" in text and "Fused: yes, from the body" in text
    assert f"{path}:2" in describe("showtable::twice_")


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("aten::rellu", "aten::relu"),
        ("aten.add.tensor", "aten::add.Tensor"),
        ("atem::relu", "aten::relu"),
        ("", "like"),
    ],
)
def test_an_unknown_name_gets_close_matches(name, hint):
    with pytest.raises(ForegradError, match=hint):
        describe(name)
