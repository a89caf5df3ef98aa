"""Gives the editable list of a plain ModelAdmin the transaction that its change form has.

Django validates that list before it opens one. A row could then not be locked by its validation,
and a plain admin has no way to show a refusal of the save itself.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import wraps
from typing import Any

from django.apps import apps
from django.contrib.admin.sites import all_sites
from django.db import connections, router, transaction
from django.http import HttpRequest

from django_locking.models import version_field


def registered_admins(app_configs: Any = None) -> Iterator[Any]:
    for site in all_sites if apps.is_installed("django.contrib.admin") else ():
        for config in app_configs or apps.get_app_configs():
            yield from map(site.get_model_admin, filter(site.is_registered, config.get_models()))


def cover_editable_lists() -> None:
    for model_admin in registered_admins():
        cover_editable_list(model_admin)


def cover_editable_list(model_admin: Any) -> None:
    version = version_field(model_admin.model)
    if version is None or version.name not in model_admin.list_editable:
        return
    view = model_admin.changelist_view

    @wraps(view)
    def covered(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        using = router.db_for_write(model_admin.model)
        with transaction.atomic(using) if "_save" in request.POST else nullcontext():
            return view(request, *args, **kwargs)

    model_admin.changelist_view = covered


def is_covered(model_admin: Any) -> bool:
    connection = connections[router.db_for_write(model_admin.model)]
    return "changelist_view" in vars(model_admin) or connection.settings_dict["ATOMIC_REQUESTS"]
