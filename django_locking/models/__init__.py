from django_locking.models.locking import LockingQuerySet
from django_locking.models.source_lock import SourceLock

__all__ = ["LockingQuerySet", "SourceLock"]
