"""A query inside a block needs a good lease, and ties its transaction to that lease."""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol

from django.db import OperationalError

from django_locking.db import transactions
from django_locking.db.conflicts import is_sqlite_busy
from django_locking.db.isolation import SQLITE_ADVICE, reads_from_snapshot
from django_locking.locks.grant import Grant
from django_locking.locks.transaction import FirstQuery, Transaction


class Guarded(Protocol):
    """A block that is being run, linked to the one around it."""

    outer: Any

    def grants(self) -> Iterable[Grant]: ...


innermost: ContextVar[Guarded | None] = ContextVar("django_locking.block", default=None)


def open_blocks() -> Iterator[Any]:
    block = innermost.get()
    while block is not None:
        yield block
        block = block.outer


def _guard_query(
    execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: dict[str, Any]
) -> Any:
    connection, block = context["connection"], innermost.get()
    if block is None and (connection.autocommit or not _notes_queries(connection)):
        return execute(sql, params, many, context)
    if isinstance(sql, str) and sql.startswith(("ROLLBACK", "RELEASE SAVEPOINT", "SAVEPOINT")):
        return execute(sql, params, many, context)
    grants = [grant for block in open_blocks() for grant in block.grants()]
    for grant in grants:
        grant.check()
    if not connection.autocommit:
        if grants and (transaction := Transaction.of(connection)):
            for grant in grants:
                transaction.depend_on(grant)
        if _notes_queries(connection) and not transactions.depth_of_test_case(connection):
            transactions.observers(connection).setdefault(FirstQuery, FirstQuery())
    try:
        return execute(sql, params, many, context)
    except OperationalError as error:
        if grants and is_sqlite_busy(error):
            error.add_note(SQLITE_ADVICE)
        raise


def _notes_queries(connection: Any) -> bool:
    notes: bool | None = connection.locking_notes_queries
    if notes is None:
        notes = connection.vendor == "sqlite" or reads_from_snapshot(connection)
        connection.locking_notes_queries = notes
    return notes


def install(connection: Any, **kwargs: Any) -> None:
    """Receives connection_created."""
    connection.locking_notes_queries = None
    if _guard_query not in connection.execute_wrappers:
        # First in the list, because execute_wrapper() pops the last when its block ends.
        connection.execute_wrappers.insert(0, _guard_query)
