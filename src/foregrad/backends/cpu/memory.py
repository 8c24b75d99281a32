"""The CPU memory of programs. The first touch of a fresh page costs several times as much as filling it."""

import ctypes
import mmap
import sys
import weakref

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.backends.support import duplicate
from foregrad.ir.types import Shape
from foregrad.torch_compat.streams import storage_handle, storage_use_count

LARGE_BYTES = 1 << 22
_madvise = ctypes.CDLL(None).madvise


def empty_large(shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    """Asks Linux for huge pages, as NumPy does."""
    tensor = torch_compat.empty_cpu(shape, strides, dtype)
    if sys.platform == "linux" and tensor.nbytes >= LARGE_BYTES:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        _madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor


def _holders(tensor: Tensor) -> tuple[int, int, bool]:
    storage = tensor.untyped_storage()
    is_exclusive = storage.resizable() and not storage.is_shared() and storage.nbytes() == tensor.nbytes
    return storage_use_count(storage_handle(storage)), sys.getrefcount(storage), is_exclusive


def unshared(tensor: Tensor) -> Tensor:
    """A saved tensor to write to. It is a copy if a retained graph or a hook can still see that memory."""
    is_alone = _holders(tensor) == _holders(torch_compat.empty_cpu((1,), (1,), torch.uint8))
    return tensor if is_alone else duplicate(tensor)


class Blocks:
    """Those that no program is using. There are as many as programs have ever run at once, on threads or nested."""

    def __init__(self) -> None:
        self.idle: list[tuple[int, int, Tensor]] = []
        self.give_back = self.idle.append

    def take(self, size: int) -> tuple[int, int, Tensor]:
        """An address, a size, and what owns the memory."""
        try:
            if (block := self.idle.pop())[1] >= size:
                return block
            del block
        except IndexError:
            pass
        memory = empty_large((size,), (1,), torch.uint8)
        return memory.data_ptr(), size, memory


_shared = weakref.WeakValueDictionary[None, Blocks]()


def shared_blocks() -> Blocks:
    """They are freed with the last program that uses them."""
    return _shared.setdefault(None, Blocks())
