"""Collectives, their groups, and the reducer of `DistributedDataParallel`."""

import sys
from types import FunctionType
from typing import Any

_C10D = "torch.distributed.distributed_c10d"  # which a build without distributed support lacks
_FILLING = "all_reduce", "all_gather", "all_to_all", "broadcast", "reduce", "scatter"  # how their names begin


def is_collective_function(function: Any) -> bool:
    """One that fills its first argument."""
    name = function.__name__ if type(function) is FunctionType and function.__module__ == _C10D else ""
    return name.startswith(_FILLING) and "object" not in name


def _undecorated(function: Any) -> str:
    return ".__wrapped__" + _undecorated(function.__wrapped__) if hasattr(function, "__wrapped__") else ""


COLLECTIVES = {  # by the name of the function inside their decorators
    f"{_C10D}:{name}{_undecorated(function)}": function
    for name, function in getattr(sys.modules.get(_C10D), "__dict__", {}).items()
    if is_collective_function(function)
}


def unusual_ddp_setting(ddp: Any) -> str | None:
    """One with which it needs the module's outputs, or does more than `prepare_reducer` and its gradients' hooks."""
    settings = {
        "find_unused_parameters": ddp.find_unused_parameters,
        "static_graph": ddp.static_graph,
        "mixed_precision": ddp.mixed_precision,
        "a delayed all-reduce": ddp._delay_all_reduce_params,
        "a hook on its buffers": hasattr(ddp, "buffer_hook"),
        "its Python reducer": ddp._use_python_reducer,
    }
    return next((name for name, is_set in settings.items() if is_set), None)


def prepare_reducer(ddp: Any) -> None:
    """All that its forward does around its module's."""
    ddp._pre_forward(None)
    ddp._post_forward(None)


def process_group(group: Any) -> Any:
    """A functional collective may be given its name."""
    return sys.modules[_C10D]._resolve_process_group(group) if isinstance(group, str) else group


def collectives_so_far(group: Any) -> int:
    """Gloo counts sends and receives too."""
    return int(group._get_sequence_number_for_group())
