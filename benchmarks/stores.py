"""Starts each store's private server."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryDirectory

from tools.servers import MariaDB, PostgreSQL, Redis

DATABASES = ("sqlite", "mariadb", "postgresql")
STORES = (*DATABASES, "redis")
SYNCED_MARIADB = (
    "--innodb-flush-log-at-trx-commit=1",
    "--innodb-flush-method=fsync",
    "--skip-debug-no-sync",
)


@contextmanager
def started(store: str, durable: bool) -> Iterator[dict[str, str]]:
    """Yields the variables that benchmarks.settings reads."""
    with ExitStack() as cleanup:
        redis = cleanup.enter_context(Redis()).url if store == "redis" else ""
        if store in ("sqlite", "redis"):
            database = f"sqlite:///{cleanup.enter_context(TemporaryDirectory())}/bench"
        else:
            server = (
                MariaDB(*SYNCED_MARIADB * durable)
                if store == "mariadb"
                else PostgreSQL(*["--fsync=on"] * durable)
            )
            database = cleanup.enter_context(server).create_database("bench")
            server.create_database("bench_aged")
        yield {"BENCH_DATABASE": database, "BENCH_REDIS": redis}
