"""The library's round trips on the bare driver, with the simplest statements that could serve."""

import sqlite3
import time
from collections.abc import Callable
from typing import Any

from django.core.cache import caches
from django.db import connection

from benchmarks.crowd import HOLD
from benchmarks.models import Versioned

FLOOR = "floor: the bare driver"
TABLE = Versioned._meta.db_table


class Row:
    """A row of the versioned table, reached past Django."""

    def __init__(self) -> None:
        self.pk, self.version = Versioned.objects.create().pk, 1
        mark, suffix = ("?", "") if connection.vendor == "sqlite" else ("%s", " FOR UPDATE")
        self.select = f"SELECT version, id, name, count FROM {TABLE} WHERE id = {mark}{suffix}"
        self.update = (
            f"UPDATE {TABLE} SET name = {mark}, count = count + 1, version = version + 1 "
            f"WHERE id = {mark} AND version = {mark}"
        )

    def saves(self, count: int) -> None:
        cursor = _cursor()
        cursor.execute("BEGIN")
        for _ in range(count):
            cursor.execute(self.update, ("name", self.pk, self.version))
            self.version += 1
        cursor.execute("COMMIT")

    def read_and_save(self, hold: bool = False) -> None:
        cursor = _cursor()
        cursor.execute("BEGIN")
        cursor.execute(self.select, (self.pk,))
        [(version, *_)] = cursor.fetchall()
        if hold:
            time.sleep(HOLD)
        cursor.execute(self.update, ("name", self.pk, version))
        cursor.execute("COMMIT")


def _cursor() -> Any:
    if connection.connection is None:
        connection.connect()
    return connection.connection.cursor()


def table_cycle() -> Callable[[], None]:
    """Two committed writes to one row. On SQLite that is in a WAL file, like the lock tables."""
    if connection.vendor == "sqlite":
        file = sqlite3.connect(f"{connection.settings_dict['NAME']}-floor", isolation_level=None)
        file.execute("PRAGMA journal_mode = WAL")
        cursor = file.cursor()
    else:
        cursor = _cursor()
    cursor.execute("CREATE TABLE floor_lock (id INTEGER PRIMARY KEY, held INTEGER)")
    cursor.execute("INSERT INTO floor_lock VALUES (1, 0)")

    def cycle() -> None:
        cursor.execute("UPDATE floor_lock SET held = 1 WHERE id = 1 AND held = 0")
        cursor.execute("UPDATE floor_lock SET held = 0 WHERE id = 1 AND held = 1")

    return cycle


def redis_client() -> Any:
    cache: Any = caches["default"]
    return cache.client.get_client()


def redis_cycle() -> Callable[[], None]:
    link = redis_client().connection_pool.get_connection()

    def cycle() -> None:
        link.send_command("SET", "floor", "token", "NX", "PX", 30_000)
        link.read_response()
        link.send_command("DEL", "floor")
        link.read_response()

    return cycle
