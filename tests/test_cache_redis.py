"""The shared cache, against a real redis-server and against servers that misbehave. All are on loopback."""

import contextlib
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
import redis
from cache_workspace import Child, Workspace, answer, name, returning, train, warnings_of

from foregrad.api import cli
from foregrad.native import cache, compiler, disk, remote

PASSWORD = "the-servers-password"
SECRET = "the-teams-secret"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    workspace = Workspace(tmp_path, monkeypatch)
    monkeypatch.setenv("FOREGRAD_REDIS_KEY", SECRET)
    return workspace


def url(port, password=PASSWORD):
    return f"redis://:{password}@127.0.0.1:{port}"


@pytest.fixture
def unused(workspace, monkeypatch):
    """A socket that holds the port in FOREGRAD_REDIS_URL, and refuses connections until it is told to listen."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        monkeypatch.setenv("FOREGRAD_REDIS_URL", url(holder.getsockname()[1]))
        yield holder


@pytest.fixture
def server(unused, tmp_path):
    """A client of the server at FOREGRAD_REDIS_URL."""
    if not shutil.which("redis-server"):
        pytest.fail("These tests need redis-server on PATH. `make test` gets one.", pytrace=False)
    port = unused.getsockname()[1]
    unused.close()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--requirepass", PASSWORD, "--save", ""]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("Ready to accept connections" in line for line in process.stdout)
            with redis.Redis.from_url(url(port)) as client:
                client.port, client.process = port, process
                yield client
        finally:
            process.kill()


def use_the_cache():
    """Makes many requests, as compiling a model does."""
    for number in range(40):
        assert cache.get(name(number)) is None
        cache.put(name(number), b"data")
        assert cache.get(name(number)) == b"data"


def one_warning(function=use_the_cache):
    start = time.monotonic()
    (warning,) = warnings_of(function)
    assert time.monotonic() - start < 30  # waiting for each request would take minutes
    assert warning.startswith("RuntimeWarning")
    assert PASSWORD not in warning and SECRET not in warning
    return warning


def test_a_second_machine_compiles_nothing(workspace, server, monkeypatch):
    assert Child(train).warnings() == []
    cold, files = workspace.runs, {path.name: path.read_bytes() for path in disk.files()}
    monkeypatch.setenv("FOREGRAD_CACHE_DIR", str(workspace.root / "second machine"))
    assert Child(train).warnings() == []
    assert workspace.runs == cold > 0
    assert {path.name: path.read_bytes() for path in disk.files()} == files


def test_another_compiler_is_a_miss(workspace, server):
    Child(train).warnings()
    cold = workspace.runs
    workspace.install_compiler("# a newer release")
    assert Child(train).warnings() == []
    assert workspace.runs == 2 * cold > 0


@pytest.mark.parametrize("damage", [lambda data: data[:10], lambda data: data[:-9], lambda data: data[:-1] + b"!"])
def test_damaged_entries_are_replaced(workspace, server, damage):
    Child(train).warnings()
    cold = workspace.runs
    for key in server.scan_iter():
        server.set(key, damage(server.get(key)))
    disk.clear()
    (warning,) = Child(train).warnings()
    assert "damaged" in warning
    disk.clear()
    assert Child(train).warnings() == []
    assert workspace.runs == 2 * cold > 0


def test_one_entry_cannot_pass_for_another(server):
    remote.write(name(1), b"one")
    server.rename(remote.team_prefix() + name(1), remote.team_prefix() + name(2))
    assert "damaged" in one_warning(lambda: cache.get(name(2)))
    assert cache.get(name(2)) is None


def test_another_secret_can_neither_read_nor_overwrite_nor_forge(server, monkeypatch):
    remote.write(name(1), b"ours")
    (ours,) = server.keys()
    with monkeypatch.context() as other:
        other.setenv("FOREGRAD_REDIS_KEY", "mistyped")
        assert cache.get(name(1)) is None
        remote.write(name(1), b"theirs")
    assert remote.read(name(1)) == b"ours"
    (theirs,) = set(server.keys()) - {ours}
    server.rename(theirs, ours)
    assert "not signed" in one_warning(lambda: cache.get(name(1)))
    assert cache.get(name(1)) is None


def test_entries_expire(server):
    cache.put(name(1), b"data")
    (key,) = server.keys()
    assert 0 < server.ttl(key) <= remote.LIFETIME


def test_a_supplied_binary_is_not_shared(server):
    compiler.supply(compiler.portable_name(returning(2)), compiler.binary(returning(1)))
    before = server.keys()
    assert answer(2) == 1
    assert server.keys() == before


def test_without_a_secret_redis_is_not_used(server, monkeypatch):
    monkeypatch.delenv("FOREGRAD_REDIS_KEY")
    assert "FOREGRAD_REDIS_KEY" in one_warning()
    assert server.info()["total_connections_received"] == 1


def test_a_server_that_takes_no_writes_is_still_read(server):
    remote.write(name(100), b"shared")
    server.execute_command("ACL", "SETUSER", "default", "-set")
    assert "stores nothing more" in one_warning()
    assert cache.get(name(100)) == b"shared"


def test_training_with_redis_down(workspace, unused):
    (warning,) = Child(train).warnings()
    assert "cannot be reached" in warning
    assert workspace.runs > 0


def test_training_with_redis_hanging(workspace, server):
    server.process.send_signal(signal.SIGSTOP)
    (warning,) = Child(train).warnings()
    assert "too slowly or not at all" in warning
    assert workspace.runs > 0


def test_a_server_that_hangs_midway_is_waited_for_once(server):
    cache.put(name(100), b"data")
    server.process.send_signal(signal.SIGSTOP)
    assert "too slowly" in one_warning()


def test_a_reply_that_drips_is_waited_for_once(unused):
    def drip():
        with contextlib.suppress(OSError), unused.accept()[0] as connection:
            connection.sendall(b"$100000\r\n")
            while not done.wait(0.1):
                connection.sendall(b"x")

    done = threading.Event()
    unused.listen()
    threading.Thread(target=drip, daemon=True).start()
    try:
        assert "too slowly" in one_warning()
    finally:
        done.set()


def test_delays_add_up(server, monkeypatch):
    monkeypatch.setattr(redis.Redis, "execute_command", lambda *args, **kwargs: time.sleep(1))
    assert "too slowly" in one_warning()


def test_a_wrong_password(server, monkeypatch):
    monkeypatch.setenv("FOREGRAD_REDIS_URL", url(server.port, f"not-{PASSWORD}"))
    assert "another user name or password" in one_warning()


@pytest.mark.parametrize("form", ["http://:{0}@127.0.0.1:{1}", "redis://127.0.0.1:{0}", "redis://127.0.0.1:{1}?{0}=1"])
def test_a_bad_url(unused, monkeypatch, form):
    monkeypatch.setenv("FOREGRAD_REDIS_URL", form.format(PASSWORD, unused.getsockname()[1]))
    assert "FOREGRAD_REDIS_URL" in one_warning()


def test_the_package_is_missing(unused, monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    assert "pip install 'foregrad[redis]'" in one_warning()


def use_the_cache_without_importing_redis():
    for module in [module for module in sys.modules if module.split(".")[0] == "redis"]:
        del sys.modules[module]
    use_the_cache()
    assert "redis" not in sys.modules


def test_the_package_is_imported_only_when_a_server_is_named():
    assert Child(use_the_cache_without_importing_redis).warnings() == []


def test_trouble_at_both_levels_is_one_warning(workspace, unused):
    workspace.kernels.parent.write_text("a file is in the way")
    assert len(Child(train).warnings()) == 1


def test_clear_leaves_redis_alone_unless_asked_and_then_takes_only_its_own(server, capsys):
    server.mset({f"{remote.team_prefix()}{number}": "" for number in range(2500)} | {"foregrad:notes": "keep"})
    assert cli.main(["cache", "clear"]) == cli.main(["cache", "info"]) == 0
    assert "redis    2500 entries" in capsys.readouterr().out
    assert cli.main(["cache", "clear", "--redis"]) == 0
    assert server.keys() == [b"foregrad:notes"]


@pytest.mark.parametrize("arguments", [["info"], ["clear", "--redis"]])
def test_the_commands_report_a_server_that_is_down(unused, capsys, arguments):
    assert cli.main(["cache", *arguments]) == 1
    output = capsys.readouterr()
    assert "cannot be reached" in output.err
    assert PASSWORD not in output.out + output.err


def test_clearing_redis_needs_a_url(capsys):
    assert cli.main(["cache", "clear", "--redis"]) == 1
    assert "FOREGRAD_REDIS_URL" in capsys.readouterr().err
