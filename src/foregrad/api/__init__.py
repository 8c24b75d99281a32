"""The ways in: the torch.compile backend, direct tracing and the command line."""
