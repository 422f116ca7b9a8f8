"""Multi-label classification of a text or a text pair."""

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from typing_extensions import override

from stages.core.io import JsonDict
from stages.data.readers import doccano
from stages.data.readers.data_file import DataFile
from stages.data.sequences import IGNORE_INDEX, Array
from stages.data.tokenizer import EncodedExamples, TextBatch, TextTokenizer
from stages.model_config import MULTI_LABEL_PROBLEM_TYPE, HeadConfig
from stages.tasks.classification import Classification
from stages.tasks.errors import InvalidRowError
from stages.tasks.examples import Example, parse_text_cell
from stages.tasks.label_cells import (
    is_choices_object,
    is_label_separator,
    list_joined_labels,
    parse_class_list,
    parse_multi_hot_vector,
    split_labels,
)
from stages.tasks.metrics import MULTI_LABEL_MACRO_F1, Metric, create_set_f1_metric
from stages.tasks.output_scores import round_score

if TYPE_CHECKING:
    from torch import Tensor

    from stages.models.batch import Batch

TRUE_INDICATORS = frozenset({"1", "1.0", "true", "yes", "x"})
FALSE_INDICATORS = frozenset({"0", "0.0", "false", "no", ""})


def _casefold_labels(labels: Iterable[str]) -> set[str]:
    return {label.casefold() for label in labels}


def _is_same_label_set(prediction: Iterable[str], target: Iterable[str]) -> bool:
    return _casefold_labels(prediction) == _casefold_labels(target)


