"""fg_parallel, on torch's OpenMP runtime."""

import ctypes

import pytest
import torch
from native_kernels import Kernels, layouts

from foregrad.native import threads

SOURCE = """
static void report(void *seen, int thread, int threads) { ((i64 *)seen)[thread] += threads; }
void run(void **p, i64 threads) { fg_parallel(*(const fg_runtime **)p[1], threads, report, p[0]); }
"""


def team_sizes(asked, runtime):
    """What each thread that ran was told."""
    seen = torch.zeros(8, dtype=torch.int64)
    Kernels(layouts()[0], SOURCE).call("run", [seen, torch.tensor(runtime)], asked)
    return seen[seen != 0].tolist()


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="this torch has no OpenMP")
@pytest.mark.parametrize(("asked", "team"), [(0, 1), (1, 1), (2, 2), (3, 3), (8, 3)])
def test_each_thread_runs_once_and_knows_the_real_team(three_threads, asked, team):
    assert team_sizes(asked, threads.runtime_address()) == [team] * team


def test_without_openmp_the_task_runs_serially():
    nulls = (ctypes.c_void_p * 3)()
    assert team_sizes(4, ctypes.addressof(nulls)) == [1]
