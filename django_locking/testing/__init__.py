"""Helpers for your own tests. They work in an ordinary TestCase, with no threads or sleeps."""

from django_locking.testing.helpers import held_elsewhere, lose_lease, losing_lease, make_stale

__all__ = ["held_elsewhere", "lose_lease", "losing_lease", "make_stale"]
