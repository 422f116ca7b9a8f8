"""A graceful stop on SIGTERM and SIGINT."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from typing_extensions import override

from stages.core.process import STOP_SIGNALS
from stages.training.callbacks.base import Callback

if TYPE_CHECKING:
    from stages.training.trainer import Trainer


class StopSignalCallback(Callback):
    """Defers a stop signal to the end of the current step, where all ranks can save a checkpoint together."""

    def __init__(self) -> None:
        self.has_received_signal = False

    @override
    @contextmanager
    def wrap_training(self, trainer: Trainer) -> Iterator[None]:
        previous_handlers = {}
        for signal_number in STOP_SIGNALS:
            previous_handlers[signal_number] = signal.signal(signal_number, self._handle_signal)
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)

    @override
    def should_stop(self, trainer: Trainer) -> bool:
        return self.has_received_signal

    def _handle_signal(self, *_handler_arguments: object) -> None:
        self.has_received_signal = True
