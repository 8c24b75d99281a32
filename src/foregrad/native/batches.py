"""Builds several kernels in one run of the compiler. For a small one, starting it and reading the prelude take two
thirds of the time.

Each kernel still has its own entry in the cache, so that any other program finds it. The entry is the whole library,
which is little larger than that of one kernel.
"""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from foregrad.native import cache, compiler, disk
from foregrad.native.builds import builds, core_count
from foregrad.native.identity import identity
from foregrad.native.library import Library

MAX_KERNELS = 32  # in one library
ENTRY = "kernel"


class Built(NamedTuple):
    library: Library
    symbol: str = ENTRY

    @property
    def address(self) -> int:
        return ctypes.cast(getattr(self.library, self.symbol), ctypes.c_void_p).value or 0


def build(families: Sequence[Sequence[str]], private: Sequence[str]) -> Callable[[], dict[str, Built]]:
    """Starts the builds, and gives the function that waits for them. Its result has each source.

    The sources of one family configure the prelude alike. Each defines `kernel`, and no other name but `private` ones.
    """
    names = {source: compiler.portable_name(source) for family in families for source in family}
    supplied = {source: found for source, name in names.items() if (found := compiler.supplied(name))}
    futures: dict[str, Future[dict[str, Library]]] = {}
    sources: dict[str, str] = {}  # by key
    if len(supplied) < len(names):
        command = compiler.find_compiler()
        who = identity(command)
        keys = {source: compiler.digest(name, who, private) for source, name in names.items() if source not in supplied}
        sources = {key: source for source, key in keys.items()}

        def split(missing: set[str]) -> Iterator[list[str]]:
            groups = [[keys[source] for source in family if keys.get(source) in missing] for family in families]
            return _batches(groups, sources)

        futures = builds.start_together(sources, split, functools.partial(_libraries, sources, private, command))

    def wait() -> dict[str, Built]:
        made = {sources[key]: Built(future.result()[key], _symbol(ENTRY, key)) for key, future in futures.items()}
        return made | {source: Built(future.result()) for source, future in supplied.items()}

    return wait


def _batches(groups: Sequence[Sequence[str]], sources: dict[str, str]) -> Iterator[list[str]]:
    """About one for each core. They do not depend on the cache, so processes that start together make the same."""
    total = sum(len(sources[key]) for group in groups for key in group)
    for group in sorted(filter(None, groups), key=len, reverse=True):
        share = round(core_count() * sum(len(sources[key]) for key in group) / total)
        count = min(len(group), max(share, -(-len(group) // MAX_KERNELS)))
        longest_first = sorted(group, key=lambda key: -len(sources[key]))
        yield from (longest_first[start::count] for start in range(count))


def _libraries(
    sources: dict[str, str], private: Sequence[str], command: tuple[str, ...], keys: Sequence[str]
) -> dict[str, Library]:
    found = {key: library for key in keys if (library := compiler.cached(key, sources[key]))}
    if len(found) == len(keys):
        return found
    with disk.building(compiler.digest(*keys)):
        stored = {key: disk.read(f"{key}.so") for key in keys if key not in found}
        found |= {key: library for key, data in stored.items() if (library := compiler.try_load(key, data))}
        if missing := [key for key in keys if key not in found]:
            text = "".join(_renamed(sources[key], (ENTRY, *private), key) for key in missing)
            library = compiler.compiled(missing[0], text, command, compiler.host_target())
            for key in missing:
                disk.write_source(key, sources[key])
            for key in missing[1:]:
                cache.put(f"{key}.so", library.data)
            found |= dict.fromkeys(missing, library)
    return found


def _renamed(source: str, names: Sequence[str], key: str) -> str:
    opening = "".join(f"#define {name} {_symbol(name, key)}\n" for name in names)
    return opening + source + "".join(f"#undef {name}\n" for name in names) + "\n"


def _symbol(name: str, key: str) -> str:
    return f"{name}_{key}"
