"""Formats whose records have named, nested fields: JSON, JSON Lines, SQuAD, Parquet and Hugging Face datasets."""

import ast
import base64
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from stages.config import Column
from stages.core.errors import StillhouseError
from stages.core.specs import SplitRef
from stages.data.readers.coco import is_coco, iterate_coco_records
from stages.data.readers.lines import (
    INVALID_CHARACTER_PATTERN,
    MAX_LINE_CHARACTERS,
    ColumnNotFoundError,
    check_compression_ratio,
    create_empty_file_error,
    create_encoding_error,
    find_column_index,
    open_text_file,
    read_lines,
)

MAX_DOCUMENT_CHARACTERS = 2**29
MAX_NESTING_DEPTH = 50
PARQUET_BATCH_ROWS = 32  # Small, because a long dictionary-encoded text is expanded for every row of a batch.
NumberedRecords = Iterator[tuple[int, Any]]


class _JsonNumber(str):
    """The text of a JSON number. A label such as 1.50 stays as it was written, and `get_typed_field` parses it."""

    __slots__ = ()


_JSON_DECODER = json.JSONDecoder(parse_int=_JsonNumber, parse_float=_JsonNumber, parse_constant=str)
_STRING_LITERAL = r"'(?:[^'\\]|\\.)*+'" + r'|"(?:[^"\\]|\\.)*+"'
# A printed NumPy array of strings or integers, such as ['a' 'b']. Possessive quantifiers prevent backtracking.
_NUMPY_LIST_PATTERN = re.compile(rf"\s*\[(\s*(?:{_STRING_LITERAL}|\d++))*+\s*\]\s*")
_NUMPY_ITEM_PATTERN = re.compile(rf"{_STRING_LITERAL}|\d+")
_WHITESPACE_PATTERN = re.compile(r"\s*")


def get_field(record: Any, column: Column, location: str) -> Any:
    """Return a field of `record`, with all scalars converted to strings.

    Args:
        record: A dictionary or a list.
        column: An index, a name, or a dotted path such as `user.posts.0.text`.
        location: The prefix of error messages.
    """
    return _stringify_scalars(_look_up_field(record, column, location), column, location)


def get_typed_field(record: Any, column: Column, location: str) -> Any:
    """Like `get_field`, except that numbers, booleans and nulls keep their types."""
    value = _look_up_field(record, column, location)
    return _restore_scalar_types(value, _stringify_scalars(value, column, location))


def _restore_scalar_types(value: Any, stringified_value: Any) -> Any:
    """Return `value` in JSON's types, with the strings of `stringified_value` for the scalars that JSON lacks."""
    if isinstance(stringified_value, list):
        return list(map(_restore_scalar_types, value, stringified_value))
    if isinstance(stringified_value, dict):
        return {name: _restore_scalar_types(value[name], item) for name, item in stringified_value.items()}
    if isinstance(value, _JsonNumber):
        with suppress(ValueError):  # Python limits the number of digits in an integer.
            value = json.loads(value)
    if isinstance(value, float) and math.isnan(value):
        return None
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return stringified_value


