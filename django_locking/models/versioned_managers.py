"""Gives any manager of a versioned model the versioned queryset, keeping what is its own."""

from collections.abc import Callable, Iterable
from functools import cache, wraps
from typing import Any

from django.db import router, transaction

from django_locking.db.versions.scheme import scheme_of
from django_locking.models.versioned_queryset import Batch, VersionedQuerySet


def cover_manager(manager: Any) -> Any:
    manager.__class__ = _manager_class(type(manager))
    return manager


@cache
def _manager_class(original: Any) -> Any:
    if "covers" in vars(original):
        return original

    class Covered(original):  # type: ignore[misc]
        covers = original

        def __init_subclass__(cls, **kwargs: Any) -> None:
            # Django derives the manager of a reverse relation from the model's default manager.
            super().__init_subclass__(**kwargs)
            if cls.__name__ in ("RelatedManager", "GenericRelatedObjectManager"):
                cls.add = _keep_current(cls.add, many=False)
                cls.set = _keep_current(cls.set, many=True)

        def get_queryset(self, *args: Any, **kwargs: Any) -> Any:
            queryset = super().get_queryset(*args, **kwargs)
            if not isinstance(queryset, VersionedQuerySet):
                queryset.__class__ = _queryset_class(type(queryset))
            return queryset

        def __eq__(self, other: object) -> bool:
            # makemigrations compares it with the manager that a migration file names.
            return isinstance(other, original) and other.deconstruct() == self.deconstruct()

        __hash__ = original.__hash__

    return _named_like(original, Covered)


@cache
def _queryset_class(original: Any) -> Any:
    if issubclass(VersionedQuerySet, original):
        return VersionedQuerySet

    class Covered(original, VersionedQuerySet):  # type: ignore[misc, type-arg]
        def __reduce__(self) -> tuple[Any, ...]:
            return _unpickle_queryset, (original,), self.__getstate__()

    return _named_like(original, Covered)


def _unpickle_queryset(original: Any) -> Any:
    return object.__new__(_queryset_class(original))


def _named_like(original: type, covered: type) -> type:
    for name in ("__module__", "__name__", "__qualname__"):
        setattr(covered, name, getattr(original, name))
    return covered


def _keep_current(method: Callable[..., None], *, many: bool) -> Callable[..., None]:
    """add() and set() change the instances they get, so those that were current stay so."""

    def run(manager: Any, objs: Iterable[Any], call: Callable[[], None]) -> None:
        scheme, model = scheme_of(manager.model), manager.model
        assert scheme is not None
        using = router.db_for_write(model, instance=manager.instance)
        saved = [obj for obj in objs if isinstance(obj, model) and obj.pk is not None]
        batch = Batch(scheme, using, saved)
        # With bulk=False they save one by one, and a refusal must not doom an outer transaction.
        with transaction.atomic(using):
            batch.lock()
            call()
            batch.written((), every_row=False)

    @wraps(method)
    def add(manager: Any, *objs: Any, **options: Any) -> None:
        run(manager, objs, lambda: method(manager, *objs, **options))

    @wraps(method)
    def set_(manager: Any, objs: Iterable[Any], **options: Any) -> None:
        objs = tuple(objs)
        run(manager, objs, lambda: method(manager, objs, **options))

    return set_ if many else add
