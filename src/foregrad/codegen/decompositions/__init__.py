"""Operators that need more than a table body can say: shape logic, or several results.

A rule takes a `Call` and the operator's arguments in schema order, with tensors as `Term`s. It returns a term or
number for each output, or `NotImplemented` to leave this call to ATen.
"""

from foregrad.codegen.decompositions import indexing, layout, losses, norms  # noqa: F401  (importing registers the rules)
from foregrad.codegen.decompositions.registry import RULES, Call

__all__ = ["RULES", "Call"]
