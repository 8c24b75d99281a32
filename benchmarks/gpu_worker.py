"""A process of turns.py: a workload in one precision, or the bandwidth cases. gpu_check.py has the method."""

import contextlib
import copy
import gc
import json
import statistics
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import bandwidth
import torch
import whole_step
from filelock import FileLock
from harness import GRAPHED
from more_workloads import MORE_WORKLOADS
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile
from worker import (
    Readings,
    Step,
    compile_step,
    count_steps_in_sample,
    describe_failure,
    leaves_of,
    measure_start,
    prepare_dynamo,
    seconds_per_step,
    synchronize,
    take_samples,
    unrelated_model,
)
from workloads import WORKLOADS, Built

AUTOCAST = {"float32": None, "bfloat16": torch.bfloat16}
SAMPLE_SECONDS = 0.1
WARM_UP_STEPS = 3  # a CUDA graph is recorded by then
PROFILED_STEPS = 2
FOLLOWED_STEPS, LOSS_BOUNDS = 8, {"float32": 1e-3, "bfloat16": 3e-2}  # of a whole step, whose losses must be eager's
SLACK, ROUNDING = 2, 1e-5  # we may be this many times further from float64 than eager is, and this much more


class Answer:
    """`rows` has the readings of each backend, or of each bandwidth case."""

    def __init__(self, path: Path) -> None:
        self.path, self.rows = path, dict[str, Readings]()

    def write(self, stage: str) -> None:
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps({"stage": stage, "rows": self.rows}))
        draft.replace(self.path)

    @contextlib.contextmanager
    def adding_to(self, row: str, doing: str) -> Iterator[Readings]:
        """An error becomes that row's failure."""
        readings = self.rows.setdefault(row, {})
        self.write(f"{doing} {row}")
        try:
            yield readings
        except Exception as error:
            print(f"While {doing} {row}:", traceback.format_exc(), file=sys.stderr, flush=True)
            readings.setdefault("failure", describe_failure(error)["failure"])

    def wait_for_turn(self) -> None:
        self.write("compiled")
        if not sys.stdin.readline():
            sys.exit("The check has ended.")


def build(workload: str, device: str, size: str, autocast: torch.dtype | None, dropout: bool = True) -> Built:
    torch.manual_seed(0)
    with torch.device(device):
        module, args = (WORKLOADS | MORE_WORKLOADS)[workload](dropout, size)
    return module, with_dtype(args, autocast or torch.float32)


def with_dtype(args: tuple[Tensor, ...], dtype: torch.dtype) -> tuple[Tensor, ...]:
    return tuple(x.detach().to(dtype).requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in args)


def release(built: Built) -> int:
    """Gives back the GPU's memory that is not needed between steps, and says how many bytes are."""
    for leaf in leaves_of(built):
        leaf.grad = None
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated()


def start_up(backend: str, device: str) -> float:
    start = time.perf_counter()
    with torch.device(device):
        built = unrelated_model()
    compile_step(built, backend)
    synchronize()
    return time.perf_counter() - start


def peak_bytes(built: Built, step: Step) -> int:
    for leaf in leaves_of(built):
        leaf.grad = None
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    seconds_per_step(step)
    return torch.cuda.max_memory_allocated() - before


def top_kernels(step: Step, device: str, count: int) -> Readings:
    activity, kind = (ProfilerActivity.CUDA, "device") if device == "cuda" else (ProfilerActivity.CPU, "cpu")
    with profile(activities=[activity]) as profiler:
        seconds_per_step(step, PROFILED_STEPS)
    kernels = [
        {
            "name": event.key[:160],
            "count": event.count / PROFILED_STEPS,
            "us": round(getattr(event, f"self_{kind}_time_total") / PROFILED_STEPS, 1),
        }
        for event in profiler.key_averages()
        if event.device_type.name == activity.name
    ]
    return {
        "kernel_count": sum(kernel["count"] for kernel in kernels),
        "kernel_ms": sum(kernel["us"] for kernel in kernels) / 1e3,
        "top_kernels": sorted(kernels, key=lambda kernel: -kernel["us"])[:count],
    }


def observe(built: Built, step: Step) -> dict[str, list[Tensor]]:
    loss = step().detach().clone()
    gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.clone() for leaf in leaves_of(built)]
    return {"loss": [loss], "gradients": gradients}


def check_agreement(built: Built, steps: dict[str, Step], autocast: torch.dtype | None, answer: Answer) -> None:
    """Rounding moves eager too, far in bfloat16 or past a ReLU. So both are measured against float64."""
    precise = copy.deepcopy(built[0]).double(), with_dtype(built[1], torch.float64)
    truth = observe(precise, compile_step(precise, "uncompiled"))

    def errors(step: Step) -> dict[str, float]:
        return {name: bandwidth.relative_error(truth[name], got) for name, got in observe(built, step).items()}

    eagers = errors(compile_step(built, "uncompiled", autocast))
    bound = SLACK * max(eagers.values()) + ROUNDING
    for backend, step in steps.items():
        with answer.adding_to(backend, "checking") as readings:
            ours = errors(step)
            readings["agreement"] = {"errors": ours, "eager_errors": eagers, "bound": bound}
            if not all(error <= bound for error in ours.values()):
                raise AssertionError(f"the errors against float64 are {ours}, and eager's are {eagers}")


