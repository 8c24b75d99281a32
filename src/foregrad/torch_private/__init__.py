"""Every private name of torch that foregrad uses, so that a new torch release touches one folder."""

# ruff: noqa: F403
from collections.abc import Callable

from foregrad.torch_private.autograd import *
from foregrad.torch_private.dynamo import *
from foregrad.torch_private.fake import *
from foregrad.torch_private.kernels import *
from foregrad.torch_private.modes import *
from foregrad.torch_private.operators import *
from foregrad.torch_private.tensors import *

redefinitions = 0  # a trace from before the latest may hold an operator's old shapes and derivative
on_redefinition: list[Callable[[], None]] = []


def note_redefinition() -> None:
    global redefinitions
    redefinitions += 1
    for action in on_redefinition:
        action()
