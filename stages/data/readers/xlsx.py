"""Excel workbooks. Each cell is read as a string, with the leading zeros that Excel displays."""

import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from stages.config import Column
from stages.core.errors import StillhouseError
from stages.data.readers.delimited import HEADER_SEARCH_LINES, score_header
from stages.data.readers.lines import Row, check_compression_ratio, create_empty_file_error, find_column_index

MAX_DECOMPRESSED_BYTES = 2**31
MAX_SHEET_ROWS = 2**20  # Excel's limit.
# What zipfile and openpyxl raise on a corrupt workbook.
_PARSE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, ValueError, TypeError, SyntaxError)


class _SheetRow(NamedTuple):
    """A row of a sheet that has at least one non-blank cell."""

    row_number: int
    cells: list[str]

    def count_filled_cells(self) -> int:
        """Return the number of cells that are not empty."""
        return sum(map(bool, self.cells))

    def score_as_header(self, columns: Sequence[Column]) -> tuple[int, int]:
        """Return the sort key of `score_header`."""
        return score_header(self.cells, columns, self.count_filled_cells())


def _format_cell(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) and re.fullmatch("0+", cell.number_format or ""):  # "000" displays 7 as 007.
        return str(value).zfill(len(cell.number_format))
    return str(value)


def _create_corrupt_file_error(path: Path, cause: object) -> StillhouseError:
    return StillhouseError(f"{path} is not a whole xlsx file ({cause}). Save it again, as xlsx or CSV.")


def _iterate_nonempty_rows(path: Path, sheet: Any) -> Iterator[_SheetRow]:
    sheet.reset_dimensions()  # Some writers declare a range that is too small.
    file_bytes = path.stat().st_size
    expanded_size = 0
    try:
        for row_number, row in enumerate(sheet.iter_rows(), 1):
            if row_number > MAX_SHEET_ROWS:
                raise _create_corrupt_file_error(path, f"a sheet has over {MAX_SHEET_ROWS:,} rows")
            cells = [_format_cell(cell) for cell in row]
            # The cells can exceed the archive's declared size: it stores a repeated string once, and omits empty cells.
            expanded_size += len(cells) + sum(map(len, cells))
            check_compression_ratio(path, file_bytes, expanded_size, "save it as CSV")
            if any(map(str.strip, cells)):
                yield _SheetRow(row_number, cells)
    except _PARSE_ERRORS as error:
        raise _create_corrupt_file_error(path, error) from error


def _open_visible_sheets(path: Path) -> dict[str, Iterator[_SheetRow]]:
    """Return a row iterator for each visible sheet, by title."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            decompressed_bytes = sum(member.file_size for member in archive.infolist())
        if decompressed_bytes > MAX_DECOMPRESSED_BYTES:
            raise StillhouseError(f"{path} decompresses to over {MAX_DECOMPRESSED_BYTES:,} bytes. Save it as CSV.")
        check_compression_ratio(path, path.stat().st_size, decompressed_bytes, "save it as CSV")
        with warnings.catch_warnings(action="ignore"):
            workbook = openpyxl.load_workbook(path.open("rb"), read_only=True, data_only=True)
    except _PARSE_ERRORS as error:
        raise _create_corrupt_file_error(path, error) from error
    except OSError as error:
        if error.errno:  # An I/O error, as opposed to an archive that holds no workbook.
            raise
        raise _create_corrupt_file_error(path, error) from error
    visible_sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    return {sheet.title: _iterate_nonempty_rows(path, sheet) for sheet in visible_sheets}


def read_sheet_columns(path: Path) -> list[Column]:
    """Return the values of the row with the most filled cells among the first rows of all sheets."""
    sample_rows: list[_SheetRow] = []
    for rows in _open_visible_sheets(path).values():
        sample_rows.extend(islice(rows, HEADER_SEARCH_LINES))
    if not sample_rows:
        return []
    header = max(sample_rows, key=_SheetRow.count_filled_cells)
    return [name.strip() for name in header.cells if name]


def _select_sheet(path: Path, headers: dict[str, _SheetRow], columns: Sequence[Column]) -> str:
    """Return the title of the only sheet that has `columns`. If none has, return the closest match."""
    scores = {title: header.score_as_header(columns) for title, header in headers.items()}
    matching_titles = list(headers)  # Any sheet matches column indices.
    if isinstance(columns[0], str):
        matching_titles = [title for title, (match_count, _) in scores.items() if match_count == len(columns)]
    if len(matching_titles) > 1:
        raise StillhouseError(
            f"{path}: the sheets {' and '.join(matching_titles)} could each hold the rows. Save one as a separate file."
        )
    if matching_titles:
        return matching_titles[0]
    return max(scores, key=lambda title: scores[title])


def read_sheet_rows(path: Path, columns: Sequence[Column], keep_empty: bool = False) -> Iterator[Row]:
    """Yield the rows of the one visible sheet that has `columns`.

    Args:
        path: The workbook.
        columns: Column names, or column indices for a sheet without a header.
        keep_empty: Yield empty values for each empty row before the last non-empty one.
    """
    sheets = _open_visible_sheets(path)
    sample_rows = {}
    headers = {}
    for title, rows in sheets.items():
        sample_rows[title] = list(islice(rows, HEADER_SEARCH_LINES))
        if sample_rows[title]:
            headers[title] = max(sample_rows[title], key=lambda row: row.score_as_header(columns))
    if not headers:
        raise create_empty_file_error(path)
    title = _select_sheet(path, headers, columns)

    header_row_number = 0
    names = []
    if isinstance(columns[0], str):
        header_row_number = headers[title].row_number
        names = [name.strip() for name in headers[title].cells]
    column_indices = []
    for column in columns:
        if isinstance(column, int):
            column_indices.append(column)
        else:
            column_indices.append(find_column_index(column, names, f"{path}, row {header_row_number}"))

    previous_row_number = header_row_number
    for row_number, cells in chain(sample_rows[title], sheets[title]):
        if row_number <= header_row_number:
            continue
        if keep_empty:
            for empty_row_number in range(previous_row_number + 1, row_number):
                yield Row(empty_row_number, ("",) * len(columns))
        previous_row_number = row_number
        is_repeated_header = [cell.strip() for cell in cells] == names
        if not is_repeated_header:
            yield Row(row_number, tuple(cells[index] if index < len(cells) else "" for index in column_indices))
