"""Loads operators from C and C++ sources. See docs/c-operators.md."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from foregrad.errors import ForegradError
from foregrad.library import boxed, native_registry
from foregrad.native.units import Unit

CPP_SUFFIXES = (".cpp", ".cc", ".cxx")
SUFFIXES = (".c", *CPP_SUFFIXES)

_LOCAL_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*"([^"\n\0]+)"', re.MULTILINE)
_CPP_REGISTRATION = re.compile(r"^\s*TORCH_LIBRARY\w*\s*\(", re.MULTILINE)


def load_inline(
    source: str | Sequence[str],
    *,
    namespace: str,
    language: Literal["c", "c++"] | None = None,
    flags: Sequence[str] = (),
) -> Any:
    """Builds and registers the operators in `source`, and returns `torch.ops.<namespace>`.

    Each string is one file. They are C++ if one of them uses TORCH_LIBRARY, unless `language` says otherwise. `flags`
    go to the compiler. Operators that were loaded earlier under the same names are replaced.
    """
    texts = [source] if isinstance(source, str) else list(source)
    if language not in ("c", "c++", None):
        raise ValueError(f'language must be "c" or "c++", not {language!r}.')
    is_cpp = language == "c++" or (language is None and any(map(_CPP_REGISTRATION.search, texts)))
    files = {f"/inline{k or ''}.{'cpp' if is_cpp else 'c'}": text.encode() for k, text in enumerate(texts)}
    return _load(_units(files, {}, namespace, flags), namespace, origin=None)


def load_sources(paths: Sequence[Path], *, namespace: str, flags: Sequence[str] = ()) -> Any:
    """As `load_inline`, from files. Loading the same files again also removes the operators that they have lost."""
    origin = frozenset(map(os.path.realpath, paths))
    return _load(units_of(paths, namespace, flags), namespace, origin)


def units_of(paths: Sequence[Path], namespace: str, flags: Sequence[str] = ()) -> list[Unit]:
    """The C files make one library, and the C++ files another."""
    for path in map(Path, paths):
        if path.suffix not in SUFFIXES:
            raise ForegradError(f"{path} is not a source file. Those end in {', '.join(SUFFIXES)}.")
    files = {os.path.abspath(path): Path(path).read_bytes() for path in paths}
    headers: dict[str, bytes] = {}
    pending = list(files.items())
    while pending:
        including, text = pending.pop()
        for name in _LOCAL_INCLUDE.findall(text):
            header = os.path.normpath(os.path.join(os.path.dirname(including), os.fsdecode(name)))
            if header not in headers and os.path.isfile(header):
                headers[header] = Path(header).read_bytes()
                pending.append((header, headers[header]))
    return _units(files, headers, namespace, flags)


def check_namespace(namespace: str) -> None:
    if not (namespace.isascii() and namespace.isidentifier()) or namespace in ("aten", "prim", "prims", "_"):
        raise ForegradError(f"{namespace!r} cannot be a namespace. Choose an identifier of your own, such as 'myops'.")
    if not isinstance(getattr(torch.ops, namespace), type(torch.ops.aten)):
        raise ForegradError(f"{namespace!r} cannot be a namespace, because torch.ops uses that name.")


def _units(files: dict[str, bytes], headers: dict[str, bytes], namespace: str, flags: Sequence[str]) -> list[Unit]:
    check_namespace(namespace)
    if isinstance(flags, str):
        raise TypeError(f"flags must be a list of strings, such as [{flags!r}].")
    c = tuple(file for file in files.items() if not file[0].endswith(CPP_SUFFIXES))
    cpp = tuple(file for file in files.items() if file not in c)
    included, named = tuple(sorted(headers.items())), f"-DTORCH_EXTENSION_NAME={namespace}"
    both = Unit(c, included, tuple(flags)), Unit(cpp, included, (named, *flags), is_cpp=True, is_vectorised=False)
    return [unit for unit in both if unit.sources]


def _load(units: list[Unit], namespace: str, origin: object) -> Any:
    built = {unit.is_cpp: binary for unit, binary in zip(units, boxed.build(units), strict=True)}
    native_registry.register(namespace, origin, c=built.get(False), cpp=built.get(True))
    return getattr(torch.ops, namespace)
