"""The values of each column in the first rows of a file, from which `stillhouse init` infers a task."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from stages.config import Column
from stages.core.errors import StillhouseError
from stages.data.readers import label_studio
from stages.data.readers.data_file import DataFile
from stages.data.readers.lines import normalize_name

MAX_INSPECTED_ROWS = 200_000  # A file may be sorted by class, so a few rows would show only one.
MAX_INSPECTED_COLUMNS = 1000
MAX_INSPECTED_RECORDS = 1000  # For the keys of JSON records.


@dataclass(frozen=True)
class ColumnSample:
    """A file's sampled cells.

    Attributes:
        file: The file.
        cells: The cells of each column, in the file's order. A record that lacks a field has an empty string.
        control_columns: In Label Studio's JSON, the columns that hold annotations. Otherwise it is empty.
    """

    file: DataFile
    cells: dict[Column, Sequence[Any]]
    control_columns: Sequence[Column] = ()

    def find_column(self, names: Iterable[str], candidates: Iterable[Column] | None = None) -> Column | None:
        """Return the column, among `candidates` or else all, whose normalized name is first in `names`."""
        if candidates is None:
            candidates = self.cells
        columns_by_name = {normalize_name(column): column for column in candidates}
        return next((columns_by_name[name] for name in names if name in columns_by_name), None)

    def get_filled_cells(self, column: Column, max_count: int | None = None) -> list[Any]:
        """Return the cells of `column` that are not blank."""
        return [cell for cell in self.cells[column] if not isinstance(cell, str) or cell.strip()][:max_count]

    def get_texts(self, column: Column) -> list[str]:
        """Return the cells of `column` that are not blank, as stripped strings."""
        return [str(cell).strip() for cell in self.get_filled_cells(column)]


def _list_json_columns(records: list[Any]) -> tuple[list[Column], list[Column]]:
    """Return the keys that any of `records` has, and those of them that are Label Studio's control tags."""
    columns: dict[Column, None] = {}
    controls_by_normalized_name: dict[str, Column] = {}
    for record in records:
        if label_studio.is_task(record):
            columns |= dict.fromkeys(record["data"])
            for control_name in label_studio.list_control_names(record):
                controls_by_normalized_name.setdefault(normalize_name(control_name), control_name)
        elif isinstance(record, dict):
            columns |= dict.fromkeys(record)
    control_columns = list(controls_by_normalized_name.values())
    columns |= dict.fromkeys(control_columns)
    return list(columns), control_columns


def read_column_sample(file: DataFile, text_columns: Sequence[Column], label_columns: Sequence[Column]) -> ColumnSample:
    """Sample `text_columns`, `label_columns`, and the other columns of `file` except annotation tool metadata."""
    chosen_columns = [*text_columns, *label_columns]
    if len(set(map(type, chosen_columns))) > 1:
        raise StillhouseError("--text and --label must all be names, or all be indices in a file without a header.")
    columns, control_columns = _list_json_columns(file.read_json_records(MAX_INSPECTED_RECORDS))
    columns = columns or file.list_columns()
    if len(columns) > MAX_INSPECTED_COLUMNS:
        if not (text_columns and label_columns):
            raise StillhouseError(f"{file} has {len(columns):,} columns, too many to inspect. Pass --text and --label.")
        columns = []
    if not columns and not text_columns:
        raise StillhouseError(f"{file} has no columns. Pass a file with texts and labels in it.")

    excluded_names = set(map(normalize_name, chosen_columns))
    if file.annotation_tool:
        excluded_names.update(map(normalize_name, file.annotation_tool.metadata_columns))
    columns = [column for column in columns if column in chosen_columns or normalize_name(column) not in excluded_names]
    if chosen_columns:  # A table is read either by name or by index.
        columns = [column for column in columns if type(column) is type(chosen_columns[0])]
        file.check_columns(chosen_columns)
    columns = list(dict.fromkeys([*columns, *chosen_columns]))

    rows = [row.values for row in file.read_sample(columns, MAX_INSPECTED_ROWS)]
    if not rows:
        raise StillhouseError(f"{file} has no rows. Pass a file with texts and labels in it.")
    transposed_rows = zip(*rows, strict=True)
    cells: dict[Column, Sequence[Any]] = dict(zip(columns, transposed_rows, strict=True))
    return ColumnSample(file, cells, control_columns)
