"""Several processes on gloo over loopback."""

import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cache_workspace import libraries_in
from oracle import sampled

from foregrad.native.compiler import find_compiler

pytestmark = pytest.mark.slow


def run_on_two_ranks(job, **environment):
    return run_on_ranks(2, "distributed_worker.py", job, **environment)


def run_on_ranks(count, script, job, **environment):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launcher = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={count}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    result = subprocess.run(
        [sys.executable, *launcher, Path(__file__).with_name(script), job],
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)} | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def compilations(output):
    assert "matched eager's at every step" in output
    first, second = map(int, re.findall(r"compiled (\d+) variants", output))
    assert first == second
    return first


def test_ddp_compiles_each_bucket_for_the_first_length_and_once_more_for_all_others():
    # In torch 2.11, Dynamo fixes the length when it splits for DDP, even for a backend that does nothing.
    buckets, graphs = 4, 5 if torch.__version__ < "2.12" else 2
    assert compilations(run_on_two_ranks("ddp")) == graphs * buckets


def test_fsdp2_and_ranks_that_share_a_cache_build_each_kernel_once(tmp_path):
    counting = tmp_path / "counting-cc"
    counting.write_text(f'#!/bin/sh\necho >> "{tmp_path}/runs"\nexec {shlex.join(find_compiler())} "$@"\n')
    counting.chmod(0o755)
    output = run_on_two_ranks("fsdp2", CC=str(counting), FOREGRAD_CACHE_DIR=str(tmp_path / "cache"))
    assert compilations(output) == 2
    assert len((tmp_path / "runs").read_text()) == len(libraries_in(tmp_path / "cache" / "kernels")) > 0


@pytest.mark.long
def test_tensor_parallelism():
    assert compilations(run_on_two_ranks("tensor_parallel")) == 2


@pytest.mark.parametrize("job", sampled(["whole", "refused", "two_axes"], 1))
def test_fsdp2_in_one_trace(job):
    run_on_ranks(4 if job == "two_axes" else 2, "distributed_sharding.py", job)


def test_dtensors_and_collectives():
    run_on_two_ranks("scenarios")


@pytest.mark.long
def test_a_rank_that_dies_gives_the_other_an_error():
    run_on_two_ranks("death")


@pytest.mark.long
@pytest.mark.parametrize("count", [2, 4])
def test_each_kind_of_parallelism_follows_one_process(count, tmp_path):
    run_on_ranks(count, "distributed_training.py", tmp_path)
