"""Custom operators: from a table, from C or CUDA, or from Python. docs/operators.md is the place to start."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from foregrad.toolkit import sources, tables
from foregrad.toolkit.check import check
from foregrad.toolkit.registration import Library
from foregrad.toolkit.sources import load_inline

__all__ = ["Library", "check", "load", "load_inline", "stubs"]

_Path = str | os.PathLike[str]


def load(
    paths: _Path | Sequence[_Path],
    namespace: str,
    *,
    kernels: Mapping[str, Callable[..., Any]] | ModuleType | None = None,
    **build_options: Any,
) -> Any:
    """Registers the operators of YAML tables and of C, C++ or CUDA sources, and gives `torch.ops.<namespace>`.

    A table's `dispatch` names functions in `kernels`, or operators in the sources beside it, which are then its kernels
    and no operators of the namespace. Loading a file again replaces its operators.
    """
    files = [Path(paths)] if isinstance(paths, str | os.PathLike) else [*map(Path, paths)]
    if not files:
        raise ValueError("load needs at least one file.")
    native = [path for path in files if path.suffix.lower() in sources.SUFFIXES]
    if len(native) == len(files):
        return sources.load_sources(native, namespace=namespace, **build_options)
    if build_options and not native:
        raise TypeError(f"load takes {', '.join(build_options)} only with C, C++ or CUDA sources.")
    built = sources.load_sources(native, namespace=f"{namespace}_kernels", **build_options) if native else None

    def find(name: str) -> Any:
        given = kernels.get(name) if isinstance(kernels, Mapping) else getattr(kernels, name, None)
        return given or getattr(built, name, None)

    for path in files:
        if path not in native:
            tables.load(path, namespace, find)
    return getattr(torch.ops, namespace)


def stubs(path: _Path) -> str:
    """The text of a `.pyi` file with the types of a table's operators."""
    return tables.stubs(Path(path))
