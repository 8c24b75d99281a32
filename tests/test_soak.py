"""Long use leaves nothing behind. Each case runs in a process of its own: this file, as a script."""

import ctypes
import gc
import json
import os
import re
import subprocess
import sys

import pytest
import torch

import foregrad

pytestmark = [pytest.mark.slow, pytest.mark.cpu_only]
STRICT = {"fallback": False}


class HeapInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "e", "f", "in_use", "free", "g")]


def usage():
    """Not the resident size, which the kernel moves by megabytes as it forms huge pages, nor the heap's gaps."""
    gc.collect()
    sys._clear_type_cache()  # it holds a varying number of the strings that attributes were looked up by
    objects = len(gc.get_objects())  # before the heap is read: this list moves its top by megabytes
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallinfo2.restype = HeapInfo
    heap = libc.mallinfo2()
    counts = {"heap": heap.in_use + heap.mapped, "blocks": sys.getallocatedblocks(), "objects": objects}
    with open("/proc/self/statm") as statm, open("/proc/self/maps") as maps:
        size, mappings = int(statm.read().split()[0]) * os.sysconf("SC_PAGESIZE"), len(maps.readlines())
    counts |= {name: len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task")}
    sys._debugmallocstats()  # to stderr
    return {"size": size - heap.free, "mappings": mappings, **counts}


def steps():
    from workloads import WORKLOADS

    model, args = WORKLOADS["mlp"]()
    compiled = torch.compile(model, backend="foregrad", options=STRICT)

    def step():
        model.zero_grad()
        compiled(*args).backward()

    return step, 100_000


def cycles():
    def cycle():
        model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh(), torch.nn.LayerNorm(256))
        foregrad.aot_module(model, options=STRICT)(torch.randn(64, 256)).sum().backward()

    return cycle, 500


@pytest.mark.parametrize("case", [steps, pytest.param(cycles, marks=pytest.mark.long)])
def test_nothing_grows(case):
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, __file__, case.__name__], env=settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    before, after = json.loads(result.stdout)
    growth = {name: after[name] - before[name] for name in before}
    # Python's arenas have gaps too, and come and go by the megabyte. What is in use there is counted in "blocks".
    first, last = (int(count) * int(size) for count, size in re.findall(r"(\d+) arenas \* (\d+) bytes", result.stderr))
    growth["size"] -= last - first
    assert growth["fd"] == growth["task"] == 0 and growth["mappings"] <= 8, growth
    assert growth["blocks"] < 250 and growth["objects"] < 25, growth  # far below one for each cycle
    assert growth["heap"] < 2**16 and growth["size"] < 2**20, growth


if __name__ == "__main__":
    action, count = globals()[sys.argv[1]]()
    readings = []
    for repeats in (count // 10, count):
        for _ in range(repeats):
            action()
        readings.append(usage())
    print(json.dumps(readings))
