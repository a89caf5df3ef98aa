"""Locks in the `source_lock` table. Every step is one statement, so none can stall half done."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from django.db import DEFAULT_DB_ALIAS

from django_locking.backends.base import STORED, Backend, Record, Ticket
from django_locking.db.channel import Pruner, channel_to, digest, placeholders

# A freed row stays this long, so that fences still rise if the server's clock is set back.
RETENTION = 600_000_000


class DatabaseBackend(Backend):
    option_defaults = {"DATABASE": DEFAULT_DB_ALIAS}

    def __init__(self, alias: str, options: dict[str, Any]) -> None:
        super().__init__(alias, options)
        channel = channel_to(self.options["DATABASE"], self.timeout)
        self._execute = channel.execute
        self._now, self._greatest = now, greatest = channel.now, channel.greatest
        self._select = f"SELECT name, {now}, {{ahead}}, {', '.join(STORED)} FROM source_lock"
        self._tickets = f"FROM source_lock_waiter w WHERE w.expires > {now}"
        self._live = f"(expires > {now} OR crowd_expires > {now})"
        self._pruner = Pruner(
            channel, "source_lock", f"fence < {now} - {RETENTION} AND NOT {self._live}"
        )
        take = partial(
            channel.upsert,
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
        self._take_in_turn = take()
        self._take = take(provided=f"NOT EXISTS (SELECT 1 {self._tickets} AND w.digest = %s)")
        self._enqueue = channel.upsert(
            "source_lock_waiter",
            values={
                **dict.fromkeys(("token", "since", "shared", "terms", "digest"), "%s"),
                "expires": f"{now} + %s",
            },
            changes={"expires": "{new[expires]}"},
            returning="expires",
        )

    def take(self, name: str, token: str, terms: str, duration: int, turn: bool) -> int | None:
        key = digest(name)
        if not turn:
            rows = self._execute(self._take, (key, name, token, terms, duration, key)).rows
        elif rows := self._execute(self._take_in_turn, (key, name, token, terms, duration)).rows:
            self.dequeue(name, token)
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
        # So does the token, so that a repeat of this step matches too.
        return bool(
            self._execute(
                "UPDATE source_lock SET revision = revision + 1, expires = 0 "
                "WHERE digest = %s AND token = %s",
                (digest(name), token),
            ).changed
        )

    def read(self, name: str, ticket: Ticket | None = None) -> Record:
        key, ahead = digest(name), "0"
        parameters: list[int | str] = [key]
        if ticket is not None:
            ahead = f"(SELECT COUNT(*) {self._tickets} AND w.digest = %s AND w.since < %s"
            ahead += " AND w.shared = 0)" if ticket.shared else ")"
            parameters = [key, ticket.since, key]
        sql = self._select.format(ahead=ahead) + " WHERE digest = %s"
        rows = self._execute(sql, parameters).rows
        return Record(*rows[0]) if rows else Record(name)

    def swap(self, old: Record, new: Record) -> bool:
        return bool(
            self._execute(
                f"UPDATE source_lock SET {' = %s, '.join(STORED)} = %s "
                "WHERE digest = %s AND revision = %s AND fence = %s",
                (*new[3:], digest(old.name), old.revision, old.fence),
            ).changed
        )

    def enqueue(self, name: str, ticket: Ticket, duration: int) -> None:
        token, since, shared, terms = ticket
        self._execute(self._enqueue, (token, since, int(shared), terms, digest(name), duration))

    def dequeue(self, name: str, token: str) -> None:
        self._execute("DELETE FROM source_lock_waiter WHERE token = %s", (token,))

    def scan(self) -> Iterable[tuple[Record, Sequence[str]]]:
        queues = defaultdict(list)
        for key, terms in self._execute(
            f"SELECT digest, terms {self._tickets} ORDER BY since"
        ).rows:
            queues[key].append(terms)
        rows = self._execute(f"{self._select.format(ahead=0)} WHERE {self._live}").rows
        return [(Record(*row), queues.get(digest(row[0]), ())) for row in rows]

    def prune(self) -> None:
        self._pruner.prune()
        self._execute(f"DELETE FROM source_lock_waiter WHERE expires < {self._now}")
