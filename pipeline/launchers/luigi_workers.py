"""Signal handling for `--workers`, under which Luigi forks a process for each task.

These functions make the task processes shut down in the same way as a single Luigi worker.
"""

import multiprocessing
import os
import signal
from contextlib import suppress
from functools import cache

from luigi.interface import core

from pipeline.launchers.signals import SignalInterrupt
from stages.core.process import STOP_SIGNALS, set_parent_death_signal


def has_multiple_luigi_workers() -> bool:
    """Return True if Luigi runs with `--workers` greater than 1."""
    return bool(core().workers > 1)


@cache  # Installs the handlers only once.
def forward_signals_to_children() -> None:
    """Install handlers that forward a stop signal to the task processes, and wait for them to exit.

    Luigi itself would orphan them on SIGTERM, and on Ctrl-C terminate them while they write a checkpoint.
    """

    def forward_signal(signal_number: int, _frame: object) -> None:
        children = multiprocessing.active_children()
        for child in children:
            assert child.pid
            with suppress(ProcessLookupError):
                os.kill(child.pid, signal_number)
        for child in children:
            child.join()
        raise SignalInterrupt(128 + signal_number)  # The shell's exit code for termination by a signal.

    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, forward_signal)


def bind_to_parent_process() -> None:
    """Make a forked task process die with its parent, and receive Ctrl-C only through its parent."""
    if has_multiple_luigi_workers() and multiprocessing.parent_process():
        set_parent_death_signal()
        # In the parent's process group, one Ctrl-C would arrive twice: from the terminal and from the parent.
        os.setpgid(0, 0)
