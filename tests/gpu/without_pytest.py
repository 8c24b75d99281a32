"""What `make gpu-check` tests where pytest is not installed: each shape of kernel, and each kind of replay.

python without_pytest.py DEVICE OUTCOMES [PART_OF_A_NAME]
"""

import functools
import json
import sys
import traceback
import warnings
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

import replay_cases
from kernel_cases import CASES, EVERY_PRIMITIVE, check_against_eager
from oracle import compare, strict


def kernel(name, device, **options):
    function, *makers = CASES[name]
    check_against_eager(function, [make(device) for make in makers], strict(function, **options))


def primitive(name, device, **options):
    function, *makers = EVERY_PRIMITIVE[name]
    inputs = [make(device) for make in makers]
    compare(function(*inputs), strict(function, **options)(*inputs))


def checks(device):
    for backend in ("cuda", "triton"):
        for check, names in (kernel, CASES), (primitive, EVERY_PRIMITIVE):
            for name in names:
                yield f"{check.__name__}[{name}-{backend}]", functools.partial(check, name, device, gpu_backend=backend)
    for name in CASES:
        yield f"kernel[{name}-dynamic]", functools.partial(kernel, name, device, dynamic=True)
    scenarios = {case.__name__: case for case in replay_cases.CASES} | replay_cases.WHOLE_STEPS
    for name, scenario in scenarios.items() if device == "cuda" else ():
        yield f"replay[{name}]", functools.partial(replay_cases.run, scenario, device)


def main(device, path, keyword=""):
    warnings.filterwarnings("error", ".* on ATen from now on")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    for name, check in (pair for pair in checks(device) if keyword in pair[0]):
        line = {"test": name, "outcome": "passed", "message": "", "traceback": ""}
        try:
            torch.manual_seed(0)
            check()
        except Exception as error:
            line |= {"outcome": "failed", "message": repr(error), "traceback": traceback.format_exc()}
        with open(path, "a") as file:
            print(json.dumps(line), file=file)
        yield line["outcome"] == "failed"


if __name__ == "__main__":
    sys.exit(max([False, *main(*sys.argv[1:])]))
