"""foregrad: an ahead-of-time compiler for PyTorch training."""

from foregrad.api.direct import aot_function, aot_module
from foregrad.errors import DataDependentError, FallbackWarning, ForegradError

__all__ = ["DataDependentError", "FallbackWarning", "ForegradError", "aot_function", "aot_module"]
