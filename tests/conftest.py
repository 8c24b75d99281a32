import os
import tempfile

import pytest
import torch

os.environ["FOREGRAD_VERIFY"] = "1"
pytest.register_assert_rewrite("oracle")


def pytest_configure(config):
    """One empty kernel cache for the run, which its workers share. Set FOREGRAD_CACHE_DIR to keep one between runs."""
    if "FOREGRAD_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="foregrad-tests-")
        os.environ["FOREGRAD_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
