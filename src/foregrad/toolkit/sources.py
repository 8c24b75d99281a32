"""Loads operators from C, C++ and CUDA sources. See docs/c-operators.md."""

import codecs
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from foregrad.errors import ForegradError
from foregrad.native.units import Unit, includes
from foregrad.toolkit import boxed, native_registry
from foregrad.toolkit.native_registry import CppLibrary
from foregrad.toolkit.registration import check_namespace

CPP_SUFFIXES = (".cpp", ".cc", ".cxx")
SUFFIXES = (".c", *CPP_SUFFIXES, ".cu")

_CPP_REGISTRATION = re.compile(r"^\s*TORCH_LIBRARY\w*\s*\(", re.MULTILINE)
_REGISTERS_ITSELF = re.compile(rb"\b(TORCH_LIBRARY\w*|PYBIND11_MODULE)\s*\(")
# What PyTorch's own load_inline puts first, and sources that are written for it count on.
_CPP_HEADERS, _CUDA_HEADERS = ("torch/extension.h",), ("torch/types.h", "cuda.h", "cuda_runtime.h")

Texts = str | Sequence[str]
Files = dict[str, bytes]


def load_inline(
    source: Texts = (),
    cpp_sources: Texts | None = None,
    cuda_sources: Texts | None = None,
    *,
    namespace: str | None = None,
    language: Literal["c", "c++"] | None = None,
    flags: Sequence[str] = (),
    extra_cuda_cflags: Sequence[str] = (),
    name: str | None = None,
    functions: Texts | None = None,
    is_python_module: bool | None = None,
    verbose: bool = False,
) -> Any:
    """Builds and registers the operators in `source`, and returns `torch.ops.<namespace>`.

    Each string is one file. They are C++ if one of them uses TORCH_LIBRARY, unless `language` says otherwise.
    `cuda_sources` has the kernels that they launch. `flags` go to the compiler, and `extra_cuda_cflags` to NVRTC or
    nvcc. Operators that were loaded earlier under the same names are replaced.

    With `name` in place of `namespace`, it takes what PyTorch's `load_inline` does: the sources choose their own
    namespaces, and it returns their Python module if they have one, unless `is_python_module` is False.
    """
    if namespace is None and name is None and cpp_sources is not None and isinstance(source, str):
        name, source = source, ()  # PyTorch's takes the name first
    if not (title := namespace if name is None else name) and namespace != "":
        raise TypeError("load_inline needs a namespace, or a name for sources that were written for PyTorch's.")
    if language not in ("c", "c++", None):
        raise ValueError(f'language must be "c" or "c++", not {language!r}.')
    assert title is not None
    texts, cpp, cuda = _texts(source), _texts(cpp_sources) + _bindings(_texts(functions)), _texts(cuda_sources)
    is_cpp = language == "c++" or (language is None and any(map(_CPP_REGISTRATION.search, texts)))
    files = {f"/inline{k or ''}.{'cpp' if is_cpp else 'c'}": text.encode() for k, text in enumerate(texts)}
    if cpp:
        files["/main.cpp"] = _joined(cpp, _CPP_HEADERS)
    if cuda:
        files["/inline.cu"] = _joined(cuda, () if _launches_from_c(files, {}) else _CUDA_HEADERS)
    if not files:
        raise TypeError("load_inline needs at least one source.")
    units = _units(files, {}, title, flags, extra_cuda_cflags)
    wants_module = bool(name or functions) if is_python_module is None else is_python_module
    return _load(units, title, namespace, None, verbose, wants_module, needs_module=bool(is_python_module))


def load_sources(
    paths: Sequence[Path],
    *,
    namespace: str,
    flags: Sequence[str] = (),
    extra_cuda_cflags: Sequence[str] = (),
    verbose: bool = False,
) -> Any:
    """As `load_inline`, from files. Loading the same files again also removes the operators that they have lost."""
    origin = frozenset(map(os.path.realpath, paths))
    return _load(units_of(paths, namespace, flags, extra_cuda_cflags), namespace, namespace, origin, verbose)


