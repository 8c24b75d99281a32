"""Finds the files that an operator's build reads beside its sources, so that its cache key covers them.

It scans text, since asking the compiler would cost a process on every warm start. Finding too many does no harm.
"""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

# A macro may name a header too.
_NAMED = re.compile(rb'#[ \t]*(?:include\w*|embed|define[ \t]+\w+)[ \t]*["<]([^">\n\0]+)[">]')
_OPTION = re.compile(r"^(?:-(?:I|L|include|imacros|iquote|isystem|idirafter)|@)")
_SEARCH_PATHS = "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH"
_SYSTEM_FOLDERS = "/usr/local/include", "/usr/local/lib", "/usr/include"
_BINARIES = ".a", ".o", ".so"


def digests(files: Sequence[tuple[str, bytes]], flags: Sequence[str]) -> list[str]:
    """Of each header, object and static library that `files` or `flags` lead to, and that is not among `files`."""
    words = [*_words(flags, set())]
    listed = [folder or "." for name in _SEARCH_PATHS if (path := os.getenv(name)) for folder in path.split(os.pathsep)]
    folders = [*filter(os.path.isdir, dict.fromkeys([*words, *listed, *_SYSTEM_FOLDERS]))]
    pending = [(".", f"lib{word[2:].lstrip(':')}.a" if word.startswith("-l") else word) for word in words]
    pending += [(".", word[3:]) for word in words if word.startswith("-l:")]
    pending += [named for file in files for named in _named(*file)]
    seen, found = {os.path.realpath(path) for path, _ in files}, []
    for beside, name in pending:  # it grows
        for path in filter(os.path.isfile, (os.path.join(folder, name) for folder in (beside, *folders))):
            if (real := os.path.realpath(path)) not in seen and os.access(path, os.R_OK):
                seen.add(real)
                found.append(hashlib.sha256(data := Path(path).read_bytes()).hexdigest())
                pending += () if path.endswith(_BINARIES) else _named(path, data)
    return found


def _named(path: str, text: bytes) -> list[tuple[str, str]]:
    return [(os.path.dirname(path), os.fsdecode(name)) for name in _NAMED.findall(text)]


def _words(flags: Sequence[str], expanded: set[str]) -> Iterator[str]:
    """All that may be a path, as in `-Ifolder`, `-Wl,a.o`, `--pre-include=a.h`, `-DHEADER="a.h"` or a file of flags."""
    for flag in flags:
        for word in dict.fromkeys([flag, *re.split("[,=]", flag)]):
            if plain := _OPTION.sub("", word).strip("\"'<>"):
                yield plain
            if word.startswith("@") and plain not in expanded and os.path.isfile(plain):
                expanded.add(plain)
                yield from _words(os.fsdecode(Path(plain).read_bytes()).split(), expanded)
