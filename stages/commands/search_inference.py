"""Recognizes search data for `stillhouse init`: a directory in BEIR's layout, or a table of queries and passages."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from stages.commands.column_inference import (
    find_conventional_text_columns,
    has_repeated_values,
    is_named_like_id,
    is_named_like_label,
    list_label_candidates,
)
from stages.commands.column_sample import read_column_sample
from stages.commands.task_inference import SPLIT_FILE_ALIASES, ColumnChoices
from stages.config import KIND_SCHEMAS, Column
from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.core.specs import SEARCH_FILE_KEYS
from stages.data.readers.data_file import FORMATS_BY_EXTENSION, DataFile
from stages.data.readers.lines import get_format_extension
from stages.data.readers.search_files import GRADE_COLUMNS, find_column

SEARCH_KINDS = tuple(name for name, schema in KIND_SCHEMAS.items() if schema.capabilities.is_search)
JUDGEMENTS_DIRECTORY = "qrels"
DOCUMENT_FILE_STEMS = ("corpus", "documents", "collection")
JUDGEMENT_FILE_STEMS = {"train": ("train",), **SPLIT_FILE_ALIASES}
DATA_EXTENSIONS = (*FORMATS_BY_EXTENSION, ".tsv", ".txt", ".qrels", ".trec")
PASSAGE_COLUMNS = ("passage", "document")
RANKING_COLUMNS = ("qid", "pid", "docid", "rank")  # Their values repeat, but are not labels.


class SearchData(NamedTuple):
    """A search task: its `task` settings without the files, and each file's path by its key in `task`."""

    settings: JsonDict
    paths: dict[str, Path]

    @property
    def task_section(self) -> JsonDict:
        """The complete `task` section: `settings` and `paths`."""
        return self.settings | {key: str(path) for key, path in self.paths.items()}


def _find_data_file(directory: Path, stems: Sequence[str]) -> Path | None:
    """Return the file in `directory` that is named by the first of `stems` and a data extension, or None."""
    for stem in stems:
        for path in sorted(directory.glob(f"{stem}.*")):
            if path.is_file() and get_format_extension(path) in DATA_EXTENSIONS:
                return path
    return None


def _find_collection_files(directory: Path) -> dict[str, Path]:
    """Return the files of BEIR's layout that `directory` has, or nothing if it has no documents."""
    paths = {
        "documents": _find_data_file(directory, DOCUMENT_FILE_STEMS),
        "queries": _find_data_file(directory, ["queries"]),
    }
    if paths["documents"] is None:
        return {}
    for split, stems in JUDGEMENT_FILE_STEMS.items():
        paths[split] = _find_data_file(directory / JUDGEMENTS_DIRECTORY, stems)
    return {key: path for key, path in paths.items() if path is not None}


def _find_beir_files(path: Path, requested_kind: str | None) -> dict[str, Path]:
    """Return the files of the collection that `path` is the directory or a file of, or nothing if there is none."""
    if path.is_dir():
        paths = _find_collection_files(path)
        return paths if "queries" in paths or requested_kind else {}
    for directory in (path.parent, path.absolute().parent.parent):
        paths = _find_collection_files(directory)
        is_member = path.is_file() and any(path.samefile(member) for member in paths.values())
        if is_member and "queries" in paths:
            return paths
    return {}


def _has_candidate_lists(file: DataFile) -> bool:
    """Return whether `file` has several passages for each query, and no column that could be a class label."""
    if file.format in ("conll", "text"):  # Their readers accept any column name.
        return False
    query_column = find_column(file, ["query"])
    passage_column = find_column(file, PASSAGE_COLUMNS)
    if query_column is None or passage_column is None:
        return False
    sample = read_column_sample(file, [query_column, passage_column], [])
    if any(map(is_named_like_label, sample.cells)):
        return False
    if sample.find_column(GRADE_COLUMNS) is None:
        for column in list_label_candidates(sample, [query_column, passage_column]):
            if not is_named_like_id(column) and sample.find_column(RANKING_COLUMNS, [column]) is None:
                return False
    return has_repeated_values(sample.get_texts(query_column))


def _infer_table_settings(file: DataFile, choices: ColumnChoices) -> JsonDict:
    """Return the `kind`, `text` and `label` of a table of queries and passages."""
    sample = read_column_sample(file, choices.text, choices.label)
    text_columns: Sequence[Column] = choices.text or find_conventional_text_columns(sample, choices.label)
    if len(text_columns) != 2:
        raise StillhouseError(f"{file}: name the query's column and then the passage's, with --text for each.")
    settings: JsonDict = {"kind": "reranking", "text": list(text_columns)}
    label_column = choices.label[0] if choices.label else sample.find_column(GRADE_COLUMNS)
    # A missing `label` defaults to a name, which cannot be combined with indices.
    if label_column is not None or isinstance(text_columns[0], int):
        settings["label"] = label_column
    return settings


def infer_search_data(
    split_paths: dict[str, Path], requested_format: str | None, choices: ColumnChoices, overrides: JsonDict
) -> SearchData | None:
    """Return the search task in the user's data, or None if the data or `overrides` is for another kind of task.

    Args:
        split_paths: Under `train`, the file or directory that the user named, and the dev and test files beside it.
        requested_format: The value of `--format`.
        choices: The values of `--text` and `--label`.
        overrides: The `task` settings of `--set`. A path among them is relative to the current directory.
    """
    requested_kind = overrides.get("kind")
    if requested_kind is not None and requested_kind not in SEARCH_KINDS:
        return None
    if choices.label and not requested_kind:
        return None
    path = split_paths["train"]
    settings: JsonDict = {"kind": "retrieval"}
    paths = _find_beir_files(path, requested_kind)
    if not paths and requested_kind == "retrieval":
        paths = {"documents": path}
    if paths and choices.text:
        settings["text"] = choices.text[0]
    if not paths:
        file = DataFile(path, requested_format)
        if not requested_kind and (choices.text or not _has_candidate_lists(file)):
            return None
        settings = _infer_table_settings(file, choices)
        paths = dict(split_paths)
    if requested_format:
        settings["format"] = requested_format

    for key, value in overrides.items():
        if key in SEARCH_FILE_KEYS:
            paths[key] = Path(str(value))
        else:
            settings[key] = value
    return SearchData(settings, paths)
