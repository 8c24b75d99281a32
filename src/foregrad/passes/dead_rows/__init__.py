"""Spares the matmuls of a last layer the rows that nothing reads, as when a classifier takes one token.

`stretches.py` carries the live rows back through row-wise operators. `masking.py` zeroes the others before each matmul,
which then skips them. What follows is wrong in those rows, so `gradients.py` proves that a backward multiplies them
only by zeros, and `magnitudes.py` that they are finite, both here and in eager.
"""
