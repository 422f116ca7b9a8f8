"""The optional prediction fields that list a classifier's other classes: `top_k` and `probabilities`."""

from dataclasses import dataclass

import numpy as np

from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.data.sequences import Array
from stages.model_config import REGRESSION_PROBLEM_TYPE, HeadConfig
from stages.tasks.output_scores import round_score, softmax

PROBABILITY_DECIMALS = 7  # More than `score` has, so that thousands of small probabilities still sum to 1.


def _compute_probabilities(logits: Array, head: HeadConfig) -> Array:
    is_single_label = head.problem_type is None
    if is_single_label:
        return softmax(logits)
    return np.exp(-np.logaddexp(0, -logits))  # For multi-label, the sigmoid in a form that cannot overflow.


@dataclass(frozen=True)
class ProbabilityRequest:
    """The class probabilities to add to each prediction.

    Attributes:
        top_k: The number of most probable classes to list under `top_k`, or None.
        all_classes: Whether to map every class to its probability under `probabilities`.
    """

    top_k: int | None = None
    all_classes: bool = False

    @property
    def field_names(self) -> list[str]:
        """The fields that `compute_fields` returns."""
        names = []
        if self.top_k is not None:
            names.append("top_k")
        if self.all_classes:
            names.append("probabilities")
        return names

    def validate(self, head: HeadConfig) -> None:
        """Raise `StillhouseError` if a model with `head` cannot satisfy this request."""
        if self.top_k is not None and self.top_k < 1:
            raise StillhouseError(f"The top-k count is {self.top_k}. It must be at least 1.")
        is_classifier = head.type == "sequence" and head.problem_type != REGRESSION_PROBLEM_TYPE
        if self.field_names and not is_classifier:
            raise StillhouseError(
                "Top-k and probabilities are for a model that classifies whole texts, and this one does not. "
                "Remove that option."
            )

    def compute_fields(self, logits: Array, head: HeadConfig) -> JsonDict:
        """Return the requested fields for one example's `logits` [classes]."""
        probabilities = _compute_probabilities(logits, head)
        fields: JsonDict = {}
        if self.top_k is not None:
            label_ids = np.argsort(-logits, kind="stable")[: self.top_k]
            fields["top_k"] = [
                {"label": head.labels[label_id], "score": round_score(probabilities[label_id])}
                for label_id in label_ids
            ]
        if self.all_classes:
            rounded_probabilities = probabilities.astype(float).round(PROBABILITY_DECIMALS).tolist()
            fields["probabilities"] = dict(zip(head.labels, rounded_probabilities, strict=True))
        return fields
