"""A long-running phase prints progress lines, and a short one prints nothing."""

import queue
import threading
import time

import pytest

from stages.core import phases
from stages.core.phases import report_phase


@pytest.fixture
def printed_lines(monkeypatch):
    """The lines that phases print, with the delays shortened to 10 ms."""
    lines = queue.Queue()
    monkeypatch.setattr(phases.logger, "info", lines.put)
    monkeypatch.setattr(phases, "FIRST_REPORT_SECONDS", 0.01)
    monkeypatch.setattr(phases, "REPORT_INTERVAL_SECONDS", 0.01)
    return lines


def wait_for_line(lines, expected_prefix):
    deadline = time.monotonic() + 10
    while not lines.get(timeout=10).startswith(expected_prefix):
        assert time.monotonic() < deadline, f"No line starts with {expected_prefix!r}."


def test_a_short_phase_prints_nothing_and_leaves_no_thread(capsys):
    thread_count = threading.active_count()
    with pytest.raises(ZeroDivisionError), report_phase("Dividing"):
        raise ZeroDivisionError
    assert capsys.readouterr().out == ""
    assert threading.active_count() <= thread_count


def test_a_long_phase_repeats_its_line_with_counts_and_nested_phases(printed_lines):
    with report_phase("Scoring", total=2000, unit="rows") as phase:
        wait_for_line(printed_lines, "Scoring (0 of 2,000 rows), 0:00:0")
        phase.advance(1500)
        with report_phase("Reading", unit="files") as nested_phase:
            nested_phase.advance()
            wait_for_line(printed_lines, "Scoring (1,500 of 2,000 rows) > Reading (1 files), ")
        wait_for_line(printed_lines, "Scoring (1,500 of 2,000 rows), ")
