"""Takes each workload through a step on a GPU that computes nothing, at a GPU's sizes, with and without autocast.

It needs a CUDA 13 build of torch. It fails if a workload falls back, if a kernel does not build for each architecture,
or if a whole step is not replayed. The arguments name workloads, if not all are wanted.
"""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import idle_gpu

sys.path += [str(Path(__file__).parents[2] / name) for name in ("benchmarks", "tests")]

import gpu_worker
import whole_step
import worker
from cuda.bindings import nvrtc as bindings
from oracle import uncached
from replay_cases import counting
from workloads import WORKLOADS

from foregrad.backends.cuda.launcher import Launcher
from foregrad.backends.gpu.first_call_check import FirstCallCheck
from foregrad.native.cuda import nvrtc

ARCHITECTURES = 80, 90, 100
WHOLE_STEPS = "mlp", "llama"
_resources = {}


def resources(source, architecture):
    """A thread's registers, and the bytes that it spills."""
    if (source, architecture) not in _resources:
        names, texts = ([part.encode() for part in parts] for parts in zip(*nvrtc.prelude().items(), strict=True))
        _, program = bindings.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names)
        options = ["--std=c++17", *nvrtc.KERNEL_OPTIONS, f"-arch=sm_{architecture}", "--no-cache", "-Xptxas=-v"]
        (status,) = bindings.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        bindings.nvrtcGetProgramLog(program, log := bytearray(bindings.nvrtcGetProgramLogSize(program)[1]))
        bindings.nvrtcDestroyProgram(program)
        assert not status, log.decode()
        _resources[source, architecture] = [
            int(re.search(rb"(\d+) " + w, log)[1]) for w in (b"registers", b"bytes spill")
        ]
    return _resources[source, architecture]


def report(label, step, launched):
    launched.clear()
    step()
    with ThreadPoolExecutor() as pool:
        usage = [[*pool.map(resources, {*launched}, [number] * len(launched))] for number in ARCHITECTURES]
    registers, spills = (" / ".join(str(max(kernel[at] for kernel in kernels)) for kernels in usage) for at in (0, 1))
    print(f"{label:30}{len(launched):9}{len({*launched}):9}{registers:>18}{spills:>18}", flush=True)


def main(workloads):
    launched, launch, _library = [], Launcher.launch, idle_gpu.without_cudnn()

    def launching(kernel, *arguments):
        launched.append(kernel.source)
        launch(kernel, *arguments)

    names = " / ".join(f"sm_{number}" for number in ARCHITECTURES)
    print(f"Our own launches in a step, and the most registers and spilt bytes of any thread, for {names}.")
    print(f"{'':30}{'launches':>9}{'kernels':>9}{'registers':>18}{'spills':>18}")
    with mock.patch.object(Launcher, "launch", launching), mock.patch.object(FirstCallCheck, "start", lambda _: None):
        for name, (precision, autocast) in ((name, pair) for name in workloads for pair in gpu_worker.AUTOCAST.items()):
            built = gpu_worker.build(name, "cuda", "gpu", autocast)
            worker.prepare_dynamo(name)
            report(f"{name} {precision}", worker.compile_step(built, "foregrad", autocast), launched)
            gpu_worker.release(built)
            if name in WHOLE_STEPS:
                step = whole_step.make_step(built, "foregrad-reduce-overhead", autocast)
                step()
                report(f"{name} {precision}, whole step", step, launched)
                for _ in range(3):  # torch 2.11 puts a capture off while another thread is busy
                    step()
                with counting() as counts:
                    step()
                assert counts.is_settled and counts.replays == 1, counts


if __name__ == "__main__" and "libcuda" in os.environ.get("LD_PRELOAD", ""):
    with uncached():
        main(sys.argv[1:] or WORKLOADS)
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"LD_PRELOAD": str(idle_gpu.build(Path(folder))), "FOREGRAD_CACHE_DIR": folder}
        sys.exit(subprocess.run([sys.executable, *sys.argv], env=environment).returncode)
