"""Defaults that make `luigi --module pipeline` safe in any directory. A user's luigi.cfg overrides them."""

import argparse
import logging
import sys
from functools import cache

import luigi
from luigi.configuration import get_config

from stages.core.errors import StillhouseError

LUIGI_DEFAULTS = {
    "core": {
        "log_level": "WARNING",
        # Luigi's pid lock covers only identical command lines, and fails where a step's lock would wait.
        "no_lock": "true",
    },
    "worker": {"check_complete_on_run": "true"},
    # By default Luigi exits with 0 after most failures.
    "retcode": {
        "task_failed": "1",
        "not_run": "1",
        "scheduling_error": "2",
        "unhandled_exception": "2",
        "missing_data": "3",
        "already_running": "4",
    },
}
SCHEDULER_OPTIONS = ("scheduler_url", "scheduler_host", "scheduler_port")

luigi_logger = logging.getLogger("luigi-interface")


@cache
def is_command_line_module() -> bool:
    """Return True if this process was started with `--module pipeline`, as opposed to importing it as a library."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--module", nargs="?")
    options, _ = parser.parse_known_args()
    return options.module in ("pipeline", "pipeline.tasks")


def _is_scheduler_configured() -> bool:
    """Return True if the command line or a configuration file names a central scheduler."""
    if any(argument.startswith("--scheduler-") for argument in sys.argv):
        return True
    config = get_config()
    for option in SCHEDULER_OPTIONS:
        # Luigi also accepts hyphenated names, and the older names that start with `default`.
        for spelling in (option, option.replace("_", "-")):
            if any(config.has_option("core", prefix + spelling) for prefix in ("", "default-", "default_")):
                return True
    return False


def _set_default(section: str, option: str, value: str) -> None:
    config = get_config()
    if not config.has_option(section, option):
        config.set(section, option, value)


def _filter_log_record(record: logging.LogRecord) -> bool:
    """Strip the traceback of a `StillhouseError` from `record`. Return False to drop a duplicate warning."""
    if record.exc_info and isinstance(record.exc_info[1], StillhouseError):
        record.msg = "%s"
        record.args = (record.exc_info[1],)
        record.exc_info = None
    message = record.getMessage()
    if message.startswith("Will not run") and isinstance(sys.exception(), StillhouseError):
        return False  # A traceback, which `_log_scheduling_error` replaces.
    return not message.startswith("Data for MissingEvidence(")  # `Rejection` reports the reason.


def _log_scheduling_error(task: luigi.Task, error: Exception) -> None:
    if isinstance(error, StillhouseError):
        luigi_logger.error("%s", error)


def apply_luigi_defaults() -> None:
    """Set the options that the user's configuration leaves unset, and log expected errors without tracebacks."""
    for section, options in LUIGI_DEFAULTS.items():
        for option, value in options.items():
            _set_default(section, option, value)
    if not _is_scheduler_configured():  # `local_scheduler` would silently override a named scheduler.
        _set_default("core", "local_scheduler", "true")
    luigi_logger.addFilter(_filter_log_record)
    luigi.Task.event_handler(luigi.Event.BROKEN_TASK)(_log_scheduling_error)
