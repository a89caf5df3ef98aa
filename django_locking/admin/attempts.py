"""What the admin's hooks know of the request that they serve."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any

from django.db import connections, router
from django.db.models import Model
from django.http import HttpRequest

from django_locking.db.conflicts import is_aborted_by_rival
from django_locking.exceptions import StaleObjectError


@dataclass
class Attempt:
    # Gets the row that the view fetches, or None, and may stop the view by raising.
    check: Callable[[Any], None] | None = None
    # Validation passed, and the view went on to write.
    writing: bool = False
    # The write was refused, and the view runs again only to show the form.
    refused: bool = False


def attempt(request: HttpRequest) -> Attempt:
    # Tests and tools call an admin's hooks with None for the request.
    attributes: dict[str, Attempt] = getattr(request, "__dict__", {})
    return attributes.setdefault("locking_attempt", Attempt())


def with_check(get_object: Callable[..., Any]) -> Callable[..., Any]:
    def checked(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        row = get_object(request, *args, **kwargs)
        if check := attempt(request).check:
            check(row)
        return row

    return checked


def again(request: HttpRequest, **changes: Any) -> HttpRequest:
    """A copy of the request, with these attributes, for a second run of its view."""
    repeated = copy(request)
    vars(repeated)["locking_attempt"] = Attempt(refused=True)
    for name, value in changes.items():
        setattr(repeated, name, value)
    return repeated


def is_lost_race(error: Exception, model: type[Model]) -> bool:
    """Whether another writer came first, and the database can still be read to say so."""
    if isinstance(error, StaleObjectError):
        return True
    connection = connections[router.db_for_write(model)]
    return is_aborted_by_rival(error) and not connection.in_atomic_block
