"""The files of a search task: documents, queries, relevance judgements (qrels) and first-stage rankings (runs)."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from stages.config import Column
from stages.core.errors import StillhouseError
from stages.data.readers.data_file import JSON_FORMATS, DataFile, has_table_extension
from stages.data.readers.lines import Row, create_empty_file_error, read_lines
from stages.data.sequences import compute_text_hash

# Conventional column names, in order of precedence. `normalize_name` also matches `_id`, `query-id` and `Query ID`.
QUERY_ID_COLUMNS = ("query_id", "qid", "queryid", "topic_id")
DOCUMENT_ID_COLUMNS = ("corpus_id", "doc_id", "document_id", "passage_id", "docid", "docno", "pid")
QUERY_TEXT_COLUMNS = ("text", "query", "question")
DOCUMENT_TEXT_COLUMNS = ("text", "contents", "content", "passage", "document", "body", "abstract")
TITLE_COLUMN = "title"
RANK_COLUMN = "rank"
GRADE_COLUMNS = ("score", "relevance", "label", "rel", "grade")
# The indices of the query ID, the document ID and the value in a line without a header, by its number of fields.
# Four fields are TREC's qrels, `query 0 document grade`, and six its run, `query Q0 document rank score tag`.
_PAIR_FIELD_INDICES = {2: (0, 1), 3: (0, 1, 2), 4: (0, 2, 3), 6: (0, 2, 4)}


class TextRecord(NamedTuple):
    """A document or a query. In a file without IDs, `id` is `derive_text_id(text)`."""

    id: str
    text: str


class PairRecord(NamedTuple):
    """A row of judgements or of a run. `value` is the grade or the score, or None if the file has no such column."""

    query_id: str
    document_id: str
    value: float | None
    line_number: int


def derive_text_id(text: str) -> str:
    """Return an ID that depends only on `text`, so that it is stable when other rows are added."""
    return f"{compute_text_hash([text]):016x}"


def find_column(file: DataFile, names: Sequence[Column]) -> Column | None:
    """Return the first of `names` that is a column of `file`, or None."""
    return next((name for name in names if file.has_columns([name])), None)


def _parse_cells(file: DataFile, row: Row, columns: Sequence[Column]) -> list[str]:
    for column, value in zip(columns, row.values, strict=True):
        if not isinstance(value, str):
            location = file.format_location(row.line_number)
            raise StillhouseError(f"{location}: field `{column}` holds a list or an object. It must be a string.")
    return [value.strip() for value in row.values]


def _find_text_column(file: DataFile, names: Sequence[Column]) -> Column:
    """Return the first of `names` that `file` has, or index 1 in a table of IDs and texts without a header."""
    text_column = find_column(file, names)
    if text_column is not None:
        return text_column
    columns = file.list_columns()
    # The first field of a file without a header is an ID or the index 0, either of which has a digit.
    starts_with_id = len(columns) == 2 and any(character.isdigit() for character in str(columns[0]))
    if starts_with_id and file.format in ("csv", "tsv"):
        return 1
    column_list = ", ".join(str(column)[:40] for column in columns[:20])
    raise StillhouseError(
        f"{file} has no column `text`. The columns are: {column_list}. Rename the one with the text, or add a header."
    )


def find_document_columns(file: DataFile) -> list[Column]:
    """Return the columns of a table that make up a document: its title, if it may have one, and its text."""
    text_column = _find_text_column(file, DOCUMENT_TEXT_COLUMNS)
    is_json = file.format in JSON_FORMATS  # Its first record may lack a title that others have.
    if isinstance(text_column, str) and (is_json or file.has_columns([TITLE_COLUMN])):
        return [TITLE_COLUMN, text_column]
    return [text_column]


def _read_text_rows(
    file: DataFile, id_names: Sequence[Column], find_text_columns: Callable[[DataFile], list[Column]]
) -> Iterator[tuple[int, str | None, str]]:
    """Yield each row's line number, its ID or None, and its text columns joined by spaces."""
    if file.path.is_file() and not has_table_extension(file.path):
        for line_number, (text,) in DataFile(file.source, "text").read_rows(["text"]):
            yield line_number, None, text
        return
    columns = find_text_columns(file)
    id_column = 0 if columns == [1] else find_column(file, id_names)
    if id_column is not None:
        columns.insert(0, id_column)
    for row in file.read_rows(columns, optional_columns=[TITLE_COLUMN]):
        cells = _parse_cells(file, row, columns)
        record_id = cells.pop(0) if id_column is not None else None
        yield row.line_number, record_id, " ".join(filter(None, cells))


