import re
from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent

import pytest
from django.db import transaction

from django_locking import StaleObjectError


def twin(instance):
    """Another copy of the same row, read now."""
    return type(instance)._base_manager.get(pk=instance.pk)


def refused(write, *args, **kwargs):
    with pytest.raises(StaleObjectError) as caught:
        write(*args, **kwargs)
    return caught.value


@contextmanager
def rolled_back():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def examples(page):
    """The Python blocks of a page of the manual."""
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    return [dedent(block) for block in re.findall(r"```python\n(.*?) *```", text, re.DOTALL)]
