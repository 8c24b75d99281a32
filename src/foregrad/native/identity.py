"""Tells compilers apart by their programs' contents, which two machines with the same compiler share.

Asking a compiler for its version would cost a process on every warm start. Only a `native` flag pays for one.
"""

import functools
import hashlib
import os
import re
import secrets
import shutil
import subprocess
from collections.abc import Iterator, Sequence

_LAUNCHERS = ("ccache", "distcc", "icecc", "sccache")
_NATIVE = re.compile(r"-m(?:arch|tune|cpu)=native\b")
# The families of instructions that compilers use without being asked by an intrinsic.
_FAMILIES = "3dnow|abm|adx|amx|apx|avx|bmi|cx16|f16c|fma|gfni|lzcnt|movbe|popcnt|prfchw|sahf|s?sse|tbm|xop"
INSTRUCTION_FLAG = re.compile(rf"(?<![\w-])-m(?:arch=|cpu=|{_FAMILIES})")
# In what `-###` prints: GCC's flags, or the values of Clang's.
_RESOLVED = re.compile(r'(?<![\w/-])-m[\w.+=-]+|(?<=-cpu" ")[^"]+|(?<=-feature" ")[^"]+')
_WORD_OF_SCRIPT = re.compile(r"[\w./+][\w./+-]*")


def identity(command: Sequence[str], flags: Sequence[str] = ()) -> list[object]:
    """`flags` are the others that it will be given. Of them, only what `native` stands for here is covered."""
    parts: list[object] = [os.path.basename(word) if shutil.which(word) else word for word in command]
    programs = dict(_programs(command, set()))
    parts += [_contents(*_versioned(program))[0] for program in programs]
    if native := _NATIVE.findall(" ".join([*command, *flags, *programs.values()])):
        parts.append(_resolved((*command, *native), repr(parts)))
    return parts


def adds_instructions(command: Sequence[str]) -> bool:
    """Whether its words, or a script that they name, allow instructions that we did not ask for."""
    return any(map(INSTRUCTION_FLAG.search, [*command, *dict(_programs(command, set())).values()]))


def _programs(words: Sequence[str], seen: set[str]) -> Iterator[tuple[str, str]]:
    """Each program that the words name, with its text if it is a script, and those that such a script names."""
    for program in filter(None, map(_program, words)):
        if program not in seen:
            seen.add(program)
            yield program, (script := os.path.expandvars(_contents(*_versioned(program))[1]))
            yield from _programs(_named_in(script, program, os.environ.get("PATH")), seen)


@functools.cache
def _named_in(script: str, path: str, search_path: str | None) -> list[str]:
    """A name may stand for a program beside the script, or for any on PATH, since a script may hide its namesake."""
    folders = [os.path.dirname(os.path.realpath(path)), *os.get_exec_path()]
    words = dict.fromkeys(_WORD_OF_SCRIPT.findall(script))
    places = (path for word in words for path in (word, *(f"{folder}/{word}" for folder in folders)) if "/" in path)
    return [*dict.fromkeys(map(os.path.realpath, filter(shutil.which, places)))]


def _program(word: str) -> str | None:
    if (program := shutil.which(word)) and _is_launcher(program):  # installed as `cc`, it runs the next `cc` on PATH
        others = filter(None, (shutil.which(os.path.basename(program), path=folder) for folder in os.get_exec_path()))
        return next((other for other in others if not _is_launcher(other)), program)
    return program


def _is_launcher(program: str) -> bool:
    return os.path.basename(os.path.realpath(program)) in _LAUNCHERS


def _versioned(program: str) -> tuple[str, tuple[int, ...]]:
    status = os.stat(program)
    return program, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.cache
def _contents(program: str, version: tuple[int, ...]) -> tuple[object, str]:
    """Its digest, and a script's text without the lines that are comments."""
    try:
        with open(program, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            file.seek(0)
            script = os.fsdecode(file.read()) if file.peek(2).startswith(b"#!") else ""
    except OSError:  # it may be run but not read
        return (program, version), ""
    return digest, re.sub(r"(?m)^\s*#.*", "", script)


@functools.cache
def _resolved(command: tuple[str, ...], compiler: str) -> list[str]:
    """The processor and the instructions that the compiler finds here. If it does not say, nothing is shared."""
    arguments = [*command, "-###", "-E", "-x", "c", os.devnull]
    result = subprocess.run(arguments, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    found = _RESOLVED.findall(os.fsdecode(result.stdout + result.stderr))
    return found if found and not result.returncode else [secrets.token_hex()]
