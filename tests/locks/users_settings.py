from tests.settings import *  # noqa: F403
from tests.settings import DATABASES

INSTALLED_APPS = ["django_locking", "tests.locks"]
ROOT_URLCONF, MIDDLEWARE, TEMPLATES = None, [], []
DATABASES = {"default": {**DATABASES["default"], "TEST": {}}}  # SQLite goes to memory.
DATABASES["default"]["NAME"] += "_user"
