"""Puts the programs that the tests need into this virtual environment, if the machine lacks them. It needs no root.

They come from conda-forge. `make test` runs this, and adds the environment's `bin` to the end of PATH.
"""

import asyncio
import os
import shlex
import shutil
import sys
from pathlib import Path

from browser import CHROMIUM

BIN = Path(sys.prefix, "bin")
IS_LINUX = sys.platform == "linux"

# For each program: the others that would do, and its packages.
PROGRAMS = {
    "redis-server": ((), ["redis-server"]),
    "firefox": (CHROMIUM, ["firefox", *["gtk3", "alsa-lib"] * IS_LINUX]),
    "g++": (
        (),
        ["gxx 12.*"],
    ),  # Inductor asks for it by this name. A later one needs a newer libstdc++ than torch loads.
}


async def install(name, packages):
    import rattler

    prefix = Path(sys.prefix, "programs", name)
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
    libraries = f"LD_LIBRARY_PATH={shlex.quote(str(prefix / 'lib'))} " * (name == "firefox")  # it has no run path
    for script in [BIN / "c++"] * (name == "g++") + [BIN / name]:
        script.write_text(f'#!/bin/sh\n{libraries}exec {shlex.quote(str(prefix / "bin" / name))} "$@"\n')
        script.chmod(0o755)


def main():
    for name, (others, packages) in PROGRAMS.items():
        # A system's Firefox may be a snap, which cannot read the tests' temporary files.
        if not any(map(shutil.which, [str(BIN / name), *(others or [name])])):
            print(f"Getting {name} from conda-forge, into {sys.prefix}.", flush=True)
            try:
                asyncio.run(install(name, packages))
            except Exception as error:  # rattler's have no common base
                print(f"That failed, and so will the tests that need {name}, until it is installed: {error}")


if __name__ == "__main__":
    main()
    sys.stdout.flush()
    os._exit(0)  # rattler's threads can abort the interpreter while it shuts down
