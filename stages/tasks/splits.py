"""Reads the train, dev and test examples of a task from its files."""

import difflib
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import combinations, compress

from stages.config import BaseTaskConfig
from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.core.specs import ResolvedTaskConfig, SplitRef
from stages.data.input_guard import InputGuard
from stages.data.readers.data_file import DataFile
from stages.data.readers.lines import normalize_name
from stages.data.tokenizer import TextTokenizer
from stages.model_config import HeadConfig
from stages.tasks import Example, HeadMismatchError, InvalidRowError, Kind, create_task_kind
from stages.tasks.dev_split import DevSplit, compute_dev_split

SPLIT_NAMES = ("train", "dev", "test")
MISSPELLING_SIMILARITY = 0.75  # The minimum `difflib` ratio at which a column name counts as a misspelling.


def serialize_settings(task: ResolvedTaskConfig) -> JsonDict:
    """Return the `BaseTaskConfig` fields of `task` as JSON."""
    return task.model_dump(mode="json", include=set(BaseTaskConfig.model_fields))


def _create_validated_kind(serialized_config: JsonDict) -> Kind:
    """Create a kind and resolve its metrics, so that an unknown `task.metric` fails before any data is read."""
    kind = create_task_kind(serialized_config)
    kind.check_metric()
    return kind


