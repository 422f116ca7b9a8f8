"""Reads tagging examples from a file of raw texts and character spans."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from stages.config import BaseTaskConfig, Column
from stages.data.readers import label_studio
from stages.data.readers.data_file import DataFile
from stages.data.readers.lines import normalize_name
from stages.data.readers.records import parse_nested_value
from stages.data.readers.spans import InvalidSpanError, Span, is_span_list, parse_spans
from stages.tasks.errors import InvalidRowError, add_location_to_errors
from stages.tasks.examples import Example, ParsedEntity, parse_text_cell
from stages.tasks.span_offsets import (
    CHARACTER_CONVENTION,
    OffsetConvention,
    infer_convention,
    remove_overlaps,
    resolve_spans,
)


def has_spans(file: DataFile, task: BaseTaskConfig) -> bool:
    """Return whether the first label that is not empty is a list of spans. If all are empty lists, they are spans."""
    if file.format in ("conll", "text"):
        return False
    has_empty_list = False
    for _, (text, label) in file.read_labelled_rows(task.text[:1], task.label_columns[:1], ignore_slice=True):
        value = parse_nested_value(label)
        if value == []:
            has_empty_list = isinstance(text, str)
        elif str(value).strip():
            return is_span_list(value)
    return has_empty_list or file.annotation_tool is not None


def _parse_row(text: Any, label: Any, task: BaseTaskConfig) -> tuple[str, list[Span]]:
    if isinstance(text, list):
        raise InvalidRowError(
            f"`{task.label}` holds spans, but `{task.text[0]}` is a list. Set `task.text` to the raw text that their "
            "character offsets refer to."
        )
    parse_text_cell(text, task.text[0])  # Only validates: offsets refer to the unstripped text.
    spans = parse_spans(label)
    if task.inclusive_end:
        spans = [span._replace(end=span.end + 1) for span in spans]
    return text, spans


def _list_other_controls(file: DataFile, task: BaseTaskConfig) -> list[Column]:
    """Return the columns of a Label Studio export, other than the task's, that may belong to a control tag."""
    label_column = task.label_columns[0]
    is_label_studio_export = isinstance(file.annotation_tool, label_studio.LabelStudio)
    if not is_label_studio_export or isinstance(label_column, int) or label_column.startswith("annotations."):
        return []
    records = file.read_json_records(max_count=None)
    columns: dict[Column, None] = {}
    if not records:
        columns = dict.fromkeys(file.list_columns())
    for record in records:
        if label_studio.is_task(record):  # `flatten_task` has merged the other spellings of the label column.
            names = label_studio.list_control_names(record)
            columns |= dict.fromkeys(name for name in names if normalize_name(name) != normalize_name(label_column))
        elif isinstance(record, dict):
            columns |= dict.fromkeys(record)
    excluded_columns = (label_column, task.text[0], *label_studio.LabelStudio.metadata_columns)
    return [column for column in columns if column not in excluded_columns]


def _read_other_control_spans(file: DataFile, task: BaseTaskConfig) -> dict[int, dict[Column, list[Span]]]:
    """Return the spans in the columns of `_list_other_controls`, by line number and then by column."""
    columns = _list_other_controls(file, task)
    spans_by_line: dict[int, dict[Column, list[Span]]] = defaultdict(dict)
    if not columns:
        return spans_by_line
    for line_number, cells in file.read_sample(columns, max_count=None):
        for column, cell in zip(columns, cells, strict=True):
            if is_span_list(cell):
                with suppress(InvalidSpanError):  # Another type of control, such as the choices of a region.
                    spans_by_line[line_number][column] = parse_spans(cell)
    return spans_by_line


def infer_file_convention(file: DataFile, task: BaseTaskConfig, training_unit: str | None) -> OffsetConvention:
    """Return what the offsets in `file` count. `training_unit` is the unit of the task's training file, if known."""

    def iterate_rows() -> Iterator[tuple[int, str, list[Span]]]:
        rows = file.read_labelled_rows(task.text[:1], task.label_columns[:1], verbatim=True, ignore_slice=True)
        for line_number, (text, label) in rows:
            # An invalid row is reported when its slice is read.
            with suppress(InvalidRowError, InvalidSpanError):
                yield line_number, *_parse_row(text, label, task)

    default_unit: str | None = "character"
    if training_unit == "utf16":
        default_unit = training_unit
    elif file.annotation_tool and file.annotation_tool.offsets_may_be_utf16:
        default_unit = None
    try:
        return file.load_cached("offsets", lambda: infer_convention(iterate_rows(), task.offset_unit, default_unit))
    except InvalidRowError as error:
        raise error.add_location(file, 1) from None


def read_span_examples(file: DataFile, task: BaseTaskConfig, training_unit: str | None) -> Iterator[Example]:
    """Yield each row's text, with tabs as spaces, and its disjoint entities. Adjustments go to `file.notices`."""
    file_convention = infer_file_convention(file, task, training_unit)
    other_spans_by_line = file.load_cached("other controls", lambda: _read_other_control_spans(file, task))
    for line_number, (text, label) in file.read_labelled_rows(task.text[:1], task.label_columns[:1], verbatim=True):
        with add_location_to_errors(file, line_number):
            text, stored_spans = _parse_row(text, label, task)
            for column, other_spans in other_spans_by_line.get(line_number, {}).items():
                if normalize_name(column) == normalize_name(task.label_columns[0]):
                    stored_spans += [span for span in other_spans if span not in stored_spans]
                else:
                    description = f"Spans ignored because they belong to `{column}` instead of `task.label`"
                    file.notices.add(description, line_number, len(other_spans))
            spans, convention = resolve_spans(text, stored_spans, file_convention)
        if convention != CHARACTER_CONVENTION:
            file.notices.add(f"Rows whose offsets were converted from {convention.describe()}", line_number)
        disjoint_spans = remove_overlaps(spans)
        overlap_count = len(spans) - len(disjoint_spans)
        file.notices.add("Spans dropped because they overlap a longer or equal one", line_number, overlap_count)
        entities = [
            ParsedEntity(start=span.start, end=span.end, label=span.label, bare=False) for span in disjoint_spans
        ]
        yield Example((text.replace("\t", " "),), entities, line_number)
