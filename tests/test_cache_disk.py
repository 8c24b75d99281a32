"""The disk cache when things go wrong, its size limit, and `foregrad cache`."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
import warnings

import cache_workspace
import pytest
from cache_workspace import Child, Workspace, answer, libraries_in, name, train, warnings_of

from foregrad.api import cli
from foregrad.native import cache, disk

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's devices and namespaces")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    return Workspace(tmp_path, monkeypatch)


@pytest.mark.slow
def test_eight_processes_at_once_build_each_kernel_once(workspace):
    children = [Child(train_patiently) for _ in range(8)]
    assert [child.warnings() for child in children] == [[]] * 8
    assert workspace.runs == len(libraries_in(workspace.kernels)) > 0


def train_patiently():
    disk._patience = 60  # on a busy machine, a builder that is only slow must not be taken for a stopped one
    train()


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:99] + b"\xff" + data[100:]])
def test_damaged_entries_are_replaced(workspace, damage):
    assert Child(train).warnings() == []
    cold = workspace.runs
    for path in disk.files():
        path.write_bytes(damage(path.read_bytes()))
    assert Child(train).warnings() == Child(train).warnings() == []
    assert workspace.runs == 2 * cold > 0


def give_up_privileges():
    """Root ignores file modes only by its capabilities."""
    if os.geteuid() == 0:
        version_3_of_this_process, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(version_3_of_this_process, none) == 0


def train_without_privileges():
    give_up_privileges()
    train()


def test_a_read_only_cache_serves_what_it_has_and_warns_once_of_the_rest(workspace):
    Child(train).warnings()
    cold = workspace.runs
    workspace.kernels.chmod(0o500)
    assert Child(train_without_privileges).warnings() == []
    assert workspace.runs == cold
    workspace.install_compiler("# a newer release")
    (warning,) = Child(train_without_privileges).warnings()
    assert warning.startswith("RuntimeWarning") and "Permission denied" in warning
    assert workspace.runs == 2 * cold > 0


@linux_only
def test_a_write_that_finds_no_space_warns_once(workspace):
    workspace.kernels.mkdir(0o700, parents=True)
    (workspace.kernels / "foregrad.tally").symlink_to("/dev/full")
    (warning,) = Child(train).warnings()
    assert "No space left" in warning
    assert workspace.runs > 0


@linux_only
@pytest.mark.slow
def test_a_disk_that_fills_up_and_also_holds_the_temporary_folder(workspace):
    """The disk has room for a few bytes but for no binary. It is mounted where only the child sees it."""
    small = workspace.kernels.parent
    small.mkdir()
    mount = 'mount -t tmpfs -o size=12k none "$0" && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, small]
    if subprocess.run([*on_small_disk, "true"], capture_output=True).returncode:
        pytest.skip("this system allows no private mounts")
    command = [*on_small_disk, sys.executable, cache_workspace.__file__]
    output = subprocess.check_output(command, env={**os.environ, "TMPDIR": str(small)}, timeout=300)
    (warning,) = json.loads(output)
    assert "No space left" in warning
    assert workspace.runs > 0


def interrupt_writing(signal_number):
    """Sends itself the signal with half of a binary written and the kernel's lock held."""
    replace = os.replace

    def interrupted(draft, path):
        if str(path).endswith(".so"):
            os.truncate(draft, 1000)
            signal.raise_signal(signal_number)  # to this thread, which would run on for a moment if another took it
        replace(draft, path)

    os.replace = interrupted
    train()


def test_a_process_killed_while_writing_leaves_nothing_that_matters(workspace, monkeypatch):
    assert Child(interrupt_writing, signal.SIGKILL).exit_code() == -signal.SIGKILL
    drafts = list(workspace.kernels.glob("*.tmp"))
    assert drafts
    assert Child(train).warnings() == []

    monkeypatch.setenv("FOREGRAD_CACHE_SIZE", "1M")
    cache.put(name(1), bytes(200_000))
    assert all(draft.exists() for draft in drafts)  # their writer might still be at work
    for draft in drafts:
        os.utime(draft, (0, time.time() - 2 * disk.ABANDONED_AFTER))
    cache.put(name(2), bytes(200_000))
    assert not any(draft.exists() for draft in drafts)


@pytest.mark.slow
def test_a_stopped_process_that_holds_a_lock_is_not_waited_for(workspace):
    stopped = Child(interrupt_writing, signal.SIGSTOP)
    try:
        deadline = time.monotonic() + 120
        while not any(status.st_size == 1000 for status in disk.files().values()):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        assert list(workspace.kernels.glob("*.lock"))
        assert Child(train).warnings() == []
    finally:
        stopped.process.kill()


def test_warnings_as_errors_stop_nothing(workspace, caplog):
    workspace.kernels.parent.write_text("a file is in the way")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [answer(1), answer(2)] == [1, 2]
    assert [record.levelname for record in caplog.records].count("WARNING") == 1


