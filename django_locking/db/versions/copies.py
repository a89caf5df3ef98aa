"""Keeps an instance's version at what it has really seen.

A number alone can't say that. After a rollback another writer reaches the same number with other
values, and a copy that was given another primary key has not seen that row at all. So the
instance's `_state` also holds `version_key`, the key of the row that it saw, and `version_proviso`.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any, NamedTuple

from django.core.exceptions import ValidationError
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model, QuerySet

from django_locking.db.versions.journal import Work, last_write, record_write
from django_locking.db.versions.scheme import Scheme, clean_key

FIRST_VERSION = 1
_VERSIONS = range(-(2**63), 2**63 - 1)


class Proviso(NamedTuple):
    """A version that holds only if `work` commits.

    If it does not, a copy that wrote goes back to `before`. One that read is in doubt (`work` is
    None): it counts as current only if the row has the `values` that it read.
    """

    work: Work | None
    values: dict[str, Any] | None = None
    version: int | None = None
    before: "tuple[Any, Any, Proviso | None] | None" = None


def settle(instance: Any, name: str) -> Proviso | None:
    """Apply the commits and rollbacks since the last call. Return what is still uncertain."""
    state = instance._state
    proviso: Proviso | None = getattr(state, "version_proviso", None)
    while proviso is not None and proviso.work is not None:
        committed = proviso.work.current().committed
        if committed is None:
            break
        if committed:
            proviso = None
        elif proviso.before is None:
            proviso = Proviso(None, proviso.values)
        else:
            written = proviso.version
            version, state.version_key, proviso = proviso.before
            if instance.__dict__.get(name) == written:
                instance.__dict__[name] = version
        state.version_proviso = proviso
    return proviso


def held_values(instance: Model, scheme: Scheme) -> dict[str, Any]:
    data = instance.__dict__
    values = {f.attname: data[f.attname] for f in scheme.guarded if f.attname in data}
    for name, value in values.items():
        if isinstance(value, (dict, list)):
            values[name] = deepcopy(value)
    return values


def note_read(instance: Any, scheme: Scheme, using: str) -> None:
    state = instance._state
    state.version_key = instance.pk
    if scheme.name not in instance.__dict__:
        state.version_proviso = Proviso(None, held_values(instance, scheme))
    elif (work := last_write(using, scheme.root)) is not None:
        state.version_proviso = Proviso(work, held_values(instance, scheme))


def note_write(
    instance: Any, scheme: Scheme, connection: BaseDatabaseWrapper, version: int
) -> None:
    """The row now has this version, and the copy has seen all that led to it."""
    state, data = instance._state, instance.__dict__
    proviso = settle(instance, scheme.name)
    work = record_write(connection, scheme.root)
    if work is None:
        state.version_proviso = None
    else:
        before = data.get(scheme.name, FIRST_VERSION), _seen_key(instance), _folded(proviso)
        state.version_proviso = _folded(Proviso(work, None, version, before))
    state.version_key = instance.pk
    data[scheme.name] = version


def _folded(proviso: Proviso | None) -> Proviso | None:
    """Make one step of writes that share a fate, or the chain would grow with every save."""
    while proviso and proviso.work and proviso.before:
        older = proviso.before[2]
        if not (older and older.work and older.before):
            break
        if older.work.current() is not proviso.work.current():
            break
        proviso = Proviso(proviso.work, None, proviso.version, older.before)
    return proviso


def note_refresh(instance: Any, scheme: Scheme, fresh: Any, version: Any, lazy: bool) -> None:
    """`instance`, which had `version` (None: deferred), took over what `fresh` had loaded.

    `lazy`: it only loaded fields that were deferred.
    """
    state, data = instance._state, instance.__dict__
    if not lazy and scheme.is_whole(instance, fresh.__dict__):
        state.version_key = instance.pk
        state.version_proviso = getattr(fresh._state, "version_proviso", None)
        if scheme.name not in fresh.__dict__:
            data.pop(scheme.name, None)
        return
    if version is None:
        data.pop(scheme.name, None)
    else:
        # The lower one is the fresh one when a replica lags.
        data[scheme.name] = min(version, data[scheme.name])
    proviso = getattr(state, "version_proviso", None)
    if proviso is not None and proviso.values is not None:
        values = held_values(fresh, scheme) | proviso.values
        state.version_proviso = proviso._replace(values=values)


def note_insert(instance: Any, scheme: Scheme, connection: BaseDatabaseWrapper) -> None:
    # After a rollback the copy is new again, whichever row it came from.
    instance._state.version_key = instance._state.version_proviso = None
    note_write(instance, scheme, connection, instance.__dict__[scheme.name])


def note_unsure_insert(instance: Any, scheme: Scheme) -> None:
    """The copy was inserted, unless the database met a row with its key and kept that."""
    instance._state.version_key = instance.pk
    instance._state.version_proviso = Proviso(None, held_values(instance, scheme))


def note_parent(parent: Any, child: Any) -> None:
    """`parent` was made from the values of `child`, so it has seen no more than the child has."""
    if not hasattr(parent._state, "version_key"):
        parent._state.version_key = None if is_new(child, child._meta.version_scheme) else parent.pk
        parent._state.version_proviso = getattr(child._state, "version_proviso", None)


def prepare_pickle(instance: Any, scheme: Scheme, state: Any) -> None:
    """Give `state`, a copy of the instance's, the values by which an unpickled copy is judged."""
    proviso = getattr(state, "version_proviso", None)
    if proviso is not None and proviso.values is None:
        state.version_proviso = proviso._replace(values=held_values(instance, scheme))


