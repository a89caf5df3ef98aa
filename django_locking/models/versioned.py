"""The base class of models whose rows are never overwritten from a stale copy."""

from __future__ import annotations

from collections.abc import Collection
from typing import ClassVar, Self

from django.db import models

from django_locking.models.fields import VersionField
from django_locking.models.versioned_queryset import VersionedQuerySet


class VersionedManager(models.Manager.from_queryset(VersionedQuerySet)):  # type: ignore[misc]
    pass


class VersionedModel(models.Model):
    """Every write raises `version`, and one from a stale copy raises StaleObjectError."""

    version = VersionField()

    objects: ClassVar[VersionedManager[Self]] = VersionedManager()

    # A write to these fields alone is not checked and does not raise the version.
    unversioned_fields: ClassVar[Collection[str]] = ()

    class Meta:
        abstract = True
