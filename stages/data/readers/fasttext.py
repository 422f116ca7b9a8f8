"""fastText's supervised format: one example per line, in which each word that starts with `__label__` is a class."""

import re
from pathlib import Path

from stages.core.errors import StillhouseError
from stages.data.readers.lines import read_first_line, read_lines
from stages.data.readers.records import NumberedRecords

_LABEL_PATTERN = re.compile(r"(?<!\S)__label__(\S+)\s*", re.IGNORECASE)
_TABLE_DELIMITER_PATTERN = re.compile(r'[,;|"]')


def is_fasttext(path: Path) -> bool:
    """Return whether the first non-blank line has a `__label__` word."""
    return _LABEL_PATTERN.search(read_first_line(path)) is not None


def read_fasttext_records(path: Path) -> NumberedRecords:
    """Yield each non-blank line's `text` and its `label`, which is a list unless the line has exactly one."""
    for line_number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        labels = _LABEL_PATTERN.findall(line)
        for label in labels:
            if _TABLE_DELIMITER_PATTERN.search(label):
                raise StillhouseError(
                    f"{path}, line {line_number}: the label {label!r} contains a delimiter or a quote. "
                    "Put a space after each label, or set `task.format: csv` if this is a table."
                )
        text = _LABEL_PATTERN.sub("", line).strip()
        yield line_number, {"text": text, "label": labels[0] if len(labels) == 1 else labels}
