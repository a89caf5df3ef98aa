from importlib import import_module

from benchmarks.models import Narrow


class Concurrent(Narrow):
    version = import_module("concurrency.fields").AutoIncVersionField()
