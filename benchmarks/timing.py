"""Times work in one process."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from time import perf_counter
from typing import TypeVar

from benchmarks.case import Measure
from benchmarks.results import Sample

T = TypeVar("T")
Block = Callable[[], AbstractContextManager[object]]
SECONDS = 0.04


def timed(work: Callable[[], object], units: int = 1) -> Measure:
    """Repeats `work`, which does `units` of something."""

    def measure(stretch: float) -> Sample:
        work()  # Connections may have closed while the other sides ran.
        calls, elapsed, started = 0, 0.0, perf_counter()
        while elapsed < SECONDS * stretch:
            work()
            calls, elapsed = calls + 1, perf_counter() - started
        return {"time": elapsed / calls / units}

    return measure


def cycled(block: Block) -> Measure:
    def work() -> None:
        with block():
            pass

    return timed(work)


def timed_once(prepare: Callable[[], T], work: Callable[[T], object], units: int) -> Measure:
    """For work that is long, or uses up what `prepare` made."""

    def measure(stretch: float) -> Sample:
        material = prepare()
        started = perf_counter()
        work(material)
        return {"time": (perf_counter() - started) / units}

    return measure
