"""Every private name of torch that foregrad uses, so that a new torch release touches one folder.

`dispatcher` and `registry` have those that only the toolkit needs. They are not imported here, so that compiling works
with a torch that lacks one.
"""

# ruff: noqa: F403
import importlib
from collections.abc import Callable

import torch

from foregrad.errors import ForegradError

try:
    from foregrad.torch_compat.autograd import *
    from foregrad.torch_compat.distributed import *
    from foregrad.torch_compat.dynamo import *
    from foregrad.torch_compat.fake import *
    from foregrad.torch_compat.modes import *
    from foregrad.torch_compat.operators import *
    from foregrad.torch_compat.tensors import *

    for _name in ("detours", "generators", "gpu", "levels", "profile_hook", "redefining", "streams", "thread_state"):
        importlib.import_module(f"{__name__}.{_name}")
except (AttributeError, ImportError) as error:
    raise ForegradError(
        f"foregrad cannot work with torch {torch.__version__}, which lacks a private name that it uses: {error}\n"
        "Upgrade foregrad, or install a torch that its README lists."
    ) from None

redefinitions = 0  # a trace from before the latest may hold an operator's old shapes and derivative
on_redefinition: list[Callable[[], None]] = []


def note_redefinition() -> None:
    global redefinitions
    redefinitions += 1
    for action in on_redefinition:
        action()
