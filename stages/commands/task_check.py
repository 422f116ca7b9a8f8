"""Reads a task's files as Shard does, but without a tokenizer, so that `stillhouse init` writes a task that runs."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from stages.config import BaseTaskConfig, Params, TaskConfig
from stages.core.errors import StillhouseError
from stages.core.io import JsonDict, compute_file_digest
from stages.core.specs import SEARCH_FILE_KEYS, ResolvedTaskConfig, SplitRef
from stages.model_config import HeadConfig
from stages.tasks.dev_split import compute_dev_split
from stages.tasks.splits import SPLIT_NAMES, SplitReader

TOKENS_PER_WORD = 1.1  # For English and a WordPiece tokenizer. A punctuation mark counts as a word.
_WORD_PATTERN = re.compile(r"[^\W\u2e80-\ud7af]+|\S")  # A Chinese, Japanese or Korean character counts as one too.


@dataclass
class TaskCheckResult:
    """What reading a task's files has shown.

    Attributes:
        row_count: The number of examples in the training file.
        token_count: Their approximate number of tokens.
        target_characters: The characters of the training texts that a generative task produces.
        held_out_row_count: How many of the examples become the dev split, if there is no usable dev file.
        split_errors: The message for each of dev and test that cannot be used.
        notices: The counts of the rows and spans that were skipped or adjusted.
    """

    row_count: int = 0
    token_count: float = 0.0
    target_characters: set[str] = field(default_factory=set)
    held_out_row_count: int = 0
    split_errors: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


def estimate_token_count(texts: tuple[str, ...]) -> float:
    """Return the approximate length of the row that encodes `texts`, with its special tokens."""
    word_count = sum(len(_WORD_PATTERN.findall(text)) for text in texts)
    special_token_count = 1 + len(texts)
    return TOKENS_PER_WORD * word_count + special_token_count


def _create_split_ref(path: Path | None) -> SplitRef | None:
    if path is None:
        return None
    return SplitRef(path=path, digest="" if path.is_dir() else compute_file_digest(path))


def parse_task(settings: JsonDict) -> TaskConfig:
    """Validate the `task` section `settings`."""
    try:
        return TaskConfig.model_validate(settings)
    except ValidationError as error:
        details = error.errors()[0]
        key = ".".join(["task", *map(str, details["loc"][:1])])
        raise StillhouseError(f"`{key}`: {details['msg'].removeprefix('Value error, ')}.") from None


def resolve_task(task: TaskConfig, paths: dict[str, Path]) -> ResolvedTaskConfig:
    """Return `task` with the local files in `paths`, which are keyed by their settings."""
    fields = task.model_dump(include=set(BaseTaskConfig.model_fields))
    fields |= {key: _create_split_ref(paths.get(key)) for key in (*SPLIT_NAMES, *SEARCH_FILE_KEYS)}
    return ResolvedTaskConfig(**fields, split_seed=None, head_labels=None, head_is_fixed=False)


def _find_split_error(split_reader: SplitReader, split: str) -> str | None:
    """Return why Shard would reject `split`, or None."""
    try:
        example_count = sum(1 for _ in split_reader.iterate_examples(split))
    except StillhouseError as error:
        return str(error)
    if example_count == 0:
        return str(split_reader.create_empty_split_error(split))
    return None


def check_task(settings: JsonDict, paths: dict[str, Path]) -> TaskCheckResult:
    """Read every row of the task with the `task` section `settings`, whose files are `paths` by split.

    Raises:
        StillhouseError: If Shard would reject the settings or the training file.
    """
    max_length = Params.model_fields["max_length"].default
    task = parse_task(settings)
    teacher_head = HeadConfig("text") if task.is_generative else None
    split_reader = SplitReader(resolve_task(task, paths), teacher_head, max_length)
    kind = split_reader.kind
    result = TaskCheckResult()
    for example in split_reader.iterate_examples("train"):
        result.row_count += 1
        result.token_count += estimate_token_count(example.texts)
        result.target_characters.update(*kind.get_generated_texts(example.target))
    if result.row_count == 0:
        raise split_reader.create_empty_split_error("train")
    for split in ("dev", "test"):
        error_message = _find_split_error(split_reader, split) if split in paths else None
        if error_message:
            result.split_errors[split] = error_message

    if "dev" not in paths or "dev" in result.split_errors:
        seed = Params.model_fields["seed"].default
        is_dev = compute_dev_split(split_reader.iterate_examples("train"), kind, seed).is_dev
        if is_dev.all() or not is_dev.any():
            raise StillhouseError(
                f"{paths['train']} has too few distinct texts to set a tenth aside as dev, in {result.row_count:,} "
                "rows. Add rows."
            )
        result.held_out_row_count = int(is_dev.sum())
    result.notices = split_reader.files["train"].format_notices()
    return result
