"""Takes each workload through a step on a GPU that computes nothing, at a GPU's sizes, with and without autocast.

It needs a CUDA 13 build of torch. It fails if a workload falls back, if a kernel does not build for each architecture,
or if a whole step is not replayed. The arguments name workloads or "attention", if not all are wanted.
"""

import itertools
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
import torch
import whole_step
import worker
from cuda.bindings import nvrtc as bindings
from more_workloads import MORE_WORKLOADS, windowed
from oracle import compiled_graphs, uncached
from replay_cases import counting
from test_computed_masks import assert_no_mask
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from triton import knobs
from triton.backends.compiler import GPUTarget
from workloads import WORKLOADS

import foregrad
from foregrad.backends.cuda.launcher import Launcher
from foregrad.backends.gpu.first_call_check import FirstCallCheck
from foregrad.backends.triton import compiler
from foregrad.backends.triton import launcher as triton_launcher
from foregrad.capture import attention_masks
from foregrad.native.cuda import nvrtc

ARCHITECTURES = 80, 90, 100
WHOLE_STEPS = "mlp", "llama"
MAX_SHARED_BYTES = 99 << 10  # of a block, on the smallest GPUs with those architectures
_resources, _compiled = {}, compiler.compiled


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


def report_step(label, step, launched):
    launched.clear()
    step()
    report(label, launched, resources)


def report(label, launched, resources):
    with ThreadPoolExecutor(1 if resources is triton_resources else None) as pool:  # Triton parses on one thread
        usage = [[*pool.map(lambda kernel, at=at: resources(*kernel, at), {*launched})] for at in ARCHITECTURES]
    registers, spills = (" / ".join(str(max(kernel[at] for kernel in kernels)) for kernels in usage) for at in (0, 1))
    print(f"{label:30}{len(launched):9}{len({*launched}):9}{registers:>18}{spills:>18}", flush=True)


def triton_resources(source, name, warps, architecture):
    kernel = _compiled(source, name, warps, GPUTarget("cuda", architecture, 32), False)
    assert "survey" in name or "mma" in kernel.asm["ptx"]
    assert kernel.metadata.shared <= MAX_SHARED_BYTES, kernel.metadata.shared
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return [int(re.search(rf"{word}:(\d+)", usage)[1]) for word in ("REG", "STACK")]


def flex():
    def attend(query, key, value):
        return flex_attention(query, key, value, lambda score, b, h, q, k: (score / 30).tanh() * 30, blocks).sum()

    with torch.device("cpu"):
        blocks = create_block_mask(lambda b, h, q, k: (k <= q) & (q - k < 256), None, None, 2048, 2048, "cpu")
    blocks = blocks.to("cuda")
    return attend, [torch.empty(2, 8, 2048, 128, requires_grad=True) for _ in range(3)]


def report_attention():
    """It must be ours, be replayed, and store no scores."""
    launched, target = [], GPUTarget("cuda", 90, 32)
    with (
        mock.patch.multiple(compiler, target_of=lambda _: target, compiled=lambda *arguments: arguments[:3]),
        mock.patch.object(attention_masks, "_is_causal", return_value=None),  # this GPU cannot tell
        mock.patch.object(triton_launcher.Queue, "launch", lambda _, kernel, *rest: launched.append(kernel)),
    ):
        for build, (precision, dtype) in itertools.product((windowed, flex), gpu_worker.AUTOCAST.items()):
            with torch.device("cuda"):
                function, args = build()
            compiled = foregrad.compile(function, fullgraph=True, mode="reduce-overhead")

            def step(compiled=compiled, args=args, dtype=dtype):
                with torch.autocast("cuda", dtype, dtype is not None):
                    compiled(*args).backward()

            launched.clear()
            with compiled_graphs() as graphs:
                step()
            assert_no_mask(graphs, 4096 * 4096)
            report(f"{build.__name__} {precision}, attention", launched, triton_resources)
            for _ in range(8):  # in which it learns that the casts of autocast do not stay
                step()
            with counting() as counts:
                step()
            assert counts.replays == 2, counts


def main(workloads):
    launched, launch, _library = [], Launcher.launch, idle_gpu.without_cudnn()

    def launching(kernel, *arguments):
        launched.append((kernel.source,))
        launch(kernel, *arguments)

    names = " / ".join(f"sm_{number}" for number in ARCHITECTURES)
    print(f"Our own launches in a step, and the most registers and spilt bytes of any thread, for {names}.")
    print(f"{'':30}{'launches':>9}{'kernels':>9}{'registers':>18}{'spills':>18}")
    with mock.patch.object(Launcher, "launch", launching), mock.patch.object(FirstCallCheck, "start", lambda _: None):
        if "attention" in workloads:
            report_attention()
        names = [name for name in workloads if name != "attention"]
        for name, (precision, autocast) in itertools.product(names, gpu_worker.AUTOCAST.items()):
            torch.backends.cudnn.enabled = name != "gru"  # which cuDNN would run, and not our loop
            built = gpu_worker.build(name, "cuda", "gpu", autocast)
            worker.prepare_dynamo(name)
            backend = "foregrad" if name in WORKLOADS else "foregrad.compile"
            report_step(f"{name} {precision}", worker.compile_step(built, backend, autocast), launched)
            gpu_worker.release(built)
            if name in WHOLE_STEPS:
                step = whole_step.make_step(built, "foregrad-reduce-overhead", autocast)
                step()
                report_step(f"{name} {precision}, whole step", step, launched)
                for _ in range(3):  # torch 2.11 puts a capture off while another thread is busy
                    step()
                with counting() as counts:
                    step()
                assert counts.is_settled and counts.replays == 1, counts


if __name__ == "__main__" and "libcuda" in os.environ.get("LD_PRELOAD", ""):
    with uncached():
        main(sys.argv[1:] or [*WORKLOADS, *MORE_WORKLOADS, "attention"])
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"LD_PRELOAD": str(idle_gpu.build(Path(folder))), "FOREGRAD_CACHE_DIR": folder}
        sys.exit(subprocess.run([sys.executable, *sys.argv], env=environment).returncode)
