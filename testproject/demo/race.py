"""Sends several processes through the same step at the same moment."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from django.core.management import CommandError
from django.db import connection, connections

Item = TypeVar("Item")
context = multiprocessing.get_context("fork")


def over_a_network(execute: Callable[..., Any], *query: Any) -> Any:
    """Gives each query the delay that it would have in production."""
    time.sleep(0.002)
    return execute(*query)


@dataclass
class Race:
    workers: int
    rounds: int

    def run(self, items: Sequence[Item], step: Callable[[int, Item], object]) -> int:
        """Every worker calls `step(worker, item)` for each item. Counts the true results."""
        barrier = context.Barrier(self.workers, timeout=60)
        successes = context.Array("i", self.workers)

        def work(worker: int) -> None:
            try:
                with connection.execute_wrapper(over_a_network):
                    for item in items:
                        barrier.wait()
                        successes[worker] += bool(step(worker, item))
            except Exception:
                if not barrier.broken:
                    traceback.print_exc()
                barrier.abort()
            finally:
                connections.close_all()

        connections.close_all()  # a child must not share its parent's
        processes = [context.Process(target=work, args=[n]) for n in range(self.workers)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        if barrier.broken or any(process.exitcode for process in processes):
            raise CommandError("A worker failed.")
        return sum(successes[:])
