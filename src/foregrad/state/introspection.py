"""What a function asks about a tensor that a placeholder would answer in its own way.

A placeholder has the type of the caller's tensor, and nothing of how the caller came by it. Such a question is
answered for it, or guarded where the two agree, or else refused.
"""

from typing import Any

from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.inputs import is_traced
from foregrad.capture.placeholder import Placeholder, is_input_node
from foregrad.ir.graph import Phase
from foregrad.state.heap import Refusal
from foregrad.state.inputs import Inputs


class Introspection:
    def __init__(self, inputs: Inputs) -> None:
        self.inputs, self.tracer, self.reads = inputs, inputs.tracer, inputs.reads

    def class_of(self, value: Any) -> type:
        self.on_node(value)
        cls = type(self.inputs.original(value, is_compared=False)) if type(value) is Placeholder else type(value)
        return Tensor if cls is Placeholder else cls

    def is_inference(self, tensor: Tensor) -> bool:
        real = self._source(tensor)
        with torch_compat.no_function_modes():
            if real is not None:
                return real.is_inference()
            return self.tracer.is_for_inference or tensor.is_inference()

    def on_attribute(self, tensor: Tensor, name: str) -> None:
        if name == "grad" and self.tracer.phase == Phase.BACKWARD:
            self.tracer.check_grad_in_backward(tensor)
        if name == "_version":
            raise Refusal("reads a tensor's version counter")
        if name == "__dict__" and type(tensor) is Placeholder:
            raise Refusal("reads the __dict__ of a tensor that it has computed")
        if name in torch_compat.ORIGIN_ATTRIBUTES and (real := self._source(tensor)) is not None:
            with torch_compat.no_function_modes(), torch_compat.no_dispatch_modes():
                is_set = _is_set(real, name)
                check = f"{self.reads.bind(_is_set)}({self.inputs.name_of(real)}, {name!r})"
            self.reads.require(f"{check} is {is_set}", f"{self.reads.path_of(real)}.{name}")
            if is_set:
                raise Refusal(f"asks one of its inputs for {name}, which depends on how that was made")

    def on_node(self, value: Any) -> None:
        if is_input_node(value):
            raise Refusal("uses the autograd node of one of its inputs")

    def _source(self, tensor: Tensor) -> Tensor | None:
        """The caller's tensor whose memory this one shows."""
        if type(tensor) is Placeholder:
            with torch_compat.no_function_modes():
                owner = self.tracer.input_at.get(self.tracer.memory.storage(tensor))
            tensor = owner.tensor if owner else tensor
        real = self.inputs.original(tensor, is_compared=False)
        return None if is_traced(real) or torch_compat.is_transformed(real) else real


def _is_set(tensor: Tensor, name: str) -> bool:
    answer = getattr(tensor, name)
    return isinstance(answer, Tensor) or bool(answer() if callable(answer) else answer)