class MultiLabel(Classification):
    """Predicts each class independently, with a sigmoid. A target is a list of class names."""

    capabilities = replace(Classification.capabilities, uses_softmax=False)
    metrics = {
        "micro_f1": create_set_f1_metric(_casefold_labels),
        "macro_f1": MULTI_LABEL_MACRO_F1,
        "accuracy": Metric.from_example_scorer(_is_same_label_set),
    }
    agreement = metrics["micro_f1"]
    prediction_field = "labels"

    @override
    def target(self, values: Sequence[Any], inputs: Sequence[Any]) -> list[str]:
        """Parse one indicator column per class, or one column with a list, a vector or delimited class names."""
        if len(self.task.label_columns) > 1:
            return self._parse_indicator_columns(values)
        if self.metadata.get("vector_length"):
            return self._parse_vector(values[0])
        return self._parse_label_list(values[0])

    def _parse_indicator_columns(self, values: Sequence[Any]) -> list[str]:
        indicators = {
            str(column): parse_text_cell(value, column, may_be_empty=True).casefold()
            for column, value in zip(self.task.label_columns, values, strict=True)
        }
        labels = []
        for column, indicator in indicators.items():
            if indicator in TRUE_INDICATORS:
                labels.append(column)
            elif indicator not in FALSE_INDICATORS:
                raise InvalidRowError(f"column `{column}` holds {indicator!r}. Write 0 or 1.")
        return labels

    def _parse_label_list(self, cell: Any) -> list[str]:
        column = self.task.label_columns[0]
        items = parse_class_list(cell)
        if items is None:
            items = self._split_label_text(parse_text_cell(cell, column, may_be_empty=True))
        stripped_items = [parse_text_cell(item, column, may_be_empty=True) for item in items]
        labels = [item for item in stripped_items if item]
        unique_labels = list(dict.fromkeys(labels))
        if len(labels) > len(unique_labels) and parse_multi_hot_vector(labels):
            raise InvalidRowError(
                f"column `{column}` is a vector of 0 and 1, but the training file's first label is not. Use one form."
            )
        return unique_labels

    def _split_label_text(self, text: str) -> list[str]:
        if self.metadata.get("has_choice_labels"):  # Label Studio writes a single choice as it is, with any commas.
            return [text]
        if re.fullmatch(r"\[.*\]", text):  # A list without quotes: `[a, b]`.
            text = text[1:-1]
        return split_labels(text, self.task.label_separator)

    def _parse_vector(self, cell: Any) -> list[str]:
        """Return the positions of the ones in a multi-hot vector, which are the names of its classes."""
        vector = parse_multi_hot_vector(cell)
        expected_length = self.metadata["vector_length"]
        if vector is None or len(vector) != expected_length:
            raise InvalidRowError(
                f"column `{self.task.label_columns[0]}` holds {str(cell)[:100]}, but the training file's labels are "
                f"vectors of {expected_length} zeros and ones. Write every row in that form."
            )
        return [str(position) for position, is_set in enumerate(vector) if is_set]

    def _infer_vector_length(self, file: DataFile) -> int | None:
        """Return the length of the file's multi-hot vectors, or None if its labels are class names.

        `[0, 1]` could also list the classes 0 and 1, so it is a vector only if no other row contradicts that.
        """
        has_rows = False
        for _, values in self.read_labelled_rows(file):
            vector = parse_multi_hot_vector(values[-1])
            if vector is None:
                return None
            if len(set(vector)) < len(vector):  # A list of classes would not repeat one.
                return len(vector)
            has_rows = True
        return 2 if has_rows else None  # Every row is [0, 1] or [1, 0].

    @override
    def infer_parse_settings(self, file: DataFile) -> JsonDict:
        """Return `vector_length` for multi-hot vectors, `has_choice_labels` for Label Studio, or `#` as separator."""
        if len(self.task.label_columns) > 1:
            return {}
        vector_length = self._infer_vector_length(file)
        if vector_length:
            return {"vector_length": vector_length}
        if self.task.label_separator:
            return {}
        if file.annotation_tool and any(is_choices_object(row.values[-1]) for row in self.read_labelled_rows(file)):
            return {"has_choice_labels": True}

        occurrences = self.count_text_labels(file)
        if is_label_separator(doccano.CLASS_SEPARATOR, occurrences):
            return {"label_separator": doccano.CLASS_SEPARATOR}
        joined_labels = list_joined_labels(occurrences, doccano.CLASS_SEPARATOR)
        has_other_separator = any(label.startswith("[") or len(split_labels(label, None)) > 1 for label in occurrences)
        if joined_labels and not has_other_separator:
            raise InvalidRowError(
                f"the label {joined_labels[0]!r} may be one class, or several joined by #. Set "
                '`task.label_separator: "#"` to split it, or `task.label_separator: ","` to keep it.',
                occurrences[joined_labels[0]].first_line_number,
            )
        return {}

    @override
    def get_target_classes(self, target: Any) -> list[str]:
        return list(target)

    @override
    def normalize_target(self, target: Any) -> Any:
        return sorted({self.label_normalizer(label) for label in target})

    @override
    def head(self, teacher_head: HeadConfig | None) -> HeadConfig:
        return HeadConfig("sequence", tuple(self.labels), MULTI_LABEL_PROBLEM_TYPE)

    @override
    def mark(self, encoded: EncodedExamples, examples: Sequence[Example]) -> dict[str, Array]:
        """Return `values` [rows, max label count]: each example's class IDs, padded with `IGNORE_INDEX`."""
        max_label_count = max(len(example.target) for example in examples)
        label_ids = np.full((len(examples), max_label_count), IGNORE_INDEX, np.int32)
        for row, example in zip(label_ids, examples, strict=True):
            row[: len(example.target)] = [self.label_to_id[label] for label in example.target]
        return {"values": label_ids}

    @override
    def targets(self, batch: "Batch") -> "tuple[Tensor, Tensor]":
        """Return multi-hot targets [rows, classes], and a mask [rows] of the labelled rows."""
        # IDs are shifted by one, so that padding (-1) is scattered into column 0, which is dropped.
        multi_hot = batch.values.new_zeros(len(batch), len(self.labels) + 1)
        multi_hot.scatter_(1, batch.values.long() + 1, 1)
        return multi_hot[:, 1:], batch.labels != IGNORE_INDEX

    @override
    def compute_label_loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        """Return the binary cross-entropy [rows], summed over classes. Both inputs are [rows, classes]."""
        import torch.nn.functional as F

        return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(-1)

    @override
    def compute_logit_loss(self, logits: "Tensor", teacher_logits: "Tensor", temperature: float) -> "Tensor":
        """Return the binary KL divergence [rows], summed over classes. Both logits are [rows, classes]."""
        soft_targets = (teacher_logits / temperature).sigmoid()
        cross_entropy = self.compute_label_loss(logits / temperature, soft_targets)
        teacher_entropy = self.compute_label_loss(teacher_logits / temperature, soft_targets)
        return (cross_entropy - teacher_entropy) * temperature**2

    @override
    def compute_target_logits(self, targets: "Tensor", confidence: float) -> "Tensor | None":
        """Return logits [rows, classes]: each class's prior log-odds, plus the centered and scaled `targets`."""
        class_frequencies = targets.mean(0)
        return (targets - class_frequencies) * 2 * confidence + class_frequencies.logit(eps=1e-3)

    def _decode_labels(self, logits: Array) -> JsonDict:
        """Return the classes with a positive logit, in descending order, from `logits` [classes]."""
        label_ids = sorted(np.flatnonzero(logits > 0), key=lambda label_id: -logits[label_id])
        return {
            "labels": [self.labels[label_id] for label_id in label_ids],
            "scores": [round_score(1 / (1 + np.exp(-logits[label_id]))) for label_id in label_ids],
        }

    @override
    def answers(
        self, outputs: Sequence[Array], encoded: EncodedExamples, texts: TextBatch, tokenizer: TextTokenizer
    ) -> list[JsonDict]:
        return [self._decode_labels(logits) for logits in outputs]

    @override
    def get_class_items(self, value: Any) -> dict[Hashable, str]:
        return {label.casefold(): label for label in value}

    @override
    def format_prediction(self, value: Any, texts: Sequence[str]) -> str:
        return ", ".join(sorted(value)) or "(none)"


KIND = MultiLabel
