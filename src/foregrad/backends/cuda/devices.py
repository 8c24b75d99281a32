from foregrad.targets import target_of


def is_ours(device: str) -> bool:
    """Whether this backend makes its kernels."""
    return getattr(target_of(device), "name", None) == "cuda"
