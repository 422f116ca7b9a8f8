"""Reading the examples that `predict` is given: tables, lines of text, and images."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from stages.config import IMAGE_EXTENSIONS, Column
from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.data.images import ImageResolver
from stages.data.readers.conll import is_conll
from stages.data.readers.data_file import DataFile, has_table_extension
from stages.data.readers.fasttext import is_fasttext
from stages.data.readers.lines import read_first_line, read_lines
from stages.data.readers.search_files import TITLE_COLUMN, find_document_columns, find_query_column
from stages.inference.streaming import ExampleTexts
from stages.tasks import InvalidRowError, Kind, create_task_kind
from stages.tasks.vision_language import VisionLanguageTask

STANDARD_INPUT = Path("/dev/stdin")

LocatedFields = tuple[str, Sequence[str]]  # A location for error messages, and the values of an unnamed row.


class InputRow(NamedTuple):
    """A row's model inputs, which are empty texts for an empty row, and the values of the columns to keep."""

    texts: ExampleTexts
    kept_values: Sequence[Any] = ()


def has_columns(path: Path, file_format: str | None) -> bool:
    """Return True if `file_format`, or else the extension of `path`, denotes a table instead of one text per line."""
    if file_format:
        return file_format != "text"
    return path.is_dir() or has_table_extension(path)


def _is_image_file(path: Path) -> bool:
    return path.name.lower().endswith(IMAGE_EXTENSIONS)


def _matches_task_format(kind: Kind, path: Path, file_format: str | None) -> bool:
    """Return True if the content of `path` is in the format of the task's files, whatever its extension.

    If such a file were read as one text per line, its labels would become part of the model's input.
    """
    if file_format or not path.is_file() or kind.task.format == "text":
        return False
    first_line = read_first_line(path).strip()
    if kind.default_text_format == "conll":
        return is_conll(path)
    if is_fasttext(path):
        return True
    column_count = first_line.count("\t") + 1
    if column_count > len(kind.task.text):
        return True
    return kind.task.format in ("json", "jsonl", "squad") and first_line.startswith(("[", "{"))


def _is_empty_row(values: Sequence[Any]) -> bool:
    """Return True if every value is whitespace or an empty list."""
    return all(value == [] or not str(value).strip() for value in values)


def _parse_text_fields(kind: Kind, fields: Sequence[str], keep_whitespace: bool) -> ExampleTexts:
    text_count = len(kind.task.text)
    if len(fields) != text_count and not kind.is_bi_encoder:
        if text_count == 1:
            raise InvalidRowError(f"this model reads one text, not {len(fields)}.")
        raise InvalidRowError("this model reads pairs. Give two texts, with one tab between them on a line.")
    texts = tuple(field.replace("\t", " ") for field in fields)
    if not keep_whitespace:
        texts = tuple(map(str.strip, texts))
    return kind.parse_text_line(texts)


def _parse_image_values(
    kind: VisionLanguageTask, values: Sequence[Any], image_resolver: ImageResolver, location: str
) -> ExampleTexts:
    if len(values) != len(kind.input_columns):
        text_count = len(kind.input_columns) - 1
        raise InvalidRowError(
            f"this model reads an image and {text_count} text(s). Put them on one line, separated by tabs."
        )
    return kind.parse_image_inputs(values, image_resolver, location)


def parse_examples(
    kind: Kind, rows: Iterable[LocatedFields], image_directory: Path = Path(), keep_whitespace: bool = False
) -> Iterator[ExampleTexts]:
    """Yield the example of each row without column names: its texts, or an image's path or base64 and any text.

    With `keep_whitespace` the texts are not stripped, so predicted offsets refer to the fields as they were given.
    """
    image_resolver = ImageResolver(image_directory, allow_any_path=True)
    if isinstance(kind, VisionLanguageTask):  # The image is one value, whichever columns the task's files had.
        single_image_column_task = kind.task.model_copy(update={"image": "image"})
        kind = type(kind)(single_image_column_task, kind.metadata)
    for location, fields in rows:
        try:
            if _is_empty_row(fields):
                yield ("",)
            elif isinstance(kind, VisionLanguageTask):
                yield _parse_image_values(kind, fields, image_resolver, location)
            else:
                yield _parse_text_fields(kind, fields, keep_whitespace)
        except InvalidRowError as error:
            raise StillhouseError(f"{location}: {error}") from None


def _read_line_fields(kind: Kind, path: Path) -> Iterator[LocatedFields]:
    """Yield the fields of each line, which tabs separate if the model has several inputs. An image file is one row."""
    has_images = kind.capabilities.has_images
    if has_images and _is_image_file(path):
        yield str(path), [str(path.absolute())]
        return
    for line_number, line in enumerate(read_lines(path), 1):
        if has_images:
            fields = line.strip().split("\t")
        elif len(kind.task.text) == 2:
            fields = line.split("\t")
        else:
            fields = [line]
        yield f"{path}, line {line_number}", fields


