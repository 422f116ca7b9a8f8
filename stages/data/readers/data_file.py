"""Reads an input file of any supported format as rows. An invalid row raises an error, and a skipped one is counted."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from stages.config import Column
from stages.core.specs import SplitRef
from stages.data.images import ImageResolver
from stages.data.readers import class_directories, fasttext, label_studio, records
from stages.data.readers.annotation_tool import AnnotationTool
from stages.data.readers.conll import read_conll_rows
from stages.data.readers.delimited import read_table_columns, read_table_rows
from stages.data.readers.doccano import Doccano
from stages.data.readers.lines import (
    ColumnNotFoundError,
    Row,
    create_empty_file_error,
    get_format_extension,
    normalize_name,
    read_lines,
)
from stages.data.readers.notices import NoticeCounter
from stages.data.readers.prodigy import Prodigy
from stages.data.readers.xlsx import read_sheet_columns, read_sheet_rows

FORMATS_BY_EXTENSION = {
    ".csv": "csv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".conll": "conll",
    ".conllu": "conll",
    ".iob": "conll",
    ".bio": "conll",
}
BINARY_FORMATS = ("dataset", "parquet", "xlsx")
JSON_FORMATS = ("json", "jsonl")
ANNOTATION_TOOLS = (Prodigy(), label_studio.LabelStudio(), Doccano())
TOOL_SAMPLE_SIZE = 100  # The number of JSON records in which a tool's fields are looked for.


class ReadOptions(NamedTuple):
    """How rows are read.

    Attributes:
        verbatim: See `DataFile.read_rows`.
        keep_empty: See `DataFile.read_rows`.
        label_columns: The requested columns that hold annotations.
        optional_columns: The requested columns that a record may lack.
        missing_value: The value of an optional column that a record lacks.
        kept_count: How many of the last requested columns are `kept_columns`. See `DataFile.read_rows`.
    """

    verbatim: bool = False
    keep_empty: bool = False
    label_columns: Sequence[Column] = ()
    optional_columns: Sequence[Column] = ()
    missing_value: str | None = ""
    kept_count: int = 0


def _get_field(record: Any, column: Column, location: str, options: ReadOptions) -> Any:
    try:
        return records.get_field(record, column, location)
    except ColumnNotFoundError:
        if column not in options.optional_columns:
            raise
        return options.missing_value


def has_table_extension(path: Path) -> bool:
    """Return whether the extension of `path` denotes a format with columns, as opposed to plain text."""
    extension = get_format_extension(path)
    return extension == ".tsv" or extension in FORMATS_BY_EXTENSION


def _resolve_format(source: SplitRef, requested_format: str | None, default_format: str) -> str:
    if source.revision:
        return "dataset"
    if source.path.is_dir():
        is_dataset = source.split or requested_format == "dataset" or records.is_saved_dataset(source.path)
        return "dataset" if is_dataset else "directory"
    extension_format = FORMATS_BY_EXTENSION.get(get_format_extension(source.path))
    # One `format` setting applies to all files of a task, so an extension that contradicts it takes precedence.
    if extension_format in BINARY_FORMATS:
        return extension_format
    if requested_format == "text" and has_table_extension(source.path):
        return extension_format or default_format
    may_be_fasttext = not requested_format and default_format == "tsv" and extension_format in (None, "csv")
    if may_be_fasttext and source.path.is_file() and fasttext.is_fasttext(source.path):
        return "fasttext"
    return requested_format or extension_format or default_format


def _parse_slice_bound(bound: str, row_count: int) -> int | None:
    """Convert "", "10" or "10%" to a row index. Percentages are rounded as in Hugging Face `datasets`."""
    if not bound:
        return None
    if bound.endswith("%"):
        return round(float(bound[:-1]) * row_count / 100)
    return int(bound)


class DataFile:
    """An input file or Hugging Face dataset, optionally restricted to a slice of its rows.

    Args:
        source: The path, or a reference that can also name a split and a slice.
        format: The user's `format` setting. By default the extension determines the format.
        default_format: The format of a file whose extension is ambiguous, such as `.tsv` or `.txt`.
        image_directory: The base directory of image paths.
        document_cache: Holds JSON documents, datasets and row counts. Slices of one file can use the same cache.

    Attributes:
        format: The resolved format.
        location_unit: What `Row.line_number` counts, such as "line" or "row". Reading a JSON document updates it.
        notices: The rows and spans that have been skipped or adjusted.
    """

    def __init__(
        self,
        source: SplitRef | Path,
        format: str | None = None,
        default_format: str = "tsv",
        image_directory: Path | None = None,
        document_cache: dict[Any, Any] | None = None,
    ) -> None:
        if not isinstance(source, SplitRef):
            source = SplitRef(path=source, digest="")
        if document_cache is None:
            document_cache = {}
        self.source = source
        self.path = source.path
        self.document_cache = document_cache
        self.image_resolver = ImageResolver(image_directory)
        self.format = _resolve_format(source, format, default_format)
        self.location_unit = "row" if self.format in BINARY_FORMATS else "line"
        self.notices = NoticeCounter()

    def __str__(self) -> str:
        if self.source.split:
            return f"{self.path} ({self.source.split})"
        return str(self.path)

    def format_location(self, line_number: int) -> str:
        """Return a prefix for error messages, such as "train.csv, line 3"."""
        if self.format == "directory":
            return str(self._list_example_files()[line_number - 1])
        return f"{self}, {self.location_unit} {line_number}"

    def read_rows(
        self,
        columns: Sequence[Column],
        verbatim: bool = False,
        keep_empty: bool = False,
        kept_columns: Sequence[Column] = (),
        optional_columns: Sequence[Column] = (),
    ) -> Iterator[Row]:
        """Return an iterator over the rows of the slice.

        Args:
            columns: The names, dotted paths or indices of the values to read.
            verbatim: Preserve leading spaces and line endings in a delimited file, for rows with character offsets.
            keep_empty: Yield a table's empty rows too, for output that must be aligned with the file.
            kept_columns: Further columns, to copy to an output. Their numbers, booleans and nulls keep their types.
            optional_columns: Those of `columns` that are read as empty in a record that lacks them.
        """
        start, stop = self.get_slice_bounds([column for column in columns if column not in optional_columns])
        options = ReadOptions(verbatim, keep_empty, optional_columns=optional_columns, kept_count=len(kept_columns))
        return islice(self._read_all_rows([*columns, *kept_columns], options), start, stop)

    def read_labelled_rows(
        self,
        input_columns: Sequence[Column],
        label_columns: Sequence[Column],
        verbatim: bool = False,
        ignore_slice: bool = False,
    ) -> Iterator[Row]:
        """Yield the inputs and the labels of each row, except those that the file's annotation tool marks as unusable.

        A slice counts the skipped rows too. `notices` records them, unless `ignore_slice` selects the entire file.
        """
        tool = self.annotation_tool
        columns = [*input_columns, *label_columns]
        status_columns: list[Column] = []
        options = ReadOptions(verbatim, label_columns=label_columns)
        if tool and isinstance(columns[0], str):
            self.check_columns(columns, label_columns)
            if tool.status_column:
                status_columns.append(tool.status_column)
            options = options._replace(optional_columns=[*status_columns, *label_columns])

        start, stop = (0, None) if ignore_slice else self.get_slice_bounds(input_columns)
        rows = islice(self._read_all_rows([*status_columns, *columns], options), start, stop)
        if not (tool and status_columns):
            yield from rows
            return
        for line_number, (status, *values) in rows:
            skip_reason = tool.find_skip_reason(str(status), label_columns)
            if skip_reason is None:
                yield Row(line_number, tuple(values))
            elif not ignore_slice:
                self.notices.add_skipped_row(skip_reason, line_number)

    def read_sample(self, columns: Sequence[Column], max_count: int | None, keep_empty: bool = False) -> list[Row]:
        """Return up to `max_count` rows from the start of the entire file. A field that a record lacks is empty."""
        options = ReadOptions(keep_empty=keep_empty, optional_columns=columns)
        return list(islice(self._read_stored_rows(columns, options), max_count))

    def get_slice_bounds(self, columns: Sequence[Column]) -> tuple[int, int | None]:
        """Return the start and stop row indices of the slice, or (0, None) for the entire file."""
        if not self.source.part:
            return 0, None
        row_count_key = (self.source.split, *columns)
        row_count = self.load_cached(row_count_key, lambda: self._count_rows(columns))
        bounds = [_parse_slice_bound(bound, row_count) for bound in self.source.part.split(":")]
        start, stop, _ = slice(*bounds).indices(row_count)
        return start, stop

    def check_columns(self, columns: Sequence[Column], label_columns: Sequence[Column] = ()) -> None:
        """Raise ColumnNotFoundError unless the header or the first record has `columns`. See `has_columns`."""
        try:
            next(self._read_stored_rows(columns, ReadOptions(label_columns=label_columns)), None)
        except ColumnNotFoundError:
            if self.format not in JSON_FORMATS or not self.annotation_tool:
                raise
            options = ReadOptions(label_columns=label_columns, optional_columns=columns, missing_value=None)
            if all(None in row.values for row in self._read_stored_rows(columns, options)):
                raise

    def has_columns(self, columns: Sequence[Column]) -> bool:
        """Return whether the header or the first record has all of `columns`. In a tool's export, any record may."""
        try:
            self.check_columns(columns)
        except ColumnNotFoundError:
            return False
        return True

    def list_columns(self) -> list[Column]:
        """Return the column names, or the column indices if the file has no names."""
        if self.format == "parquet":
            return records.read_parquet_columns(self.path)
        numbered_records = self._open_records(())
        if numbered_records is None:
            if self.format == "xlsx":
                return read_sheet_columns(self.path)
            return read_table_columns(self.path)
        first_entry = next(numbered_records, None)
        if first_entry is None:
            raise create_empty_file_error(self)
        _, record = first_entry
        if isinstance(record, dict):
            return list(record)
        if isinstance(record, list):
            return list(range(len(record)))
        return []

    def read_json_records(self, max_count: int | None) -> list[Any]:
        """Return the first records of a JSON or JSON Lines file, whose keys may vary. Other formats have none."""
        if self.format not in JSON_FORMATS:
            return []
        numbered_records = self._open_records(()) or ()
        return [record for _, record in islice(numbered_records, max_count)]

    @cached_property
    def annotation_tool(self) -> AnnotationTool | None:
        """The tool that exported the file, if any."""
        if self.format in JSON_FORMATS:
            sample_records = [record for record in self.read_json_records(TOOL_SAMPLE_SIZE) if isinstance(record, dict)]
        elif self.format in ("conll", "text", "fasttext", "directory"):
            return None
        else:
            sample_records = [self._read_status_record()]
        return next((tool for tool in ANNOTATION_TOOLS if any(map(tool.is_export, sample_records))), None)

    def format_notices(self) -> list[str]:
        """Return a sentence for each kind of row or span that has been skipped or adjusted so far."""
        sentences = []
        for description, total, first_line_number in self.notices.list_notices():
            # The manifest stores these, so they omit the path of the file's directory.
            location = self.format_location(first_line_number).removeprefix(f"{self.path.parent}/")
            sentences.append(f"{description}: {total:,} (first in {location}).")
        return sentences

    def load_cached(self, entry_key: Any, load: Callable[[], Any]) -> Any:
        """Return this file's `document_cache` entry for `entry_key`, calling `load` on a cache miss."""
        key = (self.path, self.source.subset, self.format, entry_key)
        if key not in self.document_cache:
            self.document_cache[key] = load()
        return self.document_cache[key]

    def _read_status_record(self) -> dict[str, Any]:
        """Return a table's first row, with only the values of the annotation tools' status columns."""
        record: dict[str, Any] = {column: "" for column in self.list_columns() if isinstance(column, str)}
        status_names = {normalize_name(tool.status_column) for tool in ANNOTATION_TOOLS if tool.status_column}
        status_columns = [column for column in record if normalize_name(column) in status_names]
        if status_columns:
            for row in self.read_sample(status_columns, max_count=1):
                record.update(zip(status_columns, row.values, strict=True))
        return record

    def _count_rows(self, columns: Sequence[Column]) -> int:
        return sum(1 for _ in self._read_all_rows(columns, ReadOptions()))

    def _list_example_files(self) -> list[Path]:
        return self.load_cached("files", lambda: class_directories.list_example_files(self.path))

    def _load_json_document(self) -> tuple[str, list[tuple[int, Any]] | None]:
        """Return the location unit and the numbered records, or None for JSON Lines, which are streamed."""
        if self.format == "json" and records.is_json_lines(self.path):
            return "line", None
        location_unit, numbered_records = records.read_json_records(self.path)
        return location_unit, list(numbered_records)

    def _open_records(self, columns: Sequence[Column]) -> records.NumberedRecords | None:
        """Return the records of a format with named, nested fields, or None for any other format."""
        if self.format in ("json", "squad"):
            self.location_unit, numbered_records = self.load_cached("document", self._load_json_document)
            if numbered_records is None:
                return records.read_json_lines(self.path)
            return iter(numbered_records)
        if self.format == "jsonl":
            return records.read_json_lines(self.path)
        if self.format == "parquet":
            return records.read_parquet_records(self.path, columns)
        if self.format == "dataset":
            dataset = self.load_cached("dataset", lambda: records.load_huggingface_dataset(self.source))
            return records.iterate_dataset_records(self.source, dataset)
        if self.format == "directory":
            return class_directories.read_directory_records(self.path, self._list_example_files())
        # Column indices select the fields of a tab-separated file whose labels have fastText's prefix.
        if self.format == "fasttext" and not any(isinstance(column, int) for column in columns):
            return fasttext.read_fasttext_records(self.path)
        return None

    def _read_all_rows(self, columns: Sequence[Column], options: ReadOptions) -> Iterator[Row]:
        """Return the rows that a slice counts."""
        return self._read_stored_rows(columns, options)

    def _read_stored_rows(self, columns: Sequence[Column], options: ReadOptions) -> Iterator[Row]:
        numbered_records = self._open_records(columns)
        if numbered_records is not None:
            yield from self._select_fields(numbered_records, columns, options)
        elif self.format == "text":
            yield from self._read_text_rows(columns)
        elif self.format == "conll":
            yield from read_conll_rows(self.path, columns)
        elif self.format == "xlsx":
            yield from read_sheet_rows(self.path, columns, options.keep_empty)
        else:
            yield from read_table_rows(self.path, columns, options.verbatim, options.keep_empty)

    def _select_fields(
        self, numbered_records: records.NumberedRecords, columns: Sequence[Column], options: ReadOptions
    ) -> Iterator[Row]:
        string_columns = columns[: len(columns) - options.kept_count]
        kept_columns = columns[len(string_columns) :]
        for line_number, record in numbered_records:
            if label_studio.is_task(record):
                record = label_studio.flatten_task(record, options.label_columns)
            # Parquet files and datasets have a fixed column order, so their columns can be selected by index.
            if isinstance(columns[0], int) and isinstance(record, dict) and self.location_unit == "row":
                record = list(record.values())
            location = self.format_location(line_number)
            values = [_get_field(record, column, location, options) for column in string_columns]
            values += [records.get_typed_field(record, column, location) for column in kept_columns]
            yield Row(line_number, tuple(values))

    def _read_text_rows(self, columns: Sequence[Column]) -> Iterator[Row]:
        if len(columns) > 1:
            raise ColumnNotFoundError(f"{self} has one text per line, and has no column `{columns[1]}`.")
        for line_number, line in enumerate(read_lines(self.path), 1):
            text = line.strip()
            if text:
                yield Row(line_number, (text,))
