"""Lets Hugging Face's Trainer take `torch_compile_backend="foregrad"`.

Trainer passes the name to accelerate, which accepts only those in an enumeration of its own. accelerate is slow to
import and may never be needed, so the name is added whenever that happens.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_MODULE = "accelerate.utils.dataclasses"


def register_with_accelerate() -> None:
    if _MODULE in sys.modules:
        _add_name(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _Finder())


def _add_name(module: ModuleType) -> None:
    backends = module.DynamoBackend
    member: Any = str.__new__(backends, "FOREGRAD")
    member._name_ = member._value_ = "FOREGRAD"
    backends._value2member_map_.setdefault("FOREGRAD", member)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_name(module)
