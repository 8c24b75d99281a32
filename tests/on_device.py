"""The pytest plugins behind --device and --outcomes, with which `make gpu-check` runs the scenarios on a GPU."""

import faulthandler
import json
import os
import sys

import pytest
import torch

SECONDS_PER_TEST = 120  # a kernel that hangs can be stopped only with its process


class OnDevice:
    def __init__(self, device):
        self.device, self.stderr = device, os.dup(sys.__stderr__.fileno())
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.deterministic = True

    def pytest_collection_modifyitems(self, config, items):
        if self.device != "cpu":
            config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("cpu_only")])
            items[:] = [item for item in items if not item.get_closest_marker("cpu_only")]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        names_its_devices = item.path.parent.name == "gpu"
        torch.set_default_device(None if names_its_devices else self.device)
        faulthandler.dump_traceback_later(SECONDS_PER_TEST, exit=True, file=self.stderr)
        try:
            result = yield
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # so that a kernel's fault fails the test that launched it
            return result
        finally:
            faulthandler.cancel_dump_traceback_later()
            torch.set_default_device(None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        result = yield
        if not _gpu_is_usable():
            if hasattr(item.config, "workerinput"):
                os._exit(1)  # xdist gives the remaining tests to a new worker
            item.session.shouldfail = f"{item.nodeid} left CUDA unusable"
        return result


def _gpu_is_usable():
    """After a fault in a kernel, every later CUDA call of the process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # the workers share the GPU's memory
    except RuntimeError:
        return False
    return True


class Outcomes:
    """Writes as it goes, so that a run that is killed keeps what it found."""

    def __init__(self, path):
        self.path = path

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._write(report)

    def pytest_collectreport(self, report):
        if not report.passed:
            self._write(report)

    def _write(self, report):
        crash = getattr(report.longrepr, "reprcrash", None)
        line = {
            "test": report.nodeid,
            "outcome": report.outcome,
            "seconds": round(getattr(report, "duration", 0), 2),
            "message": crash.message if crash else report.longreprtext.strip().rpartition("\n")[2],
            "traceback": report.longreprtext,
        }
        with open(self.path, "a") as file:
            print(json.dumps(line), file=file)
