"""Builds an author's CUDA kernels with NVRTC, and learns their symbols and the types of their parameters."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from foregrad.errors import CompilerMissing, ForegradError, Unsupported
from foregrad.native import dependencies, toolkit, units
from foregrad.native.cuda import nvrtc

# By their codes in c/operators/before_kernels.cuh: the type, and its code in `struct`. Those of torch's dtypes are
# in the order of `fg_dtype`.
TYPES = (
    *(("another type", ""), ("bool", "?"), ("uint8_t", "B"), ("int8_t", "b"), ("int16_t", "h"), ("int", "i")),
    *(("int64_t", "q"), ("__half", "e"), ("__nv_bfloat16", "H"), ("float", "f"), ("double", "d")),
    *(("uint16_t", "H"), ("unsigned", "I"), ("uint64_t", "Q")),
)
POINTER = 100  # added to the code of what it points to

_HEADERS_OF_TYPES = {"__half": "cuda_fp16.h", "__nv_bfloat16": "cuda_bf16.h"}
_NEEDLESS = ("stdint.h", "cstdint", "stddef.h", "cstddef", "math.h", "cmath", "stdio.h", "cuda.h", "cuda_runtime.h")


class Built(NamedTuple):
    binary: bytes
    symbol: str
    parameters: tuple[int, ...]


def build(
    unit: units.Unit, architecture: int, kernels: Mapping[str, str], templates: Mapping[str, str] | None = None
) -> dict[str, Built]:
    """One binary of the unit's CUDA files, which has `kernels`. Of `templates` it only checks that they exist.

    Both map a name such as `add<float>` to the "file:line" that is to blame if that name is wrong.
    """
    lines = ['#include "before_kernels.cuh"', *(_attributed(path, text) for path, text in unit.kernels)]
    lines += [f"#include <{header}>" for type, header in _HEADERS_OF_TYPES.items() if type in "".join(kernels)]
    for k, (name, place) in enumerate(kernels.items()):
        lines += [_blaming(place), f"using foregrad_kernel{k} = decltype(foregrad::parameters_of({name}));"]
    for name, place in (templates or {}).items():
        lines += [_blaming(place), f"namespace foregrad_templates {{ using ::{name.partition('<')[0]}; }}"]
    names = [*kernels, *(f"foregrad::signature<foregrad_kernel{k}>" for k in range(len(kernels)))]
    folders = toolkit.runtime_headers(nvrtc.version()[0])
    options = ["-default-device", *(f"-I{folder}" for folder in folders), *unit.cuda_flags]
    # The cache knows only the source and the options.
    lines += [f"// {digest}" for digest in dependencies.digests((*unit.kernels, *unit.headers), unit.cuda_flags)]
    try:
        data = nvrtc.build("\n".join([*lines, ""]), architecture, options, _headers(unit), names).result()
    except CompilerMissing:
        raise
    except Unsupported as error:
        report = str(error).split("\n", 1)[-1]
        raise ForegradError(f"The CUDA kernels do not compile.\n{report.rstrip()}") from None
    binary, *symbols = data.rsplit(b"\0", len(names))
    return {
        name: Built(binary, symbol.decode(), tuple(map(int, re.findall(rb"Li(\d+)E", signature))))
        for name, symbol, signature in zip(kernels, symbols, symbols[len(kernels) :], strict=False)
    }


def _headers(unit: units.Unit) -> dict[str, str]:
    """NVRTC knows a header only by the name that it is included as."""
    texts, paths, pending = dict(unit.headers), dict[str, str](), list(unit.kernels)
    while pending:
        for name, path in units.includes(*pending.pop()):
            if path in texts and name not in paths:
                paths[name] = path
                pending.append((path, texts[path]))
            elif path in texts and paths[name] != path:
                raise ForegradError(f'CUDA files include both {paths[name]} and {path} as "{name}". Rename one.')
    prelude = {"before_kernels.cuh": (units.FOLDER / "before_kernels.cuh").read_text(encoding="utf-8")}
    return (
        dict.fromkeys(_NEEDLESS, "\n")
        | prelude
        | {name: _attributed(path, texts[path]) for name, path in paths.items()}
    )


def _attributed(path: str, text: bytes) -> str:
    if b"\0" in text:  # NVRTC would take it for the end
        raise ForegradError(f"{path} has a zero byte. Save it as UTF-8.")
    return f"{_blaming(f'{path}:1')}\n{text.decode('utf-8-sig', errors='replace')}\n"


def _blaming(place: str) -> str:
    file, _, line = place.rpartition(":")
    escaped = re.sub(r'["\\\0-\x1f]', lambda match: f"\\{ord(match[0]):03o}", file.encode(errors="replace").decode())
    return f'#line {line} "{escaped}"'
