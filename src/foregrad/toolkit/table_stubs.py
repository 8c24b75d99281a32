"""Python type stubs for a table's operators."""

import keyword
from collections import defaultdict
from collections.abc import Iterable

from foregrad.table.schema import Parameter, Schema, Type

_HEADER = (
    "from collections.abc import Sequence\nfrom typing import overload\n\nimport torch\nfrom torch import Tensor\n"
)
_TYPES = {
    **{name: name for name in ("Tensor", "int", "float", "bool", "str")},
    **{"SymInt": "int", "DeviceIndex": "int", "SymBool": "bool", "Scalar": "complex", "Dimname": "str"},
    **{"ScalarType": "torch.dtype", "Layout": "torch.layout", "MemoryFormat": "torch.memory_format"},
    **{"Device": "torch.device", "Generator": "torch.Generator", "Stream": "torch.Stream"},
    **{"Storage": "torch.UntypedStorage", "QScheme": "torch.qscheme"},
}


def stubs_for(schemas: Iterable[Schema]) -> str:
    by_name = defaultdict(list)
    for schema in schemas:
        by_name[schema.name].append(schema)
    definitions = [
        "@overload\n" * (len(overloads) > 1) + _definition(schema)
        for name, overloads in by_name.items()
        for schema in overloads
        if not keyword.iskeyword(name)
    ]
    return "\n".join([_HEADER, *definitions, ""])


def _definition(schema: Schema) -> str:
    results = [_annotation(result.type, "list") for result in schema.returns]
    returns = f"tuple[{', '.join(results)}]" if len(results) > 1 else next(iter(results), "None")
    return f"def {schema.name}({schema.listed(_parameter)}) -> {returns}: ..."


def _parameter(parameter: Parameter) -> str:
    name = parameter.name + "_" * keyword.iskeyword(parameter.name)
    return f"{name}: {_annotation(parameter.type, 'Sequence')}" + " = ..." * (parameter.default is not None)


def _annotation(type: Type, container: str) -> str:
    text = base = _TYPES[type.base]
    if type.length is not None:
        text = f"{base} | " * bool(type.length) + f"{container}[{base}{' | None' * type.has_optional_items}]"
    return text + " | None" * type.is_optional
