"""What happens when foregrad's own passes, or a kernel's build, fail on a program that was traced."""

import contextlib
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path

from foregrad.errors import FallbackWarning, ForegradError, Unsupported, at_line
from foregrad.ir.graph import Source
from foregrad.ir.verify import is_verifying

_REMEDY = "Please report this; FOREGRAD_VERIFY=1 gives the traceback. Until then, leave that function uncompiled."


@contextlib.contextmanager
def reporting_faults(source: Source | None) -> Iterator[None]:
    """The user's code has already run, so what goes wrong in here is our fault, and need not stop their training."""
    try:
        yield
    except (ForegradError, MemoryError, OSError, Warning):
        raise
    except Exception as error:
        if is_verifying():
            raise
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        problem = f"begins a graph on which foregrad itself failed, with {error!r} at {place}."
        raise Unsupported(at_line(source, problem, _REMEDY)) from error


class LateFallback:
    """A backward is built after its forward has run, too late to run eagerly. It can still do without kernels."""

    has_warned = False

    def warn(self, reason: Unsupported) -> None:
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(f"foregrad runs this backward on ATen from now on. {reason}", FallbackWarning, stacklevel=2)
