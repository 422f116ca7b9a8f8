"""Writing `predict`'s records as JSON Lines, CSV or Parquet.

JSON Lines on standard output are streamed. Any other output is first spooled to a temporary file, because a table's
columns depend on every record, and so that an invalid input row leaves an existing output file unchanged.
"""

import csv
import io
import json
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import IO, Any

from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.data.sequences import Array

OUTPUT_FORMATS_BY_EXTENSION = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
}
PARQUET_ROW_GROUP_ROWS = 8192
INT64_RANGE = range(-(2**63), 2**63)
# The start of a cell that a spreadsheet may evaluate. The last four signs are the full-width forms of the others.
_FORMULA_PATTERN = re.compile("[\t\r\n]|\\s*[=+\\-@\uff1d\uff0b\uff0d\uff20]")
# A spreadsheet that splits at semicolons or tabs ignores the quotes of a later column, so a cell can start here too.
_INNER_FORMULA_PATTERN = re.compile('(?<=[;\t\r\n])(?="*[=+\\-@])')
_NEGATIVE_NUMBER_PATTERN = re.compile(r"-[0-9]+(\.[0-9]+)?")


@dataclass(frozen=True)
class PredictionOutput:
    """A file, or None for standard output, and its format: `jsonl`, `csv` or `parquet`."""

    path: Path | None = None
    format: str = "jsonl"

    @classmethod
    def from_options(cls, path: Path | None, requested_format: str | None) -> "PredictionOutput":
        """Validate `--output` and `--output-format`, before any row is predicted."""
        if path is None:
            if requested_format == "parquet":
                raise StillhouseError("Parquet is a binary format. Name a file with --output.")
            return cls(None, requested_format or "jsonl")
        if path.is_dir() or not path.parent.is_dir():
            raise StillhouseError(f"--output {path} cannot be written. Name a file in a directory that exists.")
        output_format = requested_format or OUTPUT_FORMATS_BY_EXTENSION.get(path.suffix.lower())
        if output_format is None:
            raise StillhouseError(
                f"The extension of {path} is not .jsonl, .csv or .parquet. Change it, or pass --output-format."
            )
        return cls(path, output_format)

    def open(self) -> AbstractContextManager[IO[bytes]]:
        """Open the destination for writing. Standard output is not closed afterwards."""
        if self.path is None:
            return nullcontext(sys.stdout.buffer)
        return self.path.open("wb")


def _serialize_array(array: Array) -> list:
    return array.astype(float).round(7).tolist()


_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_serialize_array)


def _write_json_lines(record_chunks: Iterable[list[JsonDict]], file: IO[bytes]) -> None:
    for records in record_chunks:
        lines = [f"{_JSON_ENCODER.encode(record)}\n" for record in records]
        file.write("".join(lines).encode())
        file.flush()


def _read_spooled_rows(spool: IO[bytes]) -> Iterator[JsonDict]:
    """Yield the spooled records, each with a `truncated` field, and with a pair's second text in `text_pair`."""
    spool.seek(0)
    for line in spool:
        row = {}
        for name, value in json.loads(line).items():
            if name == "text" and isinstance(value, list):
                row["text"] = value[0]
                row["text_pair"] = "\t".join(value[1:])  # A multiple-choice example has several further texts.
            else:
                row[name] = value
        row.setdefault("truncated", False)
        yield row


def _flatten_class_fields(row: JsonDict) -> JsonDict:
    """Replace `top_k` with `top_1.label`, `top_1.score` and so on, and `probabilities` with a column for each class."""
    flat_row = {}
    for name, value in row.items():
        if name == "top_k":
            for rank, entry in enumerate(value or (), 1):
                flat_row[f"top_{rank}.label"] = entry["label"]
                flat_row[f"top_{rank}.score"] = entry["score"]
        elif name == "probabilities":
            for label, probability in (value or {}).items():
                flat_row[f"probabilities.{label}"] = probability
        else:
            flat_row[name] = value
    return flat_row


def format_csv_cell(value: Any) -> Any:
    """Return a list or a mapping as JSON, and prefix an apostrophe to text that a spreadsheet would evaluate."""
    if isinstance(value, list | dict):
        value = _JSON_ENCODER.encode(value)
    if not isinstance(value, str) or _NEGATIVE_NUMBER_PATTERN.fullmatch(value):
        return value
    escaped = _INNER_FORMULA_PATTERN.sub("'", value)
    if _FORMULA_PATTERN.match(value):
        return f"'{escaped}"
    return escaped


