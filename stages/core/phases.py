"""Periodic progress messages for the long-running phases of a step."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

logger = logging.getLogger(__name__)

FIRST_REPORT_SECONDS = 10.0
REPORT_INTERVAL_SECONDS = 15.0


@dataclass
class Phase:
    """A named part of a step, and the count of its completed units. `report_phase` documents the arguments."""

    name: str
    total: int | None
    unit: str
    completed_count: int = 0
    next_report_time: float = 0.0  # On the `time.monotonic` clock. Read only for the outermost phase.

    def advance(self, count: int = 1) -> None:
        """Record that `count` more units are complete."""
        self.completed_count += count

    def format_status(self) -> str:
        """Return the name, with the counts if the phase has a unit."""
        if not self.unit:
            return self.name
        if self.total is None:
            return f"{self.name} ({self.completed_count:,} {self.unit})"
        return f"{self.name} ({self.completed_count:,} of {self.total:,} {self.unit})"


_active_phases: list[Phase] = []  # Outermost first.


def postpone_report() -> None:
    """Schedule the next progress message for REPORT_INTERVAL_SECONDS from now. Call it after reporting progress."""
    if _active_phases:
        _active_phases[0].next_report_time = time.monotonic() + REPORT_INTERVAL_SECONDS


def _report_until_finished(outermost: Phase, finished: threading.Event) -> None:
    start_time = time.monotonic()
    while True:
        timeout = max(0.0, outermost.next_report_time - time.monotonic())
        if finished.wait(timeout):
            return
        if time.monotonic() < outermost.next_report_time:  # Postponed during the wait.
            continue
        statuses = " > ".join(phase.format_status() for phase in _active_phases.copy())
        elapsed = timedelta(seconds=round(time.monotonic() - start_time))
        logger.info(f"{statuses}, {elapsed} elapsed")
        postpone_report()


@contextmanager
def _run_reporter(outermost: Phase) -> Iterator[None]:
    outermost.next_report_time = time.monotonic() + FIRST_REPORT_SECONDS
    finished = threading.Event()
    reporter = threading.Thread(target=_report_until_finished, args=(outermost, finished), daemon=True)
    reporter.start()
    try:
        yield
    finally:
        finished.set()
        reporter.join()


@contextmanager
def report_phase(name: str, total: int | None = None, unit: str = "") -> Iterator[Phase]:
    """Log a progress message after the block has run for FIRST_REPORT_SECONDS, then every REPORT_INTERVAL_SECONDS.

    A background thread logs, so messages continue during a blocking library call. Nested phases share the outermost
    one's message and timer. Use it on the main thread, as a context manager or a decorator.

    Args:
        name: What the block does, such as "Scoring dev".
        total: The number of units, if it is known.
        unit: The plural noun for what `Phase.advance` counts. Without it, no counts are shown.
    """
    phase = Phase(name, total, unit)
    _active_phases.append(phase)
    try:
        if len(_active_phases) > 1:
            yield phase
        else:
            with _run_reporter(phase):
                yield phase
    finally:
        _active_phases.pop()
