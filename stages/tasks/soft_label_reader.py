"""Reads the splits of a classification task whose rows have class probabilities, a label, or both."""

import difflib
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

from typing_extensions import override

from stages.config import Column
from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.core.specs import ResolvedTaskConfig, SoftLabelSpec
from stages.data.readers.data_file import DataFile
from stages.data.readers.lines import ColumnNotFoundError, normalize_name
from stages.data.readers.partly_labelled_file import PartlyLabelledFile, are_cells_empty
from stages.model_config import HeadConfig
from stages.tasks import Example, InvalidRowError
from stages.tasks.dev_split import DevSplit, compute_dev_split
from stages.tasks.errors import add_location_to_errors
from stages.tasks.examples import Annotation
from stages.tasks.label_cells import find_skipped_label, parse_class_list
from stages.tasks.labels import LabelNormalizer, canonicalize_label, collect_label_line_numbers, sort_labels
from stages.tasks.probability_cells import SUM_TOLERANCE, normalize_distribution, parse_probabilities
from stages.tasks.splits import MISSPELLING_SIMILARITY, SplitReader
from stages.tasks.stored_annotations import decode_probabilities

# With fewer labelled rows than the gate's `dev_size` rule needs, a split is scored by agreement.
MIN_LABELLED_ROWS = 10
MAX_LISTED_CLASSES = 10


def get_annotation_path(step_directory: Path, file_name: str) -> Path:
    """Return the annotate step's output for the `train`, `dev` or `test` file. It has one line for each row."""
    return step_directory / f"{file_name}.jsonl"


def is_scored_on_labels(examples: Sequence[Example]) -> bool:
    """Return whether a dev or test split is scored on its labelled rows, instead of by agreement.

    They must be the majority. A minority may be corrections of the annotator's errors, on which it would score 0.
    """
    labelled_count = sum(example.target is not None for example in examples)
    is_majority = 2 * labelled_count > len(examples)
    return is_majority and labelled_count >= min(MIN_LABELLED_ROWS, len(examples))


def _get_probabilities(example: Example) -> Sequence[float] | None:
    return example.annotation.probabilities if example.annotation else None


