from typing import Any

from django.core.management.base import BaseCommand
from django.utils import timezone

from testproject.shop.jobs import write_report


class Command(BaseCommand):
    help = "Writes today's report. Safe to run from the crontab of every host."

    def handle(self, **options: Any) -> str:
        report = write_report(timezone.localdate())
        return "Written." if report else "Another worker has it."
