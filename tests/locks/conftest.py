from django_locking.testing.contract.conftest import *  # noqa: F403
