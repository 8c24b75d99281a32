import gc
import os
import sys
import tempfile
from unittest import mock

import pytest
import torch
from on_device import OnDevice, Outcomes

os.environ["FOREGRAD_VERIFY"] = "1"
pytest.register_assert_rewrite("oracle")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], help="make the tests' tensors there: --device=cuda")
    parser.addoption("--outcomes", metavar="FILE", help="add a line of JSON to it as each test ends")


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only: it is about the CPU, and is deselected under --device=cuda")
    config.addinivalue_line("markers", "slow: it is for `make slow-test`, and `make test` leaves it out")
    config.addinivalue_line("markers", "long: it is one more case of a kind that CI tests, for `make long-test`")
    if device := config.getoption("--device"):
        config.pluginmanager.register(OnDevice(device))
    if (path := config.getoption("--outcomes")) and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Outcomes(path))
    # One empty kernel cache for the run, which its workers share. Set FOREGRAD_CACHE_DIR to keep one between runs.
    if "FOREGRAD_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="foregrad-tests-")
        os.environ["FOREGRAD_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)
    if not hasattr(config, "workerinput"):
        keys = tempfile.TemporaryDirectory(prefix="foregrad-tests-")
        os.environ["FOREGRAD_SIGNING_KEY_FILE"] = os.path.join(keys.name, "signing.key")
        config.add_cleanup(keys.cleanup)


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings would report leaks


def pytest_collection_modifyitems(config, items):
    if not (torch.cuda.is_available() or config.getoption("--device") == "cpu"):
        for item in items:
            if item.path.parent.name == "gpu":
                item.add_marker(pytest.mark.skip(reason="it needs a GPU"))


@pytest.fixture(autouse=True, scope="session")
def guards_in_both_forms():
    with mock.patch("foregrad.state.guard.CALLS_IN_PYTHON", 2):
        yield


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """Or each full collection would walk all that the libraries and the earlier tests hold."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_earlier_graph_breaks():
    """Or the backend would warn one test of what Dynamo skipped in another."""
    if utils := sys.modules.get("torch._dynamo.utils"):
        utils.counters["graph_break"].clear()
        utils.counters["unimplemented"].clear()
