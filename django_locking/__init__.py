"""Stops concurrent requests and workers from overwriting each other."""

from django_locking.exceptions import (
    ConflictError,
    LockBackendError,
    LockError,
    LockingError,
    LockLost,
    LockTimeout,
    StaleObjectError,
    UnexpectedValueError,
)

__all__ = [
    "ConflictError",
    "LockBackendError",
    "LockError",
    "LockLost",
    "LockTimeout",
    "LockingError",
    "StaleObjectError",
    "UnexpectedValueError",
]
