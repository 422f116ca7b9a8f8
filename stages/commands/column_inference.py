"""Chooses the text and label columns for `stillhouse init`. A conventional name takes precedence over the values."""

import json
import re
from collections.abc import Sequence
from statistics import fmean

from stages.commands.column_sample import ColumnSample
from stages.config import Column
from stages.core.errors import StillhouseError
from stages.data.readers.column_names import LABEL_COLUMN_NAMES, SECONDARY_LABEL_COLUMN_NAMES, TEXT_COLUMN_NAMES
from stages.data.readers.lines import normalize_name

MIN_DISTINCT_REGRESSION_TARGETS = 10
MAX_COMPARED_TEXTS = 2000
# The conditions under which a shorter column is the second text of a pair.
MAX_PAIR_LENGTH_RATIO = 3
MAX_PAIR_DISTINCT_COUNT_RATIO = 10
MIN_MULTI_WORD_FRACTION = 0.9
TEXT_PAIR_NAMES = (
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "context"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "document"),
    ("text", "text pair"),
    ("text", "hypothesis"),
    ("#1 string", "#2 string"),
    # Such as `sentence1` and `sentence2`, or `text a` and `text b`.
    *(
        (f"{stem}{separator}{first}", f"{stem}{separator}{second}")
        for stem in ("sentence", "text", "question")
        for separator in ("", " ")
        for first, second in (("1", "2"), ("a", "b"))
    ),
)
_LABEL_NAME_PATTERN = re.compile(r"label|class|categor|intent|target|sentiment|topic|judg|^cats$", re.IGNORECASE)
_ID_NAME_PATTERN = re.compile(r"(.* )?(id|idx|uuid|guid)|index|unnamed: \d+")
# A URL, a UUID or hash, an e-mail address, or a timestamp.
_IDENTIFIER_PATTERN = re.compile(r"\w+://\S+|www\.\S+|[\da-fA-F-]{16,}|\S+@\S+|\d{4}-\d\d-\d\d([ T][\d:.+-]+Z?)?")
_NUMBER_PATTERN = re.compile(r"-?\d+([.,]\d+)?([eE][+-]?\d+)?")


def format_column_names(columns: Sequence[Column]) -> str:
    """Return `columns` as they are written in a params file, joined by "and"."""
    return " and ".join(json.dumps(column, ensure_ascii=False) for column in columns)


def create_ambiguous_label_error(sample: ColumnSample, columns: Sequence[Column]) -> StillhouseError:
    """Return the error for several columns that could be the label."""
    message = f"{sample.file}: {format_column_names(columns)} could each be the label. Name it with --label."
    if all(set(sample.get_texts(column)) <= {"0", "1"} for column in columns):
        message += " If each of them marks one class, repeat --label for each."
    return StillhouseError(message)


def are_regression_targets(labels: set[str]) -> bool:
    """Return True if the distinct `labels` are many, all numeric, and not all integers."""
    if len(labels) < MIN_DISTINCT_REGRESSION_TARGETS or not all(map(_NUMBER_PATTERN.fullmatch, labels)):
        return False
    return any(re.search(r"[.,]0*[1-9]", label) for label in labels)  # A non-zero fraction, after a point or a comma.


def has_repeated_values(texts: Sequence[str]) -> bool:
    """Return True if a column has two distinct values, or more that each occur at least twice on average."""
    distinct_count = len(set(texts))
    return 2 <= distinct_count <= max(2, len(texts) / 2)


def _compute_mean_length(sample: ColumnSample, column: Column) -> float:
    return fmean(len(str(cell).strip()) for cell in sample.cells[column][:MAX_COMPARED_TEXTS])


def is_text_column(sample: ColumnSample, column: Column) -> bool:
    """Return whether most cells of `column` are strings with letters, other than URLs and similar identifiers."""
    cells = sample.cells[column][:MAX_COMPARED_TEXTS]
    texts = [cell.strip() for cell in cells if isinstance(cell, str) and any(map(str.isalpha, cell))]
    text_count = sum(_IDENTIFIER_PATTERN.fullmatch(text) is None for text in texts)
    return text_count > len(cells) / 2 and not is_named_like_id(column)


def _list_text_columns(sample: ColumnSample, excluded_columns: Sequence[Column]) -> list[Column]:
    return [column for column in sample.cells if column not in excluded_columns and is_text_column(sample, column)]


def find_conventional_text_columns(sample: ColumnSample, excluded_columns: Sequence[Column]) -> list[Column]:
    """Return the pair of columns or the single column that has a conventional name, or an empty list."""
    candidates = _list_text_columns(sample, excluded_columns)
    for names in (*TEXT_PAIR_NAMES, *((name,) for name in TEXT_COLUMN_NAMES)):
        matches = [sample.find_column([name], candidates) for name in names]
        columns = [column for column in matches if column is not None]
        if len(columns) == len(names):
            return columns
    return []


