"""What eager does on a GPU, with CUDA or ROCm."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from foregrad.device_types import DeviceType
from foregrad.torch_compat import gpu


def gpu_count() -> int:
    """None count until CUDA has been initialised, which is not for us to do."""
    return len(torch.cuda.default_generators) if torch.cuda.is_initialized() else 0


class GpuDevice(DeviceType):
    multiplies_ties = chooses_attention_by_mask = draws_without_generator = True

    def has_fused_recurrent_layers(self) -> bool:
        return bool(torch.backends.cudnn.enabled)

    def default_generators(self) -> dict[str, torch.Generator]:
        return {f"cuda:{index}": torch.cuda.default_generators[index] for index in range(gpu_count())}

    def generator_name(self, device: Any) -> str:
        torch.cuda.init()
        index = device if isinstance(device, int) else torch.device(device).index
        return f"cuda:{torch.cuda.current_device() if index is None else index}"

    def rng_detours(self, take: Callable[[str], Tensor], restore: Callable[[str, Tensor], None]) -> dict[str, Any]:
        name = self.generator_name
        return {
            "torch.cuda.random.get_rng_state": lambda original, device="cuda": take(name(device)),
            "torch.cuda.random.set_rng_state": lambda original, new_state, device="cuda": restore(
                name(device), new_state
            ),
        }

    def save_generator(self, generator: torch.Generator) -> Callable[[], object]:
        """It only points to its state, and can be made to point to another's."""
        state, holder = generator.get_state(), generator.graphsafe_get_state()
        return lambda: (generator.graphsafe_set_state(holder), generator.set_state(state))

    @contextlib.contextmanager
    def drawing_from(self, generator: torch.Generator, name: str) -> Iterator[None]:
        shared = self.default_generators()[name]
        holder = shared.graphsafe_get_state()
        try:
            shared.graphsafe_set_state(generator)
            yield
        finally:
            shared.graphsafe_set_state(holder)

    def current_streams(self) -> list[int]:
        return [*map(gpu.raw_stream, range(gpu_count()))]

    def is_capturing(self) -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
