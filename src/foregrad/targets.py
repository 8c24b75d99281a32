"""What passes may ask of the backend that makes a device's kernels. backends/interface.py has the rest of it."""

from collections.abc import Collection

from foregrad.device_types import device_type
from foregrad.ir.graph import Node, Value
from foregrad.ir.loop_nest import Nest
from foregrad.ir.row_loops import Loops
from foregrad.ir.types import BOOL, DType, Shape, TensorType


class Target:
    """The defaults are those of a device that has no backend, whose operators all stay with ATen."""

    has_kernels = False
    # Each lane can address memory by itself. Otherwise lanes move together, and gathers take whole rows.
    has_independent_lanes = False
    has_atomics = False  # scatters then add in no fixed order
    has_deviations = False  # the primitive
    narrows_attention = False  # its kernel multiplies in 16 bits, if the operands were widened from those
    pads_matmuls = False  # its matrix instructions need aligned rows
    has_graphs = False  # it can replay a program whose launches do not depend on data
    tile_scale = 1  # logits and their tiles must be this many times as large as on a CPU, to keep it busy
    reports_errors = False  # a kernel goes on after a bad index, and then raises. Otherwise nothing can go on
    takes_masks_in_flash_attention = True  # in the kernel that stands in for ATen's, if it has one
    rounds_as_gpu = True  # ATen's kernels for the CPU treat scalars in their own way

    def choose_loops(self, nest: Nest) -> Loops | None:
        """None if it cannot run as one kernel."""
        raise NotImplementedError

    def takes_channels_last(self, convolution: Node) -> bool:
        """Of a convolution or its backward, on images."""
        return False

    def refuses_channels_last(self, convolution: Node) -> bool:
        """Even if its operands are so already."""
        return False

    def takes_as_they_are(self, convolution: Node) -> Collection[Value]:
        """The operands and results that gain nothing from being channels-last, even if the images are."""
        return ()

    def has_depthwise_kernel(self, convolution: Node) -> bool:
        return False

    def has_matmul_kernel(self, dtype: DType) -> bool:
        """One that skips zero rows, and takes an adapter along."""
        return False

    def computes_masks(self, attention: Node) -> bool:
        """Whether a kernel takes this call's place that can be given its mask as a formula."""
        return False

    def has_attention_kernel(self, queries: int, keys: int, head_sizes: Shape) -> bool:
        """One that is worth using for attention that is spelt out in float32."""
        return False


TARGETS: dict[str, Target] = {}  # by the type of device. backends/ fills it in
_NONE = Target()


def target_of(device: str) -> Target:
    return TARGETS.get(device.partition(":")[0], _NONE)


def has_kernels(type: TensorType) -> bool:
    """Whether generated kernels can read and write tensors of this type."""
    known_dtype = type.dtype.is_float or type.dtype.is_integer or type.dtype == BOOL
    return known_dtype and target_of(type.device).has_kernels and not type.sparse and 0 not in type.shape


def is_on_one_device(node: Node) -> bool:
    """A single number on the host can go to a GPU as an argument."""
    device = node.results[0].type.device
    types = (value.type for value in (*node.inputs, *node.results))
    return all(type.device == device or (device_type(type).is_host and type.extent == 1) for type in types)
