from argparse import ArgumentParser
from typing import Any

from django.conf import settings
from django.core.management import BaseCommand, CommandError, call_command
from django.db import connection

from django_locking import allow_overwrite
from testproject.demo import unprotected
from testproject.demo.race import Race
from testproject.demo.scenarios import SCENARIOS
from testproject.shop import jobs

ROW = "{:<32}{:<25}{:<25}{}"


class Command(BaseCommand):
    help = "Races processes through each of the shop's jobs, unprotected and then protected."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--workers", type=int, default=4)
        parser.add_argument("--rounds", type=int, default=20)

    def handle(self, workers: int, rounds: int, **options: Any) -> None:
        if workers < 2 or rounds < 1:
            raise CommandError("A race needs at least 2 workers and 1 round.")
        call_command("migrate", verbosity=0)
        race = Race(workers, rounds)
        store = "on Redis" if settings.REDIS_URL else "in a table"
        write = self.stdout.write
        write(f"{workers} processes on {connection.display_name}, named locks {store}.\n\n")
        write(ROW.format("", "Unprotected", "Protected", "").rstrip())
        write(ROW.format("", "expected actual", "expected actual", "with"))
        wrong = []
        for title, tool, scenario in SCENARIOS:
            with allow_overwrite():  # save() as it is without the library
                before = scenario(unprotected, race)
            expected, actual = scenario(jobs, race)
            write(ROW.format(title, verdict(*before), verdict(expected, actual), tool))
            if expected != actual:
                wrong.append(title)
        if wrong:
            raise CommandError(f"Wrong although protected: {', '.join(wrong)}.")
        write("\nEvery protected job came out right.")


def verdict(expected: int, actual: int) -> str:
    return f"{expected:>8} {actual:>6}  {'right' if expected == actual else 'WRONG'}"
