"""Versions and row locks, beside django-concurrency and plain Django."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from django.db import transaction

from benchmarks import floor, peers
from benchmarks.case import OURS, Measure, Side, case
from benchmarks.crowd import HOLD, crowd
from benchmarks.models import Plain, Versioned
from benchmarks.timing import timed
from django_locking import retry_on_conflict

SAVES = 100


def on_own_row(model: Callable[[], Any], measure: Callable[[Any], Measure]) -> Measure:
    """The model is looked up late, so that a missing peer fails on its own line."""
    prepared = cache(lambda: measure(model().objects.create()))
    return lambda stretch: prepared()(stretch)


ours = partial(on_own_row, lambda: Versioned)
plain = partial(on_own_row, lambda: Plain)
concurrent = partial(on_own_row, lambda: peers.concurrency_models.Concurrent)


def bump(row: Any, hold: bool = False) -> None:
    if hold:
        time.sleep(HOLD)
    row.count += 1
    row.save()


def saves(row: Any) -> Measure:
    @transaction.atomic
    def work() -> None:
        for _ in range(SAVES):
            bump(row)

    return timed(work, SAVES)


def with_locked(row: Any, hold: bool = False) -> None:
    with type(row).objects.locked(pk=row.pk) as fresh:
        bump(fresh, hold)


def with_select_for_update(row: Any, hold: bool = False) -> None:
    with transaction.atomic():
        bump(type(row).objects.select_for_update().get(pk=row.pk), hold)


def unguarded(row: Any, hold: bool = False) -> None:
    bump(type(row).objects.get(pk=row.pk), hold)


def in_retry_loop(row: Any, hold: bool) -> None:
    while True:
        with suppress(peers.concurrency_errors.RecordModifiedError):
            return unguarded(row, hold)


def alone(update: Callable[[Any], None]) -> Callable[[Any], Measure]:
    return lambda row: timed(partial(update, row))


def contended(update: Callable[[Any, bool], None]) -> Callable[[Any], Measure]:
    return lambda row: crowd(partial(update, row, True), partial(_count, type(row), row.pk))


def _count(model: Any, pk: int) -> int:
    return int(model.objects.get(pk=pk).count)


@case("save", "save() in a transaction", rounds=11)
def save(store: str) -> list[Side]:
    return [
        Side(OURS, ours(saves)),
        Side("django-concurrency", concurrent(saves), {"time": 3}, peer=True),
        Side("plain Django, no version", plain(saves), {"time": 1.2}, peer=True),
        Side(floor.FLOOR, timed(partial(floor.Row().saves, SAVES), SAVES)),
    ]


@case("locked", "locked(pk=…) and save", rounds=21)
def locked(store: str) -> list[Side]:
    usual, target = alone(with_select_for_update), 1.5 if store == "sqlite" else 2
    return [
        Side(OURS, ours(alone(with_locked))),
        Side("select_for_update, django-concurrency", concurrent(usual), {"time": target}, True),
        Side("select_for_update, no version", plain(usual), peer=True),
        Side(floor.FLOOR, timed(floor.Row().read_and_save)),
    ]


@case("row-contended", "8 processes on one row", rounds=3)
def row_contended(store: str) -> list[Side]:
    row, retried = floor.Row(), concurrent(contended(in_retry_loop))
    bare = partial(row.read_and_save, hold=True)
    sides = [
        Side(f"{OURS}, retry_on_conflict", ours(contended(retry_on_conflict(unguarded)))),
        Side("django-concurrency, retry loop", retried, {"rate": 1.5, "worst": 2}, peer=True),
        Side(f"{OURS}, locked()", ours(contended(with_locked))),
    ]
    if store != "sqlite":  # It ignores FOR UPDATE.
        usual = plain(contended(with_select_for_update))
        sides.append(Side("select_for_update, no version", usual, peer=True))
    ceiling = crowd(bare, partial(_count, Versioned, row.pk), 1, seconds=0.2, between=0)
    return [*sides, Side(f"{floor.FLOOR}, one process, no pause", ceiling)]
