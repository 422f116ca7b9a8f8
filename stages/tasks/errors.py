"""Errors raised while a task's data is parsed."""

from collections.abc import Iterator
from contextlib import contextmanager

from typing_extensions import override

from stages.core.errors import StillhouseError
from stages.data.readers.data_file import DataFile
from stages.data.readers.spans import InvalidSpanError


class InvalidRowError(Exception):
    """A row of a data file is invalid. The caller prefixes the message with the file and the line.

    Args:
        message: The cause and the remedy.
        line_number: The line to report, if it is not the first line of the current row.
    """

    def __init__(self, message: str, line_number: int | None = None) -> None:
        super().__init__(message)
        self.line_number = line_number

    def add_location(self, file: DataFile, row_line_number: int) -> StillhouseError:
        """Return the error for the user. It names the line `row_line_number`, unless `line_number` is set."""
        location = file.format_location(self.line_number or row_line_number)
        return StillhouseError(f"{location}: {self}")


@contextmanager
def add_location_to_errors(file: DataFile, line_number: int) -> Iterator[None]:
    """Convert an invalid row or span inside the block to a `StillhouseError` that names `file` and the line."""
    try:
        yield
    except InvalidRowError as error:
        raise error.add_location(file, line_number) from None
    except InvalidSpanError as error:
        raise StillhouseError(f"{file.format_location(line_number)}: {error}") from None


class HeadMismatchError(StillhouseError):
    """A model that will not be trained has no head for the task, or its head lacks one of the task's labels.

    `str(error)` describes the model as the teacher. `format_for_evaluation` describes a model that is only scored.

    Attributes:
        problem: The text that follows "The teacher" or "The model", such as "has no class 'spam'".
        line_number: The line of the training file that has the missing label, if any.
        lists_labels: Whether `problem` lists the model's labels, so that using them is a remedy.
        location: The file and the line, which `SplitReader` sets.
    """

    def __init__(self, problem: str, line_number: int | None = None, lists_labels: bool = False) -> None:
        super().__init__(problem)
        self.problem = problem
        self.line_number = line_number
        self.lists_labels = lists_labels
        self.location: str | None = None

    @override
    def __str__(self) -> str:
        if self.lists_labels:
            return self._format_message("teacher", "Use its labels, or set `teacher.train: true`.")
        return self._format_message("teacher", "Set `teacher.train: true`.")

    def format_for_evaluation(self) -> str:
        """Return the message for `Evaluate --model`, where the `teacher` settings do not apply."""
        if self.lists_labels:
            return self._format_message("model", "Use its labels.")
        return self._format_message("model", "Give one that was trained for it.")

    def _format_message(self, subject: str, remedy: str) -> str:
        if self.location:
            return f"{self.location}: the {subject} {self.problem}. {remedy}"
        return f"The {subject} {self.problem}. {remedy}"