def _read_table_rows(
    kind: Kind, file: DataFile, image_directory: Path, kept_columns: Sequence[Column]
) -> Iterator[InputRow]:
    image_resolver = ImageResolver(image_directory, allow_any_path=True)
    input_count = len(kind.input_columns)
    keep_whitespace = kind.has_entity_spans or kind.returns_offsets
    optional_columns = [TITLE_COLUMN] if kind.metadata.get("encodes_documents") else []
    rows = file.read_rows(
        kind.input_columns,
        keep_whitespace,
        keep_empty=True,
        kept_columns=kept_columns,
        optional_columns=optional_columns,
    )
    for line_number, values in rows:
        inputs = values[:input_count]
        try:
            if _is_empty_row(inputs):
                text_count = 1 if kind.capabilities.has_images else input_count
                texts = ("",) * text_count
            elif isinstance(kind, VisionLanguageTask):
                texts = _parse_image_values(kind, inputs, image_resolver, file.format_location(line_number))
            else:
                texts = kind.parse_prediction_row(inputs)
        except InvalidRowError as error:
            raise StillhouseError(f"{file.format_location(line_number)}: {error}") from None
        yield InputRow(texts, values[input_count:])


def _open_table(kind: Kind, path: Path, file_format: str | None) -> DataFile | None:
    """Return `path` as a table, or None if it has one example per line or is an image."""
    if has_columns(path, file_format):
        return kind.open_file(path, file_format)
    if not kind.capabilities.has_images and _matches_task_format(kind, path, file_format):
        return kind.open_file(path, kind.task.format)
    return None


def _find_retrieval_columns(kind: Kind, table: DataFile) -> Sequence[Column]:
    """Return the columns of the documents or the queries in `table`, which are found as they are for training."""
    encodes_documents = kind.metadata.get("encodes_documents")
    if not (table.path.is_file() or table.path.is_dir()):  # Looking for columns would consume a pipe's rows.
        return [TITLE_COLUMN, "text"] if encodes_documents else kind.task.text
    if encodes_documents:
        return find_document_columns(table)
    return [find_query_column(table, kind.task.text[0])]


def _check_kept_columns(kind: Kind, path: Path, table: DataFile | None, kept_columns: Sequence[Column]) -> None:
    if not kept_columns:
        return
    if table is None:
        raise StillhouseError(f"--keep names columns, and {path} has none. Pass a table, or its --format.")
    has_unknown_name = any(isinstance(column, str) and column not in kind.label_columns for column in kept_columns)
    if table.format == "conll" and has_unknown_name:
        raise StillhouseError(f"{path} is CoNLL, whose columns have no names. Pass indices to --keep and --text.")
    column_types = {type(column) for column in (*kind.input_columns, *kept_columns)}
    if len(column_types) > 1:
        input_names = ", ".join(map(str, kind.input_columns))
        raise StillhouseError(
            f"--keep and the input columns ({input_names}) must all be names, or all be indices in a file without a "
            "header. Change --keep or --text."
        )


def create_input_kind(model_kind: Kind, task_name: str | None, columns: JsonDict) -> Kind:
    """Return the kind that parses the input: `model_kind`, or that of `task_name` in its mixture, with `columns`."""
    settings = model_kind.serialized_config
    if task_name is not None:
        subtasks = {subtask["name"]: subtask for subtask in model_kind.metadata.get("tasks", ())}
        if task_name not in subtasks:
            available_names = ", ".join(subtasks) or "none"
            raise StillhouseError(f"--task names one of a mixture's tasks. This model has {available_names}.")
        settings = subtasks[task_name]
    kind = create_task_kind(settings | columns)
    if columns and kind.task.all_templates:
        column_names = ", ".join(map(str, kind.input_columns))
        raise StillhouseError(f"This model's template reads the columns {column_names}. Remove --text.")
    return kind


def read_input_rows(
    kind: Kind,
    path: Path,
    file_format: str | None,
    has_column_overrides: bool,
    image_directory: Path | None,
    kept_columns: Sequence[Column],
) -> Iterator[InputRow]:
    """Return an iterator over the rows of `path`. `write_predictions` describes the arguments."""
    is_mixture = "tasks" in kind.metadata
    if is_mixture and not has_column_overrides and (has_columns(path, file_format) or _is_image_file(path)):
        raise StillhouseError(
            "Name one of the mixture's tasks with --task, or pass rendered prompts, as lines or with --text."
        )
    if image_directory is None:
        is_regular_file = path.is_file() and path != STANDARD_INPUT
        image_directory = path.parent if is_regular_file else Path()
    table = _open_table(kind, path, file_format)
    if table and kind.capabilities.has_document_index and not has_column_overrides:
        kind = create_task_kind(kind.serialized_config | {"text": _find_retrieval_columns(kind, table)})
    _check_kept_columns(kind, path, table, kept_columns)
    if table:
        return _read_table_rows(kind, table, image_directory, kept_columns)
    return map(InputRow, parse_examples(kind, _read_line_fields(kind, path), image_directory))
