import copy
import functools
import io
import pickle
import stat
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from oracle import compare, strict
from torch import nn

import foregrad
from foregrad.native import compiler, disk
from foregrad.saving import program, signing


@pytest.fixture(autouse=True)
def key(monkeypatch, tmp_path):
    monkeypatch.setenv("FOREGRAD_SIGNING_KEY_FILE", str(path := tmp_path / "keys" / "signing.key"))
    return path


@pytest.fixture(scope="module")
def compiled():
    net = strict(nn.Sequential(nn.Linear(3, 3), nn.Tanh()))
    net(torch.ones(2, 3))
    return net


def saved(compiled):
    foregrad.save(compiled, file := io.BytesIO())
    return file.getvalue()


def assert_opens(compiled, data, **options):
    compare(compiled(torch.ones(2, 3)), foregrad.load(io.BytesIO(data), **options)(torch.ones(2, 3)))


def assert_refused(data, reason):
    with (
        mock.patch.object(compiler, "supply", side_effect=AssertionError),
        mock.patch.object(program, "ModuleReader", side_effect=AssertionError),
        pytest.raises(foregrad.ForegradError, match=f"{reason}.*trust=True"),
    ):
        foregrad.load(io.BytesIO(data))


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members):
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in members:
            archive.writestr(name, data)
    return file.getvalue()


def test_the_key_is_private_outlives_the_cache_and_can_be_carried(compiled, key, monkeypatch, tmp_path):
    data = saved(compiled)
    assert stat.S_IMODE(key.stat().st_mode) == 0o600 and stat.S_IMODE(key.parent.stat().st_mode) == 0o700
    assert key.read_bytes().strip() not in data
    assert_opens(compiled, data)
    monkeypatch.setenv("FOREGRAD_SIGNING_KEY_FILE", str(other := tmp_path / "other.key"))
    assert_refused(data, "another key")
    assert not other.exists()
    saved(compiled)
    assert_refused(data, "another key")
    assert_opens(compiled, data, trust=True)
    other.write_text(key.read_text().strip() + "\r\n")
    assert_opens(compiled, data)
    monkeypatch.delenv("FOREGRAD_SIGNING_KEY_FILE")
    monkeypatch.delenv("FOREGRAD_CACHE_DIR")
    assert not signing.key_file().is_relative_to(disk.folder().parent)


@pytest.mark.cpu_only
def test_a_file_of_format_1_needs_trust_until_it_is_saved_again():
    data = Path(__file__).with_name("data").joinpath("format_1.fg").read_bytes()
    assert_refused(data, "not signed")
    trusted = foregrad.load(io.BytesIO(data), trust=True)
    compare(trusted.state_dict(), foregrad.load(io.BytesIO(saved(trusted))).state_dict())


def test_the_signature_covers_every_member(compiled):
    members = members_of(saved(compiled))
    assert_opens(compiled, zipped(members.items()))
    assert {Path(name).suffix for name in members} == {"", ".json", ".c", ".so"}
    for name in members.keys() - {"signature"}:
        changed = members[name][:-1] + bytes([members[name][-1] ^ 1])
        assert_refused(zipped((members | {name: changed}).items()), "changed")
        assert_refused(zipped([*members.items(), (name, changed)]), "changed")
        assert_refused(zipped(pair for pair in members.items() if pair[0] != name), "changed")
    assert_refused(zipped([*members.items(), ("kernels/extra.so", b"")]), "changed")
    swapped = {"storages/0": members["storages/1"], "storages/1": members["storages/0"]}
    assert_refused(zipped((members | swapped).items()), "changed")
    assert_refused(zipped((members | {"signature": members["signature"] + b" "}).items()), "another key")
    assert_refused(zipped(pair for pair in members.items() if pair[0] != "signature"), "not signed")


def test_a_file_that_changes_after_its_signature_was_checked(compiled, tmp_path):
    members, verified = members_of(saved(compiled)), signing.verified
    (path := tmp_path / "net.fg").write_bytes(zipped(members.items()))

    def changing(signature):
        path.write_bytes(zipped((members | {"storages/0": bytes(len(members["storages/0"]))}).items()))
        return verified(signature)

    with mock.patch.object(signing, "verified", changing), pytest.raises(foregrad.ForegradError, match="changed"):
        foregrad.load(path)


@pytest.mark.parametrize(
    ("spoil", "reason"), [(lambda key: key.chmod(0o640), "chmod 600"), (lambda key: key.write_text(""), "64 hex")]
)
def test_an_unfit_key_neither_signs_nor_vouches(compiled, key, spoil, reason):
    data = saved(compiled)
    spoil(key)
    assert_refused(data, reason)
    with pytest.warns(RuntimeWarning, match=reason):
        assert "signature" not in members_of(saved(compiled))


def test_it_is_saved_where_no_key_can_be_made(compiled, key):
    key.parent.write_text("no folder")
    with pytest.warns(RuntimeWarning, match="trust=True"):
        assert_opens(compiled, saved(compiled), trust=True)


def test_first_saves_at_the_same_time_agree_on_the_key():
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(signing.sign, [{}] * 8))) == 1


def test_copies_need_no_key_and_torch_load_does_not_get_round_the_check(compiled, key):
    loaded, x = foregrad.load(io.BytesIO(saved(compiled))), torch.ones(2, 3)
    key.unlink()
    torch.save(loaded, file := io.BytesIO())
    whole = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded)), whole):
        compare(compiled(x), twin(x))
    assert not key.exists()
    for listed in ([], [program.read, foregrad.load, functools.partial, io.BytesIO]):
        with torch.serialization.safe_globals(listed), pytest.raises(pickle.UnpicklingError):
            torch.load(io.BytesIO(file.getvalue()))