def _list_columns(rows: Iterable[JsonDict]) -> list[str]:
    """Return every field of `rows`, in the order of the row that has the most."""
    field_lists = dict.fromkeys(tuple(row.keys()) for row in rows)
    columns: dict[str, None] = {}
    for fields in sorted(field_lists, key=len, reverse=True):
        columns.update(dict.fromkeys(fields))
    return list(columns)


def _write_csv(spool: IO[bytes], output: PredictionOutput) -> None:
    columns = _list_columns(map(_flatten_class_fields, _read_spooled_rows(spool)))
    with output.open() as file:
        text_file = io.TextIOWrapper(file, encoding="utf-8", newline="")
        writer = csv.writer(text_file, quoting=csv.QUOTE_NONNUMERIC)
        if columns:
            writer.writerow(map(format_csv_cell, columns))
        for row in map(_flatten_class_fields, _read_spooled_rows(spool)):
            writer.writerow([format_csv_cell(row.get(column)) for column in columns])
        text_file.detach()  # Flushes it, and leaves `file` open.


def _find_untyped_columns(rows: Iterable[JsonDict]) -> set[str]:
    """Return the columns that fit no Parquet type: they mix JSON types, or have an integer outside INT64_RANGE."""
    types_by_column: dict[str, set[type]] = defaultdict(set)
    untyped_columns = set()
    for row in rows:
        for name, value in row.items():
            if value is not None:
                types_by_column[name].add(type(value))
            if isinstance(value, int) and value not in INT64_RANGE:
                untyped_columns.add(name)
    for name, types in types_by_column.items():
        if len(types) > 1 and types != {int, float}:
            untyped_columns.add(name)
    return untyped_columns


def _read_row_groups(spool: IO[bytes], text_columns: set[str]) -> Iterator[list[JsonDict]]:
    """Yield groups of rows, in which the values of `text_columns` that are not strings or null are JSON text."""
    rows = _read_spooled_rows(spool)
    while row_group := list(islice(rows, PARQUET_ROW_GROUP_ROWS)):
        for row, name in product(row_group, text_columns):
            if not isinstance(row.get(name), str | None):
                row[name] = _JSON_ENCODER.encode(row[name])
        yield row_group


def _has_empty_struct(data_type: Any) -> bool:
    """Return whether an Arrow type contains a struct without fields, which Parquet cannot store."""
    import pyarrow

    child_types = [data_type.field(index).type for index in range(data_type.num_fields)]
    if not child_types:
        return pyarrow.types.is_struct(data_type)
    return any(map(_has_empty_struct, child_types))


def _write_parquet(spool: IO[bytes], output: PredictionOutput) -> None:
    import pyarrow
    import pyarrow.parquet

    text_columns = _find_untyped_columns(_read_spooled_rows(spool))
    schema = pyarrow.schema([])
    try:
        for row_group in _read_row_groups(spool, text_columns):
            columns = {name: [row.get(name) for row in row_group] for name in _list_columns(row_group)}
            schema = pyarrow.unify_schemas([schema, pyarrow.table(columns).schema], promote_options="permissive")
    except (pyarrow.ArrowException, OverflowError) as error:
        raise StillhouseError(
            f"{output.path}: a field's type differs between rows, as when single texts and pairs are mixed ({error}). "
            "Write JSON Lines instead."
        ) from None
    for index, field in enumerate(list(schema)):
        if _has_empty_struct(field.type):
            text_columns.add(field.name)
            schema = schema.set(index, field.with_type(pyarrow.string()))
    with output.open() as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for row_group in _read_row_groups(spool, text_columns):
            writer.write_table(pyarrow.Table.from_pylist(row_group, schema))


def write_records(record_chunks: Iterable[list[JsonDict]], output: PredictionOutput) -> None:
    """Write every record of `record_chunks` to `output`."""
    if output.path is None and output.format == "jsonl":
        _write_json_lines(record_chunks, sys.stdout.buffer)
        return
    with tempfile.TemporaryFile() as spool:
        _write_json_lines(record_chunks, spool)
        if output.format == "csv":
            _write_csv(spool, output)
        elif output.format == "parquet":
            _write_parquet(spool, output)
        else:
            spool.seek(0)
            with output.open() as file:
                shutil.copyfileobj(spool, file)