def _is_text_pair(sample: ColumnSample, longer_column: Column, shorter_column: Column) -> bool:
    """Return True if the shorter column has varied, multi-word texts of comparable length."""
    longer_texts = sample.get_texts(longer_column)
    shorter_texts = sample.get_texts(shorter_column)
    is_filled = len(shorter_texts) >= len(longer_texts)
    min_mean_length = _compute_mean_length(sample, longer_column) / MAX_PAIR_LENGTH_RATIO
    has_similar_length = _compute_mean_length(sample, shorter_column) > min_mean_length
    # A script other than Latin may have no spaces between its words.
    has_several_words = fmean(" " in text or not text.isascii() for text in shorter_texts) > MIN_MULTI_WORD_FRACTION
    is_varied = len(set(shorter_texts)) > len(set(longer_texts)) / MAX_PAIR_DISTINCT_COUNT_RATIO
    starts_with_digit = shorter_texts[0][:1].isdigit()
    return is_filled and has_similar_length and has_several_words and is_varied and not starts_with_digit


def infer_text_columns(sample: ColumnSample, excluded_columns: Sequence[Column]) -> list[Column]:
    """Return the conventional text columns, or else the longest, with the second longest if the two form a pair."""
    conventional_columns = find_conventional_text_columns(sample, excluded_columns)
    if conventional_columns:
        return conventional_columns
    candidates = _list_text_columns(sample, excluded_columns)
    if not candidates:
        raise StillhouseError(f"{sample.file} has no column of text beside its label. If it has, name it with --text.")
    candidates.sort(key=lambda column: -_compute_mean_length(sample, column))
    if len(candidates) > 1 and _is_text_pair(sample, candidates[0], candidates[1]):
        return [column for column in sample.cells if column in candidates[:2]]
    return candidates[:1]


def _has_label_values(sample: ColumnSample, column: Column) -> bool:
    """Return whether `column` is mostly filled, and its values or the items of its lists repeat."""
    cells = sample.get_filled_cells(column)
    if len(cells) < len(sample.cells[column]) / 2 and not is_named_like_label(column):
        return False
    values = []
    for cell in cells:
        values.extend(cell if isinstance(cell, list) else [cell])
    return has_repeated_values([str(value).strip() for value in values])


def is_named_like_id(column: Column) -> bool:
    """Return whether `column` has a name such as `id` or `query_id`."""
    return _ID_NAME_PATTERN.fullmatch(normalize_name(column)) is not None


def list_label_candidates(sample: ColumnSample, text_columns: Sequence[Column]) -> list[Column]:
    """Return the columns that could be the label and have the most conventional names."""
    if sample.control_columns:
        return [column for column in sample.control_columns if column not in text_columns]
    columns = [column for column in sample.cells if column not in text_columns]
    conventional_column = sample.find_column(LABEL_COLUMN_NAMES, columns)
    if conventional_column is not None:
        return [conventional_column]

    candidates = [column for column in columns if _has_label_values(sample, column)]
    conventional_columns = [column for column in candidates if normalize_name(column) in SECONDARY_LABEL_COLUMN_NAMES]
    named_like_labels = [column for column in candidates if is_named_like_label(column)]
    if conventional_columns or named_like_labels:
        return conventional_columns or named_like_labels
    # Continuous scores hardly repeat.
    score_columns = [column for column in columns if are_regression_targets(set(sample.get_texts(column)))]
    candidates = [column for column in columns if column in candidates or column in score_columns]
    if len(candidates) > 1 and not text_columns:  # A text can repeat too.
        longest_column = max(columns, key=lambda column: _compute_mean_length(sample, column))
        candidates = [column for column in candidates if column != longest_column]
    non_id_columns = [column for column in candidates if not is_named_like_id(column)]
    return non_id_columns or candidates


def infer_label_column(sample: ColumnSample, text_columns: Sequence[Column]) -> Column:
    """Return the only one of `list_label_candidates`. If there are none or several, the error asks for --label."""
    candidates = list_label_candidates(sample, text_columns)
    if not candidates:
        raise StillhouseError(f"{sample.file}: no column's values repeat enough to be the label. Name it with --label.")
    if len(candidates) > 1:
        raise create_ambiguous_label_error(sample, candidates)
    return candidates[0]


def is_named_like_label(column: Column) -> bool:
    """Return whether the name of `column` has a word such as "label" or "intent"."""
    return _LABEL_NAME_PATTERN.search(str(column)) is not None
