"""The guarantees of named locks, as tests of every back end in LOCKS.

    pytest --pyargs django_locking.testing.contract -k ALIAS

Needs pytest-django, fork(), and a test database that other processes can open.
"""
