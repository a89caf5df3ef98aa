"""Waiting in line for one name, a step at a time, so that sync and async callers share it."""

import time
from typing import NamedTuple

from django_locking.backends.base import Ticket
from django_locking.exceptions import LockTimeout
from django_locking.locks.grant import Grant
from django_locking.locks.ledger import FOREVER, SHARED, Ledger, edit, micros, moment

# A waiter that dies holds up the rest until its ticket ends.
TICKET_LIFE = 2.5
TICKET_REFRESH = 1.0
QUICKEST_POLL = 0.0001
SLOWEST_POLL = 0.025  # For the first in line; the others in proportion to their place.
LONGEST_PAUSE = 0.5


class Pause(NamedTuple):
    token: str
    poll: float  # When to look again.
    limit: float  # The same, for a waiter that the store wakes.


def take(grant: Grant, text: str, *, turn: bool) -> bool:
    """The one step that gets a name that nobody holds."""
    asked = time.monotonic()
    fence = grant.backend.take(grant.key, grant.token, text, micros(_first_duration(grant)), turn)
    if fence is not None:
        _begin(grant, asked, fence, floor=fence, place=0)
    return fence is not None


def _first_duration(grant: Grant) -> float:
    return max(min(grant.terms.ttl, grant.terms.max_hold), grant.min_hold)


def _begin(grant: Grant, started: float, fence: int, floor: int, place: int) -> None:
    grant.started, grant.granted = started, time.monotonic()
    grant.floor, grant.place = floor, place
    grant.confirm(started, grant.span(started))
    grant.fence = fence


class Waiter:
    """Only fairness rests on the queue. Exclusion rests on the record alone."""

    def __init__(self, grant: Grant, text: str, wait: float, give_up: float) -> None:
        self._grant, self._text, self._wait, self._give_up = grant, text, wait, give_up
        # Last in line until it has seen the store's clock. A ticket that lapses keeps its place.
        self._ticket = Ticket(grant.token, micros(2 * FOREVER), grant.terms.limit == SHARED, text)
        self._refresh_at = self._queued_at = self._first_at = 0.0
        self._joined_behind = 0

    def step(self, woken: bool) -> Pause | None:
        """Look at the line once. None means that the name is granted."""
        grant = self._grant
        if woken and grant.terms.limit == 1 and take(grant, self._text, turn=True):
            return None
        ledger = edit(grant.backend, grant.key, self._join_if_admitted, self._ticket)
        if claim := ledger.holders.get(grant.token):  # Also if a reply to take() went astray.
            oldest = min(each.fence for each in ledger.holders.values())
            floor = oldest if grant.terms.limit == SHARED else claim.fence
            started = ledger.asked - max(ledger.now - claim.since, 0) / 1e6
            _begin(grant, started, claim.fence, floor, claim.terms.place)
            self._leave_queue()
            return None
        if ledger.admits(grant.terms.limit):
            if not take(grant, self._text, turn=True):
                return Pause(grant.token, 0, 0)
            if grant.terms.limit != 1:
                self._leave_queue()
            return None
        if error := self._refusal(ledger):
            self._leave_queue()
            raise error
        if ledger.asked >= self._refresh_at:
            self._enqueue(ledger)
        return self._pause(ledger)

    def _join_if_admitted(self, ledger: Ledger) -> Ledger:
        grant = self._grant
        if (
            ledger.holders
            and grant.token not in ledger.holders
            and ledger.admits(grant.terms.limit)
        ):
            ledger.join(grant.token, grant.terms, _first_duration(grant))
        return ledger

    def _enqueue(self, ledger: Ledger) -> None:
        if not self._queued_at:
            self._queued_at, self._joined_behind = ledger.asked, ledger.record.ahead
            self._ticket = self._ticket._replace(since=ledger.now)
        self._refresh_at = time.monotonic() + TICKET_REFRESH
        self._grant.backend.enqueue(self._grant.key, self._ticket, micros(TICKET_LIFE))

    def _leave_queue(self) -> None:
        if self._queued_at:  # This also wakes the next waiter, for whom there may be room.
            self._grant.backend.dequeue(self._grant.key, self._grant.token)

    def _refusal(self, ledger: Ledger) -> Exception | None:
        name, claim = self._grant.name, next(iter(ledger.holders.values()), None)
        if claim and (error := disagreement(name, self._grant.terms.limit, claim.terms.limit)):
            return error
        if not self.out_of_time(ledger):
            return None
        holder = since = None
        cause = "others were waiting for it first"
        if claim:
            holder, since = str(claim.terms.holder), moment(claim.since)
            cause = f"held since {since:%Y-%m-%d %H:%M:%S} UTC by {holder}"
        return LockTimeout(
            f"Lock {name!r} is still busy after {self._wait:g} s: {cause}. "
            "Try again later, or pass a longer wait.",
            name=name,
            wait=self._wait,
            holder=holder,
            since=since,
        )

    def out_of_time(self, ledger: Ledger) -> bool:
        return ledger.asked >= self._give_up

    def _pause(self, ledger: Ledger) -> Pause:
        now, ahead = time.monotonic(), ledger.record.ahead
        # Nobody announces an expiry, so that is a time to look as well.
        expiries = [(claim.expires - ledger.now) / 1e6 for claim in ledger.holders.values()]
        limit = max(min(LONGEST_PAUSE, self._give_up - now, *expiries), 0)
        if ahead:  # Half the time that our turn should take to come, at the pace seen so far.
            pace = (now - self._queued_at) / (max(self._joined_behind - ahead, 0) + 1)
            poll = ahead * min(max(pace / 2, 5 * QUICKEST_POLL), SLOWEST_POLL)
        else:  # The longer we have stood first, the less a moment's delay matters.
            self._first_at = self._first_at or now
            poll = min(max((now - self._first_at) / 10, QUICKEST_POLL), SLOWEST_POLL)
        return Pause(self._grant.token, min(poll, limit), limit)


def disagreement(name: str, limit: int, other: int) -> ValueError | None:
    if limit == other or max(limit, other) <= 1:
        return None
    ours, theirs = (
        f"a semaphore of {each}" if each > 1 else "a lock, or a semaphore of 1"
        for each in (limit, other)
    )
    return ValueError(
        f"{name!r} is asked for as {ours} but is in use as {theirs}. Callers of one name must "
        "agree on its limit; to change it while the name is in use, use a new name."
    )
