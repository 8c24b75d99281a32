"""The container: a zip file whose checksums are all verified when it is read."""

import contextlib
import functools
import json
import os
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from foregrad.errors import ForegradError

FORMAT, VERSION = "foregrad program", 1
MANIFEST, STORAGES = "program.json", "storages/"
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
_READERS, _LONGEST_READ = 16, 1 << 30
_HEADER = struct.Struct("<26xHH")  # of a member. It ends with the lengths of the two fields that come before the data.


def write(file: File, manifest: dict[str, Any], members: Mapping[str, bytes], storages: list[Tensor]) -> None:
    """A file that is already there is replaced only by a complete one."""
    if isinstance(file, str | os.PathLike):
        with tempfile.TemporaryDirectory(dir=Path(file).parent, prefix=".foregrad-") as folder:
            with (draft := Path(folder, "draft")).open("wb") as opened:
                write(opened, manifest, members, storages)
            draft.replace(file)
        return
    head = json.dumps({"format": FORMAT, "version": VERSION, **manifest}, allow_nan=False).encode()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in {MANIFEST: head, **members}.items():
            archive.writestr(name, data)
        for number, storage in enumerate(storages):
            archive.writestr(f"{STORAGES}{number}", storage.cpu().numpy().data, zipfile.ZIP_STORED)


@contextlib.contextmanager
def reading(file: File) -> Iterator[tuple[dict[str, Any], dict[str, bytes], dict[str, Tensor]]]:
    """Gives the manifest, the other members, and the storages as bytes on the CPU.

    The storages are filled in the background, and are complete when the block ends.
    """
    with contextlib.ExitStack() as stack:
        if isinstance(file, str | os.PathLike):
            opened: IO[bytes] = stack.enter_context(open(file, "rb"))
        else:
            shutil.copyfileobj(file, opened := stack.enter_context(tempfile.TemporaryFile()))
        try:
            archive = stack.enter_context(zipfile.ZipFile(opened))
            manifest = json.loads(archive.read(MANIFEST))
            _check_version(file, manifest)
            large = [info for info in archive.infolist() if info.filename.startswith(STORAGES)]
            members = {name: archive.read(name) for name in archive.namelist() if not name.startswith(STORAGES)}
            if sum(info.file_size for info in large) > opened.seek(0, os.SEEK_END):
                raise ValueError("its tensors are larger than itself")
            storages = {info.filename: torch.empty(info.file_size, dtype=torch.uint8, device="cpu") for info in large}
            pool = stack.enter_context(ThreadPoolExecutor(_READERS))
            filling = pool.map(functools.partial(_fill, opened.fileno()), large, storages.values())
            yield manifest, members, storages
            list(filling)  # raises what they raised
        except ForegradError:
            raise
        except _DAMAGE as error:
            raise ForegradError(f"{_name(file)} is damaged, or was not written by foregrad.save: {error!r}") from error


def _name(file: File) -> str:
    return os.fspath(file) if isinstance(file, str | os.PathLike) else str(getattr(file, "name", "The file"))


def _check_version(file: File, manifest: Any) -> None:
    if not (isinstance(manifest, dict) and manifest["format"] == FORMAT and type(manifest["version"]) is int):
        raise ValueError("its manifest is of another kind")
    if manifest["version"] > VERSION:
        problem = f"has format version {manifest['version']}, and this foregrad reads up to {VERSION}"
        raise ForegradError(f"{_name(file)} {problem}. Upgrade foregrad.")


def _fill(descriptor: int, info: zipfile.ZipInfo, storage: Tensor) -> None:
    """In a few long calls that need no interpreter lock. `zipfile` would copy, in many short ones."""
    skipped = _HEADER.size + sum(_HEADER.unpack(os.pread(descriptor, _HEADER.size, info.header_offset)))
    memory = storage.numpy().data
    for start in range(0, len(memory), _LONGEST_READ):
        os.preadv(descriptor, [memory[start : start + _LONGEST_READ]], info.header_offset + skipped + start)
    if zlib.crc32(memory) != info.CRC:
        raise ValueError(f"the checksum of {info.filename} is wrong")
