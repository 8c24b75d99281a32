"""What the backends for GPUs share: all but the generating and the launching of kernels."""
