import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import Group
from django.db import connection
from django.urls import path

from django_locking import (
    LockBackendError,
    LockLost,
    LockTimeout,
    StaleObjectError,
    UnexpectedValueError,
)

pytestmark = pytest.mark.urls(__name__)

ERRORS = {
    "stale": StaleObjectError(Group, "secret", 1),
    "unexpected": UnexpectedValueError("status", "S", "secret"),
    "busy": LockTimeout("secret\n\x1b[2J is held"),
    "lost": LockLost("lost"),
    "down": LockBackendError("down"),
    "other": KeyError("other"),
}


def fail(request, error):
    if request.method == "POST":
        Group.objects.create(name="written")
    raise ERRORS[error].with_traceback(None)


async def afail(request, error):
    raise ERRORS[error].with_traceback(None)


urlpatterns = [path("sync/<error>", fail), path("async/<error>", afail)]


@pytest.fixture(autouse=True)
def middleware(settings):
    settings.MIDDLEWARE = ["django_locking.middleware.LockingErrorMiddleware"]


@pytest.fixture(params=["sync", "async"])
def get(request, client, async_client):
    send = client.get if request.param == "sync" else async_to_sync(async_client.get)
    return lambda error, accept="*/*": send(f"/{request.param}/{error}", headers={"Accept": accept})


@pytest.mark.once
@pytest.mark.parametrize("accept", ["text/html", "application/json"])
@pytest.mark.parametrize(
    ("error", "status", "retry_after"),
    [("stale", 409, None), ("unexpected", 409, None), ("busy", 503, "1")],
)
def test_contention_gets_its_status_and_reveals_nothing(get, accept, error, status, retry_after):
    response = get(error, accept)
    assert (response.status_code, response.get("Retry-After")) == (status, retry_after)
    assert response["Content-Type"].startswith(accept)
    assert "Someone else" in response.text
    assert "secret" not in response.text
    assert "no-store" in response["Cache-Control"]


@pytest.mark.once
@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("text/html,application/xhtml+xml,*/*;q=0.8", "text/html"),
        ("*/*", "application/json"),
        ("application/vnd.api+json", "application/json"),
        ("text/html;q=0.1,application/json", "application/json"),
        (";;q=x,", "application/json"),
    ],
)
def test_browsers_get_html_and_scripts_json(get, accept, expected):
    assert get("stale", accept)["Content-Type"].startswith(expected)


@pytest.mark.once
@pytest.mark.parametrize("error", ["lost", "down", "other"])
def test_faults_stay_faults(get, error):
    with pytest.raises(type(ERRORS[error])):
        get(error)


@pytest.mark.once
def test_a_project_template_replaces_the_page(get, settings, tmp_path):
    (tmp_path / "409.html").write_text("Ours: {{ detail }}")
    settings.TEMPLATES = [{**settings.TEMPLATES[0], "DIRS": [tmp_path]}]
    assert get("stale", "text/html").text.startswith("Ours: Someone else")


@pytest.mark.once
def test_the_cause_is_logged_as_one_line_of_text(get, caplog):
    get("busy")
    assert r"/busy: secret \x1b[2J is held" in caplog.text


@pytest.mark.django_db
def test_atomic_requests_still_roll_back(client, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    assert client.post("/sync/stale").status_code == 409
    assert not Group.objects.exists()