def _seen_key(instance: Any) -> Any:
    # A from_db() that does not call super() leaves no key, nor does an older pickle.
    state = instance._state
    try:
        return state.version_key
    except AttributeError:
        return None if state.adding else instance.pk


def is_new(instance: Any, scheme: Scheme) -> bool:
    """Whether the copy has never seen a row with its present primary key."""
    settle(instance, scheme.name)
    seen, key = _seen_key(instance), instance.pk
    if seen is None or key is None:
        return True
    return bool(seen != key and clean_key(instance, seen) != clean_key(instance, key))


def seen_version(instance: Any, scheme: Scheme, using: str) -> int | None:
    """The version to check a write against. None: the copy is new, or known to be stale."""
    if is_new(instance, scheme):
        return None
    proviso = getattr(instance._state, "version_proviso", None)
    in_doubt = (proviso and proviso.work is None) or scheme.name not in instance.__dict__
    if in_doubt and not compare_with_row(instance, scheme, using):
        return None
    version = instance.__dict__[scheme.name]
    return version if type(version) is int and version in _VERSIONS else None


def compare_with_row(instance: Any, scheme: Scheme, using: str) -> bool:
    """End the doubt if the row has the values that the copy saw. Fill in a deferred version."""
    proviso = getattr(instance._state, "version_proviso", None)
    read = (proviso and proviso.values) or {}
    seen = {name: read.get(name, now) for name, now in held_values(instance, scheme).items()}
    rows: QuerySet[Any] = QuerySet(type(instance), using=using)
    row = rows.only(scheme.name, *seen).filter(pk=instance.pk).order_by("pk").first()
    if row is None:
        return False
    same = all(_equal(row, name, value) for name, value in seen.items())
    # A copy that differs saw some earlier version, and the row never returns to any of those.
    version = row.__dict__[scheme.name]
    held = instance.__dict__.setdefault(scheme.name, version if same else version - 1)
    if not same or held != version:
        return False
    instance._state.version_proviso = getattr(row._state, "version_proviso", None)
    return True


def _equal(row: Model, name: str, value: Any) -> bool:
    found, field = row.__dict__[name], row._meta.get_field(name)
    with suppress(ValidationError, TypeError, ValueError):
        return bool(found == value or found == field.to_python(value))  # type: ignore[union-attr]
    return False


def note_init(instance: Any, scheme: Scheme, given: dict[str, Any]) -> None:
    pk = scheme.root._meta.pk
    generated = pk.has_db_default() or (pk.has_default() and callable(pk.default))
    if generated and not given.keys() & {"pk", pk.name, pk.attname}:
        instance._state.default_key = instance.__dict__.get(pk.attname)


@contextmanager
def version_kept_on_error(instances: Iterable[Any], scheme: Scheme) -> Iterator[None]:
    """A copy whose insert fails is still a copy of the row that it came from."""
    held = []
    for instance in instances:
        settle(instance, scheme.name)
        held.append((instance, instance.__dict__.get(scheme.name)))
    try:
        yield
    except BaseException:
        for instance, version in held:
            instance.__dict__[scheme.name] = version
            if version is None:
                del instance.__dict__[scheme.name]
        raise


def prepare_insert(instance: Any, scheme: Scheme) -> bool:
    """Choose the version of a new row. Return whether no other row with its key can have it."""
    data, meta = instance.__dict__, scheme.root._meta
    fresh = _seen_key(instance) is None
    if fresh and data.get(scheme.name, FIRST_VERSION) != FIRST_VERSION:
        return False
    # A key that the caller chose may have been a deleted row's. Copies of that row would match
    # again if the count began at 1, so it begins at a number that the old row never reached.
    default = getattr(instance._state, "default_key", None) if fresh else None
    chosen: bool = instance._is_pk_set(meta) and getattr(instance, meta.pk.attname) != default
    data[scheme.name] = time.time_ns() // 1000 if chosen else FIRST_VERSION
    return chosen
