"""Finds the train and dev rows whose annotation is most likely wrong. Test rows are never shown."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stages.data.sequences import Array
from stages.data.shards import ShardSet
from stages.report.analysis import MAX_DISPLAYED_CHARACTERS
from stages.report.records import SuspectAnnotation
from stages.tasks import Kind
from stages.tasks.evaluation_set import EvaluationSet
from stages.tasks.output_scores import softmax
from stages.tasks.stored_annotations import decode_probabilities, read_annotations

MAX_AUDITED_ROWS = 10_000  # Of each split. The annotator's least confident rows are chosen.
MAX_SUSPECTS = 25
MAX_CONTRADICTED_SUSPECTS = 10  # The other entries are for rows without a label, which nobody has checked.


class _AuditedRow(NamedTuple):
    """A row with probabilities. `index_in_split` is its index in `AnnotationAudit.eval_sets[split]`."""

    split: str
    index_in_split: int
    line_number: int
    texts: Sequence[str]
    label: Any
    probabilities: Array


def _compute_support(kind: Kind, annotator_probabilities: Array, probabilities: Array) -> float:
    """Return what `probabilities` give to the annotator's class, or to its least likely decision if multi-label."""
    if kind.uses_softmax:
        return float(probabilities[annotator_probabilities.argmax()])
    return float(np.where(annotator_probabilities > 0.5, probabilities, 1 - probabilities).min())


class AnnotationAudit:
    """Compares annotations with the labels that exist, and elsewhere with the teacher.

    Args:
        shards: The shards of a task with soft labels.
        kind: The task's kind.

    Attributes:
        eval_sets: The rows on which the teacher must be run, by split.
    """

    def __init__(self, shards: ShardSet, kind: Kind) -> None:
        self.kind = kind
        self.eval_sets: dict[str, EvaluationSet] = {}
        self._unlabelled_rows: list[_AuditedRow] = []
        self._contradicted_rows: list[_AuditedRow] = []
        for split in ("dev", "train"):
            self._add_split(shards, split)

    def _add_split(self, shards: ShardSet, split: str) -> None:
        dataset = shards.get_split(split)
        annotations = read_annotations(dataset)
        if annotations is None:
            return
        probabilities = annotations.probabilities
        is_answered = ~np.isnan(probabilities[:, 0])
        can_be_checked = is_answered & annotations.has_label
        unlabelled_indices = np.flatnonzero(is_answered & ~annotations.has_label)
        confidences = [_compute_support(self.kind, row, row) for row in probabilities[unlabelled_indices]]
        least_confident_first = unlabelled_indices[np.argsort(confidences, kind="stable")]
        audited_indices = set(least_confident_first[:MAX_AUDITED_ROWS].tolist())

        audited_texts: list[list[str]] = []
        for index, (texts, target) in enumerate(zip(dataset.iterate_texts(), dataset.read_targets(), strict=True)):
            line_number = int(annotations.line_numbers[index])
            row = _AuditedRow(split, len(audited_texts), line_number, texts, None, probabilities[index])
            if index in audited_indices:
                self._unlabelled_rows.append(row)
                audited_texts.append(texts)
            elif can_be_checked[index] and decode_probabilities(self.kind, row.probabilities) != target:
                self._contradicted_rows.append(row._replace(label=target))
        if audited_texts:
            self.eval_sets[split] = EvaluationSet(self.kind, shards.tokenizer, audited_texts, targets=None)

    def _format_answer(self, value: Any, row: _AuditedRow) -> str:
        return self.kind.format_prediction(value, row.texts)[:MAX_DISPLAYED_CHARACTERS]

    def _describe_row(self, row: _AuditedRow) -> SuspectAnnotation:
        return SuspectAnnotation(
            split=row.split,
            line=row.line_number,
            text=[text[:MAX_DISPLAYED_CHARACTERS] for text in row.texts],
            annotator=self._format_answer(decode_probabilities(self.kind, row.probabilities), row),
            confidence=_compute_support(self.kind, row.probabilities, row.probabilities),
        )

    def _convert_to_probabilities(self, logits: Array) -> Array:
        if self.kind.uses_softmax:
            return softmax(logits)
        return np.exp(-np.logaddexp(0, -logits))  # The sigmoid, without overflow.

    def list_suspects(self, teacher_logits: Mapping[str, Sequence[Array]]) -> list[SuspectAnnotation]:
        """Return rows whose label contradicts the annotation, and then those that the teacher supports least.

        Args:
            teacher_logits: The teacher's output for each row of `eval_sets`, by split.
        """
        max_contradicted_count = MAX_CONTRADICTED_SUSPECTS if self._unlabelled_rows else MAX_SUSPECTS
        suspects = []
        for row in self._contradicted_rows[:max_contradicted_count]:
            suspect = self._describe_row(row)
            suspect["label"] = self._format_answer(row.label, row)
            suspects.append(suspect)

        teacher_probabilities = []
        supports = []
        for row in self._unlabelled_rows:
            probabilities = self._convert_to_probabilities(teacher_logits[row.split][row.index_in_split])
            teacher_probabilities.append(probabilities)
            supports.append(_compute_support(self.kind, row.probabilities, (probabilities + row.probabilities) / 2))
        for index in np.argsort(supports, kind="stable")[: MAX_SUSPECTS - len(suspects)]:
            row = self._unlabelled_rows[index]
            suspect = self._describe_row(row)
            suspect["teacher"] = self._format_answer(decode_probabilities(self.kind, teacher_probabilities[index]), row)
            suspects.append(suspect)
        return suspects
