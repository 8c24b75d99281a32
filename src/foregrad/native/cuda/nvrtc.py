"""Builds CUDA source into the binary for one architecture, in the background and at most once."""

import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from foregrad.errors import CompilerMissing, Unsupported
from foregrad.native import cache, disk
from foregrad.native.builds import builds
from foregrad.native.compiler import digest

PRELUDE_FOLDER = Path(__file__).parent
KERNEL_OPTIONS = ("--fmad=false",)  # a * b + c rounds twice, as it does across two of eager's kernels
_FILE = "foregrad-source.cu"  # unlike any name that a user's file has


def build(
    source: str,
    architecture: int,
    options: Sequence[str] = KERNEL_OPTIONS,
    headers: Mapping[str, str] | None = None,
    kernels: Sequence[str] = (),
) -> Future[bytes]:
    """`architecture` is 90 for sm_90. The source may include the prelude, and `headers` by their names. For each of
    `kernels`, such as `add<float>`, the binary is followed by a zero byte and that kernel's mangled name.

    Raises `CompilerMissing` at once if there is no NVRTC. If it fails, the future raises `Unsupported`.
    """
    options = ["--std=c++17", *options, _target(architecture)]
    key = digest(source, options, headers, kernels, _prelude_digest(), version())
    included = {**prelude(), **(headers or {})}
    return builds.start(key, lambda: _cached_or_compiled(key, source, options, included, kernels))


@functools.cache
def version() -> tuple[int, int]:
    return tuple(_checked(_bindings().nvrtcVersion()))


@functools.cache
def require_loadable(architecture: int, driver: tuple[int, int]) -> None:
    """A driver loads the binaries of its own major release and of older ones, but only PTX that is no newer than it."""
    is_ptx = "=compute_" in _target(architecture)
    if version() > driver if is_ptx else version()[0] > driver[0]:
        ours, its = (".".join(map(str, release)) for release in (version(), driver))
        raise CompilerMissing(
            f"The GPU's driver is for CUDA {its}, and cannot load what NVRTC {ours} builds for sm_{architecture}. "
            "Update the driver, or install the NVRTC of that release."
        )


@functools.cache
def prelude() -> dict[str, str]:
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(PRELUDE_FOLDER.glob("*.cuh"))}


@functools.cache
def _prelude_digest() -> str:
    return digest(prelude())


@functools.cache
def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # loads the library
    except (ImportError, RuntimeError) as error:
        problem = str(error).partition("\n")[0]
        raise CompilerMissing(
            f"foregrad needs NVRTC for tensors on a GPU, and found none ({problem}). Install foregrad's `cuda` extra."
        ) from None
    return nvrtc


@functools.cache
def _target(architecture: int) -> str:
    """For a GPU that is newer than NVRTC, the binary is PTX, which the driver finishes."""
    (known,) = _checked(_bindings().nvrtcGetSupportedArchs())
    if architecture < min(known):
        raise CompilerMissing(f"NVRTC {version()[0]} does not build for sm_{architecture}. Install an older release.")
    nearest = max(number for number in known if number <= architecture)
    return f"--gpu-architecture={'sm' if nearest == architecture else 'compute'}_{nearest}"


def _cached_or_compiled(
    key: str, source: str, options: Sequence[str], headers: Mapping[str, str], kernels: Sequence[str]
) -> bytes:
    name = f"{key}.cubin"
    if binary := cache.get(name):
        return binary
    with disk.building(key):
        if not (binary := disk.read(name)):
            kept = disk.write_source(key, source, "cu")
            cache.put(name, binary := _compile(source, options, headers, kernels, kept))
        return binary


def _compile(
    source: str, options: Sequence[str], headers: Mapping[str, str], kernels: Sequence[str], kept: Path | None
) -> bytes:
    nvrtc = _bindings()
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), _FILE.encode(), len(headers), texts, names))

    def fetch(what: str) -> bytes:
        (size,) = _checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program))
        _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer := bytearray(size)))
        return bytes(buffer)

    try:
        for kernel in kernels:
            _checked(nvrtc.nvrtcAddNameExpression(program, kernel.encode()))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            report = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace") or status.name
            raise Unsupported(f"NVRTC failed on a kernel.\n{report.replace(_FILE, str(kept or _FILE))}")
        mangled = (_checked(nvrtc.nvrtcGetLoweredName(program, kernel.encode()))[0] for kernel in kernels)
        return b"\0".join([fetch("PTX" if "=compute_" in options[-1] else "CUBIN"), *mangled])
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(answer: tuple[Any, ...]) -> Any:
    if answer[0]:
        raise Unsupported(f"NVRTC failed with {answer[0].name}.")
    return answer[1:]
