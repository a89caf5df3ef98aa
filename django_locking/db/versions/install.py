"""Routes every write of one model through the version, by changing that model alone.

Inheritance can't do it. Django takes the base manager from the first base only, a user's manager
replaces ours, and the models that migrations get have no abstract bases at all.
"""

from collections.abc import Callable
from typing import Any

from django.db.models import CASCADE, DO_NOTHING, PROTECT, RESTRICT, SET_NULL, Model, QuerySet
from django.db.models.fields.related_descriptors import ForwardOneToOneDescriptor
from django.db.models.options import Options
from django.utils.functional import SimpleLazyObject, cached_property

from django_locking.db.versions.copies import note_parent
from django_locking.db.versions.instances import CheckedWrites
from django_locking.db.versions.scheme import Scheme, scheme_of


def install(model: Any, scheme: Scheme, cover_manager: Callable[[Any], Any]) -> None:
    _put_above_model(model)
    meta = model._meta
    meta.version_scheme, meta.cover_manager = scheme, cover_manager
    meta.__class__ = _VersionedOptions
    meta._expire_cache(reverse=False)
    for link in meta.parents.values():
        if link is not None and type(getattr(model, link.name)) is ForwardOneToOneDescriptor:
            setattr(model, link.name, _ParentLink(link))
    for field in meta.local_fields:
        handler = getattr(field.remote_field, "on_delete", None)
        if _may_update_by_pk(handler):
            field.remote_field.on_delete = _OnDelete(lambda handler=handler: handler)  # type: ignore[misc]


def _put_above_model(model: Any) -> None:
    order = model.__mro__
    if order[order.index(Model) - 1] is not CheckedWrites:
        bases = model.__bases__
        cut = 1 + max(index for index, base in enumerate(bases) if issubclass(base, Model))
        first = [base for base in bases[:cut] if base not in (Model, CheckedWrites)]
        model.__bases__ = (*first, CheckedWrites, *bases[cut:])


class _VersionedOptions(Options):  # type: ignore[type-arg]
    """Django makes the managers anew whenever the app registry changes."""

    cover_manager: Callable[[Any], Any]

    @cached_property
    def managers(self) -> Any:
        managers = super().managers
        for manager in managers:
            self.cover_manager(manager)
        return managers

    @cached_property
    def base_manager(self) -> Any:
        return self.cover_manager(super().base_manager)


class _ParentLink(ForwardOneToOneDescriptor):  # type: ignore[type-arg]
    """`child.parent_ptr` is built from the child's values, without a query or from_db()."""

    def get_object(self, instance: Any) -> Any:
        parent = super().get_object(instance)
        if scheme_of(parent) is not None:
            note_parent(parent, instance)
        return parent


def _may_update_by_pk(handler: Any) -> bool:
    return (
        callable(handler)
        and type(handler) is not _OnDelete
        and not hasattr(handler, "forced_collector")
        and handler not in (CASCADE, DO_NOTHING, PROTECT, RESTRICT, SET_NULL)
    )


class _OnDelete(SimpleLazyObject):  # type: ignore[type-arg]
    """An on_delete handler whose updates go through the base manager.

    The collector updates rows that it has fetched by a query of its own, as for SET_DEFAULT. To
    checks and migrations a lazy object is the handler itself.
    """

    def __call__(self, collector: Any, field: Any, sub_objs: Any, using: str) -> None:
        self.__reduce__()[1][0](collector, field, sub_objs, using)  # type: ignore[operator]
        for (updated, _), batches in collector.field_updates.items():
            if scheme_of(updated.model) is not None:
                rows = updated.model._base_manager.using(using)
                batches[:] = [_unfetched(batch, rows) for batch in batches]


def _unfetched(batch: Any, rows: QuerySet[Any]) -> Any:
    if not isinstance(batch, QuerySet):
        return rows.filter(pk__in=[row.pk for row in batch])
    return batch if batch._result_cache is None else batch.all()
