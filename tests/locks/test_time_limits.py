"""A signal handler's exception, such as Celery's soft time limit, at each point of a lock's use."""

import gc
import sys
from contextlib import nullcontext, suppress
from contextvars import Context
from itertools import count

import pytest
from django.db import connection, transaction

from django_locking import LockTimeout, held_locks, lock
from django_locking.db.channel import CONNECTIONS, channel_to
from django_locking.db.process import background
from django_locking.locks import grant
from django_locking.locks.keeper import keeper
from django_locking.testing.contract.processes import Child
from django_locking.testing.contract.support import holder, needs_database, until

pytestmark = needs_database


class TimeLimit(Exception):
    pass


def interrupt(point, work):
    """Python runs signal handlers as a function starts and as a C function returns."""
    points = count()

    def profile(frame, event, argument):
        if event in ("call", "c_return") and next(points) == point:
            raise TimeLimit

    with suppress(TimeLimit, LockTimeout):
        sys.setprofile(profile)
        try:
            Context().run(work)
        finally:
            sys.setprofile(None)
    return next(points) > point


def at_rest():
    gc.collect(1)
    return not (keeper().live or keeper()._unfreed or keeper()._renew in background()._due)


def at_each_point(work, check, tidy_up=lambda: None):
    def run():
        grant.LONGEST_RENEWAL_PERIOD = 0.002  # Renewal is what finds a deserted lease.
        gc.disable()
        interrupt(-1, work)  # Fills the caches.
        point = 0
        while interrupt(point, work):
            tidy_up()
            until(at_rest, patience=10)
            until(check, patience=2)  # Sooner than a ticket lapses.
            point += 1
        return point, channel_to("default", 5.0).pool._lanes[False].qsize()

    points, permits = Child(run).result()
    assert (points > 100, permits) == (True, CONNECTIONS)


def test_a_block_leaves_no_lock_and_renewal_goes_on(lock, name, held):
    def work():
        with lock(name):
            pass

    at_each_point(work, lambda: not held())


@pytest.mark.once
@pytest.mark.parametrize("atomic", [True, False])
def test_a_transaction_leaves_no_lock(name, atomic):
    def work():
        with nullcontext() if atomic else transaction.atomic(), lock(name, atomic=atomic):
            pass

    def reconnect():  # Django's own atomic() can be left open too.
        connection.close()
        connection.connect()

    at_each_point(work, lambda: not held_locks("default", search=name), reconnect)


@pytest.mark.once
def test_a_wait_leaves_no_ticket(lock, name, queue_length):
    def work():
        with lock(name, wait=0.005):
            pass

    with holder(lock(name)):
        at_each_point(work, lambda: not queue_length())
