"""Converts logits to the scores that `predict` prints."""

import numpy as np

from stages.data.sequences import Array


def softmax(logits: Array) -> Array:
    """Return the softmax of `logits` over the last axis."""
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def round_score(score: float) -> float:
    """Round a probability to the four decimal places that `predict` prints."""
    return round(float(score), 4)
