"""Has Triton compile a kernel's source. It keeps the binaries in a cache of its own."""

import linecache
from typing import Any

import torch
import triton
from triton.compiler import ASTSource

from foregrad.backends.triton.render import EXACT, IN_THREE_PARTS
from foregrad.errors import Unsupported
from foregrad.native.compiler import digest


def target_of(index: int) -> Any:
    with torch.cuda.device(index):
        return triton.runtime.driver.active.get_current_target()


def defined(source: str) -> dict[str, Any]:
    """Triton reads a function's text back through `inspect`."""
    file, scope = f"<foregrad {digest(source)}>", {"__name__": "foregrad.triton"}
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), scope)
    return scope


def compiled(source: str, name: str, warps: int, target: Any, is_misaligned: bool) -> Any:
    try:
        scope = defined(source.replace(EXACT, IN_THREE_PARTS) if target.backend == "cuda" else source)
        positions = [] if is_misaligned else map([*scope["TYPES"]].index, scope["ALIGNED"])
        promises = {(position,): [["tt.divisibility", 16]] for position in positions}
        # As in the CUDA backend, a * b + c rounds twice, and numbers below the normal ones are kept.
        options: dict[str, Any] = dict.fromkeys(("enable_fp_fusion", "enable_reflect_ftz", "sanitize_overflow"), False)
        options |= {"num_warps": warps * 32 // target.warp_size or 1, "debug": scope["HAS_CHECKS"]}
        return triton.compile(ASTSource(scope[name], scope["TYPES"], attrs=promises), target, options)
    except Exception as error:
        raise Unsupported(f"Triton failed on a kernel.\n{error}") from error
