"""Where a CPU generator keeps its lock and its Mersenne Twister."""

import ctypes

import torch

_WORD, _SEARCHED = ctypes.sizeof(ctypes.c_void_p), 24
LOCK_OFFSET = 16  # in `c10::GeneratorImpl`, after a virtual table and two reference counts
_LOCK_BYTES = (40, 48, 64)  # of a pthread mutex on x86-64, on ARM and on macOS
_CPU = 0xFF00  # a `c10::Device` of type 0 and index -1


def address_of(generator: torch.Generator) -> int:
    return generator._cdata  # type: ignore[attr-defined]


def engine_offset() -> int | None:
    """None unless a generator is laid out as expected: its lock, a device, dispatch keys, its Python object, and then
    the engine, which begins with the seed."""
    generator = torch.Generator().manual_seed(seed := 0x123456789ABCDEF)
    words = (ctypes.c_size_t * _SEARCHED).from_address(address_of(generator))[:]
    position = words.index(seed) if seed in words else 0
    is_expected = words[position - 3] & 0xFFFF == _CPU and (position - 3) * _WORD - LOCK_OFFSET in _LOCK_BYTES
    return position * _WORD if is_expected else None
