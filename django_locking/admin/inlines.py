"""Inlines that carry each row's version."""

from typing import TYPE_CHECKING, Any

from django.contrib import admin
from django.http import HttpRequest

from django_locking.admin.attempts import attempt
from django_locking.forms.form import VersionedFormMixin, extend
from django_locking.forms.formsets import VersionedFormSetMixin

if TYPE_CHECKING:
    _Inline = admin.options.InlineModelAdmin[Any, Any]
else:
    _Inline = object

# Not the model field's name, so that the admin can still display the version.
STATE_NAME = "_version"
_TEMPLATE = "django_locking/editing/inline.html"


def versioned_form(form: type, request: HttpRequest) -> Any:
    catches = attempt(request).repeatable
    return extend(form, VersionedFormMixin, state_name=STATE_NAME, view_catches_races=catches)


class VersionedInlineMixin(_Inline):
    def get_formset(self, request: HttpRequest, obj: Any = None, **kwargs: Any) -> Any:
        if self.template != _TEMPLATE:
            self.wrapped_template, self.template = self.template, _TEMPLATE
        formset = super().get_formset(request, obj, **kwargs)
        form = versioned_form(formset.form, request)
        form.view_only = not self.has_change_permission(request, obj)
        # The admin pairs the forms with the queryset's rows by position.
        return extend(formset, VersionedFormSetMixin, form=form, shows_all_rows=True)


class VersionedTabularInline(VersionedInlineMixin, admin.TabularInline):  # type: ignore[type-arg]
    pass


class VersionedStackedInline(VersionedInlineMixin, admin.StackedInline):  # type: ignore[type-arg]
    pass
