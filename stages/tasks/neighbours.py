"""Nearest-neighbour overlap: how well a student's vectors search an index of its teacher's vectors."""

import math

import numpy as np

from stages.data.sequences import Array
from stages.data.vector_search import normalize_rows
from stages.tasks.metrics import Metric, MetricInputs

MAX_NEIGHBOURS = 10
MIN_VECTORS_PER_NEIGHBOUR = 5  # A small index gets fewer neighbours, so that chance overlap stays low.
MAX_INDEX_SIZE = 2000  # More vectors are partitioned into several indexes, which bounds memory and keeps time linear.
TIE_TOLERANCE = 1e-6


def _compute_similarities(queries: Array, index: Array) -> Array:
    """Return the cosine similarities [vectors, vectors] of `queries` and `index`, both [vectors, dimensions].

    Row `i` of both inputs embeds the same text, so the diagonal is -inf, which excludes it from the results.
    """
    similarities = normalize_rows(queries) @ normalize_rows(index).T
    np.fill_diagonal(similarities, -np.inf)
    return similarities


def _compute_index_overlaps(student_vectors: Array, teacher_vectors: Array) -> Array:
    """Query an index of `teacher_vectors` with each of `student_vectors`. Both are [vectors, dimensions].

    Returns:
        [vectors, 2]: the fraction of each query's top-k results that are among the teacher's top-k for that text, and
        the fraction that is expected by chance.
    """
    vector_count = len(teacher_vectors)
    if vector_count < 2:
        return np.ones((vector_count, 2))
    neighbour_count = int(np.clip(vector_count // MIN_VECTORS_PER_NEIGHBOUR, 1, MAX_NEIGHBOURS))

    teacher_similarities = _compute_similarities(teacher_vectors, teacher_vectors)
    thresholds = np.partition(teacher_similarities, -neighbour_count, axis=1)[:, -neighbour_count]
    is_neighbour = teacher_similarities >= thresholds[:, None] - TIE_TOLERANCE

    student_similarities = _compute_similarities(student_vectors, teacher_vectors)
    retrieved_indices = np.argpartition(student_similarities, -neighbour_count, axis=1)[:, -neighbour_count:]
    observed = np.take_along_axis(is_neighbour, retrieved_indices, axis=1).mean(axis=1)

    # Central and duplicated vectors are neighbours of many queries, so retrieving them raises the chance overlap.
    neighbour_rates = is_neighbour.sum(axis=0) / (vector_count - 1)
    chance = neighbour_rates[retrieved_indices].mean(axis=1)
    return np.column_stack([observed, chance])


def _compute_overlaps(predictions: MetricInputs, targets: MetricInputs) -> Array:
    """Return [examples, 2]: the observed and the chance overlap. An example is a vector, or a pair of vectors."""
    student_vectors = np.vstack(predictions, dtype=np.float32)
    teacher_vectors = np.vstack(targets, dtype=np.float32)
    if student_vectors.shape != teacher_vectors.shape:
        return np.zeros((len(targets), 2))

    overlaps = np.empty((len(teacher_vectors), 2))
    index_count = math.ceil(len(teacher_vectors) / MAX_INDEX_SIZE)
    for offset in range(index_count):
        partition = slice(offset, None, index_count)
        overlaps[partition] = _compute_index_overlaps(student_vectors[partition], teacher_vectors[partition])

    # Average over the vectors of each example.
    vector_counts = np.array([len(np.atleast_2d(target)) for target in targets])
    first_indices = np.cumsum(vector_counts) - vector_counts
    return np.add.reduceat(overlaps, first_indices) / vector_counts[:, None]


def _correct_for_chance(overlaps: Array) -> float:
    """Scale as Cohen's kappa does: 1 for the teacher's own results, 0 for results that do not depend on the query."""
    observed, chance = overlaps.mean(axis=0)
    if chance >= 1:
        return 0.0
    return float((observed - chance) / (1 - chance))


NEIGHBOUR_OVERLAP = Metric(_compute_overlaps, _correct_for_chance)
