"""A simulated accelerator: 64 MiB of memory at addresses of its own, and a few float32 instructions.

It stands where a vendor's driver would, and knows nothing of PyTorch.
"""

import collections
import threading

import numpy as np

BASE = 0x1000  # no host memory is mapped this low, so the host cannot read the chip's by accident
ALIGNMENT = 64
INSTRUCTIONS = {"matmul": np.matmul, "add": np.add, "multiply": np.multiply, "maximum": np.maximum}


class Chip:
    def __init__(self, capacity=64 * 2**20):
        self.memory = np.full(capacity, 0xFF, np.uint8)  # what was never written reads as NaN
        self.blocks = {}  # sizes by address
        self.executed = collections.Counter()
        self.lock = threading.RLock()  # the garbage collector can free a block in the middle of `allocate`

    @property
    def used(self):
        return sum(self.blocks.copy().values())

    def allocate(self, size):
        """Takes the first gap that is large enough."""
        with self.lock:
            address = BASE
            for start, length in sorted(self.blocks.copy().items()):
                if address + size <= start:
                    break
                address = start + -(-length // ALIGNMENT) * ALIGNMENT
            if address + size > BASE + len(self.memory):
                raise MemoryError(f"{self.used} of {len(self.memory)} bytes are in use")
            self.blocks[address] = size
            return address

    def free(self, address):
        with self.lock:
            self._bytes(address, self.blocks.pop(address))[:] = 0xFF

    def write(self, address, data):
        self._bytes(address, len(data))[:] = data

    def read(self, address, data):
        data[:] = self._bytes(address, len(data))

    def execute(self, instruction, result, *operands):
        """An operand is a number, or an address with a shape and strides in bytes."""
        self.executed[instruction] += 1
        with np.errstate(all="ignore"):
            INSTRUCTIONS[instruction](*map(self._array, operands), out=self._array(result))

    def _bytes(self, address, size):
        return self.memory[address - BASE :][:size]

    def _array(self, operand):
        if not isinstance(operand, tuple):
            return np.float32(operand)
        address, shape, strides = operand
        return np.ndarray(shape, np.float32, self.memory, address - BASE, strides)
