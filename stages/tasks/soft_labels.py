"""Classification that is trained on class probabilities. Its metadata has a number as `label_weight`."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from typing_extensions import override

from stages.config import BaseTaskConfig
from stages.data.sequences import IGNORE_INDEX, Array
from stages.data.tokenizer import EncodedExamples
from stages.tasks.classification import Classification
from stages.tasks.examples import Example
from stages.tasks.multi_label import MultiLabel

if TYPE_CHECKING:
    from torch import Tensor

    from stages.models.batch import Batch


class SoftTargets(Classification):
    """Stores each row's training target as one probability for each class."""

    @property
    @override
    def has_soft_labels(self) -> bool:
        return True

    def _compute_target_probabilities(self, example: Example) -> Array:
        """Return [classes]: the label, the soft label, or their mean weighted by `label_weight` if a row has both."""
        label_vector = np.zeros(len(self.labels))
        label_vector[[self.label_to_id[label] for label in self.get_target_classes(example.target)]] = 1
        annotation = example.annotation
        if annotation is None or annotation.probabilities is None:
            return label_vector
        label_weight = self.metadata["label_weight"] if annotation.has_label else 0
        return label_weight * label_vector + (1 - label_weight) * np.asarray(annotation.probabilities)

    @override
    def mark(self, encoded: EncodedExamples, examples: Sequence[Example]) -> dict[str, Array]:
        """Return `values` [rows, classes]."""
        return {"values": np.array([self._compute_target_probabilities(example) for example in examples], np.float32)}

    @override
    def targets(self, batch: "Batch") -> "tuple[Tensor, Tensor]":
        """Return probabilities [rows, classes], and a mask [rows] of the rows that have them."""
        import torch.nn.functional as F

        # A batch of corpus rows has no columns, and the other unlabelled rows hold IGNORE_INDEX.
        missing_column_count = len(self.labels) - batch.values.shape[1]
        probabilities = F.pad(batch.values, (0, missing_column_count)).clamp(min=0)
        return probabilities, batch.labels != IGNORE_INDEX


class SoftClassification(SoftTargets):
    """Single-label classification against a distribution over the classes."""

    @override
    def compute_label_loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        """Return the cross-entropy [rows]. Its gradient is that of the logit loss at temperature 1."""
        return -(targets * logits.log_softmax(-1)).sum(-1)

    @override
    def compute_target_logits(self, targets: "Tensor", confidence: float) -> "Tensor | None":
        return targets * confidence * math.log(len(self.labels))


class SoftMultiLabel(SoftTargets, MultiLabel):
    """Multi-label classification against one probability for each class, with `MultiLabel`'s binary cross-entropy."""


def get_soft_label_kind(task: BaseTaskConfig) -> type[SoftTargets]:
    """Return the class for a classification task with soft labels."""
    return SoftMultiLabel if task.multi_label else SoftClassification
