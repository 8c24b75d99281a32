"""Operators that need more than a table body can say: shape logic, or several results.

A rule takes a `Call` and the operator's arguments in schema order, with tensors as `Term`s. It returns a term or
number for each output, or `NotImplemented` to leave this call to ATen. A rule that ignores an operand must not
choose by the layout of a gradient: that operand is not saved, and a gradient can arrive in any layout.
"""

# Importing them registers their rules.
from foregrad.operators import (  # noqa: F401
    bilinear,
    convolutions,
    gates,
    indexing,
    layout,
    losses,
    matmuls,
    norms,
    pools,
    resampling,
    windows,
)
from foregrad.operators.registry import RULES, RULES_IN_LAYOUT, Call, Rules

__all__ = ["RULES", "RULES_IN_LAYOUT", "Call", "Rules"]
