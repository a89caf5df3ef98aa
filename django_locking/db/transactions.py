"""Tells observers how a connection's transaction and its savepoints end.

Django has on_commit() only: nothing runs before a commit, where a lost lease must stop it, or
after a rollback. So the first observer of a connection wraps a few methods of that one object.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

_POSTGRESQL_FAILED_TRANSACTION = 3


class Observer:
    """`savepoint` is the id of the savepoint that ends, or None for the whole transaction."""

    def committing(self, savepoint: str | None) -> None:
        """Runs before COMMIT or RELEASE SAVEPOINT. An error here rolls that work back."""

    def finished(self, savepoint: str | None, committed: bool) -> None:
        """Runs after the work was committed, released or rolled back. Must not raise."""


def observers(connection: BaseDatabaseWrapper) -> dict[object, Any]:
    """The observers of the open transaction, under keys of their own choice. Emptied at its end."""
    return _watch(connection).observers


def once_usable(connection: BaseDatabaseWrapper, callback: Callable[[], None]) -> None:
    """For finished(): hold back code that might query until atomic() has left its transaction."""
    if connection.autocommit or connection.in_atomic_block or not _watch(connection).by_atomic:
        callback()
    else:
        _watch(connection).held_back.append(callback)


def _watch(connection: BaseDatabaseWrapper) -> "_Watch":
    watch: _Watch | None = connection.__dict__.get("locking_watch")
    if watch is None:
        watch = connection.__dict__["locking_watch"] = _Watch(connection)
    if not watch.observers and connection.in_atomic_block:
        watch.by_atomic = connection.commit_on_exit
    return watch


def position(connection: BaseDatabaseWrapper) -> int:
    """A mark for work that is done now, to give to undoes() later."""
    return connection.savepoint_state


def undoes(savepoint: str | None, mark: int) -> bool:
    """Whether a rollback to `savepoint` undoes the work that was done at `mark`."""
    return savepoint is None or int(savepoint.rpartition("_x")[2]) <= mark


def depth_of_test_case(connection: BaseDatabaseWrapper) -> int:
    """How many of the open atomic blocks are a TestCase's own."""
    return sum(block._from_testcase for block in connection.atomic_blocks)  # type: ignore[attr-defined]


def outermost_savepoint(connection: BaseDatabaseWrapper) -> str | None:
    """Inside a TestCase, the savepoint that stands for the transaction of the code under test."""
    depth = depth_of_test_case(connection)
    savepoints: list[str | None] = connection.savepoint_ids[depth - 1 :]  # type: ignore[assignment]
    return savepoints[0] if depth and savepoints else None


class _Watch:
    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self.connection = connection
        self.observers: dict[object, Observer] = {}
        self.by_atomic = False
        self.held_back: list[Callable[[], None]] = []
        wrapped = partial(self._set_autocommit, connection.set_autocommit)
        connection.set_autocommit = wrapped  # type: ignore[method-assign]
        for name in ("commit", "savepoint_commit"):
            setattr(connection, name, partial(self._commit, getattr(connection, name)))
        for name in ("rollback", "savepoint_rollback", "close"):
            setattr(connection, name, partial(self._roll_back, name, getattr(connection, name)))

    def _set_autocommit(self, set_autocommit: Callable[..., None], *args: Any, **kw: Any) -> None:
        self.by_atomic = False
        try:
            set_autocommit(*args, **kw)
        finally:
            while self.held_back:
                self.held_back.pop(0)()

    def _commit(self, commit: Callable[..., None], sid: str | None = None) -> None:
        connection, arguments = self.connection, () if sid is None else (sid,)
        if not self.observers or (sid is None and connection.in_atomic_block):
            return commit(*arguments)
        # PostgreSQL answers the COMMIT of a failed transaction with a silent rollback.
        sound = connection.vendor != "postgresql" or (
            connection.connection is not None
            and connection.connection.info.transaction_status != _POSTGRESQL_FAILED_TRANSACTION
        )
        try:
            if sound:
                for observer in list(self.observers.values()):
                    observer.committing(sid)
        except BaseException:
            self._abort(sid)
            raise
        commit(*arguments)
        return self._finish(sid, sound)

    def _abort(self, sid: str | None) -> None:
        # atomic() rolls back only after a DatabaseError. After any other error it would turn
        # autocommit back on, and that commits.
        if sid is not None:
            self.connection.savepoint_rollback(sid)
            return
        try:
            self.connection.rollback()
        except Error:
            with suppress(Error):
                self.connection.close()

    def _roll_back(self, name: str, roll_back: Callable[..., None], sid: str | None = None) -> None:
        connection = self.connection
        refused = name == "rollback" and connection.in_atomic_block
        # close() leaves an in-memory SQLite database, and its transaction, as they are.
        ignored = name == "close" and getattr(connection, "is_in_memory_db", bool)()
        try:
            roll_back(*(() if sid is None else (sid,)))
        finally:
            if self.observers and not refused and not ignored:
                self._finish(sid, committed=False)

    def _finish(self, sid: str | None, committed: bool) -> None:
        current = list(self.observers.values())
        if sid is None:
            self.observers.clear()
        for observer in current:
            observer.finished(sid, committed)
