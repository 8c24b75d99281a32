"""Seeing into compiled functions: what `explain`, `check` and TORCH_COMPILE_DEBUG are made of."""
