"""The exceptions that stop a command with a message and no traceback."""

import errno
from pathlib import Path


class StillhouseError(Exception):
    """An expected error. Its message states the cause and the fix, and is shown without a traceback."""


class RetryableError(StillhouseError):
    """A transient error: the launcher may retry the step."""


class CorruptRecordError(StillhouseError):
    """A JSON record is empty, truncated or not an object with a `format` number."""


def is_disk_full(error: Exception) -> bool:
    """Return True if `error` reports a full disk or an exceeded quota."""
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return True
    return "No space left on device" in str(error)  # Native libraries report it without an errno.


def create_disk_full_error(directory: Path) -> StillhouseError:
    """Return the error to raise when the disk that holds `directory` is full."""
    return StillhouseError(
        f"The disk that holds {directory} is full. Free some space (the Clean task removes old steps) and run again: "
        "training resumes from its last checkpoint."
    )
