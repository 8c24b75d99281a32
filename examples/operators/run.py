"""Builds my_add and my_relu from my_ops.c in each of the three ways, and checks them against torch's own.

python examples/operators/run.py [inline] [files] [wheel]
"""

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from foregrad import ops

SOURCE = Path(__file__).with_name("my_ops.c")


def inline():
    return ops.load_inline(SOURCE.read_text(), namespace="inline_ops")


def files():
    return ops.load(SOURCE, namespace="file_ops")


def wheel():
    """Builds and installs into a temporary folder, where you would run the same two commands with no --target."""
    with tempfile.TemporaryDirectory() as folder:
        command = Path(sys.executable).with_name("foregrad")
        subprocess.run([command, "ops", "build", SOURCE, "--namespace", "wheel_ops", "--out", folder], check=True)
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", folder]
        subprocess.run([*install, *Path(folder).glob("*.whl")], check=True)
        sys.path.append(folder)
        return importlib.import_module("wheel_ops")


def check(myops):
    for dtype in (torch.float32, torch.float64):
        x = torch.randn(300, 200, dtype=dtype).T.requires_grad_()
        bias = torch.randn(300, dtype=dtype, requires_grad=True)
        ours, theirs = myops.my_relu(myops.my_add(x, bias, alpha=2)), torch.relu(torch.add(x, bias, alpha=2))
        torch.testing.assert_close(ours, theirs, check_stride=True)
        tangent = torch.randn_like(theirs)
        torch.testing.assert_close(*(torch.autograd.grad(result, (x, bias), tangent) for result in (ours, theirs)))


if __name__ == "__main__":
    ways = {way.__name__: way for way in (inline, files, wheel)}
    for name in sys.argv[1:] or ways:
        check(ways[name]())
        print(f"{name}: my_add and my_relu match torch, forward and backward")