class SplitReader:
    """Reads the splits of a single task. The constructor validates its files and infers the kind's metadata.

    Args:
        task: The task, or one subtask of a mixture.
        teacher_head: The teacher's existing head, if it has one.
        max_length: The maximum sequence length, in tokens.

    Attributes:
        kind: The task's kind, with the metadata of the training file.
        files: The file of each available split. Without `task.dev`, the dev file is the training file.
        has_labels_by_split: Whether the examples of each split have targets.
        input_guard: Detects a file that changes while it is read.
    """

    def __init__(self, task: ResolvedTaskConfig, teacher_head: HeadConfig | None, max_length: int) -> None:
        self.task = task
        settings = serialize_settings(task) | {"max_length": max_length}
        self.kind = _create_validated_kind(settings)
        self.files = self._open_files()
        self.input_guard = InputGuard()
        self.input_guard.watch(file.source for file in self.files.values() if not file.source.revision)
        self.has_labels_by_split = {split: self._has_labels(file) for split, file in self.files.items()}
        self._check_slices_are_disjoint()
        compatible_head = self._get_compatible_head(teacher_head)
        self._check_teacher_has_training_data()
        settings |= self._infer_parse_settings()
        self.kind = create_task_kind(settings)
        self.kind = create_task_kind(settings | self._infer_metadata(compatible_head))

    def _open_files(self) -> dict[str, DataFile]:
        task = self.task
        sources = {"train": task.train, "dev": task.dev or task.train, "test": task.test}
        image_directory = task.images.path if task.images else None
        shared_cache: JsonDict = {}
        return {
            split: self.kind.open_file(source, task.format, image_directory, shared_cache)
            for split, source in sources.items()
            if source
        }

    def _has_labels(self, file: DataFile) -> bool:
        """Return whether targets are read from `file`.

        A teacher with a fixed head can label a file that has no label column. If the column seems to be misspelled
        rather than absent, this returns True, so that reading the file reports the error.
        """
        label_columns = self.kind.label_columns
        input_columns = self.kind.input_columns
        if not label_columns:
            return False
        all_columns = [*input_columns, *label_columns]
        if not self.task.head_is_fixed or file.has_columns(all_columns):
            return True
        if file.format in ("text", "conll") or len(file.list_columns()) <= len(input_columns):
            return False
        column_names = [normalize_name(column) for column in file.list_columns()]
        label_name = normalize_name(label_columns[0])
        if difflib.get_close_matches(label_name, column_names, n=1, cutoff=MISSPELLING_SIMILARITY):
            return True
        # If another split has the label column, its name is correct and this file is unlabelled.
        other_files = [other_file for other_file in self.files.values() if other_file is not file]
        return not any(other_file.has_columns(all_columns) for other_file in other_files)

    def _check_slices_are_disjoint(self) -> None:
        """Raise `StillhouseError` if two splits overlap in one source, and either is a slice such as `[:90%]`."""
        configured_splits = [split for split in SPLIT_NAMES if getattr(self.task, split)]
        for first_split, second_split in combinations(configured_splits, 2):
            first: SplitRef = getattr(self.task, first_split)
            second: SplitRef = getattr(self.task, second_split)
            is_same_source = first.path == second.path and first.split == second.split
            if not is_same_source or not (first.part or second.part):
                continue
            first_start, first_stop = self.files[first_split].get_slice_bounds(self.kind.input_columns)
            second_start, second_stop = self.files[second_split].get_slice_bounds(self.kind.input_columns)
            stops = [stop for stop in (first_stop, second_stop) if stop is not None]
            if max(first_start, second_start) < min(stops):
                raise StillhouseError(
                    f"`task.{first_split}` and `task.{second_split}` share rows of {self.files[first_split]}. "
                    "Give slices that do not overlap, such as [:90%] and [90%:]."
                )

    def _get_compatible_head(self, teacher_head: HeadConfig | None) -> HeadConfig | None:
        """Return `teacher_head` if it has the type that the task needs, and None if a new head must be created."""
        task_head = self.kind.head(teacher_head)
        if teacher_head and teacher_head.type == task_head.type and teacher_head.problem_type == task_head.problem_type:
            return teacher_head
        if self.task.head_is_fixed and task_head.type != "embedding":  # Mean pooling needs no training.
            raise HeadMismatchError(f"has no head for {self.task.kind} to use as it is")
        return None

    def _check_teacher_has_training_data(self) -> None:
        needs_labels = not (self.task.head_is_fixed or self.kind.has_dynamic_masking or self.task.held_out)
        if needs_labels and not self.has_labels_by_split.get("train"):
            raise StillhouseError("A teacher trains on `task.train` and `label`. Give both, or `teacher.train: false`.")

    def _infer_parse_settings(self) -> JsonDict:
        """Run `Kind.infer_parse_settings` on the training file, or else on the first file that has labels."""
        for split, file in self.files.items():
            if not self.has_labels_by_split[split]:
                continue
            try:
                return self.kind.infer_parse_settings(file)
            except InvalidRowError as error:
                location = file.format_location(error.line_number) if error.line_number else file
                raise StillhouseError(f"{location}: {error}") from None
        return {}

    def _infer_metadata(self, teacher_head: HeadConfig | None) -> JsonDict:
        """Run `Kind.infer_metadata` on the labelled training examples, and add the file and line to its errors."""
        try:
            examples: Iterable[Example] = ()
            if self.has_labels_by_split.get("train"):
                examples = self.kind.read_examples(self.files["train"], True)
            return self.kind.infer_metadata(examples, teacher_head, self.task.head_is_fixed)
        except HeadMismatchError as error:
            error.location = self._format_train_location(error.line_number)
            raise
        except InvalidRowError as error:
            raise StillhouseError(f"{self._format_train_location(error.line_number)}: {error}") from None

    def _format_train_location(self, line_number: int | None) -> str:
        train_file = self.files.get("train")
        if train_file and line_number:
            return train_file.format_location(line_number)
        return str(train_file)

    def iterate_examples(self, split: str) -> Iterator[Example]:
        """Yield the examples of `split`, with normalized targets and, for dev and test, merged references."""
        examples = self._read_split(split)
        if split == "train":
            yield from examples
        else:
            yield from self.kind.merge_references(examples)

    @cached_property
    def dev_split(self) -> DevSplit | None:
        """The examples that are held out from the training file as dev, or None if dev has a separate source."""
        if self.task.split_seed is None or "train" not in self.files:
            return None
        examples = self.kind.read_examples(self.files["train"], self.has_labels_by_split["train"])
        return compute_dev_split(examples, self.kind, self.task.split_seed)

    def _read_split(self, split: str) -> Iterator[Example]:
        file = self.files[split]
        examples = self.kind.read_examples(file, self.has_labels_by_split[split])
        if split != "test" and self.dev_split:
            is_dev = self.dev_split.is_dev
            examples = compress(examples, is_dev if split == "dev" else ~is_dev)
        for example in examples:
            if example.target is not None:
                try:
                    example = example._replace(target=self.kind.normalize_target(example.target))
                except InvalidRowError as error:
                    raise error.add_location(file, example.line_number) from None
            yield example
        self.input_guard.verify()

    def list_notices(self, tokenizer: TextTokenizer | None) -> list[str]:
        """Describe the rows and spans that were skipped or adjusted. Call it after all splits have been read.

        With a `tokenizer`, the targets that no model can predict are counted too.
        """
        notices = []
        for split, file in self.files.items():
            if split == "dev" and not self.task.dev:  # Its rows are counted with the training file.
                continue
            if tokenizer and self.has_labels_by_split[split]:
                self.kind.count_unpredictable_targets(file, tokenizer)
            notices.extend(file.format_notices())
        return notices

    def create_empty_split_error(self, split: str) -> StillhouseError:
        """Return the error to raise if `split` has no examples."""
        remedy = "Give a file with rows in it."
        if self.task.split_seed is not None and split != "test":
            remedy = "It is too small to set a tenth aside: add rows, or give `task.dev`."
        notices = self.files[split].format_notices()
        return StillhouseError(" ".join([f"{self.files[split]} gives no {split} rows.", *notices, remedy]))


