"""Another connection commits after the view has validated, and before it writes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.messages import get_messages
from django.db import OperationalError, connection, connections, transaction
from django.db.models import F

from django_locking.forms import VersionedUpdateView
from tests.editing.models import Product, Variant
from tests.editing.urls import PlainProductAdmin, ProductAdmin

pytestmark = [
    pytest.mark.django_db(transaction=True),
    pytest.mark.skipif(
        connection.vendor == "sqlite", reason="SQLite lets nobody commit during a transaction"
    ),
]


@pytest.fixture
def interpose(monkeypatch):
    def interpose(cls, method, write):
        original, pending = getattr(cls, method), [write]

        def run():
            try:
                pending.pop()()
            finally:
                connections.close_all()

        def late(*args, **kwargs):
            if pending:
                with ThreadPoolExecutor() as pool:
                    pool.submit(run).result()
            return original(*args, **kwargs)

        monkeypatch.setattr(cls, method, late)

    return interpose


def raise_price():
    Product.objects.update(price=F("price") + 1)


def assert_refused(page):
    assert "Nothing was" in page.text
    assert not list(get_messages(page.response.wsgi_request))
    assert not LogEntry.objects.exists()


@pytest.mark.parametrize("atomic_requests", [False, True])
def test_the_change_form_shows_the_merge(mine, url, interpose, monkeypatch, atomic_requests):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", atomic_requests)
    interpose(ProductAdmin, "save_model", raise_price)
    page = mine(url).submit(name="Pot")
    assert_refused(page)
    assert page.submit().saved
    assert Product.objects.values_list("name", "price").get() == ("Pot", 31.5)


def test_a_serialization_failure_shows_the_merge(mine, url, interpose):
    page = mine(url)
    interpose(ProductAdmin, "save_model", raise_price)
    with connection.cursor() as cursor:
        scope = "CHARACTERISTICS AS" if connection.vendor == "postgresql" else ""
        cursor.execute(f"SET SESSION {scope} TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    try:
        page = page.submit(name="Pot")
    finally:
        connection.close()
    assert_refused(page)
    assert page["price"] == "31.50"


def test_a_late_conflict_on_one_inline_rolls_back_the_parent_and_the_others(mine, url, interpose):
    green = Variant.objects.filter(colour="Green")
    interpose(ProductAdmin, "save_model", lambda: green.update(stock=9))
    page = mine(url).submit({"variant_set-0-stock": "1", "variant_set-1-stock": "2"}, name="Pot")
    assert_refused(page)
    assert Product.objects.get().name == "Kettle"
    assert sorted(Variant.objects.values_list("stock", flat=True)) == [5, 9]


def test_a_late_deletion_shows_what_was_typed(mine, url, interpose):
    interpose(ProductAdmin, "save_model", Product.objects.all().delete)
    page = mine(url).submit(description="My essay")
    assert_refused(page)
    assert "My essay" in page.text
    assert not Product.objects.exists()


def test_the_editable_list_shows_the_merge(mine, product, interpose):
    interpose(ProductAdmin, "save_model", raise_price)
    page = mine("/admin/editing/product/").submit({"form-0-on_sale": "on"})
    assert_refused(page)
    assert page.submit().saved
    assert Product.objects.values_list("on_sale", "price").get() == (True, 31.5)


def test_the_delete_confirmation_asks_again(mine, url, interpose):
    interpose(ProductAdmin, "delete_model", raise_price)
    assert_refused(mine(url.replace("change", "delete")).submit(button=None))
    assert Variant.objects.count() == 2


def try_to_lock():
    with pytest.raises(OperationalError), transaction.atomic():
        Product.objects.select_for_update(nowait=True).get()


def test_a_plain_admin_sees_a_write_up_to_validation_and_locks_out_later_ones(mine, url, interpose):
    url = url.replace("admin", "plain")
    page = mine(url)
    interpose(PlainProductAdmin, "get_form", raise_price)
    assert "Someone else changed this product" in page.submit(name="Pot").text
    interpose(PlainProductAdmin, "save_model", try_to_lock)
    assert mine(url).submit(name="Pot").saved


def test_the_selected_rows_are_locked_from_the_check_to_the_deletion(mine, product, interpose):
    interpose(ProductAdmin, "delete_queryset", try_to_lock)
    page = mine("/admin/editing/product/").submit(
        button="index", action="delete_selected", _selected_action=product.pk
    )
    assert page.submit(button=None).saved
    assert not Product.objects.exists()


def test_the_update_view_shows_the_merge(mine, product, interpose):
    interpose(VersionedUpdateView, "form_valid", raise_price)
    page = mine(f"/product/{product.pk}/").submit(name="Pot")
    assert "nothing was saved" in page.text
    assert page.submit().saved
    assert Product.objects.values_list("name", "price").get() == ("Pot", 31.5)
