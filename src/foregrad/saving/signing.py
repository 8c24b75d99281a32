"""The user's own key, and the signature by which `load` knows the files that this user saved."""

import hmac
import json
import os
import re
import secrets
import stat
import tempfile
from pathlib import Path

import filelock

Listing = dict[str, list[int | str]]  # each member's size and SHA-256, by its name
_PURPOSE = b"foregrad program\n"


class Untrusted(Exception):
    """Its message completes a sentence that starts with the file's name."""


def key_file() -> Path:
    if named := os.environ.get("FOREGRAD_SIGNING_KEY_FILE"):
        return Path(named).expanduser()
    import platformdirs

    return platformdirs.user_config_path("foregrad") / "signing.key"


def sign(listing: Listing) -> bytes:
    """Makes the key if there is none. Raises `OSError` if that cannot be done, or the key is unfit."""
    if not (path := key_file()).exists():
        _make_key(path)
    text = json.dumps(listing).encode()
    return _code(_read_key(path), text) + b"\n" + text


def verified(signature: bytes) -> Listing:
    try:
        key = _read_key(path := key_file())
    except FileNotFoundError:
        raise Untrusted(f"is signed with another key than yours: there is none at {path}") from None
    except OSError as error:
        raise Untrusted(f"cannot be checked against your key ({error})") from None
    code, _, text = signature.partition(b"\n")
    if not hmac.compare_digest(code, _code(key, text)):
        raise Untrusted(f"is signed with another key than yours, which is {path}")
    return json.loads(text)


def _code(key: bytes, text: bytes) -> bytes:
    return hmac.digest(key, _PURPOSE + text, "sha256").hex().encode()


def _read_key(path: Path) -> bytes:
    with path.open("rb") as file:
        status, key = os.fstat(file.fileno()), file.read().strip()
    if status.st_uid not in (os.geteuid(), 0):  # a container's secrets belong to root, and are read as its group
        raise PermissionError(f"{path} belongs to another user")
    is_the_users = status.st_uid == os.geteuid()
    if status.st_mode & (stat.S_IRWXO | (stat.S_IRWXG if is_the_users else stat.S_IWGRP)):
        raise PermissionError(f"other users can read or write {path}; run `chmod 600` on it")
    if not re.fullmatch(rb"[0-9a-fA-F]{64}", key):
        raise OSError(f"{path} does not hold a key of 64 hex digits")
    return bytes.fromhex(key.decode())


def _make_key(path: Path) -> None:
    """Of several processes that save at once, all use the first one's key, and none sees half of it."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with filelock.FileLock(f"{path}.lock", timeout=10, mode=0o600):
        if not path.exists():
            descriptor, draft = tempfile.mkstemp(dir=path.parent)  # for its owner alone
            with open(descriptor, "w") as file:
                print(secrets.token_hex(32), file=file, flush=True)
                os.fsync(descriptor)
            os.replace(draft, path)
