"""The CUDA target: a kernel as one or two launches of CUDA C++, written against `native/cuda/foregrad.cuh`."""