def units_of(
    paths: Sequence[Path], namespace: str, flags: Sequence[str] = (), cuda_flags: Sequence[str] = ()
) -> list[Unit]:
    """The C files make one library, and the C++ files another. The CUDA files go with those that launch them."""
    for path in map(Path, paths):
        if path.suffix not in SUFFIXES:
            raise ForegradError(f"{path} is not a source file. Those end in {', '.join(SUFFIXES)}.")
    files = {os.path.abspath(path): Path(path).read_bytes() for path in paths}
    headers: Files = {}
    pending = list(files.items())
    while pending:
        for _, header in includes(*pending.pop()):
            if header not in headers and os.path.isfile(header):
                headers[header] = Path(header).read_bytes()
                pending.append((header, headers[header]))
    return _units(files, headers, namespace, flags, cuda_flags)


def _texts(given: Texts | None) -> list[str]:
    texts = [given] if isinstance(given, str) else list(given or ())
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("load_inline takes a source as a string, or as a list of them. For files, call load.")
    return [text for text in texts if text]


def _joined(texts: Sequence[str], headers: Sequence[str]) -> bytes:
    """Lines are counted from the first text."""
    return "\n".join([*(f"#include <{header}>" for header in headers), *["#line 1"] * bool(headers), *texts]).encode()


def _bindings(functions: Sequence[str]) -> list[str]:
    if wrong := [name for name in functions if not (name.isascii() and name.isidentifier())]:
        raise ForegradError(f"functions has {wrong[0]!r}, which is not the name of a C++ function.")
    lines = [f'    m.def("{name}", torch::wrap_pybind_function({name}));' for name in functions]
    return ["PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {", *lines, "}"] if lines else []


def _launches_from_c(files: Mapping[str, bytes], headers: Mapping[str, bytes]) -> bool:
    c = [text for path, text in files.items() if path.endswith(".c")]
    return bool(c) and any(b"FG_LAUNCH" in text for text in (*c, *headers.values()))


def _units(files: Files, headers: Files, namespace: str, flags: Sequence[str], cuda_flags: Sequence[str]) -> list[Unit]:
    check_namespace(namespace)
    for title, given in (("flags", flags), ("extra_cuda_cflags", cuda_flags)):
        if isinstance(given, str):
            raise TypeError(f"{title} must be a list of strings, such as [{given!r}].")
    for path, text in (files | headers).items():
        if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise ForegradError(f"{path} is UTF-16, which compilers do not read. Save it as UTF-8.")
    c, cpp, cuda = (
        tuple(file for file in files.items() if file[0].endswith(suffixes)) for suffixes in (".c", CPP_SUFFIXES, ".cu")
    )
    kernels = cuda if _launches_from_c(files, headers) else ()
    if cuda and not (kernels or cpp or any(_REGISTERS_ITSELF.search(text) for _, text in cuda)):
        raise ForegradError(
            "Nothing launches the CUDA kernels. Add a C source with an FG_OPERATOR whose `.cuda` function calls "
            "FG_LAUNCH, or C++ that uses TORCH_LIBRARY."
        )
    included, named = tuple(sorted(headers.items())), f"-DTORCH_EXTENSION_NAME={namespace}"
    both = (
        Unit(c, included, tuple(flags), kernels=kernels, cuda_flags=tuple(cuda_flags)),
        Unit(cpp if kernels else cpp + cuda, included, (named, *flags), True, False, cuda_flags=tuple(cuda_flags)),
    )
    return [unit for unit in both if unit.sources]


def _load(
    units: list[Unit],
    name: str,
    namespace: str | None,
    origin: object,
    verbose: bool,
    wants_module: bool = False,
    needs_module: bool = False,
) -> Any:
    """With no `namespace`, it is the first that the C++ defines operators in, or else `name`."""
    built = {unit.is_cpp: (unit, binary) for unit, binary in zip(units, boxed.build(units, verbose), strict=True)}
    cpp = CppLibrary(built[True][1], origin) if True in built else None
    defined = cpp.namespaces if cpp else []
    if namespace and (others := [other for other in defined if other != namespace]):
        raise ForegradError(
            f"The source defines operators in the namespace {others[0]}, not in {namespace}. "
            "Pass that one, or write TORCH_EXTENSION_NAME."
        )
    check_namespace(namespace := namespace or next(iter(defined), name))
    module = cpp.module(name) if cpp and wants_module else None
    if needs_module and not module:
        raise ForegradError(
            f"The sources define no Python module named {name}. Pass is_python_module=False, or name some functions."
        )
    native_registry.register(namespace, origin, c=built.get(False), cpp=cpp)
    return module or getattr(torch.ops, namespace)