def test_entries_come_back_as_they_were_put():
    assert cache.get(name(1)) is None
    for data in (b"", b"one", bytes(range(256))):
        cache.put(name(1), data)
        assert cache.get(name(1)) == data


def test_a_folder_that_others_can_write_is_not_read(workspace):
    cache.put(name(1), b"one")
    workspace.kernels.chmod(0o770)
    assert cache.get(name(1)) is None


def stored_bytes():
    return sum(status.st_size for status in disk.files().values())


def test_eviction_keeps_the_limit_and_what_was_used_last(monkeypatch):
    monkeypatch.setenv("FOREGRAD_CACHE_SIZE", "200K")
    for number in range(60):
        cache.put(name(number), bytes(8000))
        os.utime(disk.folder() / name(number), (number, number))
        assert cache.get(name(0))
        assert stored_bytes() <= 200 * 1024
    kept = [number for number in range(1, 60) if cache.get(name(number))]
    assert len(kept) >= 20 and kept == list(range(60 - len(kept), 60))


def test_most_writes_do_not_list_the_folder(monkeypatch):
    monkeypatch.setenv("FOREGRAD_CACHE_SIZE", "1M")
    listings = []
    monkeypatch.setattr(disk, "files", lambda files=disk.files: listings.append(1) or files())
    for number in range(100):
        cache.put(name(number), b"small")
    assert 1 <= len(listings) <= 4


def test_a_kernel_is_evicted_with_its_source(workspace, monkeypatch):
    answer(1)
    for path in disk.files():
        os.utime(path, (0, 0))
    monkeypatch.setenv("FOREGRAD_CACHE_SIZE", "100K")
    cache.put(name(1), bytes(80_000))
    assert [path.name for path in disk.files()] == [name(1)]


def test_an_entry_over_the_limit_evicts_nothing(monkeypatch):
    monkeypatch.setenv("FOREGRAD_CACHE_SIZE", "100K")
    cache.put(name(1), b"small")
    cache.put(name(2), bytes(200_000))
    assert [cache.get(name(1)), cache.get(name(2))] == [b"small", None]


def churn(first):
    for number in range(first, first + 200):
        cache.put(name(number % 250), bytes([number % 250]) * 3000)
        assert cache.get(name(number % 7)) in (None, bytes([number % 7]) * 3000)


def test_processes_evict_beside_each_other(monkeypatch):
    monkeypatch.setenv("FOREGRAD_CACHE_SIZE", "100K")
    children = [Child(churn, 100 * index) for index in range(4)] + [Child(train)]
    assert [child.warnings() for child in children] == [[]] * 5
    assert 0 < stored_bytes() <= 150 * 1024  # each writer may have had an entry on its way during the last sweep


@pytest.mark.parametrize(
    ("text", "size"), [("", 2**30), ("0", 0), ("4096", 4096), ("500M", 500 * 2**20), ("1.5 GiB", 3 * 2**29)]
)
def test_sizes(monkeypatch, text, size):
    monkeypatch.setenv("FOREGRAD_CACHE_SIZE", text)
    assert disk.limit() == size


@pytest.mark.parametrize("text", ["lots", "-1G", "1e9", "G", "9" * 400])
def test_a_bad_size_warns_once_and_the_cache_still_works(monkeypatch, capsys, text):
    monkeypatch.setenv("FOREGRAD_CACHE_SIZE", text)
    (warning,) = warnings_of(lambda: [cache.put(name(number), b"data") for number in range(3)])
    assert "FOREGRAD_CACHE_SIZE must be a size such as 500M" in warning
    assert cache.get(name(2)) == b"data"
    assert cli.main(["cache", "info"]) == 1
    assert "FOREGRAD_CACHE_SIZE must be" in capsys.readouterr().err


def test_info_counts_entries(workspace, capsys):
    answer(1)
    cache.put(name(1), bytes(2**20))
    cache.put(name(2), bytes(2**20))
    assert cli.main(["cache", "info"]) == 0
    shown = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert shown.pop("size") in ("2.0M of 1024.0M", "2.1M of 1024.0M")
    assert shown == {"folder": str(workspace.kernels), "kernels": "1", "steps": "2", "redis": "not set"}


def test_clear_removes_only_what_foregrad_wrote(workspace):
    answer(1)
    cache.put(name(1), b"step")
    root = workspace.kernels.parent
    theirs = {root / "notes.txt", root / name(2), workspace.kernels / "mine.c", workspace.kernels / "add.so"}
    for path in theirs:
        path.write_text("keep")
    assert cli.main(["cache", "clear"]) == 0
    assert set(root.rglob("*")) == {workspace.kernels, *theirs}


@pytest.mark.parametrize("action", ["info", "clear"])
def test_the_commands_need_no_folder_and_make_none(workspace, action):
    assert cli.main(["cache", action]) == 0
    assert not workspace.kernels.parent.exists()
