"""What eager does in its own way on each type of device, which a trace must do likewise. backends/ has the subclasses.

It is apart from `Target`, since it holds whichever backend makes the device's kernels.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foregrad.ir.types import TensorType


class DeviceType:
    """The defaults are those of a device that we know nothing of."""

    is_host = False  # its memory is Python's and NumPy's, and a kernel can run on zeros there to show its layouts
    # Its dropout, recurrent layers, instance norm and transformer layers compute just what their equations do.
    follows_equations = False
    checks_classes = False  # in `one_hot`
    keeps_wide_statistics = False  # a norm with float32 weights gives float32 statistics of 16-bit data
    pools_densely = False  # `max_pool1d` has another kernel where no gradient is needed, whose result is contiguous
    resizes_deterministically = False  # otherwise torch spells `interpolate` out when that is asked for
    multiplies_ties = False  # the derivative of `max` multiplies by a mask, and does not select
    chooses_attention_by_mask = False  # it has fused kernels that take none
    draws_without_generator = False  # some of its RNG kernels take none, and use the default one

    def has_fused_recurrent_layers(self) -> bool:
        """A library runs a whole layer in one call, which beats a loop."""
        return False

    # Generators

    def default_generators(self) -> dict[str, torch.Generator]:
        """By the name of each device that is in use."""
        return {}

    def generator_name(self, device: Any) -> str:
        """Of the default generator that the device's RNG ops use."""
        return "cpu"

    def rng_detours(self, take: Callable[[str], Tensor], restore: Callable[[str, Tensor], None]) -> dict[str, Any]:
        """Stand-ins for torch's functions that get and set a default generator's state."""
        return {}

    def save_generator(self, generator: torch.Generator) -> Callable[[], object]:
        """Gives the function that puts it back."""
        state = generator.get_state()
        return lambda: generator.set_state(state)

    def drawing_from(self, generator: torch.Generator, name: str) -> contextlib.AbstractContextManager[None]:
        """For `draws_without_generator`: makes that default generator advance the given one's state."""
        raise NotImplementedError

    # Streams

    def current_streams(self) -> list[int]:
        return []

    def is_capturing(self) -> bool:
        """Whether the user is recording launches into a graph."""
        return False


DEVICE_TYPES: dict[str, DeviceType] = {}  # by torch's name for each. backends/ fills it in
_UNKNOWN = DeviceType()


def device_type(item: Tensor | TensorType | torch.device) -> DeviceType:
    device = item if isinstance(item, torch.device) else item.device
    return DEVICE_TYPES.get(device.partition(":")[0] if isinstance(device, str) else device.type, _UNKNOWN)


def default_generators() -> dict[str, torch.Generator]:
    return {name: item for type in DEVICE_TYPES.values() for name, item in type.default_generators().items()}


def current_streams() -> list[int]:
    return [stream for type in DEVICE_TYPES.values() for stream in type.current_streams()]


def is_capturing() -> bool:
    return any(type.is_capturing() for type in DEVICE_TYPES.values())
