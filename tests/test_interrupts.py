"""A real Ctrl-C during a process's first call, when torch has yet to import Dynamo. Each case is a forked child."""

import os
import random
import signal
import subprocess
import sys
import time
import traceback

import pytest

pytestmark = [pytest.mark.cpu_only, pytest.mark.slow]
ROUNDS = 40 if os.environ.get("FOREGRAD_TEST_FULL") else 2


def first_step(arrange):
    """Gives the seconds that it took, unless it was interrupted."""
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0), nn.GELU()), torch.randn(3, 4)
    compiled, before, start = strict(model), (process_state(), sys.gettrace(), sys.getprofile()), time.monotonic()
    try:
        arrange()
        observe(compiled, x)
        signal.setitimer(signal.ITIMER_REAL, 0)
        return time.monotonic() - start
    except KeyboardInterrupt:
        pass
    assert (process_state(), sys.gettrace(), sys.getprofile()) == before
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with compiled_variants() as variants:
        compare(observe(model, x), observe(compiled, x))
        compare(x.sin(), strict(lambda x: x.sin(), "dynamo")(x))
    assert variants
    return None


def in_child(arrange):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writer, str(first_step(arrange)).encode())
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with open(reader) as file:
        return file.read()


def at_import(name):
    class Finder:
        def find_spec(self, wanted, *args):
            if wanted == name:
                sys.meta_path.remove(self)
                signal.raise_signal(signal.SIGINT)

    return lambda: sys.meta_path.insert(0, Finder())


def after(seconds):
    signal.signal(signal.SIGALRM, lambda *args: signal.raise_signal(signal.SIGINT))
    return lambda: signal.setitimer(signal.ITIMER_REAL, seconds)


def test_ctrl_c_in_the_first_call_of_a_process():
    result = subprocess.run([sys.executable, __file__], capture_output=True, text=True, timeout=60 * (ROUNDS + 5))
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    import torch
    from oracle import compare, compiled_variants, strict
    from test_manners import observe, process_state
    from torch import nn

    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert "torch._dynamo" not in sys.modules
    assert in_child(at_import("torch._dynamo.variables.builder")) == "None"
    seconds, generator = float(in_child(lambda: None)), random.Random(0)
    outcomes = [in_child(after(generator.uniform(0.001, seconds))) for _ in range(ROUNDS)]
    print(f"{outcomes.count('None')} of {ROUNDS} were interrupted, and {outcomes.count('')} did not recover.")
    assert all(outcomes)
