import json
import statistics
import sys

import bench
import harness
import pytest
import report
import torch
from harness import Harness, Result
from rich.console import Console


def test_mlp_is_measured_in_every_way(tmp_path, capsys):
    output, stale = tmp_path / "bench.json", tmp_path / "mlp" / "foregrad" / "stale"
    stale.parent.mkdir(parents=True)
    stale.touch()
    selection = ["--workloads", "mlp", "--backends", "eager", "foregrad", "--rounds", "3"]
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
    report.show(console, results, bench.describe_machine())
    shown = console.export_text()
    assert "(2/7) 4.00" in shown
    assert "foregrad failed on bert: Unsupported: [some] reason" in shown
