"""foregrad: an ahead-of-time compiler for PyTorch training."""

from foregrad.api import hugging_face as _hugging_face
from foregrad.api.direct import aot_function, aot_module
from foregrad.errors import DataDependentError, FallbackWarning, ForegradError

__all__ = ["DataDependentError", "FallbackWarning", "ForegradError", "aot_function", "aot_module"]

_hugging_face.register_with_accelerate()
