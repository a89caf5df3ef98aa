"""Sets up a virtualenv with the peers, then runs the benchmark in it."""

import os
import sys
import tomllib

from tools import machine
from tools.servers import MariaDB, PostgreSQL, Redis

if __name__ == "__main__":
    machine.install([MariaDB.package, PostgreSQL.package, Redis.package])
    if lacking := machine.install(machine.MYSQLCLIENT_BUILD):
        sys.exit(f"mysqlclient can't be built: {machine.how_to_get(lacking)}")
    newest = machine.python_for_django_6() or sys.executable
    python = machine.virtualenv("bench", ["mysql", "postgres", "redis"], python=newest) / "python"
    project = tomllib.loads((machine.ROOT / "pyproject.toml").read_text())
    # One by one, so that a peer that won't install costs only its own lines.
    for peer in project["dependency-groups"]["bench"]:
        if not machine.succeeds(machine.uv(), "pip", "install", "--python", python, peer):
            print(f"{peer} could not be installed.", flush=True)
    os.execv(python, [str(python), "-m", "benchmarks", *sys.argv[1:]])
