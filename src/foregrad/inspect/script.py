"""Writes some traced operators as a script that checks them on their own."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value
from foregrad.ir.printer import Names
from foregrad.ir.sizes import Values, evaluate
from foregrad.tensor_types import to_torch_dtype

_SCRIPT = '''"""Reproduces a mismatch that foregrad.check found. The inputs are in the .pt file of the same name."""

from pathlib import Path

import torch

import foregrad

aten = torch.ops.aten


def piece({parameters}):
    {body}


foregrad.check(piece, *torch.load(Path(__file__).with_suffix(".pt")))
'''


def can_spell(node: Node) -> bool:
    if node.op in (prims.VIEW, prims.COPY):
        return bool(node.inputs) and (node.op == prims.COPY or node.inputs[0].type.dtype == node.output.type.dtype)
    return node.op.startswith("aten.") and not (node.ordered or node.writes)


def write(graph: Graph, inputs: Sequence[Tensor], sizes: Values) -> Path:
    """Into the working folder, under a name that stands for its text."""
    names = Names()
    parameters = ", ".join(names[value] for value in graph.inputs)
    lines = [*(_statement(node, names, sizes) for node in graph.nodes), f"return {names[graph.outputs[0]]}"]
    text = _SCRIPT.format(parameters=parameters, body="\n    ".join(lines))
    path = Path(f"foregrad_mismatch_{hashlib.sha256(text.encode()).hexdigest()[:8]}.py").absolute()
    path.write_text(text, encoding="utf-8")
    torch.save(list(inputs), path.with_suffix(".pt"))
    return path


def _statement(node: Node, names: Names, sizes: Values) -> str:
    def spelt(item: Any) -> str:
        match item := evaluate(item, sizes):
            case Value():
                return names[item]
            case tuple():
                return f"[{', '.join(map(spelt, item))}]"
            case torch.device():
                return f"torch.device({str(item)!r})"
            case float() if not math.isfinite(item):
                return f"float({str(item)!r})"
        return repr(item)

    if node.op in (prims.VIEW, prims.COPY):
        source, type = names[node.inputs[0]], node.output.type
        layout = f"{spelt(type.shape)}, {spelt(type.strides)}"
        if node.op == prims.VIEW:
            call = f"{source}.as_strided({layout}, {source}.storage_offset() + {spelt(node.args[1])})"
        else:
            call = f"{source}.new_empty_strided({layout}, dtype={to_torch_dtype(type.dtype)}).copy_({source})"
        return f"{names[node.output]} = {call}"
    function = node.op.rpartition(".")[0] if torch_compat.wraps_numbers(node.op, node.args) else node.op
    arguments = [*map(spelt, node.args), *(f"{name}={spelt(item)}" for name, item in node.kwargs.items())]
    targets = ", ".join("_" if value is None else names[value] for value in node.outputs)
    targets = targets if torch_compat.returns_one_tensor(node.op) else f"[{targets}]"
    return f"{targets} = {function}({', '.join(arguments)})"
