"""Attention masks that a graph computes from positions, lengths and the like, and that are never built as tensors.

`subgraph.py` gives attention the mask's formula in their place, and `bounds.py` tells it which blocks it can skip.
"""
