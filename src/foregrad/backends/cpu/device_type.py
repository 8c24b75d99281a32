"""What eager does on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foregrad.device_types import DeviceType


class CpuDevice(DeviceType):
    is_host = follows_equations = checks_classes = True
    keeps_wide_statistics = pools_densely = resizes_deterministically = True

    def default_generators(self) -> dict[str, torch.Generator]:
        return {"cpu": torch.default_generator}

    def rng_detours(self, take: Callable[[str], Tensor], restore: Callable[[str, Tensor], None]) -> dict[str, Any]:
        return {
            "torch.random.get_rng_state": lambda original: take("cpu"),
            "torch.random.set_rng_state": lambda original, new_state: restore("cpu", new_state),
        }
