"""Who holds a name and who waits for it: the rules of admission, for every back end."""

import json
import random
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple, TypeVar

from django_locking.backends.base import Backend, Record
from django_locking.exceptions import LockBackendError

T = TypeVar("T")

SHARED = 0  # As a limit: any number of holders. An exclusive lock has the limit 1.
FOREVER = 100 * 365 * 86400.0  # As a ttl. In microseconds it stays exact in Lua's doubles.


class Holder(NamedTuple):
    """Where a lock was asked for."""

    host: str
    pid: int
    thread: str
    line: str

    def __str__(self) -> str:
        return f"{self.host}, pid {self.pid}, {self.thread}, {self.line}"


class Terms(NamedTuple):
    limit: int
    place: int  # Which of a semaphore's places; otherwise 0.
    ttl: float  # 0 for a released lock that sits out its min_hold.
    max_hold: float
    holder: Holder

    def dump(self) -> str:
        return json.dumps(self, separators=(",", ":"))


@lru_cache(maxsize=1024)
def load_terms(text: str) -> Terms:
    limit, place, ttl, max_hold, holder = json.loads(text)
    return Terms(limit, place, ttl, max_hold, Holder(*holder))


class Claim(NamedTuple):
    """A grant or, with the fence 0, a ticket in the queue."""

    token: str
    fence: int
    since: int
    expires: int
    text: str

    @property
    def terms(self) -> Terms:
        return load_terms(self.text)


@lru_cache(maxsize=1024)
def _load_claim(line: str) -> Claim:
    token, fence, since, expires, text = line.split(" ", 4)
    return Claim(token, int(fence), int(since), int(expires), text)


class Ledger:
    """The live claims of a record. `asked` is our monotonic time just before it was read."""

    def __init__(self, record: Record | None, asked: float = 0.0) -> None:
        self.record, self.asked = record, asked
        self.holders: list[Claim] = []
        self.waiters: list[Claim] = []  # In order of arrival.
        self.changed = False
        self.now = self.fence = 0
        if record is not None:
            self.now, self.fence = now, fence = record.now, record.fence
            for claim in map(_load_claim, record.crowd.splitlines()):
                if claim.expires > now:
                    (self.holders if claim.fence else self.waiters).append(claim)
            if record.expires > now:
                self.holders.append(
                    Claim(record.token, fence, record.since, record.expires, record.terms)
                )

    def holder(self, token: str) -> Claim | None:
        return next((claim for claim in self.holders if claim.token == token), None)

    def admits(self, limit: int, ahead: list[Claim]) -> bool:
        """Whether there is room for one more beside the holders and the waiters `ahead`."""
        if limit != SHARED and len(self.holders) + len(ahead) >= limit:
            return False
        return all(claim.terms.limit == limit for claim in (*self.holders, *ahead))

    def grant(self, token: str, terms: Terms, duration: float) -> Claim:
        if terms.limit > 1:
            taken = {claim.terms.place for claim in self.holders}
            terms = terms._replace(place=min(set(range(len(taken) + 1)) - taken))
        self.fence = max(self.fence + 1, self.now)
        claim = Claim(token, self.fence, self.now, self.now + micros(duration), terms.dump())
        self.put(claim)
        return claim

    def put(self, claim: Claim) -> None:
        """Add a claim, in place of any that its token had."""
        self.drop(claim.token)
        (self.holders if claim.fence else self.waiters).append(claim)
        self.waiters.sort(key=lambda waiter: waiter.since)
        self.changed = True

    def drop(self, token: str) -> bool:
        for claims in (self.holders, self.waiters):
            for claim in claims:
                if claim.token == token:
                    claims.remove(claim)
                    self.changed = True
                    return True
        return False

    def save(self, backend: Backend) -> bool:
        old = self.record
        assert old is not None
        vacant = Claim("", self.fence, self.now, 0, "")
        latest = next((claim for claim in self.holders if claim.fence == self.fence), vacant)
        crowd = self.waiters + [claim for claim in self.holders if claim is not latest]
        new = Record(
            name=old.name,
            now=self.now,
            revision=old.revision + 1,
            fence=self.fence,
            since=latest.since,
            expires=latest.expires,
            crowd_expires=max((claim.expires for claim in crowd), default=0),
            token=latest.token,
            terms=latest.text,
            crowd="\n".join(["%s %d %d %d %s" % claim for claim in crowd]),  # noqa: UP031
        )
        # The first waiter, once in, wakes the next in the same way.
        wake = [first.token for first in self.waiters[:1] if self.admits(first.terms.limit, [])]
        return backend.swap(old, new, wake)


def edit(backend: Backend, key: str, change: Callable[[Ledger], T]) -> T:
    """Apply `change` to a name's ledger as one atomic step, by compare-and-swap."""
    started, collisions = time.monotonic(), 0
    while True:
        asked = time.monotonic()
        ledger = Ledger(backend.read(key), asked)
        result = change(ledger)
        if not ledger.changed or ledger.save(backend):
            return result
        collisions += 1
        if collisions > 10 and asked - started > backend.timeout:
            raise LockBackendError(
                f"The record of lock {from_key(key)!r} changed under every attempt to update it "
                f"for {backend.timeout:g} s: the store is overloaded."
            )
        if collisions > 1:
            time.sleep(random.random() * min(0.0001 * 2 ** min(collisions, 10), 0.02))


def to_key(name: str) -> str:
    """The name as printable ASCII, which every store keeps exactly."""
    return name.encode("unicode_escape").decode()


def from_key(key: str) -> str:
    return key.encode().decode("unicode_escape")


def micros(seconds: float) -> int:
    return int(seconds * 1_000_000) + 1


def moment(microseconds: int) -> datetime:
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=microseconds)
