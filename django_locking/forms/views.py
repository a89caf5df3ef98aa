"""The generic update view, for a versioned model."""

from typing import Any

from django.db import router, transaction
from django.http import HttpResponse
from django.views.generic import UpdateView

from django_locking.exceptions import StaleObjectError
from django_locking.forms.form import VersionedFormMixin, extend


class VersionedUpdateView(UpdateView):  # type: ignore[type-arg]
    """Shows the merged form on a conflict, also one that arises after validation."""

    def get_form_class(self) -> Any:
        return extend(super().get_form_class(), VersionedFormMixin)

    def post(self, request: Any, *args: Any, **kwargs: Any) -> HttpResponse:
        try:
            with transaction.atomic(router.db_for_write(self.get_queryset().model)):
                return super().post(request, *args, **kwargs)
        except StaleObjectError:
            self.object = self.get_object()
            form: Any = self.get_form()
            form.refused = True
            form.is_valid()
            return self.form_invalid(form)