def parse_nested_value(value: Any) -> Any:
    """Parse a table cell that holds a list or an object in JSON, Python or NumPy syntax. Return others unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with suppress(ValueError, RecursionError, StillhouseError):
        return _stringify_scalars(_JSON_DECODER.decode(value.strip()), column=0, location="")
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError, StillhouseError):
        if _NUMPY_LIST_PATTERN.fullmatch(value):  # It has no commas, so Python would concatenate adjacent strings.
            return [str(ast.literal_eval(item)) for item in _NUMPY_ITEM_PATTERN.findall(value)]
        return _stringify_scalars(ast.literal_eval(value.strip()), column=0, location="")
    return value


def _look_up_field(record: Any, column: Column, location: str) -> Any:
    if isinstance(record, list) and str(column).isdecimal() and int(column) < len(record):
        return record[int(column)]
    if isinstance(record, dict) and isinstance(column, str):
        if column in record:
            return record[column]
        names = list(record)
        try:
            return record[names[find_column_index(column, names, location)]]
        except ColumnNotFoundError:
            if "." not in column:
                raise
    parent_name, dot, remaining_path = str(column).partition(".")
    if not dot:
        raise ColumnNotFoundError(f"{location}: there is no field `{column}`. Name a field that every record has.")
    parent = _look_up_field(record, parent_name, location)
    if parent is None:
        return None
    return _look_up_field(parent, remaining_path, f"{location}, inside `{parent_name}`")


def _stringify_scalars(value: Any, column: Column, location: str, depth: int = 0) -> Any:
    """Recursively convert scalars to strings. None and NaN become "", and an embedded image becomes base64."""
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if isinstance(value, str):
        if not value.isascii() and INVALID_CHARACTER_PATTERN.search(value):
            raise StillhouseError(
                f"{location}: field `{column}` holds an unpaired surrogate or NUL. Repair or delete the row."
            )
        return str(value)  # A `_JsonNumber` becomes a plain string.
    if isinstance(value, list | tuple | dict) and depth == MAX_NESTING_DEPTH:
        raise StillhouseError(
            f"{location}: field `{column}` is nested over {MAX_NESTING_DEPTH} deep. Name a field inside it."
        )
    if isinstance(value, list | tuple):
        return [_stringify_scalars(item, column, location, depth + 1) for item in value]
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # An image in the format of `datasets`.
        if isinstance(value["bytes"], bytes):
            return base64.b64encode(value["bytes"]).decode()
        return str(value["path"])
    if isinstance(value, dict):
        return {name: _stringify_scalars(item, column, location, depth + 1) for name, item in value.items()}
    if value is None or value != value:  # Only NaN differs from itself.
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    return str(value)


def read_json_lines(path: Path) -> NumberedRecords:
    """Yield the line number and the parsed value of each non-blank line."""
    for line_number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        try:
            record = _JSON_DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            raise StillhouseError(
                f"{path}, line {line_number}: not valid JSON ({error}). Write one complete object on each line."
            ) from error
        yield line_number, record


def is_json_lines(path: Path) -> bool:
    """Return whether the first non-blank line is a complete JSON value, and another non-blank line follows it."""
    with open_text_file(path) as file, suppress(ValueError, RecursionError):
        lines = iter(lambda: file.readline(MAX_LINE_CHARACTERS), "")
        first_lines = list(islice(filter(str.strip, lines), 2))
        if len(first_lines) == 2:
            _JSON_DECODER.decode(first_lines[0])
            return True
    return False


def read_json_document(path: Path) -> tuple[str, Any]:
    """Return the text of a JSON file and its parsed value."""
    with open_text_file(path) as file:
        text = file.read(MAX_DOCUMENT_CHARACTERS + 1)
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise StillhouseError(f"{path} is over {MAX_DOCUMENT_CHARACTERS:,} characters. Save it as JSON Lines.")
    invalid_character = INVALID_CHARACTER_PATTERN.search(text)
    if invalid_character:
        raise create_encoding_error(path, text.count("\n", 0, invalid_character.start()) + 1)
    if not text.strip():
        raise create_empty_file_error(path)
    try:
        return text, _JSON_DECODER.decode(text)
    except (json.JSONDecodeError, RecursionError) as error:
        line_number = getattr(error, "lineno", 1)
        raise StillhouseError(f"{path}, line {line_number}: not valid JSON ({error}). Repair it.") from error


def _is_record_list(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(isinstance(item, dict) for item in value)


def read_json_records(path: Path) -> tuple[str, NumberedRecords]:
    """Read a JSON array, a COCO or SQuAD file, an object with one list of records, or a single record.

    Returns:
        The unit that the records are numbered in, such as "line" or "question", and the records.
    """
    text, document = read_json_document(path)
    if isinstance(document, list):
        if text.count("\n") < len(document):  # Line numbers would not identify the records.
            return "record", enumerate(document, 1)
        return "line", zip(_iterate_item_line_numbers(text), document, strict=False)
    if not isinstance(document, dict):
        raise StillhouseError(f"{path} holds no records. Provide a JSON array of objects, or one object on each line.")
    if is_coco(document):
        return "annotation", iterate_coco_records(path, document)
    record_lists = [value for value in document.values() if _is_record_list(value)]
    if len(record_lists) != 1:
        return "record", enumerate([document], 1)
    records = record_lists[0]
    if "paragraphs" in records[0]:
        return "question", enumerate(_iterate_squad_questions(path, records), 1)
    return "record", enumerate(records, 1)


def _skip_whitespace(text: str, offset: int) -> int:
    match = _WHITESPACE_PATTERN.match(text, offset)
    assert match  # The pattern also matches the empty string.
    return match.end()


def _iterate_item_line_numbers(text: str) -> Iterator[int]:
    """Yield the line number at which each item of a valid JSON array starts."""
    line_number = 1
    previous_start = 0
    separator_offset = text.index("[")
    while text[separator_offset] != "]":
        item_start = _skip_whitespace(text, separator_offset + 1)
        line_number += text.count("\n", previous_start, item_start)
        yield line_number
        _, item_end = _JSON_DECODER.raw_decode(text, item_start)
        separator_offset = _skip_whitespace(text, item_end)
        previous_start = item_start


def _iterate_squad_questions(path: Path, articles: list[Any]) -> Iterator[Any]:
    for article_number, article in enumerate(articles, 1):
        try:
            for paragraph in article["paragraphs"]:
                for question in paragraph["qas"]:
                    yield {"context": paragraph["context"], **question}
        except (KeyError, TypeError) as error:
            raise StillhouseError(
                f"{path}, article {article_number}: {error!r}. "
                "SQuAD's articles have `paragraphs`, each with a `context` and `qas`."
            ) from error


def _select_parquet_columns(columns: Sequence[Column], available_names: list[str]) -> list[str] | None:
    """Return the top-level columns that contain `columns`, or None to read all of them.

    Unneeded columns may be large, so they are skipped. If a name has no exact match, `get_field` needs all columns,
    to find a normalized match or to list them in its error message. An index needs them too, because it is a position
    among all columns, even if their names are numbers.
    """
    top_level_names = []
    for column in columns:
        if isinstance(column, int):
            return None
        name = column if column in available_names else column.partition(".")[0]
        if name not in available_names:
            return None
        top_level_names.append(name)
    return list(dict.fromkeys(top_level_names)) or None


def _estimate_decompressed_bytes(metadata: Any, names: list[str]) -> int:
    """Return the size that Parquet metadata declares for the columns `names`, plus one byte per value."""
    byte_count = 0
    for group_index in range(metadata.num_row_groups):
        row_group = metadata.row_group(group_index)
        for column_index in range(row_group.num_columns):
            chunk = row_group.column(column_index)
            if chunk.path_in_schema in names or chunk.path_in_schema.partition(".")[0] in names:
                byte_count += chunk.total_uncompressed_size + chunk.num_values
    return byte_count


@contextmanager
def _open_parquet_file(path: Path) -> Iterator[Any]:
    """Open a `ParquetFile`, and report any read error inside the block as a StillhouseError."""
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as raw_file:
            yield pyarrow.parquet.ParquetFile(raw_file)
    except (pyarrow.ArrowException, OSError) as error:
        raise StillhouseError(f"{path} is not a valid Parquet file ({error}). Save or copy it again.") from error


def read_parquet_columns(path: Path) -> list[Column]:
    """Return the names of the top-level columns, without reading any row."""
    with _open_parquet_file(path) as parquet_file:
        return list(parquet_file.schema_arrow.names)


def read_parquet_records(path: Path, columns: Sequence[Column] = ()) -> NumberedRecords:
    """Yield the number and the record of each row. A record has at least `columns`, and by default all columns."""
    import pyarrow

    remedy = "save it as JSON Lines"
    with _open_parquet_file(path) as parquet_file:
        available_names = parquet_file.schema_arrow.names
        selected_names = _select_parquet_columns(columns, available_names)
        file_bytes = path.stat().st_size
        declared_bytes = _estimate_decompressed_bytes(parquet_file.metadata, selected_names or available_names)
        check_compression_ratio(path, file_bytes, declared_bytes, remedy)

        decompressed_bytes = 0
        first_row_number = 1
        for batch in parquet_file.iter_batches(PARQUET_BATCH_ROWS, columns=selected_names):
            for array in batch.columns:
                # Each batch of a categorical column carries the entire dictionary, so only used values count.
                if pyarrow.types.is_dictionary(array.type):
                    array = array.dictionary_decode()
                decompressed_bytes += array.get_total_buffer_size()
            check_compression_ratio(path, file_bytes, decompressed_bytes, remedy)
            yield from enumerate(batch.to_pylist(), first_row_number)
            first_row_number += len(batch)


def is_saved_dataset(directory: Path) -> bool:
    """Return whether `save_to_disk` of Hugging Face `datasets` wrote `directory`."""
    return any((directory / name).exists() for name in ("dataset_dict.json", "state.json"))


def load_huggingface_dataset(source: SplitRef) -> Any:
    """Return the Dataset or DatasetDict that `source` names on the Hub or on disk, with all of its splits."""
    try:
        import datasets
    except ImportError as error:
        raise StillhouseError(
            f"{source.path} is a Hugging Face dataset. Install stillhouse's `datasets` extra."
        ) from error
    datasets.disable_progress_bars()
    try:
        if source.revision:
            return datasets.load_dataset(str(source.path), source.subset, revision=source.revision)
        if is_saved_dataset(source.path):
            return datasets.load_from_disk(source.path)
        return datasets.load_dataset(str(source.path), source.subset)
    except Exception as error:
        raise StillhouseError(
            f"The dataset {source.path} does not load ({error}). Check its name and `subset`."
        ) from error


def _select_split(source: SplitRef, dataset: Any) -> Any:
    if isinstance(dataset, dict):
        if source.split not in dataset:
            raise StillhouseError(
                f"{source.path} has no split `{source.split}`. "
                f"Set it as `task.dataset`, and name one of {', '.join(dataset)}."
            )
        return dataset[source.split]
    if source.split not in (None, "train"):
        raise StillhouseError(
            f"{source.path} has one split, and no `{source.split}`. Use slices of it, such as train[90%:]."
        )
    return dataset


def _decode_class_ids(value: Any, class_names: list[str] | None) -> Any:
    """Replace the IDs of a ClassLabel feature with their names. A negative ID means that there is no label."""
    if not class_names or value is None:
        return value
    if isinstance(value, list):
        return [_decode_class_ids(item, class_names) for item in value]
    if value < 0:
        return None
    return class_names[value]


def iterate_dataset_records(source: SplitRef, dataset: Any) -> NumberedRecords:
    """Yield the numbered records of `source.split`, with class names instead of IDs and with images undecoded."""
    from datasets import Image

    split = _select_split(source, dataset)
    class_names = {}
    for name, feature in split.features.items():
        if isinstance(feature, Image):
            split = split.cast_column(name, Image(decode=False))
        item_feature = getattr(feature, "feature", feature)  # A list feature wraps the feature of its items.
        class_names[name] = getattr(item_feature, "names", None)
    for row_number, record in enumerate(split, 1):
        yield row_number, {name: _decode_class_ids(value, class_names[name]) for name, value in record.items()}
