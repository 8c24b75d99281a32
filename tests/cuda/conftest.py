import os
import tempfile
from pathlib import Path

import pytest
from emulation import TALLY, emulated


def pytest_addoption(parser):
    parser.addoption("--cuda-report", action="store_true", help="count the CUDA kernels, and fail if a test is skipped")


def pytest_configure(config):
    if config.getoption("cuda_report", False) and TALLY not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="foregrad-tally-")
        os.environ[TALLY] = folder.name
        config.add_cleanup(folder.cleanup)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("cuda_report", False):
        report.outcome, report.longrepr = "failed", f"No CUDA test may be skipped: {report.longrepr}"
    return report


def pytest_unconfigure(config):
    if config.getoption("cuda_report", False) and not hasattr(config, "workerinput"):
        compiled, ran = (len([*Path(os.environ[TALLY]).glob(f"*.{event}")]) for event in ("compiled", "ran"))
        print(
            f"Compiled {compiled} distinct kernels for sm_80, sm_90 and sm_100, and ran {ran} of them under emulation."
        )


@pytest.fixture
def launched():
    """Turns the emulation on."""
    with emulated() as sources:
        yield sources
