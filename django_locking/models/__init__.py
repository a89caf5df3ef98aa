from django_locking.models.source_lock import SourceLock

__all__ = ["SourceLock"]
