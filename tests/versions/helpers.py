from contextlib import contextmanager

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
