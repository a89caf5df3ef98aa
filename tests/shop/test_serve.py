"""`make serve`, used in a browser."""

import re
import signal
import socket
import subprocess
import time

import pytest
from django.conf import settings
from playwright.sync_api import expect

from tests.browser import browser  # noqa: F401
from tools.servers import HOST, free_port

pytestmark = pytest.mark.once


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@pytest.fixture
def page(manage, shop_env, browser):  # noqa: F811
    """The shop's front page, after logging in as the server said to."""
    if settings.REDIS_URL:
        shop_env["REDIS_URL"] = settings.REDIS_URL
    port = free_port()
    command = [*manage, "serve", f"--port={port}"]
    with subprocess.Popen(command, env=shop_env, stdout=subprocess.PIPE, text=True) as server:
        try:
            greeting = "".join(server.stdout.readline() for _ in range(3))
            username, password = re.search(r"as (\w+) with password (\w+)", greeting).groups()
            while not listening(port):
                assert server.poll() is None
                time.sleep(0.05)
            page = browser.new_page(base_url=f"http://{HOST}:{port}")
            page.goto("/")
            page.fill("[name=username]", username)
            page.fill("[name=password]", password)
            page.click("[type=submit]")
            page.wait_for_url("/")
            yield page
        finally:
            server.send_signal(signal.SIGINT)
            try:
                server.wait(10)
            finally:
                server.kill()


def test_each_job_answers_at_the_counter_and_the_admin_shows_held_locks(page):
    for button, answer in [
        ("Sell", "Order 1 placed."),
        ("Ship", "Pickup booked."),
        ("Refund", "Refunded."),
        ("Refund", "That order has been refunded already."),
        ("Deposit", "Deposited."),
        ("Close", "That account is not empty."),
    ]:
        with page.expect_navigation():
            page.get_by_role("button", name=button).click()
        expect(page.get_by_role("status")).to_have_text(answer)
    expect(page.locator("body")).to_contain_text("Visit number 7")
    expect(page.locator("body")).to_contain_text("Mug: 2 left")

    for model in ("account", "order", "product", "refund", "shipment", "visit"):
        assert page.goto(f"/admin/shop/{model}/1/change/").status == 200
        assert page.url.endswith("/1/change/")

    page.goto("/admin/django_locking/sourcelock/")
    for name in ("import:catalogue", "price-list", "thumbnails"):
        expect(page.locator("body")).to_contain_text(name)
