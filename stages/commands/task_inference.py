"""Infers the kind, the columns and the other settings of a labelled file's task, for `stillhouse init`."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from stages.commands.column_inference import (
    are_regression_targets,
    create_ambiguous_label_error,
    find_conventional_text_columns,
    infer_label_column,
    infer_text_columns,
    is_named_like_label,
    is_text_column,
    list_label_candidates,
)
from stages.commands.column_sample import ColumnSample, read_column_sample
from stages.config import IMAGE_EXTENSIONS, Column
from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.data.readers import doccano, prodigy, token_table
from stages.data.readers.column_names import LABEL_COLUMN_NAMES, TAG_COLUMN_NAMES, TOKEN_COLUMN_NAMES
from stages.data.readers.conll import has_numbered_lines, is_conll
from stages.data.readers.data_file import DataFile
from stages.data.readers.delimited import has_header
from stages.data.readers.records import parse_nested_value
from stages.data.readers.spans import InvalidSpanError, is_span_list, parse_spans
from stages.tasks.label_cells import DEFAULT_SEPARATORS, is_label_separator, parse_class_list, parse_multi_hot_vector

SPLIT_FILE_ALIASES = {"dev": ("dev", "valid", "validation", "val"), "test": ("test",)}
MAX_PARSED_CELLS = 1000
MIN_ENTITY_TAG_FRACTION = 0.9
MIN_MEAN_TARGET_WORDS = 3  # Varied labels that are at least this long are texts to generate.
GENERATION_COLUMN_NAMES = (
    ("input", "output"),
    ("input", "target"),
    ("input text", "target text"),
    ("source", "target"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("mr", "ref"),
    ("text", "summary"),
    ("document", "summary"),
    ("dialogue", "summary"),
    ("article", "highlights"),
)
_ENTITY_TAG_PATTERN = re.compile(r"O|[BIESLUM][-_].+|[BI]", re.IGNORECASE)


class ColumnChoices(NamedTuple):
    """The user's `--text` and `--label` columns. An empty list means that they are inferred."""

    text: list[Column]
    label: list[Column]


def _create_settings(kind: str, text_columns: Sequence[Column], label_columns: Sequence[Column]) -> JsonDict:
    """Return the `task` settings, with a single column as a scalar."""
    settings: JsonDict = {"kind": kind}
    for key, columns in (("text", text_columns), ("label", label_columns)):
        settings[key] = columns[0] if len(columns) == 1 else list(columns)
    return settings


def _is_span_column(sample: ColumnSample, column: Column) -> bool:
    for cell in sample.get_filled_cells(column, MAX_PARSED_CELLS):
        with suppress(InvalidSpanError):
            if is_span_list(cell) and parse_spans(cell):
                return True
    return False


def _infer_span_task(sample: ColumnSample, choices: ColumnChoices) -> JsonDict | None:
    """Return a tagging task if the label column has character spans."""
    span_columns = [column for column in choices.label or sample.cells if _is_span_column(sample, column)]
    if not span_columns:
        return None
    conventional_column = sample.find_column(LABEL_COLUMN_NAMES)
    if conventional_column in span_columns and not sample.control_columns:
        span_columns = [conventional_column]
    elif not choices.label:
        other_columns = list_label_candidates(sample, [*choices.text, *span_columns])
        class_columns = [column for column in other_columns if sample.control_columns or is_named_like_label(column)]
        if len(span_columns) > 1 or class_columns:
            raise create_ambiguous_label_error(sample, [*span_columns, *class_columns])
    text_columns = choices.text or infer_text_columns(sample, span_columns)[:1]
    return _create_settings("tagging", text_columns, span_columns)


def _split_cell(cell: Any) -> list[Any]:
    value = parse_nested_value(cell)
    return value if isinstance(value, list) else str(value).split()


def _has_entity_tags(sample: ColumnSample, column: Column) -> bool:
    """Return whether `column` holds tags such as O and B-PER, one per cell or one per word."""
    tags: list[str] = []
    for cell in sample.get_filled_cells(column, MAX_PARSED_CELLS):
        tags.extend(map(str, _split_cell(cell)))
    entity_tags = [tag.upper() for tag in tags if _ENTITY_TAG_PATTERN.fullmatch(tag)]
    has_outside_and_entity = "O" in entity_tags and any(tag[:2] in ("B-", "B_", "I-", "I_") for tag in entity_tags)
    # A word of an entity type that contains spaces is not a tag.
    whole_cells = sample.get_texts(column)[:MAX_PARSED_CELLS]
    are_single_tags = all(map(_ENTITY_TAG_PATTERN.fullmatch, whole_cells))
    return has_outside_and_entity and (are_single_tags or len(entity_tags) >= MIN_ENTITY_TAG_FRACTION * len(tags))


