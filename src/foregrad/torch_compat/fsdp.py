"""The state that `fully_shard` gives a module. Nothing here imports FSDP, which is slow to load."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_PACKAGE = "torch.distributed.fsdp._fully_shard"


class Weight(NamedTuple):
    shard: Any  # the parameter between calls, a DTensor
    places: list[tuple[dict[str, Any], str]]  # the modules' tables that hold it, and its name in each
    shape: torch.Size  # once it is gathered
    rows: int  # of each rank's share, with padding
    shard_spec: Any
    spec: Any  # if it is a DTensor even then, under tensor parallelism


class Settings(NamedTuple):
    obstacle: str | None  # what takes FSDP's own hooks
    policy: Any = None  # of mixed precision
    sums: bool = False  # and divides afterwards, where it would average
    root_is_trained: bool = False


def _loaded(name: str) -> Any:
    return sys.modules.get(f"{_PACKAGE}._fsdp_{name}")


def is_sharded(module: nn.Module) -> bool:
    return bool(_loaded("state") and _loaded("state")._get_module_fsdp_state(module))


def hook_kind(function: Any) -> str | None:
    """For a hook of a sharded module, whether it runs "before" or "after" the forward."""
    if (module := _loaded("state")) is None:
        return None
    state = module.FSDPState
    return "before" if function is state._pre_forward else "after" if function is state._post_forward else None


def _groups(state: Any) -> list[Any]:
    return getattr(state, "_fsdp_param_groups", None) or [*filter(None, [state._fsdp_param_group])]


def settings_of(state: Any) -> Settings:
    """All that can change after `fully_shard`."""
    root, groups = state._state_ctx.iter_forward_root, _groups(state)
    if root is None or root is state:
        return Settings("as the outermost sharded module")
    if len(groups) != 1 or not hasattr(groups[0].mesh_info, "shard_process_group"):
        return Settings("whose parameters are not sharded on one mesh")
    (group,), collectives, prefetches = groups, _loaded("collectives"), (root, state)
    parameters, unused = group.fsdp_params, getattr(group, "reduce_scatter_unused_params", False)
    obstacles = {
        "without resharding it": not (group.reshard_after_backward and group.unshard_in_backward)
        or group.post_forward_mesh_info != group.mesh_info,
        "while it is gathered": not group.is_sharded or group._all_gather_result is not None,
        "without reducing its gradients": not (group.reduce_grads and group.all_reduce_grads)
        or group._partial_reduce_output is not None
        or any(map(_has_gradient, parameters)),
        "with explicit prefetching": any(
            s._states_to_forward_prefetch or s._states_to_backward_prefetch for s in prefetches
        ),
        "with its own collectives": type(group._all_gather_comm) is not collectives.DefaultAllGather
        or type(group._reduce_scatter_comm) is not collectives.DefaultReduceScatter
        or group._reduce_scatter_process_group is not group._all_gather_process_group,
        "with its own reduction": group._all_reduce_hook or group.gradient_divide_factor is not None or unused,
        "with unusual parameters": not all(map(_is_usual, parameters)) or len({p.orig_dtype for p in parameters}) != 1,
    }
    is_trained = any(p.sharded_param.requires_grad for each in _groups(root) for p in each.fsdp_params)
    obstacle = next((name for name, holds in obstacles.items() if holds), None)
    return Settings(obstacle, state._mp_policy, group.force_sum_reduction_for_comms, is_trained)


def _has_gradient(parameter: Any) -> bool:
    gathered = getattr(parameter, "_unsharded_param", None)
    return parameter.unsharded_accumulated_grad is not None or (gathered is not None and gathered.grad is not None)


def _is_usual(parameter: Any) -> bool:
    info, shard = parameter._module_info, parameter.sharded_param
    is_plain = type(shard._local_tensor) is Tensor and shard.is_floating_point() and not shard._backward_hooks
    is_placed = parameter.fsdp_placement.dim == 0 and not parameter.offload_to_cpu
    is_stored = all(type(each).__setattr__ is nn.Module.__setattr__ for each in (info.module, *info.shared_modules))
    is_spmd = getattr(parameter.mesh_info, "is_spmd_mesh", False)
    return is_plain and is_placed and is_stored and not is_spmd and info.module._parameters[info.param_name] is shard


def weights_of(state: Any) -> list[Weight]:
    def weight(parameter: Any) -> Weight:
        info, rows = parameter._module_info, parameter.padded_sharded_param_size[0]
        owners, names = (info.module, *info.shared_modules), (info.param_name, *info.shared_param_names)
        places = [(owner._parameters, name) for owner, name in zip(owners, names, strict=True)]
        spec = getattr(parameter, "_unsharded_dtensor_spec", None) or getattr(parameter, "_tp_spec", None)
        return Weight(parameter.sharded_param, places, parameter._orig_size, rows, parameter._sharding_spec, spec)

    return [*map(weight, _groups(state)[0].fsdp_params)]


def process_groups(state: Any) -> tuple[Any, Any]:
    """That across which it is sharded, and that across which it is replicated, if any."""
    (group,) = _groups(state)
    return group._all_gather_process_group, group._all_reduce_process_group if group._is_hsdp else None


def collectives() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The all-gather and the reduce-scatter that FSDP calls, which torch 2.13 renamed."""
    dist: Any = torch.distributed
    if hasattr(dist, "all_gather_single"):
        return dist.all_gather_single, dist.reduce_scatter_single
    return dist.all_gather_into_tensor, dist.reduce_scatter_tensor


def reduction(groups: tuple[Any, Any], gradients: Tensor, sums: bool) -> tuple[Any, Any, Any, Any]:
    """What to divide by before and after, and the operations of the reduce-scatter and of the all-reduce."""
    return _loaded("collectives")._get_gradient_divide_factors(
        *groups, gradients.dtype, gradients.device.type, None, sums
    )


def apply_to_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """It looks into the containers that FSDP does."""
    return _loaded("state")._apply_to_tensors(function, tree)
