"""The forms in which one cell holds classes: lists, Label Studio's choices, joined names and multi-hot vectors."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from stages.data.readers import doccano
from stages.data.readers.label_studio import parse_choices
from stages.data.readers.records import parse_nested_value
from stages.tasks.labels import canonicalize_label

DEFAULT_SEPARATORS = ",;|"
_VECTOR_SEPARATOR_PATTERN = re.compile(r"[\s,;|]+")
_VECTOR_VALUES = {
    "1": True,
    "1.": True,
    "1.0": True,
    "true": True,
    "0": False,
    "0.": False,
    "0.0": False,
    "false": False,
}


def parse_class_list(cell: Any) -> list[Any] | None:
    """Return the items of a list, of Label Studio's choices, or of the text of either. Return None for other cells."""
    value = parse_nested_value(cell)
    choices = parse_choices(value)
    if choices is not None:
        return choices
    return value if isinstance(value, list) else None


def get_single_label(cell: Any) -> str | None:
    """Return the class name in a cell that is one name or a list of one, and None for any other cell."""
    items = parse_class_list(cell)
    if items is None:
        items = [cell]
    if len(items) == 1 and isinstance(items[0], str):
        return items[0]
    return None


def is_choices_object(cell: Any) -> bool:
    """Return whether `cell` holds Label Studio's choices."""
    return parse_choices(parse_nested_value(cell)) is not None


def parse_multi_hot_vector(cell: Any) -> list[bool] | None:
    """Return the values of a list of at least two zeros and ones, or of its text. Return None for any other cell."""
    items = cell
    if isinstance(cell, str):
        items = _VECTOR_SEPARATOR_PATTERN.split(cell.strip(" \t\r\n[]()"))
    if not isinstance(items, list) or len(items) < 2:
        return None
    values = [str(item).casefold() for item in items]
    if not all(value in _VECTOR_VALUES for value in values):
        return None
    return [_VECTOR_VALUES[value] for value in values]


def split_labels(text: str, separator: str | None) -> list[str]:
    """Return the non-empty, stripped names in `text`. If `separator` is None, any of DEFAULT_SEPARATORS is one."""
    if separator is None:
        parts = re.split(f"[{DEFAULT_SEPARATORS}]", text)
    elif separator == doccano.CLASS_SEPARATOR:
        parts = doccano.CLASS_SEPARATOR_PATTERN.split(text)
    else:
        parts = text.split(separator)
    return [part.strip() for part in parts if part.strip()]


def list_joined_labels(labels: Iterable[str], separator: str) -> list[str]:
    """Return those of `labels` that `separator` splits into several names."""
    return [label for label in labels if len(split_labels(label, separator)) > 1]


def is_label_separator(separator: str, labels: Collection[str]) -> bool:
    """Return whether `separator` joins class names in the cells `labels`.

    At least two of the names that it joins, and at least half of them, must also occur alone in a cell.
    """
    names = set()
    for label in list_joined_labels(labels, separator):
        names.update(split_labels(label, separator))
    standalone_count = len(names.intersection(labels))
    return standalone_count >= max(2, len(names) / 2)


def find_skipped_label(cell: Any, skipped_labels: set[str]) -> str | None:
    """Return `cell`, or the only class that it lists, if its canonical form is in `skipped_labels`."""
    if not skipped_labels:
        return None
    for label in (cell, get_single_label(cell)):
        if isinstance(label, str) and canonicalize_label(label) in skipped_labels:
            return label
    return None