def _are_words_in_sentences(sample: ColumnSample, token_column: Column) -> bool:
    """Return whether each row has several tokens, or a column with a conventional name groups rows into sentences."""
    if not token_table.is_token_column(sample.cells[token_column][:MAX_PARSED_CELLS]):
        return True
    id_columns = {column: cells for column, cells in sample.cells.items() if token_table.is_id_name(column)}
    return bool(token_table.find_sentence_id_columns(id_columns))


def _infer_tag_task(sample: ColumnSample, choices: ColumnChoices) -> JsonDict | None:
    """Return a tagging task if the label column has one tag for each word."""
    token_column = sample.find_column(TOKEN_COLUMN_NAMES, choices.text or None)
    tag_columns = [column for column in choices.label or sample.cells if _has_entity_tags(sample, column)]
    tag_names = (*TAG_COLUMN_NAMES, *LABEL_COLUMN_NAMES)
    if not tag_columns and token_column is not None and _are_words_in_sentences(sample, token_column):
        # Other tags, such as parts of speech, are recognized by the names of the columns.
        named_column = sample.find_column(tag_names)
        if choices.label:
            tag_columns = choices.label[:1]
        elif named_column is not None:
            tag_columns = [named_column]
        if tag_columns and not _has_one_tag_per_token(sample, token_column, tag_columns[0]):
            return None
    if not tag_columns:
        return None
    conventional_column = sample.find_column(tag_names, tag_columns)
    if conventional_column is not None:
        tag_columns = [conventional_column]
    if len(tag_columns) > 1:
        raise create_ambiguous_label_error(sample, tag_columns)

    text_columns = choices.text
    if not text_columns and token_column is not None:
        text_columns = [token_column]
    if not text_columns:
        candidates = [column for column in sample.cells if _has_one_tag_per_token(sample, column, tag_columns[0])]
        candidates = [column for column in candidates if column not in tag_columns and _has_letters(sample, column)]
        if not candidates:
            raise StillhouseError(f"{sample.file}: no column has a word for each tag. Name the words with --text.")
        text_columns = [max(candidates, key=lambda column: len(set(sample.get_texts(column))))]
    return _create_settings("tagging", text_columns, tag_columns)


def _has_letters(sample: ColumnSample, column: Column) -> bool:
    return any(map(str.isalpha, "".join(sample.get_texts(column)[:MAX_PARSED_CELLS])))


def _has_one_tag_per_token(sample: ColumnSample, token_column: Column, tag_column: Column) -> bool:
    """Return whether the two columns have equally many items in most rows."""
    rows = zip(sample.cells[token_column][:MAX_PARSED_CELLS], sample.cells[tag_column], strict=False)
    return fmean(len(_split_cell(tokens)) == len(_split_cell(tags)) for tokens, tags in rows) > 0.5


def _infer_question_answering_task(sample: ColumnSample, choices: ColumnChoices) -> JsonDict | None:
    question_column = sample.find_column(["question"])
    context_column = sample.find_column(["context"])
    answers_column = choices.label[0] if choices.label else sample.find_column(["answers", "answer"])
    if question_column is None or context_column is None or answers_column is None:
        return None
    if sample.find_column(LABEL_COLUMN_NAMES) == answers_column:
        return None
    return _create_settings("extractive_qa", choices.text or [question_column, context_column], [answers_column])


def _is_generation_target(sample: ColumnSample, column: Column, min_mean_words: int) -> bool:
    """Return whether `column` has texts that are too varied to be classes."""
    texts = sample.get_texts(column)
    if not is_text_column(sample, column) or len(set(texts)) <= max(2, len(texts) / 2):
        return False
    return fmean(len(text.split()) for text in texts) >= min_mean_words


def _infer_generation_task(sample: ColumnSample, choices: ColumnChoices) -> JsonDict | None:
    """Return a text-to-text task if the chosen label, or the second of two conventional columns, has varied texts."""
    candidates: list[tuple[Column | None, Column | None]] = []
    if len(choices.label) == 1 and _is_generation_target(sample, choices.label[0], MIN_MEAN_TARGET_WORDS):
        text_columns = choices.text or infer_text_columns(sample, choices.label)
        candidates.append((text_columns[0], choices.label[0]))
    elif not choices.label and not any(map(is_named_like_label, list_label_candidates(sample, choices.text))):
        for input_name, target_name in GENERATION_COLUMN_NAMES:
            input_column = choices.text[0] if choices.text else sample.find_column([input_name])
            candidates.append((input_column, sample.find_column([target_name])))
    for input_column, target_column in candidates:
        if not (isinstance(input_column, str) and isinstance(target_column, str)):
            continue
        if input_column != target_column and _is_generation_target(sample, target_column, min_mean_words=1):
            return {"kind": "text2text", "input": input_column, "target": target_column}
    return None


