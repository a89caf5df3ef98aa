import pytest
from django.db import connection


@pytest.fixture
def own_connection():
    """For a test that changes its connection's settings."""
    yield
    connection.close()
