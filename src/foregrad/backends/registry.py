"""Which backends there are, and which of them takes a device."""

from foregrad.backends.interface import Backend
from foregrad.targets import TARGETS, target_of

BACKENDS: dict[str, Backend] = {}  # by name
ALTERNATIVES: dict[str, tuple[Backend, str]] = {}  # likewise, with the name of the one that each can stand in for


def register(backend: Backend, *device_types: str) -> None:
    BACKENDS[backend.name] = backend
    TARGETS.update(dict.fromkeys(device_types, backend))


def register_alternative(backend: Backend, usual: str) -> None:
    """It runs the schedules that were made for the usual one, so the two must agree in all that a pass can ask."""
    ALTERNATIVES[backend.name] = backend, usual


def with_alternative(name: str | None) -> dict[str, Backend]:
    """By the name of each usual one."""
    return BACKENDS | {usual: backend for backend, usual in ALTERNATIVES.values() if backend.name == name}


def backend_named(name: str) -> Backend:
    return BACKENDS.get(name) or ALTERNATIVES[name][0]


def backend_of(device: str) -> Backend:
    """The device must have kernels."""
    backend = target_of(device)
    assert isinstance(backend, Backend)
    return backend
