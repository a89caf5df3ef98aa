"""Deletes only the versions that the confirmation page was showing."""

import re
from collections.abc import Iterable
from typing import Any

from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponseRedirect, QueryDict
from django.template.response import TemplateResponse
from django.utils.html import format_html

from django_locking.admin.attempts import RepeatingAdmin, again, attempt, with_check
from django_locking.admin.inlines import STATE_NAME
from django_locking.admin.report import Report, wrap
from django_locking.exceptions import StaleObjectError
from django_locking.forms.conflict import Conflict
from django_locking.forms.state import State
from django_locking.models import LockingQuerySet, version_field

_CONFIRMATION_INPUT = re.compile(rb"""(?=<input\b[^<>]*\bname=["']post["'])""")


class CheckedDeletion(RepeatingAdmin):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Outside every override, because one that does not call super() must be checked too.
        vars(self)["get_object"] = with_check(self.get_object)

    def delete_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        if not version_field(self.model):
            return super().delete_view(request, *args, **kwargs)
        seen = self._confirmed(request)
        view: Any = super().delete_view

        def check(row: Any) -> None:
            self._begin_writing(request)
            self._require_confirmed([row] if row else [], seen)

        if request.POST:
            attempt(request).check = check
            if response := self._unless_race_lost(request, lambda: view(request, *args, **kwargs)):
                return response
            request = again(request, method="GET", POST=QueryDict())
        response = view(request, *args, **kwargs)
        if row := _context(response).get("object"):
            self._ask(request, response, [row], seen)
        return response

    def response_action(
        self, request: HttpRequest, queryset: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if "delete_selected" not in request.POST.getlist("action") or not version_field(self.model):
            return super().response_action(request, queryset, *args, **kwargs)
        seen = self._confirmed(request)
        act: Any = super().response_action

        def delete() -> Any:
            self._begin_writing(request)  # Taking the lock may lose the race too.
            # QuerySet.delete() checks no version, so the rows are locked from the check onwards.
            with self._lock_selected(request, queryset) as rows:
                self._begin_writing(request)
                self._require_confirmed(rows, seen)
                response = act(request, queryset, *args, **kwargs)
            return response or HttpResponseRedirect(request.get_full_path())

        if request.POST.get("post"):
            if response := self._unless_race_lost(request, delete):
                return response
            unconfirmed = request.POST.copy()
            del unconfirmed["post"]
            request = again(request, POST=unconfirmed)
        response = act(request, queryset, *args, **kwargs)
        if (rows := _context(response).get("queryset")) is not None:
            self._ask(request, response, rows, seen)
        return response

    def _lock_selected(self, request: HttpRequest, queryset: QuerySet[Any]) -> Any:
        if not self.action_form.base_fields["select_across"].clean(
            request.POST.get("select_across")
        ):
            queryset = queryset.filter(pk__in=request.POST.getlist(ACTION_CHECKBOX_NAME))
        rows: LockingQuerySet[Any] = LockingQuerySet(self.model, using=self._write_alias)
        return rows.filter(pk__in=list(queryset.values_list("pk", flat=True))).locked_many()

    def _confirmed(self, request: HttpRequest) -> State | None:
        state = State.load(self.model, request.POST.get(STATE_NAME))
        return state if state and state.pk == "" else None

    def _version(self, row: Model) -> str:
        field = version_field(row)
        assert field is not None
        return str(field.value_from_object(row))

    def _unconfirmed(self, rows: Iterable[Model], seen: State | None) -> list[Model]:
        return [row for row in rows if not (seen and seen.showed(str(row.pk), self._version(row)))]

    def _require_confirmed(self, rows: Iterable[Model], seen: State | None) -> None:
        for row in self._unconfirmed(rows, seen):
            raise StaleObjectError(self.model, row.pk, None)

    def _ask(
        self,
        request: HttpRequest,
        page: TemplateResponse,
        rows: Iterable[Model],
        seen: State | None,
    ) -> None:
        """Put the rows' versions on the confirmation page, and say so if it is shown again."""
        if attempt(request).refused:
            conflicts = [
                Conflict("changed", self.model, row.pk, str(row), seen.opened_at)
                if seen
                else Conflict("unverified", self.model, row.pk, str(row))
                for row in self._unconfirmed(rows, seen)
            ]
            wrap(page, "delete.html", Report(conflicts))
        state = State("", None)
        for row in rows:
            state.digests[str(row.pk)] = state.digest(str(row.pk), self._version(row))
        field = format_html(
            '<input type="hidden" name="{}" value="{}">', STATE_NAME, state.sign(self.model)
        )

        # Django's confirmation pages have no block inside their form.
        def add_field(rendered: Any) -> None:
            rendered.content = _CONFIRMATION_INPUT.sub(field.encode(), rendered.content)

        page.add_post_render_callback(add_field)


def _context(response: Any) -> dict[str, Any]:
    return getattr(response, "context_data", None) or {}