def measure_workload(
    answer: Answer,
    *,
    workload: str,
    precision: str,
    backends: list[str],
    device: str,
    size: str,
    rounds: int,
    kernels: int,
    lock: str,
) -> None:
    autocast, steps, held = AUTOCAST[precision], dict[str, Step](), dict[str, int]()
    built = steady = build(workload, device, size, autocast)
    # The libraries load their kernels at no compiler's expense. Eager needs the most memory, so few do this at once.
    with FileLock(lock):
        compile_step(built, "uncompiled", autocast)
        release(built)
    prepare_dynamo(workload)
    for backend in backends:
        with answer.adding_to(backend, "compiling") as readings:
            is_cold = backend != "uncompiled" and not backend.endswith(GRAPHED)
            if is_cold:
                readings["start_up_s"] = start_up(backend, device)
            before = release(built)
            if is_cold:
                steps[backend], readings["cold"] = measure_start(built, backend, False, autocast)
                readings["cold_compile_s"] = readings["cold"]["compile_s"]
            elif backend != "uncompiled":
                steps[backend] = compile_step(built, backend, autocast)
            held[backend] = release(built) - before
    checked = {backend: step for backend, step in steps.items() if backend.startswith("foregrad")}
    if checked and any(isinstance(module, nn.Dropout) and module.p for module in built[0].modules()):
        steady, checked = build(workload, device, size, autocast, dropout=False), {}
        with answer.adding_to("foregrad", "compiling without dropout"):
            checked["foregrad"] = compile_step(steady, "foregrad", autocast)
            release(steady)
    answer.wait_for_turn()

    if "uncompiled" in backends:
        steps["uncompiled"] = compile_step(built, "uncompiled", autocast)
    for backend, step in steps.items():
        with answer.adding_to(backend, "warming up") as readings:
            seconds_per_step(step, WARM_UP_STEPS if backend.endswith(GRAPHED) else 1)
            readings |= {"steps_per_sample": count_steps_in_sample(step, SAMPLE_SECONDS), "samples_ms": []}
            if device == "cuda" and not backend.endswith(GRAPHED):  # a graph's pool hides from the allocator's count
                readings["peak_mib"] = (held[backend] + peak_bytes(built, step)) / 2**20
    steps = {backend: step for backend, step in steps.items() if "samples_ms" in answer.rows[backend]}
    time_steps(answer, steps, device, rounds, kernels)
    answer.write("checking")
    if checked:
        check_agreement(steady, checked, autocast, answer)


def measure_bandwidth(answer: Answer, *, backends: list[str], device: str, size: str, rounds: int) -> None:
    prepare_dynamo("bandwidth")
    compiled = {}
    for name, case in bandwidth.cases(size).items():
        for backend in backends:
            with answer.adding_to(f"{name}: {backend}", "compiling"):
                compiled[name, backend] = case, bandwidth.compile_case(case, backend, device)
        torch.cuda.empty_cache()
    answer.wait_for_turn()
    copy_speed = bandwidth.copy_bytes_per_second(device, size, rounds)
    answer.rows["copy: eager"] = {"gb_per_s": copy_speed / 1e9, "share_of_copy": 1.0}
    for (name, backend), (case, function) in compiled.items():
        with answer.adding_to(f"{name}: {backend}", "timing") as readings:
            readings |= bandwidth.measure(case, function, device, rounds, copy_speed)
            if not readings["error"] <= readings["bound"]:
                raise AssertionError(f"it differs from eager by {readings['error']:.2g}")


def measure_whole_step(
    answer: Answer,
    *,
    workload: str,
    precision: str,
    backends: list[str],
    device: str,
    size: str,
    rounds: int,
    kernels: int,
) -> None:
    autocast, steps, losses = AUTOCAST[precision], dict[str, Step](), dict[str, Tensor]()
    built = build(workload, device, size, autocast, dropout=False)
    prepare_dynamo(workload)
    for way in backends:
        with answer.adding_to(way, "compiling") as readings:
            start, step = time.perf_counter(), whole_step.make_step(built, way, autocast)
            losses[way] = torch.stack([step().clone() for _ in range(FOLLOWED_STEPS)])
            steps[way], readings["first_steps_s"] = step, time.perf_counter() - start
            if "uncompiled-fused" in losses and way.startswith("foregrad"):
                readings["error"] = error = bandwidth.relative_error([losses["uncompiled-fused"]], [losses[way]])
                if not error <= LOSS_BOUNDS[precision]:
                    raise AssertionError(f"its losses differ from eager's by {error:.2g}")
    answer.wait_for_turn()
    for way, step in steps.items():
        answer.rows[way] |= {"steps_per_sample": count_steps_in_sample(step, SAMPLE_SECONDS), "samples_ms": []}
    time_steps(answer, steps, device, rounds, kernels)


def time_steps(answer: Answer, steps: dict[str, Step], device: str, rounds: int, kernels: int) -> None:
    answer.write("timing")
    take_samples(steps, answer.rows, rounds)
    for backend in steps:
        answer.rows[backend]["step_ms"] = statistics.median(answer.rows[backend]["samples_ms"])
    for backend in steps if kernels else ():
        with answer.adding_to(backend, "profiling") as readings:
            readings |= top_kernels(steps[backend], device, kernels)


def serve(answer: Answer, job: str, **request: Any) -> None:
    {"workload": measure_workload, "whole": measure_whole_step, "bandwidth": measure_bandwidth}[job](answer, **request)
    answer.write("done")


if __name__ == "__main__":
    request, answer_file = sys.argv[1:]
    serve(Answer(Path(answer_file)), **json.loads(request))
