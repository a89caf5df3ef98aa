import time
from datetime import timedelta

import pytest
from django.db import connection, transaction
from django.db.models import BooleanField
from django.db.models.expressions import RawSQL

from django_locking import LockLost, LockTimeout, lock

from .models import Owner, Page, Wallet
from .rivals import commits, execute, held, only_on, servers

pytestmark = [commits, pytest.mark.usefixtures("own_connection")]

SET_LIMITS = {
    "sqlite": "PRAGMA busy_timeout = 20",
    "mysql": "SET innodb_lock_wait_timeout = 0, max_statement_time = 7",
    "postgresql": "SET lock_timeout = 20; SET statement_timeout = 7000",
}[connection.vendor]
READ_LIMITS = {
    "sqlite": "PRAGMA busy_timeout",
    "mysql": "SELECT @@innodb_lock_wait_timeout, @@max_statement_time",
    "postgresql": "SELECT current_setting('lock_timeout'), current_setting('statement_timeout')",
}[connection.vendor]


@pytest.fixture
def wallet():
    return Wallet.objects.create()


@pytest.mark.parametrize("wait", [None, 0, 0.0001, timedelta(milliseconds=50)])
def test_a_timeout_leaves_the_outer_transaction_and_the_settings(wallet, wait):
    with held(Wallet.objects.locked(pk=wallet.pk)):
        execute(SET_LIMITS)
        before = execute(READ_LIMITS)
        with transaction.atomic():
            if connection.vendor != "sqlite":
                Owner.objects.create()
            block = Wallet.objects.locked(pk=wallet.pk, wait=wait)
            with pytest.raises(LockTimeout, match=r"rowlocks\.Wallet"), block:
                pass
            assert execute(READ_LIMITS) == before
    assert Owner.objects.count() == (connection.vendor != "sqlite")


def test_a_wait_under_a_second_is_not_rounded_up(wallet):
    with held(Wallet.objects.locked(pk=wallet.pk), seconds=0.9):
        started = time.monotonic()
        with pytest.raises(LockTimeout) as caught, Wallet.objects.locked(pk=wallet.pk, wait=0.1):
            pass
    assert time.monotonic() - started >= 0.1
    assert caught.value.wait == 0.1


@pytest.mark.parametrize("wait", [0.95, timedelta(days=3000)])
def test_a_wait_outlasts_the_connections_shorter_limit(wallet, wait):
    with held(Wallet.objects.locked(pk=wallet.pk), seconds=0.15):
        execute(SET_LIMITS)
        with Wallet.objects.locked(pk=wallet.pk, wait=wait) as mine:
            assert mine == wallet


def test_the_body_runs_under_the_connections_own_settings(wallet):
    execute(SET_LIMITS)
    before = execute(READ_LIMITS)
    with transaction.atomic():
        with Wallet.objects.locked(pk=wallet.pk, wait=3):
            assert execute(READ_LIMITS) == before
        with pytest.raises(Wallet.DoesNotExist), Wallet.objects.locked(pk=-1, wait=3):
            pass
        assert execute(READ_LIMITS) == before
    assert execute(READ_LIMITS) == before


@pytest.mark.parametrize("allowed", range(3))
def test_settings_go_back_when_queries_start_to_fail(wallet, allowed):
    before, budget = execute(READ_LIMITS), iter(range(allowed))

    def lose_lease(run, *arguments):
        if next(budget, None) is None:
            raise LockLost("lost")
        return run(*arguments)

    block = Wallet.objects.locked(pk=wallet.pk, wait=3)
    with pytest.raises(LockLost), connection.execute_wrapper(lose_lease), block as mine:
        mine.save()
        mine.save()
    assert execute(READ_LIMITS) == before


@servers
def test_a_lease_that_ends_during_the_wait_stops_the_write_and_leaves_the_settings(wallet):
    with held(Wallet.objects.locked(pk=wallet.pk), seconds=0.4):
        before = execute(READ_LIMITS)
        with (
            pytest.raises(LockLost),
            lock("rowlocks", max_hold=0.15) as lease,
            Wallet.objects.locked(pk=wallet.pk, wait=20),
        ):
            while not lease.lost:
                time.sleep(0.01)
            Owner.objects.create()
    assert (execute(READ_LIMITS), Owner.objects.count()) == (before, 0)


@pytest.mark.parametrize("wait", [0, 0.05])
def test_the_wait_covers_a_rivals_uncommitted_insert(wait):
    with (
        held(Page.objects.locked_or_create(url="/")),
        pytest.raises(LockTimeout),
        Page.objects.locked_or_create(url="/", wait=wait),
    ):
        pass


@servers
def test_a_slow_query_on_free_rows_is_not_a_timeout(wallet):
    sql = "SLEEP(0.05) = 0" if connection.vendor == "mysql" else "pg_sleep(0.05) IS NOT NULL"
    with Wallet.objects.filter(RawSQL(sql, (), BooleanField())).locked(wait=0.01) as mine:
        assert mine == wallet


@only_on("mysql")
def test_the_statements_for_oracle_mysql_work_and_restore_the_session(wallet, monkeypatch):
    with held(Wallet.objects.locked(pk=wallet.pk)):
        execute("SET innodb_lock_wait_timeout = 33")
        monkeypatch.setattr(connection, "mysql_is_mariadb", False)
        for wait in (0, 0.2):
            with pytest.raises(LockTimeout), Wallet.objects.locked(pk=wallet.pk, wait=wait):
                pass
            assert execute(READ_LIMITS)[0] == 33


@only_on("sqlite")
def test_sqlite_explains_why_it_did_not_wait(wallet):
    with held(Wallet.objects.locked(pk=wallet.pk)), transaction.atomic():
        Wallet.objects.get()
        with pytest.raises(LockTimeout, match="IMMEDIATE"), Wallet.objects.locked(wait=5):
            pass
    assert connection.transaction_mode is None
