"""Locks in the `source_lock` table. Every step is one statement, so none can stall half done."""

from collections.abc import Iterable, Sequence
from typing import Any

from django.db import DEFAULT_DB_ALIAS

from django_locking.backends.base import Backend, Record
from django_locking.db.channel import Pruner, channel_to, digest, placeholders

# A freed row stays this long, so that fences still rise if the server's clock is set back.
RETENTION = 600_000_000

STORED = Record._fields[2:]


class DatabaseBackend(Backend):
    option_defaults = {"DATABASE": DEFAULT_DB_ALIAS}

    def __init__(self, alias: str, options: dict[str, Any]) -> None:
        super().__init__(alias, options)
        channel = channel_to(self.options["DATABASE"], self.timeout)
        self._execute = channel.execute
        self._now, self._greatest = now, greatest = channel.now, channel.greatest
        self._select = f"SELECT name, {now}, {', '.join(STORED)} FROM source_lock"
        self._live = f"(expires > {now} OR crowd_expires > {now})"
        self._pruner = Pruner(
            channel, "source_lock", f"since < {now} - {RETENTION} AND NOT {self._live}"
        )
        self._take = channel.upsert(
            "source_lock",
            values={
                "digest": "%s",
                "name": "%s",
                "token": "%s",
                "terms": "%s",
                "expires": f"{now} + %s",
                "since": now,
                "fence": now,
                "revision": "0",
                "crowd": "''",
                "crowd_expires": "0",
            },
            when="{old[expires]} <= {new[since]} AND {old[crowd_expires]} <= {new[since]}",
            changes={
                "fence": greatest + "({old[fence]} + 1, {new[since]})",
                "revision": "{old[revision]} + 1",
                **{
                    column: f"{{new[{column}]}}"
                    for column in ("token", "terms", "since", "crowd", "crowd_expires", "expires")
                },
            },
            returning="fence",
        )

    def take(self, name: str, token: str, terms: str, duration: int) -> int | None:
        rows = self._execute(self._take, (digest(name), name, token, terms, duration)).rows
        return rows[0][0] if rows else None

    def extend(self, grants: Sequence[tuple[str, str]], duration: int) -> int:
        # A token belongs to one name, so the two lists need not be matched pair by pair.
        return self._execute(
            "UPDATE source_lock SET revision = revision + 1, "
            f"expires = {self._greatest}(expires, {self._now} + %s) "
            f"WHERE digest IN ({placeholders(grants)}) AND token IN ({placeholders(grants)}) "
            f"AND expires > {self._now}",
            [duration, *(digest(name) for name, _ in grants), *(token for _, token in grants)],
        ).changed

    def free(self, name: str, token: str) -> bool:
        # The row stays: inserting and deleting one key over and over deadlocks on InnoDB.
        return bool(
            self._execute(
                "UPDATE source_lock SET revision = revision + 1, expires = 0, token = '' "
                "WHERE digest = %s AND token = %s",
                (digest(name), token),
            ).changed
        )

    def read(self, name: str) -> Record | None:
        rows = self._execute(f"{self._select} WHERE digest = %s", (digest(name),)).rows
        return Record(*rows[0]) if rows else None

    def swap(self, old: Record, new: Record, wake: Sequence[str]) -> bool:
        return bool(
            self._execute(
                f"UPDATE source_lock SET {' = %s, '.join(STORED)} = %s "
                "WHERE digest = %s AND revision = %s AND fence = %s",
                (*new[2:], digest(old.name), old.revision, old.fence),
            ).changed
        )

    def scan(self) -> Iterable[Record]:
        return map(Record._make, self._execute(f"{self._select} WHERE {self._live}").rows)

    def prune(self) -> None:
        self._pruner.prune()
