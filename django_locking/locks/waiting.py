"""Waiting in line for one name, a step at a time, so that sync and async callers share it."""

import time
from typing import NamedTuple

from django_locking.exceptions import LockTimeout
from django_locking.locks.grant import Grant
from django_locking.locks.ledger import SHARED, Claim, Ledger, edit, micros, moment

# A waiter that dies holds up the rest until its ticket ends.
TICKET_LIFE = 2.5
TICKET_REFRESH = 1.0
QUICKEST_POLL = 0.0001
SLOWEST_POLL = 0.02  # For the first in line; the others in proportion to their place.


class Pause(NamedTuple):
    poll: float  # When to look again.
    limit: float  # The same, for a waiter that the store wakes.


def take(grant: Grant, text: str) -> bool:
    """The one step that gets a name that nobody else wants."""
    asked = time.monotonic()
    fence = grant.backend.take(grant.key, grant.token, text, micros(_first_duration(grant)))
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
    def __init__(self, grant: Grant, text: str, wait: float, give_up: float) -> None:
        self._grant, self._text, self._wait, self._give_up = grant, text, wait, give_up
        self._arrived = 0  # By the store's clock. Kept if the ticket lapses, and with it the place.
        self._fence, self._fence_seen = 0, 0.0

    def step(self) -> Pause | None:
        """Look at the line once. None means that the name is granted."""
        grant = self._grant
        ledger, outcome = edit(grant.backend, grant.key, lambda each: (each, self._advance(each)))
        if isinstance(outcome, Exception):
            raise outcome
        if outcome is None:
            return None if take(grant, self._text) else Pause(0, 0)
        if isinstance(outcome, Pause):
            return outcome
        oldest = min(claim.fence for claim in ledger.holders)
        floor = oldest if grant.terms.limit == SHARED else outcome.fence
        started = ledger.asked - max(ledger.now - outcome.since, 0) / 1e6
        _begin(grant, started, outcome.fence, floor, outcome.terms.place)
        return None

    def _advance(self, ledger: Ledger) -> Claim | Pause | Exception | None:
        if ledger.record is None:
            return None
        token, terms = self._grant.token, self._grant.terms
        if claim := ledger.holder(token):  # An earlier step landed but its reply did not.
            return claim
        self._arrived = self._arrived or ledger.now
        ticket, ahead = None, []
        for waiter in ledger.waiters:
            if waiter.token == token:
                ticket = waiter
                break
            if waiter.since > self._arrived:
                break
            ahead.append(waiter)
        if ledger.admits(terms.limit, ahead):
            return ledger.grant(token, terms, _first_duration(self._grant))
        blockers = ledger.holders + ahead
        if error := self._refusal(ledger, blockers[0]):
            ledger.drop(token)
            return error
        refresh_at = ledger.now + micros(TICKET_LIFE - TICKET_REFRESH)
        if ticket is None or ticket.expires <= refresh_at:
            ticket = Claim(token, 0, self._arrived, ledger.now + micros(TICKET_LIFE), self._text)
            ledger.put(ticket)
        return self._pause(ledger, ticket.expires - refresh_at, blockers, len(ahead))

    def _refusal(self, ledger: Ledger, blocker: Claim) -> Exception | None:
        name, limit, theirs = self._grant.name, self._grant.terms.limit, blocker.terms
        if error := disagreement(name, limit, theirs.limit):
            return error
        if not self.out_of_time(ledger):
            return None
        since = moment(blocker.since)
        return LockTimeout(
            f"Lock {name!r} is still busy after {self._wait:g} s: "
            f"{'held' if blocker.fence else 'awaited'} since {since:%Y-%m-%d %H:%M:%S} UTC by "
            f"{theirs.holder}. Try again later, or pass a longer wait.",
            name=name,
            wait=self._wait,
            holder=str(theirs.holder),
            since=since,
        )

    def out_of_time(self, ledger: Ledger) -> bool:
        return ledger.asked >= self._give_up

    def _pause(self, ledger: Ledger, refresh_in: int, blockers: list[Claim], place: int) -> Pause:
        if ledger.fence != self._fence:
            self._fence, self._fence_seen = ledger.fence, ledger.asked
        # Nobody announces an expiry, so that is a time to look as well.
        expiry_in = min(claim.expires for claim in blockers) - ledger.now
        limit = max(min(min(refresh_in, expiry_in) / 1e6, self._give_up - time.monotonic()), 0)
        # The longer the line has stood still, the less a moment's delay matters.
        pace = min(max((ledger.asked - self._fence_seen) / 10, QUICKEST_POLL), SLOWEST_POLL)
        return Pause(min(pace * (1 + 4 * place), 0.5, limit), limit)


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