def _read_text_records(file: DataFile, rows: Iterator[tuple[int, str | None, str]]) -> Iterator[TextRecord]:
    """Yield each distinct record that has a text. An ID may recur only with the same text."""
    text_hashes_by_id: dict[str, int] = {}
    for line_number, given_id, text in rows:
        if not text:
            file.notices.add_skipped_row("their text is empty", line_number)
            continue
        if given_id == "":
            raise StillhouseError(f"{file.format_location(line_number)}: the ID is empty. Fill it in.")
        record_id = given_id or derive_text_id(text)
        text_hash = compute_text_hash([text])
        if record_id not in text_hashes_by_id:
            text_hashes_by_id[record_id] = text_hash
            yield TextRecord(record_id, text)
        elif text_hashes_by_id[record_id] != text_hash:
            location = file.format_location(line_number)
            raise StillhouseError(f"{location}: an earlier row has the ID {record_id!r} too. Make the IDs unique.")
    if not text_hashes_by_id:
        raise create_empty_file_error(file)


def read_documents(file: DataFile) -> Iterator[TextRecord]:
    """Yield the documents of `file`. A title and a text are joined by a space, as in BEIR."""
    rows = _read_text_rows(file, ("_id", *DOCUMENT_ID_COLUMNS), find_document_columns)
    return _read_text_records(file, rows)


def find_query_column(file: DataFile, preferred_column: Column) -> Column:
    """Return the column of a table's queries: `preferred_column`, or else one with a conventional name."""
    return _find_text_column(file, (str(preferred_column), *QUERY_TEXT_COLUMNS))


def read_queries(file: DataFile, preferred_column: Column) -> Iterator[TextRecord]:
    """Yield the queries of `file`, from `preferred_column` or else from a column with a conventional name."""
    rows = _read_text_rows(file, (*QUERY_ID_COLUMNS, "_id"), lambda table: [find_query_column(table, preferred_column)])
    return _read_text_records(file, rows)


def _read_headerless_pairs(file: DataFile) -> Iterator[Row]:
    """Yield the rows of a file whose fields are separated by whitespace, as TREC's and MS MARCO's are."""
    if file.source.part:
        raise StillhouseError(f"{file} has no header, so it cannot be sliced. Split it into separate files.")
    field_count = 0
    for line_number, line in enumerate(read_lines(file.path), 1):
        fields = line.split()
        if not fields:
            continue
        field_count = field_count or len(fields)
        if len(fields) != field_count or field_count not in _PAIR_FIELD_INDICES:
            raise StillhouseError(
                f"{file.format_location(line_number)}: this is not a row of TREC's format, and the file has no columns "
                "`query-id` and `corpus-id`. Repair the row, or add a header with those names and `score`."
            )
        yield Row(line_number, tuple(fields[index] for index in _PAIR_FIELD_INDICES[field_count]))


def _read_pair_rows(file: DataFile, value_column: Column | None) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and its cells: the query ID, the document ID and any value."""
    query_column = find_column(file, QUERY_ID_COLUMNS)
    if query_column is None and file.format in ("csv", "tsv"):
        for row in _read_headerless_pairs(file):
            yield row.line_number, list(row.values)
        return
    columns = [query_column or "query-id", find_column(file, DOCUMENT_ID_COLUMNS) or "corpus-id"]
    file.check_columns(columns)
    if value_column is not None:
        columns.append(value_column)
    elif len(file.list_columns()) > len(columns):
        file.check_columns([*columns, "score"])  # Ignoring a column of grades would make every document relevant.
    for row in file.read_rows(columns):
        yield row.line_number, _parse_cells(file, row, columns)


def _parse_value(file: DataFile, line_number: int, cell: str) -> float:
    try:
        value = float(cell.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        location = file.format_location(line_number)
        raise StillhouseError(f"{location}: the score {cell!r} is not a number. Correct it or delete the row.")
    return value


def read_pairs(file: DataFile, allow_ranks: bool = False) -> Iterator[PairRecord]:
    """Yield the rows of a file of judgements or of a run: a table with a header, or TREC's format.

    With `allow_ranks`, a table that has RANK_COLUMN and no score gives each row its negated rank as the value.
    """
    value_column = find_column(file, (*GRADE_COLUMNS, RANK_COLUMN) if allow_ranks else GRADE_COLUMNS)
    for line_number, cells in _read_pair_rows(file, value_column):
        if not all(cells[:2]):
            raise StillhouseError(f"{file.format_location(line_number)}: an ID is empty. Fill it in or delete the row.")
        query_id, document_id, *value_cells = cells
        value = _parse_value(file, line_number, value_cells[0]) if value_cells else None
        if value is not None and value_column == RANK_COLUMN:
            value = -value
        yield PairRecord(query_id, document_id, value, line_number)
