from importlib import import_module
from importlib.util import find_spec

from django.apps import AppConfig
from django.utils.translation import gettext_lazy as _


class LockingConfig(AppConfig):
    name = "django_locking"
    verbose_name = _("Locking")

    def ready(self) -> None:
        if find_spec("rest_framework"):
            import_module("django_locking.serializers")
