"""Builds CUDA kernels with NVRTC, and launches them through the driver. Neither needs the CUDA toolkit."""
