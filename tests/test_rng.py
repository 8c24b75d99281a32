"""Dropout masks that are drawn in C are eager's, and so is the generator's state afterwards."""

import ctypes
import itertools
import struct
import threading
from concurrent.futures import Future
from unittest import mock

import pytest
import torch
from oracle import check_scenario, leaf

from foregrad.backends.cpu import masks
from foregrad.errors import CompilerMissing, Unsupported
from foregrad.torch_compat import generators

pytestmark = pytest.mark.cpu_only
SIZE = masks.MIN_ELEMENTS
ATEN = torch.ops.aten.bernoulli_.float


@pytest.fixture(autouse=True)
def built():
    masks.start_build().result()
    drawn = blank(64).bernoulli_(0.5, generator=torch.Generator().manual_seed(0))
    if not drawn.equal(torch.rand(64, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) < 0.5):
        pytest.skip("this build of torch draws masks with MKL")


def blank(*shape):
    return torch.zeros(shape, dtype=torch.bool)


def runs_natively(mask, p):
    """Checks one draw against ATen's."""
    start, in_aten = torch.get_rng_state(), mock.Mock(wraps=ATEN)
    want = ATEN(torch.empty_strided(mask.shape, mask.stride(), dtype=mask.dtype), p)
    end = torch.get_rng_state()
    torch.set_rng_state(start)
    assert masks.accelerated(in_aten)(mask, p) is mask
    assert mask.equal(want) and torch.get_rng_state().equal(end)
    return not in_aten.called


@pytest.mark.parametrize("p", [0, 1, 0.5, 0.9, 1e-3, 1e-300, 1 - 2**-53])
def test_probabilities(p):
    assert runs_natively(blank(3 * SIZE + 5), p)


@pytest.mark.parametrize("used", [0, 1, 2, 31, 622, 623, 624, 625])
def test_positions_in_a_block(used):
    for extra in (-1, 0, 1, 17):
        torch.manual_seed(used)
        torch.rand(used)
        memory = blank(30 * 312 + extra + 128)
        assert runs_natively(memory[64:-64], 0.7)
        assert not (memory[:64].any() or memory[-64:].any())


def test_every_bit_counts():
    first = torch.rand(1, dtype=torch.float64).item()
    for p in (first, first + 2**-53):
        torch.manual_seed(0)
        assert runs_natively(mask := blank(SIZE), p)
        assert mask[0] == (p > first)


def test_keeps_a_pending_normal_number():
    torch.randn(1), torch.randn(1, dtype=torch.float64)
    assert runs_natively(blank(SIZE), 0.5)


def test_any_order_of_dimensions():
    for order in itertools.permutations(range(4)):
        assert runs_natively(blank(7, 1, 33, 40).permute(order), 0.5)


def test_the_rest_is_left_to_aten():
    for mask in (blank(SIZE - 1), blank(SIZE, 3)[:, :2], torch.zeros(SIZE)):
        assert not runs_natively(mask, 0.5)
    for p in (-0.1, 1.1, float("nan")):
        with pytest.raises(RuntimeError, match="expects p"):
            masks.accelerated(ATEN)(blank(SIZE), p)
    got = masks.accelerated(ATEN)(blank(SIZE), 0.5, generator=torch.Generator().manual_seed(5))
    assert got.equal(blank(SIZE).bernoulli_(0.5, generator=torch.Generator().manual_seed(5)))


def test_a_state_made_by_hand():
    state = torch.get_rng_state()
    struct.pack_into("iiQ", state.numpy(), 8, 100, 1, 7)
    torch.set_rng_state(state)
    assert not runs_natively(blank(SIZE), 0.5)


def test_without_a_library():
    pending, failed = Future(), Future()
    failed.set_exception(Unsupported())
    for outcome in (pending, failed, CompilerMissing()):
        with mock.patch.object(masks, "build", side_effect=[outcome]):
            assert not runs_natively(blank(SIZE), 0.5)


def test_a_torch_that_draws_differently():
    library = Future()
    library.set_result(masks.start_build().result())
    other = mock.patch.object(torch.Tensor, "bernoulli_", lambda self, p, generator: ATEN(self, p))
    with mock.patch.object(masks, "build", return_value=library):
        with other:
            assert masks._checked_kernel(library) is None
        assert not runs_natively(blank(SIZE), 0.5)


def test_a_busy_thread_is_no_obstacle():
    done = threading.Event()
    (thread := threading.Thread(target=lambda: any(iter(done.is_set, True)))).start()
    try:
        assert runs_natively(blank(SIZE), 0.5)
    finally:
        done.set()
        thread.join()


def test_the_lock_is_the_one_that_aten_takes():
    generator, libc = torch.Generator(), ctypes.CDLL(None)
    lock = ctypes.c_void_p(generators.address_of(generator) + generators.LOCK_OFFSET)
    thread = threading.Thread(target=lambda: torch.rand(1, generator=generator))
    assert libc.pthread_mutex_trylock(lock) == 0
    thread.start()
    thread.join(0.2)
    was_blocked = thread.is_alive()
    libc.pthread_mutex_unlock(lock)
    thread.join()
    assert was_blocked


def test_threads_that_draw_share_one_stream():
    count, drawn = 200, []
    want = sorted(ATEN(blank(SIZE), 0.5).numpy().tobytes() for _ in range(3 * count))
    end = torch.get_rng_state()
    torch.manual_seed(0)

    def work(draw):
        for _ in range(count):
            drawn.append(draw(blank(SIZE), 0.5).numpy().tobytes())
            threading.Event().wait(1e-5)

    threads = [threading.Thread(target=work, args=[draw]) for draw in (ATEN, *[masks.accelerated(ATEN)] * 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(drawn) == want and torch.get_rng_state().equal(end)


@pytest.mark.parametrize("entry", ["direct", "dynamo", "stored"])
def test_dropout(entry):
    def scenario(compile):
        step, x = compile(lambda x: torch.dropout(torch.dropout(x, 0.1, True).t(), 0.5, True)), leaf(70, 130)
        results = [step(x), step(x)]
        return results, torch.autograd.grad(results[1].sum(), x), torch.get_rng_state()

    outcomes, kernel = [], masks._checked_kernel(masks.start_build())
    with mock.patch.object(
        masks, "_checked_kernel", lambda _: lambda *args: outcomes.append(kernel(*args)) or outcomes[-1]
    ):
        check_scenario(scenario, entry)
    assert outcomes[-2:] == [True, True]


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_threads_share_one_mask(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for used, count in [(0, 312 * 2048), (1, 312 * 2048), (623, 600_001), (5, 70_000)]:
            torch.manual_seed(used)
            torch.rand(used)
            assert runs_natively(blank(count), 0.7)
    finally:
        torch.set_num_threads(before)
