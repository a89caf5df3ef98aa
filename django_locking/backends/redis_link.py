"""A connection of our own to the server of a django-redis cache.

The cache's client can't serve: its pool is drained by waiters and cut by CLOSE_CONNECTION, and
IGNORE_EXCEPTIONS would make an outage look like a busy lock.
"""

import hashlib
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qs, urlsplit

from django.conf import settings
from django.core.cache import caches
from django.core.exceptions import ImproperlyConfigured
from django_redis import get_redis_connection  # type: ignore[import-untyped]
from redis import ConnectionPool
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError, RedisError
from redis.retry import Retry

REDIS_ERRORS = (RedisError, OSError)

OWN_DATABASE = """Give the locks a Redis database number that nothing else uses:

    CACHES["locks"] = {{
        "BACKEND": "django_redis.cache.RedisCache",
        "LOCATION": "redis://127.0.0.1:6379/9",
    }}
    LOCKS[{alias!r}]["OPTIONS"] = {{"CACHE": "locks"}}

On a server with only one database, set "ALLOW_SHARED": True there and never clear its caches."""


def _pack(words: Iterable[str | int]) -> str:
    return "".join([f"${len(word)}\r\n{word}\r\n" for word in map(str, words)])


class Command:
    """The fixed words that a command starts with."""

    def __init__(self, *words: str, source: str = "") -> None:
        self.length, self.start, self.source = len(words), _pack(words), source


@cache
def script(name: str, key: str) -> Command:
    folder = files("django_locking.backends") / "lua"
    source = (folder / "common.lua").read_text() + (folder / f"{name}.lua").read_text()
    sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
    return Command("EVALSHA", sha, "1", key, source=source)


class RedisLink:
    def __init__(self, source: ConnectionPool, timeout: float) -> None:
        overrides = {
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "retry": Retry(NoBackoff(), 0),
            "decode_responses": True,
            "encoding": "utf-8",
        }
        self._connection = source.connection_class(**{**source.connection_kwargs, **overrides})
        self._connection.connect()  # With Sentinel, this is what asks for the master.

    def execute(self, *request: Any) -> Any:
        """Run `(command, arguments)`. A script is loaded if the server does not have it."""
        command, arguments = request
        # All words are ASCII, so this can be several times faster than the client's packer.
        packed = f"*{command.length + len(arguments)}\r\n{command.start}{_pack(arguments)}"
        self._connection.send_packed_command((packed.encode("ascii"),), False)
        try:
            return self._connection.read_response()
        except NoScriptError:
            self.execute(Command("SCRIPT", "LOAD"), (command.source,))
            return self.execute(command, arguments)

    def close(self) -> None:
        self._connection.disconnect()


def dedicated_pool(alias: str, name: str, allow_shared: bool) -> ConnectionPool:
    """The cache's pool, as a source of connection settings, unless clear() could wipe the locks."""

    def refusal(problem: str) -> ImproperlyConfigured:
        return ImproperlyConfigured(
            f"LOCKS[{alias!r}] uses the cache {name!r}, {problem}. "
            + OWN_DATABASE.format(alias=alias)
        )

    if name not in settings.CACHES:
        raise refusal("which is not in CACHES")
    try:
        pool: ConnectionPool = get_redis_connection(name).connection_pool
    except NotImplementedError:
        raise refusal("which is not an unsharded django-redis cache") from None
    if not allow_shared:
        if name == "default":
            raise refusal("so cache.clear() would free every lock")
        for other in caches:
            if other != name and _databases(other) & _databases(name):
                raise refusal(f"so clearing the cache {other!r} would free every lock")
    return pool


def _databases(name: str) -> set[tuple[str, int, int]]:
    """The (server, port, number) of each Redis database behind a cache."""
    entry: dict[str, Any] = settings.CACHES[name]
    location = entry.get("LOCATION", "")
    found = set()
    for url in location.replace(";", ",").split(",") if isinstance(location, str) else location:
        parts = urlsplit(str(url).strip())
        if parts.scheme == "unix":
            server, number = parts.path, ""
        elif parts.scheme in ("redis", "rediss", "valkey", "valkeys"):
            server, number = parts.hostname or "localhost", parts.path.strip("/")
        else:
            continue
        number = parse_qs(parts.query).get("db", [number])[0]
        options = entry.get("OPTIONS", {})
        number = number or options.get("CONNECTION_POOL_KWARGS", options).get("db", 0)
        server = "localhost" if server in ("127.0.0.1", "::1") else server
        found.add((server, parts.port or 6379, int(number)))
    return found
