"""A connection of our own to the server of a django-redis cache.

The cache's client can't serve: its pool is drained by waiters and cut by CLOSE_CONNECTION, and
IGNORE_EXCEPTIONS would make an outage look like a busy lock.
"""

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
        """Run a command; in place of its name, (SHA-1, source) stands for a script."""
        if isinstance(request[0], str):
            return self._send(*request)
        try:
            return self._send("EVALSHA", request[0][0], *request[1:])
        except NoScriptError:
            return self._send("EVAL", request[0][1], *request[1:])

    def _send(self, *words: str | int) -> Any:
        # All words are ASCII, which makes this several times faster than the client's packer.
        body = "".join([f"${len(word)}\r\n{word}\r\n" for word in map(str, words)])
        self._connection.send_packed_command([f"*{len(words)}\r\n{body}".encode("ascii")], False)
        return self._connection.read_response()

    def close(self) -> None:
        self._connection.disconnect()


def dedicated_pool(alias: str, cache: str, allow_shared: bool) -> ConnectionPool:
    """The cache's pool, as a source of connection settings, unless clear() could wipe the locks."""

    def refusal(problem: str) -> ImproperlyConfigured:
        return ImproperlyConfigured(
            f"LOCKS[{alias!r}] uses the cache {cache!r}, {problem}. "
            + OWN_DATABASE.format(alias=alias)
        )

    if cache not in settings.CACHES:
        raise refusal("which is not in CACHES")
    try:
        pool: ConnectionPool = get_redis_connection(cache).connection_pool
    except NotImplementedError:
        raise refusal("which is not an unsharded django-redis cache") from None
    if not allow_shared:
        if cache == "default":
            raise refusal("so cache.clear() would free every lock")
        for other in caches:
            if other != cache and _databases(other) & _databases(cache):
                raise refusal(f"so clearing the cache {other!r} would free every lock")
    return pool


def _databases(cache: str) -> set[tuple[str, int, int]]:
    """The (server, port, number) of each Redis database behind a cache."""
    entry: dict[str, Any] = settings.CACHES[cache]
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
