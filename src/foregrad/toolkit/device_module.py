"""`torch.<device>`, the counterpart of `torch.cuda`."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from foregrad.torch_compat import dispatcher


class DeviceModule(dispatcher.DeviceModule, ModuleType):
    """One device, whose work is finished when a call returns, and which draws from the CPU's generator."""

    Stream, Event = torch.Stream, torch.Event
    synchronize = staticmethod(torch.accelerator.synchronize)
    current_device = staticmethod(torch.accelerator.current_device_index)
    set_device = staticmethod(torch.accelerator.set_device_index)
    current_stream = staticmethod(torch.accelerator.current_stream)
    set_stream = staticmethod(torch.accelerator.set_stream)
    empty_cache = staticmethod(torch.accelerator.empty_cache)
    memory_allocated = staticmethod(torch.accelerator.memory_allocated)
    max_memory_allocated = staticmethod(torch.accelerator.max_memory_allocated)
    reset_peak_memory_stats = staticmethod(torch.accelerator.reset_peak_memory_stats)

    def is_available(self) -> bool:
        return True

    def is_initialized(self) -> bool:
        return True

    def device_count(self) -> int:
        return 1

    def device(self, device: torch.device | str | int | None) -> torch.accelerator.device_index:
        index = torch.device(device).index if isinstance(device, torch.device | str) else device
        return torch.accelerator.device_index(index)

    def manual_seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device: Any = None) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor, device: Any = None) -> None:
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        """None, so `torch.autocast` warns and stays off."""
        return []
