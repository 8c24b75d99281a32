import json
import os
import statistics
import subprocess
import sys
import threading

import bench
import gpu_check
import harness
import pytest
import report
import suites
import torch
import turns
from harness import Harness, Result
from rich.console import Console


@pytest.mark.slow
@pytest.mark.long
def test_mlp_is_measured_in_every_way(tmp_path, capsys):
    output, stale = tmp_path / "bench.json", tmp_path / "mlp" / "foregrad" / "stale"
    stale.parent.mkdir(parents=True)
    stale.touch()
    selection = ["--workloads", "mlp", "--backends", "eager", "foregrad", "--rounds", "3"]
    selection += ["--ways", "uncompiled", "foregrad"]
    status = bench.main([*selection, "--cache-dir", str(tmp_path), "--json", str(output)])

    document = json.loads(output.read_text())
    eager, ours = (document["workloads"]["mlp"][backend] for backend in ("eager", "foregrad"))
    assert (eager["failure"], ours["failure"], status) == (None, None, 0)
    for result in (eager, ours):
        samples = result["readings"]["step"]["samples_ms"]
        assert len(samples) == 3
        assert result["step_ms"] == statistics.median(samples) > 0
        assert sys.platform != "linux" or result["peak_mib"] > 0
    for start in ("cold", "warm"):
        readings = ours["readings"][start]
        assert readings["graphs"] == 1
        assert 0 < readings["backend_call_s"] <= ours[f"{start}_compile_s"]
        assert ours[f"{start}_compile_s"] <= readings["first_step_s"] - readings["dynamo_s"]
    assert not stale.exists(), "a cold start begins with an empty cache"
    assert any(stale.parent.iterdir()), "and fills it for the warm one"

    (mean,) = (mean for mean in document["geometric_means"] if mean["figure"] == "step_ms")
    assert mean["ratio"] == pytest.approx(eager["step_ms"] / ours["step_ms"])
    assert [bool(result["step_ms"]) for result in document["whole"]["mlp"].values()] == [True, True]
    assert document["machine"]["torch"] == torch.__version__
    assert report.format_figure(ours["step_ms"]) in capsys.readouterr().out


def test_a_backend_that_crashes_does_not_take_the_others_with_it(tmp_path, monkeypatch):
    worker = tmp_path / "worker.py"
    worker.write_text(
        "import json, os, pathlib, signal, sys\n"
        "backends = json.loads(sys.argv[1])['backends']\n"
        "if 'foregrad' in backends:\n"
        "    os.kill(os.getpid(), signal.SIGKILL)\n"
        "pathlib.Path(sys.argv[2]).write_text(json.dumps({name: {'samples_ms': [9, 1, 2]} for name in backends}))\n"
    )
    monkeypatch.setattr(harness, "WORKER", worker)
    results = Harness("mlp", ["eager", "foregrad"], tmp_path, announce=print).measure(["step"], rounds=3)
    assert (results["eager"].step_ms, results["eager"].failure) == (2, None)
    assert "Killed" in results["foregrad"].failure


def test_means_leave_out_pinn_and_failures_and_say_so():
    results = {
        "mlp": {"eager": Result(step_ms=2), "foregrad": Result(step_ms=1)},
        "lstm": {"eager": Result(step_ms=16), "foregrad": Result(step_ms=2)},
        "pinn": {"eager": Result(step_ms=100), "foregrad": Result(step_ms=1)},
        "bert": {"eager": Result(step_ms=5), "foregrad": Result(failure="Unsupported: [some] reason")},
    }
    (mean,) = report.geometric_means(results)
    assert (mean.ratio, mean.workloads) == (pytest.approx(4), ["mlp", "lstm"])

    console = Console(record=True, width=100)
    report.show(console, results, {}, bench.describe_machine())
    shown = console.export_text()
    assert "(2/7) 4.00" in shown
    assert "foregrad failed on bert: Unsupported: [some] reason" in shown


