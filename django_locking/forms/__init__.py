"""Forms that keep the editor's work when someone else saves first."""

from django_locking.forms.conflict import Change, Conflict
from django_locking.forms.form import VersionedModelForm
from django_locking.forms.formsets import BaseVersionedInlineFormSet, BaseVersionedModelFormSet
from django_locking.forms.views import VersionedUpdateView

__all__ = [
    "BaseVersionedInlineFormSet",
    "BaseVersionedModelFormSet",
    "Change",
    "Conflict",
    "VersionedModelForm",
    "VersionedUpdateView",
]
