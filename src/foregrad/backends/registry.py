"""Which backends there are, and which of them takes a device."""

from foregrad.backends.interface import Backend
from foregrad.targets import TARGETS, target_of

BACKENDS: dict[str, Backend] = {}  # by name


def register(backend: Backend, *device_types: str) -> None:
    BACKENDS[backend.name] = backend
    TARGETS.update(dict.fromkeys(device_types, backend))


def backend_of(device: str) -> Backend:
    """The device must have kernels."""
    backend = target_of(device)
    assert isinstance(backend, Backend)
    return backend