@pytest.mark.long
def test_the_gpu_check_runs_each_part_on_the_cpu(tmp_path, capsys):
    selection = ["--workloads", "mlp", "--precisions", "bfloat16", "--backends", "uncompiled", "foregrad"]
    selection += ["--tests", "tests/test_numerics.py", "-k", "signed_zeros or samples[gather-float32]", "--jobs=1"]
    output = tmp_path / "check.json"
    status = gpu_check.main([*selection, "--device", "cpu", "--rounds", "2", "--kernels", "3", "--json", str(output)])

    document = json.loads(output.read_text())
    assert (status, document["finished"], capsys.readouterr().out.splitlines()[-1]) == (0, True, "All passed")
    assert [document[part]["passed"] for part in ("exactness", "opinfo")] == [1, 1]
    rows = document["bench"]["mlp bfloat16"]
    assert [*rows] == ["uncompiled", "foregrad", "foregrad-reduce-overhead"]
    for row in rows.values():
        assert row["step_ms"] == statistics.median(row["samples_ms"]) > 0 and len(row["top_kernels"]) == 3
    ours = rows["foregrad"]
    assert ours["cold_compile_s"] > 0 and ours["start_up_s"] > 0
    assert 1e-4 < ours["agreement"]["errors"]["gradients"] <= ours["agreement"]["bound"] < 0.1
    assert document["bandwidth"]["full sum: foregrad"]["least_bytes"] == 4 * 2**18 + 4
    assert all(row["share_of_copy"] > 0 for row in document["bandwidth"].values())


def test_the_gpu_check_fails_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu_check.main([]) == 1
    assert "sees no GPU" in capsys.readouterr().err


def test_the_gpu_check_reports_when_its_time_is_up(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check.Check, "run_tests", lambda self: threading.Event().wait(60))
    assert gpu_check.main(["--device=cpu", "--limit=1", f"--json={tmp_path / 'check.json'}"]) == 1
    document = json.loads((tmp_path / "check.json").read_text())
    assert (document["finished"], document["problems"]) == (False, {"the check": "it ran out of time"})


def test_turns_wait_for_all_compiles_and_outlive_a_crash_and_a_hang(tmp_path, monkeypatch, capsys):
    (worker := tmp_path / "worker.py").write_text(
        "import json, pathlib, sys, time\n"
        "name, path, row = json.loads(sys.argv[1])['workload'], pathlib.Path(sys.argv[2]), {}\n"
        "def write(stage):\n"
        "    row[stage] = time.time()\n"
        "    path.with_suffix('').write_text(json.dumps({'stage': stage, 'rows': {'foregrad': row}}))\n"
        "    path.with_suffix('').replace(path)\n"
        "name == 'lstm' and sys.exit('no memory')\n"
        "time.sleep({'bert': 0.5, 'gpt2': 60}.get(name, 0))\n"
        "write('compiled'), input(), write('timing'), time.sleep(0.2), write('done')\n"
    )
    monkeypatch.setattr(turns, "WORKER", worker)
    selection = ["--parts", "bench", "--workloads", "mlp", "lstm", "bert", "gpt2", "--precisions", "float32"]
    output = tmp_path / "check.json"
    status = gpu_check.main([*selection, "--device=cpu", "--jobs=4", "--compile-limit=4", f"--json={output}"])

    document = json.loads(output.read_text())
    first, second = (document["bench"][f"{name} float32"]["foregrad"] for name in ("mlp", "bert"))
    assert second["compiled"] < first["timing"] < first["done"] < second["timing"]
    shown = capsys.readouterr().out
    assert status == 1 and "status 1: no memory" in shown and "gpt2 float32: starting: it ran out of time" in shown


@pytest.mark.slow
def test_a_test_that_ruins_the_gpu_context_costs_only_its_worker(tmp_path):
    (tmp_path / "conftest.py").write_text((suites.ROOT / "tests" / "conftest.py").read_text())
    (tmp_path / "test_fault.py").write_text(
        "import pytest, torch\n"
        "def fail():\n"
        "    raise RuntimeError('device-side assert triggered')\n"
        "@pytest.mark.parametrize('position', range(4))\n"
        "def test_it(position):\n"
        "    if position == 1:\n"
        "        torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, fail\n"
    )
    command = suites.command_for(["test_fault.py"], "cpu", 1, path := tmp_path / "outcomes", None)
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(suites.ROOT / "tests")})
    summary = suites.summarise(suites.read_outcomes(path), "exactness")
    assert summary["passed"] == 3
    assert summary["failures"] == {"test_fault.py::test_it[1]": "RuntimeError: device-side assert triggered"}
