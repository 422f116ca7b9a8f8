"""Single-label classification of a text or a text pair."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from typing_extensions import override

from stages.config import KIND_SCHEMAS
from stages.core.io import JsonDict
from stages.data.readers import doccano
from stages.data.readers.data_file import DataFile
from stages.data.readers.lines import Row
from stages.data.sequences import Array
from stages.data.tokenizer import EncodedExamples, TextBatch, TextTokenizer
from stages.model_config import HeadConfig
from stages.tasks.errors import InvalidRowError
from stages.tasks.examples import Example
from stages.tasks.kind import Kind
from stages.tasks.label_cells import is_label_separator, list_joined_labels, parse_class_list, parse_multi_hot_vector
from stages.tasks.labels import MAX_CLASSES, LabelNormalizer, collect_label_line_numbers, resolve_class_names
from stages.tasks.metrics import ACCURACY, MACRO_F1, MATTHEWS_CORRELATION
from stages.tasks.output_scores import round_score, softmax
from stages.tasks.placeholder_labels import LabelOccurrences, check_class_directory_names, infer_skipped_labels

if TYPE_CHECKING:
    from torch import Tensor


def _check_single_label_cells(occurrences: dict[str, LabelOccurrences]) -> None:
    """Raise `InvalidRowError` if the labels are classes joined by `#`, or multi-hot vectors such as `0 1 1`."""
    remedy = "Set `task.multi_label: true`, or `task.multi_label: false` if it is one class."
    if is_label_separator(doccano.CLASS_SEPARATOR, occurrences):
        label = list_joined_labels(occurrences, doccano.CLASS_SEPARATOR)[0]
        problem = f"the label {label!r} joins other labels with #, as doccano writes several classes."
        raise InvalidRowError(f"{problem} {remedy}", occurrences[label].first_line_number)
    if occurrences and all(map(parse_multi_hot_vector, occurrences)):
        label = next(iter(occurrences))
        problem = f"the label {label!r} is a vector of 0 and 1, like every other label."
        raise InvalidRowError(f"{problem} {remedy}", occurrences[label].first_line_number)


class Classification(Kind):
    """Predicts one class per example. A target is a class name."""

    capabilities = KIND_SCHEMAS["classification"].capabilities
    metrics = {
        "accuracy": ACCURACY,
        "micro_f1": ACCURACY,  # They are equal if each row has one label.
        "macro_f1": MACRO_F1,
        "mcc": MATTHEWS_CORRELATION,
    }
    agreement = ACCURACY

    @override
    def target(self, values: Sequence[Any], inputs: Sequence[Any]) -> Any:
        class_list = parse_class_list(values[0])
        is_bracketed_name = self.task.multi_label is False and isinstance(values[0], str) and values[0][:1] == "["
        if class_list is None or is_bracketed_name:
            return super().target(values, inputs)
        if len(class_list) != 1:
            raise InvalidRowError(
                f"field `{self.task.label}` holds a list of {len(class_list)} labels. Give one label, or set "
                "`task.multi_label: true`."
            )
        return super().target(class_list, inputs)

    @override
    def read_labelled_rows(self, file: DataFile) -> Iterator[Row]:
        """Also skip the rows of a single-label task in which an annotation tool or fastText has no class."""
        empty_labels: list[Any] = []
        if self.uses_softmax and (file.annotation_tool or file.format == "fasttext"):
            empty_labels = ["", "[]", []]
        for row in super().read_labelled_rows(file):
            if row.values[-1] in empty_labels:
                file.notices.add_skipped_row("no class was chosen", row.line_number)
            else:
                yield row

    def count_text_labels(self, file: DataFile) -> dict[str, LabelOccurrences]:
        """Return the rows of each distinct label cell that is a string, for at most about MAX_CLASSES of them."""
        occurrences: dict[str, LabelOccurrences] = {}
        for line_number, values in self.read_labelled_rows(file):
            if not isinstance(values[-1], str):
                continue
            label = values[-1].strip()
            row_count, first_line_number = occurrences.get(label, (0, line_number))
            occurrences[label] = LabelOccurrences(row_count + 1, first_line_number)
            if len(occurrences) > MAX_CLASSES:
                break
        return occurrences

    @override
    def infer_parse_settings(self, file: DataFile) -> JsonDict:
        """Return the default `skip_labels`. Labels that hold several classes are rejected."""
        occurrences = self.count_text_labels(file)
        if self.task.kind == "classification" and self.task.multi_label is None:
            _check_single_label_cells(occurrences)
        if self.task.skip_labels is not None:
            return {}
        if file.format == "directory":
            check_class_directory_names(occurrences)
        skipped_labels = infer_skipped_labels(self.task, occurrences)
        return {"skip_labels": skipped_labels} if skipped_labels else {}

    @override
    def get_target_classes(self, target: Any) -> list[str]:
        return [target]

    @override
    def infer_metadata(
        self, examples: Iterable[Example], teacher_head: HeadConfig | None, head_is_fixed: bool
    ) -> JsonDict:
        """Return `labels`, and `numbered` if a label may also be written as the index of a teacher's class."""
        line_numbers = collect_label_line_numbers(self._iterate_label_occurrences(examples))
        labels = resolve_class_names(line_numbers, teacher_head, head_is_fixed)
        if len(labels) < 2:
            raise InvalidRowError(f"it has {len(labels)} different labels. Classification needs at least two.")
        metadata: JsonDict = {"labels": labels}
        if head_is_fixed:
            metadata["numbered"] = True
        return metadata

    def _iterate_label_occurrences(self, examples: Iterable[Example]) -> Iterator[tuple[str, int]]:
        for example in examples:
            for label in self.get_target_classes(example.target):
                yield label, example.line_number

    @cached_property
    def label_normalizer(self) -> LabelNormalizer:
        """Maps a label in a data file to its entry in `labels`."""
        return LabelNormalizer(self.labels, accepts_indices=self.metadata.get("numbered", False))

    @override
    def normalize_target(self, target: Any) -> Any:
        return self.label_normalizer(target)

    @override
    def head(self, teacher_head: HeadConfig | None) -> HeadConfig:
        return HeadConfig("sequence", tuple(self.labels))

    @override
    def mark(self, encoded: EncodedExamples, examples: Sequence[Example]) -> dict[str, Array]:
        label_ids = [self.label_to_id[example.target] for example in examples]
        return {"labels": np.array(label_ids, np.int32)}

    @override
    def compute_target_logits(self, targets: "Tensor", confidence: float) -> "Tensor | None":
        return compute_one_hot_logits(targets, len(self.labels), confidence)

    @override
    def answers(
        self, outputs: Sequence[Array], encoded: EncodedExamples, texts: TextBatch, tokenizer: TextTokenizer
    ) -> list[JsonDict]:
        probabilities = softmax(np.stack(outputs))
        label_ids = probabilities.argmax(1).tolist()
        scores = probabilities.max(1).tolist()
        return [
            {"label": self.labels[label_id], "score": round_score(score)}
            for label_id, score in zip(label_ids, scores, strict=True)
        ]


def compute_one_hot_logits(targets: "Tensor", class_count: int, confidence: float) -> "Tensor":
    """Return logits [items, classes] that are `confidence * log(class_count)` at `targets` [items] and 0 elsewhere."""
    one_hot = targets.new_zeros(len(targets), class_count)
    one_hot.scatter_(1, targets[:, None], 1)
    return one_hot * confidence * math.log(class_count)


KIND = Classification
