"""Times processes that compete, and checks that none of their updates was lost."""

import multiprocessing
import random
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from threading import BrokenBarrierError

from django.db import connections

from benchmarks.case import Measure
from benchmarks.results import Sample
from benchmarks.timing import Block

HOLD = 0.001
BETWEEN = 0.005
PATIENCE = 60

_fork = multiprocessing.get_context("fork")
# Set in each worker. It arrives by fork, since a closure can't be pickled.
_task: Callable[[int], tuple[int, int, float]]


class WrongTotal(Exception):
    pass


def crowd(
    call: Callable[[], float | None],
    total: Callable[[], int],
    processes: int = 8,
    *,
    seconds: float = 1.5,
    between: float = BETWEEN,
) -> Measure:
    """Each `call` must raise `total` by one. It returns its wait, or None to count all its time."""

    def measure(stretch: float) -> Sample:
        window, start = seconds * stretch, _fork.Barrier(processes, timeout=PATIENCE)

        def work(seed: int) -> tuple[int, int, float]:
            pauses = random.Random(seed)
            try:
                start.wait()  # Holds this worker to one task.
                call()  # Connects.
                start.wait()
            except BaseException:
                start.abort()
                raise
            calls, in_time, worst, end = 1, 0, 0.0, time.perf_counter() + window
            while (began := time.perf_counter()) < end:
                wait = call()
                now = time.perf_counter()
                calls, in_time = calls + 1, in_time + (now <= end)
                worst = max(worst, now - began if wait is None else wait)
                if between:
                    time.sleep(between * pauses.uniform(0.5, 1.5))
            return calls, in_time, worst

        before = total()
        calls, in_time, worst = zip(*_in_processes(work, processes), strict=True)
        if (counted := total() - before) != sum(calls):
            raise WrongTotal(f"{sum(calls)} calls raised the total by {counted}")
        rate: Sample = {"rate": window / max(sum(in_time), 1)}
        return rate if processes == 1 else {**rate, "worst": max(worst)}

    return measure


def exclusive(
    block: Block, processes: int = 8, *, seconds: float = 1.5, between: float = BETWEEN
) -> Measure:
    """Holders read a counter, sleep and write it, so any overlap shows in the total."""
    counter = _fork.RawValue("q")

    def call() -> float:
        began = time.perf_counter()
        with block():
            wait, seen = time.perf_counter() - began, counter.value
            time.sleep(HOLD)
            counter.value = seen + 1
        return wait

    return crowd(call, lambda: counter.value, processes, seconds=seconds, between=between)


def together(block: Block, limit: int, processes: int, *, seconds: float) -> Measure:
    """A holder is counted only if it finds fewer than `limit` others inside."""
    seats, counter = _fork.Semaphore(limit), _fork.Value("q")

    def call() -> float:
        began = time.perf_counter()
        with block():
            wait = time.perf_counter() - began
            if seats.acquire(block=False):
                time.sleep(HOLD)
                seats.release()
                with counter.get_lock():
                    counter.value += 1
        return wait

    return crowd(call, lambda: counter.value, processes, seconds=seconds)


def _in_processes(
    task: Callable[[int], tuple[int, int, float]], processes: int
) -> list[tuple[int, int, float]]:
    connections.close_all()
    with ProcessPoolExecutor(processes, _fork, _adopt, (task,)) as pool:
        futures = [pool.submit(_perform, number) for number in range(processes)]
    for future in futures:
        if not isinstance(future.exception(), BrokenBarrierError):
            future.result()  # The cause goes before the broken barriers that it left.
    return [future.result() for future in futures]


def _adopt(task: Callable[[int], tuple[int, int, float]]) -> None:
    global _task
    _task = task


def _perform(number: int) -> tuple[int, int, float]:
    return _task(number)
