"""The part of a program's writer that names, allocates and views its tensors."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from foregrad.backends.source import SourceWriter
from foregrad.ir.graph import Node, Scalar, Value
from foregrad.ir.printer import Names
from foregrad.ir.schedule import Schedule, is_native
from foregrad.ir.types import TensorType
from foregrad.passes.lifetimes import Lifetimes
from foregrad.tensor_types import to_torch_dtype


class BufferWriter(SourceWriter):
    def __init__(self, schedule: Schedule, updates: Mapping[int, Value]) -> None:
        super().__init__()
        self.schedule, self.lifetimes, self.names = schedule, Lifetimes(schedule, updates), Names()
        self.devices = {buffer.type.device for call in schedule.calls for buffer in schedule.buffers(call)}
        self.allocated: set[Value] = set()
        self.position = 0  # of the call that is being written
        self.source = ""  # of the latest kernel
        self.reinterprets = False  # a view with another dtype is taken through the dispatcher
        # A buffer that Python needs only as one reshaped output is allocated in that shape, to spare the view.
        calls = (call for call in schedule.calls if isinstance(call, Node) and not is_native(call))
        uses = Counter(map(schedule.root, (*schedule.graph.outputs, *(arg for call in calls for arg in call.inputs))))
        self.reshaped = {
            root: output
            for output in schedule.graph.outputs
            if uses[root := schedule.root(output)] == 1 and root not in self.lifetimes.in_place and self._covers(output)
        }

    def _covers(self, view: Value) -> bool:
        root, offset = self.schedule.views.get(view, (None, 0))
        is_whole = root and not offset and (root.type.dtype, root.type.extent) == (view.type.dtype, view.type.numel)
        return bool(is_whole) and view.type.is_dense

    def allocate(self, buffer: Value) -> None:
        """For a kernel to write, unless an earlier one has begun to."""
        if buffer not in self.allocated:
            self.allocated.add(buffer)
            target, type = self.lifetimes.in_place.get(buffer), self.reshaped.get(buffer, buffer).type
            self.lines.append(f"{self.names[buffer]} = {self.names[target] if target else self.allocation(type)}")

    def take_over(self, buffer: Value, operand: Value, may_be_shared: bool) -> None:
        self.allocated.add(buffer)
        name, type = self.names[buffer], self.reshaped.get(buffer, buffer).type
        self.lines.append(f"{name} = {self.view(operand, type, 0)}")
        if may_be_shared:  # calls that are yet to be written read the operand by its name
            self.lines += [f"{self.names[operand]} = None", f"{self.names[operand]} = {name} = unshared({name})"]

    def free(self, buffers: list[Value]) -> None:
        raise NotImplementedError

    def note_effects(self, count: int | None) -> None:
        raise NotImplementedError

    def allocation(self, type: TensorType) -> str:
        raise NotImplementedError

    def view(self, root: Value, type: TensorType, offset: int) -> str:
        if type.dtype != root.type.dtype:
            self.reinterprets = True
            return f"reinterpret({self.names[root]}, {self.bind(type)}, {offset})"
        return f"view({self.names[root]}, {type.shape}, {type.strides}, {offset})"

    def expression(self, item: Any) -> str:
        if isinstance(item, Value):
            if item not in self.schedule.views:
                return self.names[item]
            root, offset = self.schedule.views[item]
            if root in self.allocated and self.reshaped.get(root) is item:
                return self.names[root]
            return self.view(root, item.type, offset)
        if isinstance(item, Scalar):
            return f"scalar({self.bind(item.value)}, {self.bind(to_torch_dtype(item.dtype))})"
        if type(item) is tuple:
            return f"[{', '.join(map(self.expression, item))}]"
        return repr(item) if item is None or type(item) in (int, bool) else self.bind(item)
