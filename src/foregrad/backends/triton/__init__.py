"""Renders the loop IR as Triton, for NVIDIA's and AMD's GPUs. Only `prelude` and `compiler` import it."""
