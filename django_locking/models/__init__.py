from django_locking.models.fields import VersionField, version_field
from django_locking.models.locking import LockingQuerySet
from django_locking.models.source_lock import SourceLock
from django_locking.models.versioned import VersionedManager, VersionedModel
from django_locking.models.versioned_queryset import VersionedQuerySet

__all__ = [
    "LockingQuerySet",
    "SourceLock",
    "VersionField",
    "VersionedManager",
    "VersionedModel",
    "VersionedQuerySet",
    "version_field",
]
