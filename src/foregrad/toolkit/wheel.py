"""Packs tables and sources into a wheel, with a binary of each for every instruction set of this architecture.

Importing it offers those binaries and then loads the files as `foregrad.ops.load` always does, so no compiler runs.
"""

import base64
import csv
import hashlib
import importlib.metadata
import io
import keyword
import os
import re
import sys
import sysconfig
import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch

from foregrad.errors import ForegradError
from foregrad.native import compiler, units
from foregrad.toolkit import boxed, elementwise, native_registry, registration, sources, tables
from foregrad.torch_compat import registry

_NAME = re.compile(r"[A-Za-z](?:[-_]?[A-Za-z0-9])*")
_VERSION = re.compile(r"\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[a-z\d]+(\.[a-z\d]+)*)?", re.ASCII)
_TABLE_SUFFIXES = (".yaml", ".yml")

_MODULE = '''"""Operators built by `foregrad ops build`. Importing this registers them with torch."""

from pathlib import Path as _Path

from foregrad import ops as _ops
from foregrad.toolkit import wheel as _wheel

_folder = _Path(__file__).parent
_wheel.offer(_folder / "binaries")
_namespace = _ops.load([_folder / "files" / _name for _name in {files!a}], namespace={namespace!a})
__all__ = _wheel.operator_names({namespace!a})
globals().update({{_name: getattr(_namespace, _name) for _name in __all__}})
'''


def build(paths: Sequence[Path], namespace: str, name: str, version: str, folder: Path) -> Path:
    """Gives the wheel's path. It is imported as `name`, with underscores for hyphens."""
    package = name.replace("-", "_")
    _check(paths, namespace, name, version)
    table_paths = [path for path in paths if path.suffix in _TABLE_SUFFIXES]
    # Beside a table, `foregrad.ops.load` gives the sources a namespace of their own.
    native_namespace = f"{namespace}_kernels" if table_paths else namespace
    native = sources.units_of([path for path in paths if path not in table_paths], native_namespace)
    files = {os.path.abspath(path): path.read_bytes() for path in table_paths}
    files |= {path: text for unit in native for path, text in unit.files}
    root = os.path.commonpath([*map(os.path.dirname, files)])

    # Sources are moved so that the binaries hold no path of this machine.
    moved = [unit.moved(root, f"/{package}/files") for unit in native]
    for unit, binary in zip(moved, boxed.build(moved), strict=True):
        if not unit.is_cpp:
            native_registry.checked_operators(unit, binary, native_namespace, origin=None, may_be_empty=len(moved) > 1)
    loops = {loop: None for path in table_paths for loop in tables.loops(path)}
    wanted = [boxed.RUNTIME, *moved, *map(elementwise.unit, loops)]

    listed = [os.path.relpath(path, root) for path in paths]
    contents = {"__init__.py": _MODULE.format(files=listed, namespace=namespace).encode()}
    if table_paths:
        contents |= {"__init__.pyi": "".join(map(tables.stubs, table_paths)).encode(), "py.typed": b""}
    contents |= {f"files/{os.path.relpath(path, root)}": text for path, text in files.items()}
    for target in compiler.architecture_targets():
        for unit, binary in zip(wanted, units.binaries(wanted, target), strict=True):
            contents[f"binaries/{units.portable_name(unit, target)}.so"] = binary
    contents = {f"{package}/{path}": data for path, data in contents.items()}
    return _write(contents, name, version, any(unit.is_cpp for unit in native), folder)


def offer(folder: Path) -> None:
    for path in folder.glob("*.so"):
        units.supply(path.stem, path.read_bytes())


def operator_names(namespace: str) -> list[str]:
    return sorted({re.split(r"::|\.", name)[1] for name in registry.defined_operators(namespace)})


def _check(paths: Sequence[Path], namespace: str, name: str, version: str) -> None:
    registration.check_namespace(namespace)
    if not _NAME.fullmatch(name) or keyword.iskeyword(name) or name in ("torch", "foregrad", *sys.stdlib_module_names):
        raise ForegradError(f"{name!r} cannot be installed and imported. Give a --name such as my-ops.")
    if not _VERSION.fullmatch(version):
        raise ForegradError(f"{version!r} is not a version such as 1.2 or 0.3rc1.")
    for path in paths:
        if path.suffix not in (known := (*_TABLE_SUFFIXES, *sources.SUFFIXES)):
            raise ForegradError(f"{path} is neither a table nor a source. Those end in {', '.join(known)}.")


def _write(contents: dict[str, bytes], name: str, version: str, has_cpp: bool, folder: Path) -> Path:
    # The binaries fit this release's runtime. C++ ones also fit only this torch, and the Python that it is built for.
    required = [f"foregrad=={importlib.metadata.version('foregrad')}"]
    required += [f"torch=={torch.__version__.partition('+')[0]}"] * has_cpp
    python = f"cp{sysconfig.get_config_var('py_version_nodot')}" if has_cpp else "py3"
    tag = f"{python}-none-{re.sub('[-.]', '_', sysconfig.get_platform())}"
    stem = f"{name.replace('-', '_').lower()}-{version}"
    metadata = [
        f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        *(f"Requires-Dist: {r}\n" for r in required),
    ]
    contents[f"{stem}.dist-info/METADATA"] = "".join(metadata).encode()
    contents[f"{stem}.dist-info/WHEEL"] = (
        f"Wheel-Version: 1.0\nGenerator: foregrad\nRoot-Is-Purelib: false\nTag: {tag}\n".encode()
    )
    contents[f"{stem}.dist-info/RECORD"] = _record(contents, f"{stem}.dist-info/RECORD")

    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for path, data in contents.items():
            member = zipfile.ZipInfo(path)  # its time is fixed, so equal files give equal wheels
            member.external_attr = 0o100644 << 16
            archive.writestr(member, data, zipfile.ZIP_DEFLATED)
    folder.mkdir(parents=True, exist_ok=True)
    (wheel := folder / f"{stem}-{tag}.whl").write_bytes(packed.getvalue())
    return wheel


def _record(contents: dict[str, bytes], record_path: str) -> bytes:
    rows = csv.writer(text := io.StringIO(), lineterminator="\n")
    for path, data in contents.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
        rows.writerow([path, f"sha256={digest}", len(data)])
    rows.writerow([record_path, "", ""])
    return text.getvalue().encode()
