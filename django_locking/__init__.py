"""Stops concurrent requests and workers from overwriting each other."""

from django_locking.cache import cache_update
from django_locking.db.versions.overwrite import allow_overwrite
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
from django_locking.retry import retry_on_conflict

__all__ = [
    "ConflictError",
    "LockBackendError",
    "LockError",
    "LockLost",
    "LockTimeout",
    "LockingError",
    "StaleObjectError",
    "UnexpectedValueError",
    "allow_overwrite",
    "cache_update",
    "retry_on_conflict",
]
