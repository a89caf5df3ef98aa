"""What a lock store must provide: one record per name, changed by single atomic steps.

A back end knows nothing of queues, semaphores or renewal. It offers compare-and-swap on a record,
and one-step shortcuts to take, extend and free a name that nobody else wants. Every step may be
sent twice, has a time limit, and raises LockBackendError when it fails. All text is ASCII, and
all times are microseconds by the store's clock.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from django.core.checks import CheckMessage
from django.core.exceptions import ImproperlyConfigured

from django_locking.durations import seconds

DEFAULT_TIMEOUT = 5.0


class Record(NamedTuple):
    """A name as it was at `now`."""

    name: str
    now: int
    revision: int  # Rises with every change. With `fence`, identifies this state of the name.
    fence: int  # Of the latest grant.
    since: int  # When the latest grant began.
    expires: int  # When the latest grant ends; 0 once it is freed.
    crowd_expires: int  # When the last claim in `crowd` ends; 0 without one.
    token: str  # The owner of the latest grant.
    terms: str  # Opaque, one line.
    crowd: str  # Opaque lines. If anyone waits, it starts with the first waiter's token and " 0 ".


class Backend(ABC):
    option_defaults: ClassVar[dict[str, Any]] = {}

    def __init__(self, alias: str, options: dict[str, Any]) -> None:
        """Must not connect. Raises ImproperlyConfigured for bad settings."""
        defaults = {"TIMEOUT": DEFAULT_TIMEOUT, **self.option_defaults}
        if unknown := options.keys() - defaults.keys():
            raise ImproperlyConfigured(
                f"LOCKS[{alias!r}] has unknown OPTIONS {sorted(unknown)}; "
                f"the known ones are {sorted(defaults)}."
            )
        self.alias = alias
        self.options = {**defaults, **options}
        try:
            self.timeout = seconds("TIMEOUT", self.options["TIMEOUT"])
        except (TypeError, ValueError) as error:
            raise ImproperlyConfigured(f"LOCKS[{alias!r}]: {error}") from None

    @abstractmethod
    def take(self, name: str, token: str, terms: str, duration: int) -> int | None:
        """Grant the name if both `expires` and `crowd_expires` have passed; return the fence.

        A fence is at least the store's clock, and above every earlier fence of the name.
        """

    @abstractmethod
    def extend(self, grants: Sequence[tuple[str, str]], duration: int) -> int:
        """Make each unexpired (name, token) last at least `duration` from now; count them."""

    @abstractmethod
    def free(self, name: str, token: str) -> bool:
        """End the latest grant if it is `token`'s, and wake the first waiter."""

    @abstractmethod
    def read(self, name: str) -> Record | None:
        """The name's record. None will do for a name that nobody holds or waits for."""

    @abstractmethod
    def swap(self, old: Record, new: Record, wake: Sequence[str]) -> bool:
        """Store `new` if the revision and fence are still `old`'s, and wake those tokens."""

    @abstractmethod
    def scan(self) -> Iterable[Record]:
        """At least every record that has not expired, once each."""

    @abstractmethod
    def prune(self) -> None:
        """Look at some hundreds of records and delete the dead ones."""

    def pause(self, token: str, poll: float, limit: float) -> None:
        """Sleep for `poll` seconds or, where the store can wake `token`, for up to `limit`."""
        time.sleep(poll)

    def check_deployment(self) -> list[CheckMessage]:
        """Server settings that would undo a guarantee, for `check --deploy`."""
        return []
