"""An empty cache, and fresh processes that compile into it. Run as a script, it trains and prints its warnings."""

import json
import multiprocessing
import os
import shlex
import threading
import warnings

import torch

import foregrad
from foregrad.native import compiler, disk, remote, trouble

REAL_COMPILER = shlex.join(compiler.find_compiler())

# A process forked from this server has imported torch and done nothing else, so it is fresh and yet starts at once.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["foregrad", "torch._dynamo"])


class Workspace:
    """An empty cache, and a compiler that counts its runs. This process forgets what it knew about any other cache."""

    def __init__(self, root, monkeypatch):
        self.root = root
        self.kernels = root / "cache" / "kernels"
        self.compiler = root / "counting-cc"
        self.install_compiler()
        for name in ("FOREGRAD_CACHE_SIZE", "FOREGRAD_REDIS_URL", "FOREGRAD_REDIS_KEY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("FOREGRAD_CACHE_DIR", str(self.kernels.parent))
        monkeypatch.setenv("CC", shlex.quote(str(self.compiler)))
        monkeypatch.setattr(trouble, "_warned", threading.Lock())
        monkeypatch.setattr(remote, "_servers", {})
        monkeypatch.setattr(disk, "_patience", disk._patience)
        monkeypatch.setattr(compiler.builds, "_futures", {})
        monkeypatch.setattr(compiler, "_offers", {})

    def install_compiler(self, preamble=""):
        self.compiler.write_text(f'#!/bin/sh\necho >> "{self.root}/runs"\n{preamble}\nexec {REAL_COMPILER} "$@"\n')
        self.compiler.chmod(0o755)

    @property
    def runs(self):
        log = self.root / "runs"
        return len(log.read_text()) if log.exists() else 0

    def only(self, suffix):
        (path,) = self.kernels.glob(f"*{suffix}")
        return path


class Child:
    """Calls `function` in a fresh process that has this one's environment."""

    def __init__(self, function, *args):
        self._pipe, sender = _processes.Pipe(duplex=False)
        self.process = _processes.Process(target=_run, args=(sender, dict(os.environ), function, args), daemon=True)
        self.process.start()

    def exit_code(self):
        self.process.join(120)
        code = self.process.exitcode
        if code is None:
            self.process.kill()
        return code

    def warnings(self):
        """Waits for it to succeed."""
        assert self.exit_code() == 0
        return self._pipe.recv()


def _run(sender, environment, function, args):
    os.environ.clear()
    os.environ.update(environment)
    sender.send(warnings_of(function, *args))


def warnings_of(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("always", RuntimeWarning)
        function(*args)
    return [f"{warning.category.__name__}: {warning.message}" for warning in caught]


def train():
    """Checks a compiled forward and backward against eager."""

    def loss(x):
        return (x.sin() * 3).softmax(1).square().sum(1)

    x = torch.linspace(-2, 2, 24).reshape(3, 8).requires_grad_()
    results = [function(x) for function in (foregrad.aot_function(loss, options={"fallback": False}), loss)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), x) for result in results))


def libraries_in(folder):
    """Kernels that were built together have the same one."""
    return {path.read_bytes()[: -disk._CHECKSUM_BYTES] for path in folder.glob("*.so")}


def returning(number):
    return f"int answer(void) {{ return {number}; }}\n"


def answer(number):
    return compiler.build(returning(number)).result(timeout=60).answer()


def name(number):
    return f"{number:040x}.json"


if __name__ == "__main__":
    print(json.dumps(warnings_of(train)))