def _serialize_subtask(split_reader: SplitReader) -> JsonDict:
    """Return the serialized config of a mixture's subtask, without empty values. `image: 0` is a column index."""
    config = serialize_settings(split_reader.task) | split_reader.kind.metadata
    config["max_length"] = None  # It is stored once, for the whole mixture.
    return {name: value for name, value in config.items() if value or (name == "image" and value == 0)}


class TaskSplits:
    """Reads the splits of a task or of a mixture.

    Attributes:
        split_readers: One reader for each subtask. A task that is not a mixture is its only subtask.
        kind: The kind of the task, or the `Mixture`.
        split_names: The splits that at least one subtask has.
    """

    def __init__(
        self,
        task: ResolvedTaskConfig,
        teacher_head: HeadConfig | None,
        max_length: int,
        create_reader: Callable[[ResolvedTaskConfig, HeadConfig | None, int], SplitReader] = SplitReader,
    ) -> None:
        self.is_mixture = bool(task.mixture)
        self.split_readers = [create_reader(subtask, teacher_head, max_length) for subtask in task.mixture or [task]]
        if self.is_mixture:
            subtask_configs = [_serialize_subtask(split_reader) for split_reader in self.split_readers]
            metadata = {"tasks": subtask_configs, "max_length": max_length}
            self.kind = _create_validated_kind(serialize_settings(task) | metadata)
        else:
            self.kind = self.split_readers[0].kind
        self.split_names = [split for split in SPLIT_NAMES if self._has_split(split)]

    def _has_split(self, split: str) -> bool:
        return any(split in split_reader.files for split_reader in self.split_readers)

    def verify_files(self) -> None:
        """Raise `StillhouseError` if a file has changed since it was first read."""
        for split_reader in self.split_readers:
            split_reader.input_guard.verify()

    def list_notices(self, tokenizer: TextTokenizer | None = None) -> list[str]:
        """Return `SplitReader.list_notices` of all subtasks."""
        return [notice for split_reader in self.split_readers for notice in split_reader.list_notices(tokenizer)]

    def iterate_subtask_examples(self, split: str) -> Iterator[tuple[int, Iterator[Example]]]:
        """Yield the index and the examples of each subtask that has `split`."""
        for subtask_index, split_reader in enumerate(self.split_readers):
            if split in split_reader.files:
                yield subtask_index, self._iterate_examples(subtask_index, split)

    def _iterate_examples(self, subtask_index: int, split: str) -> Iterator[Example]:
        split_reader = self.split_readers[subtask_index]
        is_empty = True
        for example in split_reader.iterate_examples(split):
            is_empty = False
            if self.is_mixture:
                example = example._replace(target=example.target | {"task": subtask_index})
            yield example
        if is_empty:
            raise split_reader.create_empty_split_error(split)
