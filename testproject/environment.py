"""Settings for the servers that DATABASE_URL and REDIS_URL name."""

from typing import Any
from urllib.parse import unquote, urlsplit

ENGINES = {
    "sqlite": "django.db.backends.sqlite3",
    "mysql": "django.db.backends.mysql",
    "postgres": "django.db.backends.postgresql",
    "postgresql": "django.db.backends.postgresql",
}


def database(url: str) -> dict[str, Any]:
    """A DATABASES entry for mysql://user:password@host:port/name, postgres://… or sqlite:///path."""
    parts = urlsplit(url)
    if parts.scheme not in ENGINES:
        raise ValueError(f"DATABASE_URL must start with one of: {'://, '.join(ENGINES)}://")
    return {
        "ENGINE": ENGINES[parts.scheme],
        "NAME": unquote(parts.path[1:]),
        "USER": unquote(parts.username or ""),
        "PASSWORD": unquote(parts.password or ""),
        "HOST": parts.hostname or "",
        "PORT": parts.port or "",
        "OPTIONS": {},
    }


def redis_cache(url: str) -> dict[str, Any]:
    """A CACHES entry for redis://host:port/number."""
    return {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": url}
