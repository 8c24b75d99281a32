"""Computes a loss in tiles of rows, so that its logits never exist whole.

`region.py` finds the work on a matmul's wide result, and `body.py` writes it for one tile. Before partitioning,
`gradients.py` moves the backward's part of it into the forward. After that, `tiling.py` puts a loop in its place, over
only the rows that `liveness.py` cannot prove to give zeros.
"""