def _infer_multi_label_settings(sample: ColumnSample, label_column: Column) -> JsonDict:
    """Return `multi_label` and any `label_separator`, or nothing if every row has one class."""
    cells = sample.get_filled_cells(label_column)
    if cells and all(parse_multi_hot_vector(cell) for cell in cells):
        return {"multi_label": True}
    # In an annotation tool's export, an empty list is a text that has not been labelled yet.
    is_empty_list_unlabelled = sample.file.annotation_tool is not None or sample.file.format == "fasttext"
    for class_list in map(parse_class_list, cells):
        if class_list is None:
            continue
        if len(class_list) > 1 or (class_list == [] and not is_empty_list_unlabelled):
            return {"multi_label": True}
    labels = set(sample.get_texts(label_column))
    for separator in (doccano.CLASS_SEPARATOR, *DEFAULT_SEPARATORS):
        if is_label_separator(separator, labels):
            return {"multi_label": True, "label_separator": separator}
    return {}


def _find_prodigy_label_column(sample: ColumnSample) -> Column | None:
    """Return `accept` for Prodigy's choice interface, and `answer` if every task asks about the same label."""
    if not isinstance(sample.file.annotation_tool, prodigy.Prodigy):
        return None
    label_column = sample.find_column(["accept", "label"])
    if label_column is None or len(set(sample.get_texts(label_column))) == 1:
        return prodigy.ANSWER_COLUMN
    return label_column


def _infer_sequence_task(sample: ColumnSample, choices: ColumnChoices) -> JsonDict:
    """Return a classification, regression or relation task."""
    entity_columns = {role: sample.find_column([role, f"{role} entity"]) for role in ("subject", "object")}
    is_relation = None not in entity_columns.values()
    reserved_columns = [column for column in entity_columns.values() if is_relation and column is not None]
    text_columns = choices.text or find_conventional_text_columns(sample, [*reserved_columns, *choices.label])

    label_columns = choices.label
    if not label_columns:
        prodigy_column = _find_prodigy_label_column(sample)
        label_columns = [prodigy_column or infer_label_column(sample, [*reserved_columns, *text_columns])]
    text_columns = text_columns or infer_text_columns(sample, [*reserved_columns, *label_columns])

    if is_relation:
        return _create_settings("relation", text_columns[:1], label_columns) | entity_columns
    settings = _create_settings("classification", text_columns, label_columns)
    if len(label_columns) > 1:
        return settings | {"multi_label": True}
    if label_columns[0] not in sample.cells:  # Prodigy's `answer`.
        return settings
    if are_regression_targets(set(sample.get_texts(label_columns[0]))):
        return settings | {"kind": "regression"}
    return settings | _infer_multi_label_settings(sample, label_columns[0])


def _reject_image_columns(sample: ColumnSample) -> None:
    for column in sample.cells:
        texts = sample.get_texts(column)[:MAX_PARSED_CELLS]
        is_image_column = texts and all(text.lower().endswith(IMAGE_EXTENSIONS) for text in texts)
        if is_image_column and re.search("image|img|photo|picture", str(column), re.IGNORECASE):
            raise StillhouseError(
                f"{sample.file}: the column `{column}` names images, and `init` writes only text tasks. See "
                "docs/images.md for the kinds with images, or pass --text and --label to ignore the images."
            )


def _is_conll_file(file: DataFile, requested_format: str | None) -> bool:
    """Return whether `file` is CoNLL. One that has a header with a column of tokens, or IDs first, is a table."""
    if file.format != "tsv" or requested_format:
        return file.format == "conll"
    if not is_conll(file.path):
        return False
    columns = file.list_columns()
    if len(columns) <= 2:
        return True
    if any(has_header(file.path, [name]) for name in TOKEN_COLUMN_NAMES) and isinstance(columns[0], str):
        return False
    return not has_numbered_lines(file.path)


_TASK_INFERRERS: Sequence[Callable[[ColumnSample, ColumnChoices], JsonDict | None]] = (
    _infer_span_task,
    _infer_tag_task,
    _infer_question_answering_task,
    _infer_generation_task,
)


def infer_task_settings(path: Path, requested_format: str | None, choices: ColumnChoices) -> JsonDict:
    """Return the `task` section for the labelled file at `path`, without its files.

    Raises:
        StillhouseError: If the file is unreadable or ambiguous. The message names the flag that decides.
    """
    file = DataFile(path, requested_format)
    format_setting = {"format": requested_format} if requested_format else {}
    if _is_conll_file(file, requested_format):
        return _create_settings("tagging", choices.text or ["tokens"], choices.label or ["tags"]) | format_setting
    sample = read_column_sample(file, choices.text, choices.label)
    if not choices.text and not any(_has_letters(sample, column) for column in sample.cells):
        raise StillhouseError(f"{file} has no column of text. Pass a file with texts and labels in it.")
    if not (choices.text and choices.label):
        _reject_image_columns(sample)
    inferred_tasks = (infer_task(sample, choices) for infer_task in _TASK_INFERRERS)
    settings = next(filter(None, inferred_tasks), None) or _infer_sequence_task(sample, choices)
    if settings["kind"] == "tagging" and file.format == "tsv":  # For tagging, such a file is otherwise CoNLL.
        format_setting = {"format": "tsv"}
    return settings | format_setting
