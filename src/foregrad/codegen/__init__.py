"""From a pure graph of ATen operators to fused kernels: decompose, simplify, fuse, then render for a target."""
