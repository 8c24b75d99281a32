"""The container: a zip file that is checked whole when it is read, against its signature or else its checksums."""

import contextlib
import errno
import functools
import hashlib
import itertools
import json
import os
import shutil
import struct
import sys
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from foregrad.errors import ForegradError
from foregrad.saving import signing

FORMAT, VERSION = "foregrad program", 1
MANIFEST, STORAGES, SIGNATURE = "program.json", "storages/", "signature"
File = str | os.PathLike[str] | IO[bytes]
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    LookupError,
    ValueError,
    TypeError,
    EOFError,
    OSError,
    RuntimeError,
)
_CHANGED = "was changed or damaged after it was signed"
_REMEDY = (
    "A saved program holds code, which loading it runs. If you would run this file as a program, open it with "
    "foregrad.load(path, trust=True). Saving the result signs it with your key."
)
_READERS, _LONGEST_READ, _LONGEST_UNCHECKED = 16, 1 << 30, 1 << 26
_HEADER = struct.Struct("<26xHH")  # of a member. It ends with the lengths of the two fields that come before the data.


def write(
    file: File, manifest: dict[str, Any], members: Mapping[str, bytes], storages: list[Tensor], signs: bool
) -> None:
    """A file that is already there is replaced only by a complete one."""
    if isinstance(file, str | os.PathLike):
        with tempfile.TemporaryDirectory(dir=Path(file).parent, prefix=".foregrad-") as folder:
            with (draft := Path(folder, "draft")).open("wb") as opened:
                write(opened, manifest, members, storages, signs)
            draft.replace(file)
        return
    head = json.dumps({"format": FORMAT, "version": VERSION, **manifest}, allow_nan=False).encode()
    large = ((f"{STORAGES}{number}", storage.cpu().numpy().data) for number, storage in enumerate(storages))
    small: dict[str, bytes | memoryview] = {MANIFEST: head, **members}
    listing: signing.Listing = {}
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in itertools.chain(small.items(), large):
            archive.writestr(name, data, zipfile.ZIP_STORED if name.startswith(STORAGES) else None)
            listing[name] = [len(data), _digest(data) if signs else ""]
        if signs and (signature := _signature(listing)):
            archive.writestr(SIGNATURE, signature, zipfile.ZIP_STORED)


def _signature(listing: signing.Listing) -> bytes | None:
    """A run's weights are worth more than a signature, so they are saved even without one."""
    try:
        return signing.sign(listing)
    except OSError as error:
        problem = f"The saved program is not signed, so loading it will need trust=True: {error}."
        warnings.warn(f"{problem} Set FOREGRAD_SIGNING_KEY_FILE to keep the key elsewhere.", RuntimeWarning, 2)
        return None


@contextlib.contextmanager
def reading(file: File, trust: bool) -> Iterator[tuple[dict[str, Any], dict[str, bytes], dict[str, Tensor]]]:
    """Gives the manifest, the other members, and the storages as bytes on the CPU.

    Each member is read once, and it is that copy in memory which is checked. Without `trust`, all have matched the
    signature when the block starts. With it, the storages are filled in the background until the block ends.
    """
    with contextlib.ExitStack() as stack:
        if isinstance(file, str | os.PathLike):
            opened: IO[bytes] = stack.enter_context(open(file, "rb"))
        else:
            shutil.copyfileobj(file, opened := stack.enter_context(tempfile.TemporaryFile()))
        try:
            archive = stack.enter_context(zipfile.ZipFile(opened))
            infos = {info.filename: info for info in archive.infolist() if info.filename != SIGNATURE}
            listing = None if trust else _signed_listing(file, archive, infos)
            large = [info for name, info in infos.items() if name.startswith(STORAGES)]
            if sum(info.file_size for info in large) > opened.seek(0, os.SEEK_END):
                raise ValueError("its tensors are larger than itself")
            storages = {info.filename: torch.empty(info.file_size, dtype=torch.uint8, device="cpu") for info in large}
            pool = stack.enter_context(ThreadPoolExecutor(_READERS))
            filling = pool.map(functools.partial(_fill, opened.fileno(), listing), large, storages.values())
            members = {name: _unpacked(archive, info) for name, info in infos.items() if name not in storages}
            if listing is not None:
                for name, data in members.items():
                    _check_digest(listing, name, data)
                list(filling)
            _check_version(file, manifest := json.loads(members[MANIFEST]))
            yield manifest, members, storages
            list(filling)  # raises what they raised
        except signing.Untrusted as error:
            raise ForegradError(f"{_name(file)} {error}. {_REMEDY}") from None
        except ForegradError:
            raise
        except _DAMAGE as error:
            if isinstance(error, OSError) and error.errno != errno.EINVAL:  # which a seek to a damaged offset gives
                raise
            raise ForegradError(f"{_name(file)} is damaged, or was not written by foregrad.save: {error!r}") from error


def _signed_listing(file: File, archive: zipfile.ZipFile, infos: Mapping[str, zipfile.ZipInfo]) -> signing.Listing:
    try:
        if SIGNATURE not in archive.namelist():
            raise signing.Untrusted("is not signed")
        listing = signing.verified(_unpacked(archive, archive.getinfo(SIGNATURE), _LONGEST_UNCHECKED))
    except signing.Untrusted:  # nobody should be asked to trust a file that would not open anyway
        _check_version(file, json.loads(_unpacked(archive, infos[MANIFEST], _LONGEST_UNCHECKED)))
        raise
    if {name: size for name, (size, _) in listing.items()} != {name: info.file_size for name, info in infos.items()}:
        raise signing.Untrusted(_CHANGED)
    return listing


def _unpacked(archive: zipfile.ZipFile, info: zipfile.ZipInfo, most: int = sys.maxsize) -> bytes:
    """Never unpacks more than the size that is stated. `zipfile` can keep to that only for these two methods."""
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{info.filename} is compressed in another way")
    with archive.open(info) as member:
        return member.read(min(info.file_size, most))


def _digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def _check_digest(listing: signing.Listing, name: str, data: bytes | memoryview) -> None:
    if listing[name][1] != _digest(data):
        raise signing.Untrusted(_CHANGED)


def _name(file: File) -> str:
    return os.fspath(file) if isinstance(file, str | os.PathLike) else str(getattr(file, "name", "The file"))


def _check_version(file: File, manifest: Any) -> None:
    if not (isinstance(manifest, dict) and manifest["format"] == FORMAT and type(manifest["version"]) is int):
        raise ValueError("its manifest is of another kind")
    if manifest["version"] > VERSION:
        problem = f"has format version {manifest['version']}, and this foregrad reads up to {VERSION}"
        raise ForegradError(f"{_name(file)} {problem}. Upgrade foregrad.")


def _fill(descriptor: int, listing: signing.Listing | None, info: zipfile.ZipInfo, storage: Tensor) -> None:
    """In a few long calls that need no interpreter lock. `zipfile` would copy, in many short ones."""
    skipped = _HEADER.size + sum(_HEADER.unpack(os.pread(descriptor, _HEADER.size, info.header_offset)))
    memory = storage.numpy().data
    for start in range(0, len(memory), _LONGEST_READ):
        os.preadv(descriptor, [memory[start : start + _LONGEST_READ]], info.header_offset + skipped + start)
    if listing is not None:
        _check_digest(listing, info.filename, memory)
    elif zlib.crc32(memory) != info.CRC:
        raise ValueError(f"the checksum of {info.filename} is wrong")
