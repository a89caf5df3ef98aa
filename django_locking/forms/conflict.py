"""The account of a refused submit, for templates."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any, Literal

from django.db.models import Model
from django.forms import BoundField, FileField
from django.utils.translation import gettext_lazy as _

# Comparing takes quadratic time.
_MOST_WORDS_COMPARED = 1500
# Chinese and Japanese have no spaces, so there each character counts as a word.
_WORDS = re.compile(r"\d[\d.,:]*\d\s*|[^\W\u3040-\u9fff]+\s*|\S\s*|\s+")

_NOTES = {
    "clash": _("You both changed this."),
    "updated": _("Updated to the saved value."),
    "combined": _("Your changes and theirs were combined."),
}

Spans = list[tuple[str, bool]]


@dataclass
class Change:
    """One field. `theirs` is the saved value and `yours` the submitted one, as plain text.

    clash: both changed it, and the form holds yours. updated: only they did, and the form holds
    theirs. combined: both changed a multiple choice, and the form holds both sets of changes.
    kept: only you changed it.
    """

    field: BoundField
    kind: Literal["clash", "updated", "combined", "kept"]
    theirs: str
    yours: str

    @property
    def note(self) -> str:
        return str(_NOTES.get(self.kind, ""))

    @property
    def choice_name(self) -> str:
        """An input of this name with the value "theirs" settles a clash for the saved value."""
        return choice_name(self.field)

    @cached_property
    def spans(self) -> dict[str, Spans]:
        """Each value in pieces, with True for a piece that the other value lacks."""
        theirs, yours = _WORDS.findall(self.theirs), _WORDS.findall(self.yours)
        if self.kind == "clash" and len(theirs) + len(yours) <= _MOST_WORDS_COMPARED:
            matcher = SequenceMatcher(
                None, list(map(str.strip, theirs)), list(map(str.strip, yours)), autojunk=False
            )
            if matcher.ratio() > 0.4:
                steps = matcher.get_opcodes()
                return {
                    "theirs": _spans((theirs[i:j], step) for step, i, j, *_ in steps),
                    "yours": _spans((yours[i:j], step) for step, *_, i, j in steps),
                }
        return {"theirs": [(self.theirs, False)], "yours": [(self.yours, False)]}


@dataclass
class Conflict:
    """What happened to one row. `since` is when the editor loaded it, where that is known.

    unverified: the submit did not say which version it was made from.
    raced: another writer got in the way of the write, and this copy of the row shows no change.
    """

    kind: Literal["changed", "deleted", "added", "unverified", "raced"]
    model: type[Model]
    pk: Any
    label: str
    since: datetime | None = None
    changes: list[Change] = field(default_factory=list)
    deleting: bool = False

    @property
    def verbose_name(self) -> str:
        return str(self.model._meta.verbose_name)

    @property
    def changed_by_them(self) -> list[Change]:
        """Clashes first, because they need a decision."""
        changes = [change for change in self.changes if change.kind != "kept"]
        return sorted(changes, key=lambda change: change.kind != "clash")

    @property
    def kept(self) -> list[Change]:
        """Without uploads, which a page can't keep."""
        return [c for c in self.changes if c.kind == "kept" and not is_upload(c.field)]


def _spans(runs: Iterable[tuple[list[str], str]]) -> Spans:
    spans = []
    for words, step in runs:
        text = "".join(words)
        end = len(text.rstrip())
        spans += [(text[:end], step != "equal"), (text[end:], False)]
    return spans


def is_upload(bound: BoundField) -> bool:
    return isinstance(bound.field, FileField) and hasattr(bound.data, "name")


def choice_name(bound: BoundField) -> str:
    return f"{bound.html_name}-keep"
