"""Show how compile time and memory grow with the layers of a transformer, and with the time steps of a loop.

Each figure is from a new process, through `aot_module`, up to the end of the first step. The models are narrow, so the
step itself hardly counts. "Cold" has an empty cache but for the hand-written kernels, and "warm" is the next process.
Work that does not grow with the depth would hide faster growth, so "again" leaves it out: it compiles once more in the
cold process, with the kernels built, the shapes known and the cache of steps off. Times are CPU seconds, the C
compiler's included. Memory is the rise of the peak resident size. Linux only.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any
from unittest import mock

import torch
from machine import read_memory_mib, reset_peak_memory
from workloads import Built, Loss, Lstm, model_tokens

import foregrad
from foregrad.jit import variant
from foregrad.plans.program_cache import ProgramCache


def llama(layers: int) -> Built:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = LlamaConfig(num_hidden_layers=layers, num_key_value_heads=2, use_cache=False, **sizes)
    return Loss(LlamaForCausalLM(config), model_tokens), (torch.randint(99, (2, 16)),)


def lstm(steps: int) -> Built:
    return Lstm(32), (torch.randn(steps, 8, 32),)


MODELS = {"llama": (llama, 2, 24), "lstm": (lstm, 32, 320)}


def first_step(built: Built) -> tuple[float, float]:
    """Its seconds and MiB."""
    reset_peak_memory()
    (module, args), start, idle = built, sum(os.times()[:4]), read_memory_mib("VmRSS")
    foregrad.aot_module(module, options={"fallback": False})(*args).backward()
    return sum(os.times()[:4]) - start, read_memory_mib("VmHWM") - idle


def measure(model: str, depth: int, is_cold: bool) -> dict[str, float]:
    torch.set_num_threads(1)  # an idle thread would spin
    built = MODELS[model][0](depth)
    built[0](*built[1]).backward()  # what eager loads is not the compiler's
    torch.compile(lambda x: x.sin(), backend="eager")(torch.ones(2))  # nor is Dynamo
    if not is_cold:
        return {"warm, s": first_step(built)[0]}
    foregrad.aot_function(torch.mm)(torch.ones(20, 20), torch.ones(20, 20))
    heads = torch.ones(1, 1, 20, 16, requires_grad=True)
    foregrad.aot_function(lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x))(heads).sum().backward()
    traces, capture = list[float](), variant.capture

    def timed_capture(*args: Any) -> Any:
        start = time.process_time()
        captured = capture(*args)
        traces.append(time.process_time() - start)
        return captured

    with mock.patch.object(variant, "capture", timed_capture):
        seconds, mib = first_step(built)
    figures = {"cold, s": seconds, "less trace": seconds - sum(traces), "cold, MiB": mib}
    with mock.patch.object(ProgramCache, "get", return_value=None):
        return figures | {"again, s": first_step(built)[0]}


def in_new_processes(model: str, depth: int) -> dict[str, float]:
    figures = {}
    with tempfile.TemporaryDirectory() as cache:
        for is_cold in (True, False):
            command = [sys.executable, __file__, "--measure", json.dumps([model, depth, is_cold])]
            answer = subprocess.check_output(command, env=os.environ | {"FOREGRAD_CACHE_DIR": cache})
            figures |= json.loads(answer.splitlines()[-1])
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--rounds", type=int, default=1, help="interleaved; the figures are their medians")
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return print(json.dumps(measure(*arguments.measure)))
    for model in arguments.models:
        _, few, many = MODELS[model]
        rounds = [[in_new_processes(model, depth) for depth in (few, many)] for _ in range(arguments.rounds)]
        print(f"{model:12}{few:8}{many:8}   ratio")
        for name in rounds[0][0]:
            shallow, deep = (statistics.median(pair[at][name] for pair in rounds) for at in (0, 1))
            print(f"  {name:10}{shallow:8.2f}{deep:8.2f}{deep / shallow:8.2f}", flush=True)


if __name__ == "__main__":
    main()
