"""Events that a worker sends to its launcher as lines of JSON, and the logging handler that produces them."""

import json
import logging
import os
import sys
from functools import cache
from typing import Any

EVENT_PREFIX = "@stillhouse "


def emit_event(kind: str, **fields: Any) -> None:
    """Send an event to the launcher. It is written to stdout, a pipe, so it arrives even when the disk is full."""
    payload = json.dumps({"kind": kind, **fields})
    sys.stdout.write(f"\n{EVENT_PREFIX}{payload}\n")
    sys.stdout.flush()


class EventHandler(logging.Handler):
    """Sends log records to the launcher. Below WARNING, only rank 0's are sent, because all ranks log the same."""

    def emit(self, record: logging.LogRecord) -> None:
        """Send `record`, unless it is informational and this is not rank 0."""
        if record.levelno >= logging.WARNING or os.environ.get("RANK", "0") == "0":
            emit_event("message", text=record.getMessage())


@cache
def configure_logging() -> None:
    """Route the loggers of the `stages` package to the launcher."""
    logger = logging.getLogger("stages")
    logger.setLevel(logging.INFO)
    logger.addHandler(EventHandler())
    logger.propagate = False