class SoftLabelReader(SplitReader):
    """Adds an `annotation` to each example.

    A training example's target is its label or else the class of its probabilities. A dev or test example's target is
    its label, or None if the split is scored by agreement.

    Args:
        soft_labels: The classes and the source of the probabilities. The annotate step reads the rows without one.
        task: The task.
        teacher_head: The teacher's existing head, if it has one.
        max_length: The maximum sequence length, in tokens.
    """

    def __init__(
        self, soft_labels: SoftLabelSpec, task: ResolvedTaskConfig, teacher_head: HeadConfig | None, max_length: int
    ) -> None:
        self.soft_labels = soft_labels
        self._partly_labelled_files: dict[str, PartlyLabelledFile] = {}
        super().__init__(task, teacher_head, max_length)

    @property
    def file_names(self) -> list[str]:
        """The splits that have their own file or slice."""
        return [split for split in self.files if getattr(self.task, split)]

    @override
    def _open_files(self) -> dict[str, DataFile]:
        for split, file in super()._open_files().items():
            self._partly_labelled_files[split] = PartlyLabelledFile(
                file.source, self.task.format, self.kind.default_text_format, document_cache=file.document_cache
            )
        return dict(self._partly_labelled_files)

    def _has_columns(self, file: DataFile, columns: Sequence[Column]) -> bool:
        assert isinstance(file, PartlyLabelledFile)
        return bool(columns) and file.has_optional_columns(self.kind.input_columns, columns)

    @override
    def _has_labels(self, file: DataFile) -> bool:
        """Return whether `file` has the label column, and raise if its name seems to be wrong."""
        label_columns = self.kind.label_columns
        if self._has_columns(file, label_columns):
            return True
        if not label_columns or file.format == "text":
            return False
        file.check_columns(self.kind.input_columns)
        used_names = set(map(normalize_name, [*self.kind.input_columns, *(self.soft_labels.probabilities or ())]))
        other_names = [name for name in map(normalize_name, file.list_columns()) if name not in used_names]
        label_name = normalize_name(label_columns[0])
        is_misspelled = difflib.get_close_matches(label_name, other_names, n=1, cutoff=MISSPELLING_SIMILARITY)
        is_in_other_file = any(self._has_columns(other_file, label_columns) for other_file in self.files.values())
        if is_misspelled or (other_names and not is_in_other_file):
            try:
                file.check_columns([*self.kind.input_columns, *label_columns])
            except ColumnNotFoundError as error:
                raise StillhouseError(f"{error} If no file has labels, set `task.label: null`.") from None
        return False

    @cached_property
    def _probability_columns_by_split(self) -> dict[str, Sequence[Column]]:
        """The columns of stored probabilities. A dev or test file may lack them if it has labels."""
        columns = self.soft_labels.probabilities or ()
        columns_by_split: dict[str, Sequence[Column]] = {}
        for split, file in self.files.items():
            has_columns = self._has_columns(file, columns)
            if columns and not has_columns and (split == "train" or not self.has_labels_by_split[split]):
                file.check_columns([*self.kind.input_columns, *columns])
            columns_by_split[split] = columns if has_columns else ()
        return columns_by_split

    @override
    def _check_teacher_has_training_data(self) -> None:
        return

    @override
    def _infer_metadata(self, teacher_head: HeadConfig | None) -> JsonDict:
        metadata: JsonDict = {"label_weight": self.soft_labels.label_weight}
        if self.soft_labels.classes:
            return metadata | {"labels": list(self.soft_labels.classes)}
        file = self.files["train"]
        with add_location_to_errors(file, 1):
            labels = sort_labels(collect_label_line_numbers(self._iterate_stored_classes()))
        if len(labels) < 2:
            raise StillhouseError(f"{file}: `task.probabilities` has {len(labels)} classes. At least two are needed.")
        return metadata | {"labels": labels}

    def _iterate_stored_classes(self) -> Iterator[tuple[str, int]]:
        file = self._partly_labelled_files["train"]
        input_columns = self.kind.input_columns
        columns = self._probability_columns_by_split["train"]
        for line_number, values in file.read_optional_rows(input_columns, columns, ()):
            with add_location_to_errors(file, line_number):
                pairs = parse_probabilities(values[len(input_columns) :], columns, None)
            for name, _ in pairs or ():
                yield name, line_number

    @cached_property
    def _label_normalizer(self) -> LabelNormalizer:
        """A label may be an index only if the user or the annotator has determined the order of the classes."""
        return LabelNormalizer(self.kind.labels, accepts_indices=self.soft_labels.classes is not None)

    def _normalize_class(self, name: str, file: DataFile, line_number: int) -> str:
        try:
            class_name = self._label_normalizer(name)
        except InvalidRowError:
            listing = ", ".join(self.kind.labels[:MAX_LISTED_CLASSES])
            raise InvalidRowError(
                f"{name[:100]!r} is not one of the classes ({listing}). Correct it, or add it to `task.classes` or "
                "`task.skip_labels`."
            ) from None
        if canonicalize_label(name) != canonicalize_label(class_name):
            first_class = self.kind.labels[0]
            file.notices.add(f"Rows whose classes are read as indices, with 0 for {first_class!r}", line_number)
        return class_name

    def _is_unlabelled(self, values: Sequence[Any], file_name: str) -> bool:
        """An empty cell in a multi-label dev or test file means "no class". Anywhere else it means "no label"."""
        if not values:
            return True
        if self.task.multi_label and file_name != "train":
            return False
        if are_cells_empty(values):
            return True
        if self.task.multi_label:
            return False
        skipped_labels = set(map(canonicalize_label, self.kind.task.skip_labels or ()))
        is_skipped = find_skipped_label(values[0], skipped_labels) is not None
        return is_skipped or parse_class_list(values[0]) == []

    def _parse_target(self, values: Sequence[Any], inputs: Sequence[Any], file: DataFile, line_number: int) -> Any:
        target = self.kind.target(values, inputs)
        names = {self._normalize_class(name, file, line_number) for name in self.kind.get_target_classes(target)}
        if self.task.multi_label:
            return sorted(names)
        return names.pop()

    def _parse_stored_probabilities(
        self, values: Sequence[Any], file: DataFile, line_number: int
    ) -> list[float] | None:
        pairs = parse_probabilities(values, self.soft_labels.probabilities or (), self.soft_labels.classes)
        if pairs is None:
            return None
        by_class = {self._normalize_class(name, file, line_number): probability for name, probability in pairs}
        if len(by_class) < len(pairs):
            raise InvalidRowError("a class has two probabilities. Remove one.")
        probabilities = [by_class.get(label, 0.0) for label in self.kind.labels]
        if self.task.multi_label:
            return probabilities
        if sum(probabilities) < 1 - SUM_TOLERANCE:
            file.notices.add("Rows whose probabilities were scaled up to sum to 1", line_number)
        return normalize_distribution(probabilities)

    def read_file(self, file_name: str) -> Iterator[Example]:
        """Yield every row of one of `file_names`, with its label and its stored probabilities if it has them."""
        file = self._partly_labelled_files[file_name]
        input_columns = self.kind.input_columns
        probability_columns = self._probability_columns_by_split[file_name]
        label_columns = self.kind.label_columns if self.has_labels_by_split[file_name] else ()
        label_start = len(input_columns) + len(probability_columns)
        for line_number, values in file.read_optional_rows(input_columns, probability_columns, label_columns):
            inputs = values[: len(input_columns)]
            with add_location_to_errors(file, line_number):
                texts = self.kind.parse_texts(inputs)
                probability_cells = values[len(input_columns) : label_start]
                probabilities = self._parse_stored_probabilities(probability_cells, file, line_number)
                target = None
                if not self._is_unlabelled(values[label_start:], file_name):
                    target = self._parse_target(values[label_start:], inputs, file, line_number)
            yield Example(texts, target, line_number, annotation=Annotation(probabilities, target is not None))
        self.input_guard.verify()

    def _read_annotated_file(self, file_name: str) -> Iterator[Example]:
        """Yield the examples of `read_file`, with the annotate step's probabilities if the task has an annotator."""
        if self.soft_labels.annotations is None:
            yield from self.read_file(file_name)
            return
        with get_annotation_path(self.soft_labels.annotations.path, file_name).open("rb") as annotation_file:
            for example, line in zip(self.read_file(file_name), annotation_file, strict=True):
                by_class = json.loads(line)["probabilities"]
                probabilities = [by_class[label] for label in self.kind.labels] if by_class else None
                yield example._replace(annotation=Annotation(probabilities, example.target is not None))

    @cached_property
    def dev_split(self) -> DevSplit | None:
        """The rows that are held out from the training file as dev. They do not depend on the probabilities."""
        if self.task.split_seed is None:
            return None
        return compute_dev_split(self.read_file("train"), self.kind, self.task.split_seed)

    def _skip_missing_probabilities(self, examples: Iterable[Example], file: DataFile) -> Iterator[Example]:
        """Yield the examples that have a label or probabilities, and count the others."""
        reason = "they have neither a label nor probabilities"
        if self.soft_labels.annotations:
            reason = "the annotator gave no usable answer"
        for example in examples:
            if example.target is None and _get_probabilities(example) is None:
                file.notices.add_skipped_row(reason, example.line_number)
            else:
                yield example

    def _prepare_training_examples(self, examples: Iterable[Example], file: DataFile) -> Iterator[Example]:
        if self.soft_labels.label_weight == 0:
            examples = map(_remove_label, examples)
        for example in self._skip_missing_probabilities(examples, file):
            if example.target is None:
                example = example._replace(target=decode_probabilities(self.kind, _get_probabilities(example) or ()))
            yield example

    def _select_evaluation_examples(self, examples: list[Example], split: str, file: DataFile) -> Iterator[Example]:
        """Yield the labelled rows if there are enough, and otherwise the rows with probabilities, without labels."""
        if not is_scored_on_labels(examples):
            description = (
                f"Labels that are unused because {split} needs {MIN_LABELLED_ROWS} or more, on over half its rows"
            )
            for example in examples:
                file.notices.add(description, example.line_number, int(example.target is not None))
            yield from self._skip_missing_probabilities(map(_remove_label, examples), file)
            return
        labelled_examples = []
        for example in examples:
            if example.target is None:
                file.notices.add_skipped_row(f"{split} is scored on labels, and they have none", example.line_number)
            else:
                labelled_examples.append(example)
        # A missing answer is the annotator's error, whereas an empty cell says nothing about the model that filled it.
        has_empty_cells = any(_get_probabilities(example) is None for example in labelled_examples)
        if has_empty_cells and not self.soft_labels.annotations:
            description = f"Labelled {split} rows without probabilities, so models are compared with the teacher there"
            for example in labelled_examples:
                file.notices.add(description, example.line_number, int(_get_probabilities(example) is None))
            labelled_examples = [example._replace(annotation=None) for example in labelled_examples]
        yield from labelled_examples

    @override
    def _read_split(self, split: str) -> Iterator[Example]:
        file_name = split if split in self.file_names else "train"
        file = self.files[file_name]
        examples = self._read_annotated_file(file_name)
        if file_name == "train" and self.dev_split:
            is_dev = self.dev_split.is_dev
            examples = compress(examples, is_dev if split == "dev" else ~is_dev)
        if split == "train":
            return self._prepare_training_examples(examples, file)
        return self._select_evaluation_examples(list(examples), split, file)


def _remove_label(example: Example) -> Example:
    return example._replace(target=None, annotation=Annotation(_get_probabilities(example), has_label=False))
