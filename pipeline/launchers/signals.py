"""Shutdown on SIGINT or SIGTERM. After the first signal the workers save a checkpoint, and a second one kills them."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stages.config import LaunchConfig
from stages.core.process import STOP_SIGNALS

MIN_SHUTDOWN_TIMEOUT_SECONDS = 120


class SignalInterrupt(SystemExit, KeyboardInterrupt):
    """Raised after a stop signal, with the exit code 128 + the signal's number.

    Luigi propagates only a `KeyboardInterrupt`, and Python exits without a traceback only on a `SystemExit`.
    """


def get_shutdown_timeout(launch: LaunchConfig) -> int:
    """Return the seconds that workers have to save a checkpoint after a stop signal."""
    if launch.slurm:
        return max(MIN_SHUTDOWN_TIMEOUT_SECONDS, launch.slurm.grace_seconds)
    return MIN_SHUTDOWN_TIMEOUT_SECONDS


def get_worker_lock_timeout(launch: LaunchConfig) -> float:
    """Return the seconds for which the workers of an earlier attempt can still be running.

    That is the time for their node to detect the lost connection, plus the time to save a checkpoint.
    """
    return launch.node_timeout + get_shutdown_timeout(launch)


@contextmanager
def defer_stop_signals(on_signal: Callable[[bool], object] | None = None) -> Iterator[list[int]]:
    """Defer SIGINT and SIGTERM until the end of the `with` block.

    Args:
        on_signal: Called in the signal handler, with True if an earlier signal has been received.

    Yields:
        The list to which the number of each received signal is appended.

    Raises:
        SignalInterrupt: At the end of the block, if a signal was received.
    """
    received_signals: list[int] = []

    def handle_signal(signal_number: int, _: object) -> None:
        received_signals.append(signal_number)
        if on_signal is not None:
            on_signal(len(received_signals) > 1)

    previous_handlers = {}
    for signal_number in STOP_SIGNALS:
        previous_handlers[signal_number] = signal.signal(signal_number, handle_signal)
    try:
        yield received_signals
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        if received_signals:
            raise SignalInterrupt(128 + received_signals[0])
