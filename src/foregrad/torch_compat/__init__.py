"""Every private name of torch that foregrad uses, so that a new torch release touches one folder.

`dispatcher` and `registry` have those that only the toolkit needs. They are not imported here, so that compiling works
with a torch that lacks one.
"""

# ruff: noqa: F403
from collections.abc import Callable

from foregrad.torch_compat.autograd import *
from foregrad.torch_compat.dynamo import *
from foregrad.torch_compat.fake import *
from foregrad.torch_compat.modes import *
from foregrad.torch_compat.operators import *
from foregrad.torch_compat.tensors import *

redefinitions = 0  # a trace from before the latest may hold an operator's old shapes and derivative
on_redefinition: list[Callable[[], None]] = []


def note_redefinition() -> None:
    global redefinitions
    redefinitions += 1
    for action in on_redefinition:
        action()
