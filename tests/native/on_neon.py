"""A pytest plugin that builds every C kernel for AArch64, and runs it under QEMU. `make neon-check` uses it.

Python and ATen stay on this machine, so tests compare with eager as they always do. Kernels get one thread.
"""

import ctypes
import os
import struct
import subprocess
import tempfile
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from foregrad.native import compiler, threads

PAGE = 4096
FIND, CALL = range(2)
RESULT, FETCH = range(2)


class Emulator:
    """The other side of emulated_host.c."""

    def __init__(self, folder):
        self.folder, self.calls = folder, 0
        source = Path(__file__).with_name("emulated_host.c")
        subprocess.run([*compiler.find_compiler(), "-O1", "-fPIE", "-pie", source, "-o", folder / "host"], check=True)
        command = ["qemu-aarch64", "-L", os.environ.get("QEMU_LD_PREFIX", "/usr/aarch64-linux-gnu"), folder / "host"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ask(self, *words, text=b""):
        self.send(struct.pack("7q", *words, *[0] * (7 - len(words))) + text)
        lent = []
        while (answer := struct.unpack("2q", self.receive(16)))[0] == FETCH:
            page = np.ctypeslib.as_array((ctypes.c_uint8 * PAGE).from_address(answer[1]))
            lent.append((page, before := page.copy()))
            self.send(before)
        for page, before in lent:  # Python has gone on using the rest of each page
            after = np.frombuffer(self.receive(PAGE), np.uint8)
            np.copyto(page, after, where=after != before)
        return answer[1]

    def send(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def receive(self, size):
        if len(data := self.process.stdout.read(size)) < size:
            pytest.exit(f"QEMU ended with status {self.process.wait()}", 1)
        return data


class Function(ctypes.c_void_p):
    """Its value is its address in the emulator."""

    def __call__(self, *arguments):
        numbers = [
            argument.value if type(argument) is ctypes.c_int64 else ctypes.cast(argument, ctypes.c_void_p).value or 0
            for argument in arguments
        ]
        self.emulator.calls += 1
        return self.emulator.ask(CALL, self.value, *numbers)


class Library:
    def __init__(self, emulator, name, data):
        self.emulator, self.data, self.path = emulator, data, emulator.folder / f"{name}.so"
        self.path.write_bytes(data)

    def __getitem__(self, name):
        text = struct.pack(f"{PAGE}s{PAGE}s", bytes(self.path), name.encode())
        function = Function(self.emulator.ask(FIND, text=text))
        assert function, f"{self.path} does not load, or has no {name}"
        function.emulator = self.emulator
        return function

    __getattr__ = __getitem__


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory(prefix="foregrad-neon-")
    config.add_cleanup(folder.cleanup)
    emulator = config.emulator = Emulator(Path(folder.name))
    config.add_cleanup(emulator.process.communicate)
    for module, name, replacement in [
        (compiler, "platform", types.SimpleNamespace(machine=lambda: "aarch64")),
        (compiler, "load", lambda name, data: Library(emulator, name, data)),
        (threads, "_runtime", threads._Runtime()),
    ]:
        mock.patch.object(module, name, replacement).start()
    assert compiler.host_target() == compiler.NEON


def pytest_terminal_summary(terminalreporter, config):
    libraries = len([*config.emulator.folder.glob("*.so")])
    terminalreporter.line(f"Built {libraries} libraries for NEON, and made {config.emulator.calls} calls under QEMU.")
