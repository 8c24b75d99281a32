"""The container: a zip file whose checksums are all verified when it is read."""

import json
import os
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from foregrad.errors import ForegradError

FORMAT, VERSION = "foregrad program", 1
MANIFEST, STORAGES = "program.json", "storages/"
File = str | os.PathLike[str] | IO[bytes]
_CHUNK = 1 << 20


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


def read(file: File) -> tuple[dict[str, Any], dict[str, bytes], dict[str, Tensor]]:
    """The manifest, the other members, and the storages as bytes on the CPU."""
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as opened:
            return read(opened)
    try:
        with zipfile.ZipFile(file) as archive:
            manifest = json.loads(archive.read(MANIFEST))
            _check_version(file, manifest)
            infos = archive.infolist()
            members = {info.filename: archive.read(info) for info in infos if not info.filename.startswith(STORAGES)}
            storages = {info.filename: _storage(archive, info) for info in infos if info.filename not in members}
    except ForegradError:
        raise
    except (zipfile.BadZipFile, zlib.error, LookupError, ValueError, EOFError, OSError, RuntimeError) as error:
        raise damaged(file, error) from error
    return manifest, members, storages


def damaged(file: File, error: Exception) -> ForegradError:
    return ForegradError(f"{_name(file)} is damaged, or was not written by foregrad.save: {error!r}")


def _name(file: File) -> str:
    return os.fspath(file) if isinstance(file, str | os.PathLike) else str(getattr(file, "name", "The file"))


def _check_version(file: File, manifest: Any) -> None:
    if not (isinstance(manifest, dict) and manifest["format"] == FORMAT and type(manifest["version"]) is int):
        raise ValueError("its manifest is of another kind")
    if manifest["version"] > VERSION:
        problem = f"has format version {manifest['version']}, and this foregrad reads up to {VERSION}"
        raise ForegradError(f"{_name(file)} {problem}. Upgrade foregrad.")


def _storage(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Tensor:
    storage = torch.empty(info.file_size, dtype=torch.uint8, device="cpu")
    memory, filled = storage.numpy().data, 0
    with archive.open(info) as member:
        while chunk := member.read(_CHUNK):
            memory[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
    if filled != info.file_size:
        raise EOFError(info.filename)
    return storage
