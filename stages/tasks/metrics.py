"""Metrics, each computed once over all predictions. Their libraries are imported on first use."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.core.timing import loading_timer
from stages.data.sequences import Array
from stages.tasks.examples import AnswerTarget
from stages.tasks.word_overlap import compute_ngram_f1, split_squad_words

MetricInputs = Sequence[Any]
MEAN_RESAMPLE_COUNT = 1000  # Bootstrap resamples, for a metric that is a mean over examples.
DEFAULT_RESAMPLE_COUNT = 200  # For other metrics, which can take milliseconds for each resample.


@dataclass(frozen=True)
class Metric:
    """A score for which higher is better. It is computed in two phases, so that a bootstrap can resample examples.

    Attributes:
        compute_statistics: Maps predictions and targets to an array [examples, ...].
        aggregate_statistics: Reduces that array to the score.
    """

    compute_statistics: Callable[[MetricInputs, MetricInputs], Array]
    aggregate_statistics: Callable[[Array], Any] = np.mean

    def __call__(self, predictions: MetricInputs, targets: MetricInputs) -> float:
        """Return the score of `predictions` against `targets`."""
        return float(self.aggregate_statistics(self.compute_statistics(predictions, targets)))

    def compute_bootstrap_scores(self, predictions: MetricInputs, targets: MetricInputs) -> Array:
        """Return [1 + resamples]: the score on all examples, then on each resample.

        The seed is fixed, so the resamples of two models are paired.
        """
        statistics = self.compute_statistics(predictions, targets)
        example_count = statistics.shape[0]  # A sparse matrix has no `len`.
        aggregate = self.aggregate_statistics
        resample_count = MEAN_RESAMPLE_COUNT if aggregate is np.mean else DEFAULT_RESAMPLE_COUNT
        rng = np.random.default_rng(0)
        scores = [aggregate(statistics)]
        for _ in range(resample_count):
            indices = rng.integers(example_count, size=example_count)
            scores.append(aggregate(statistics[indices]))
        return np.array(scores, float)

    @classmethod
    def from_example_scorer(cls, score: Callable[[Any, Any], float]) -> "Metric":
        """Return the metric that is the mean of `score(prediction, target)` over examples."""

        def score_examples(predictions: MetricInputs, targets: MetricInputs) -> Array:
            return np.fromiter(map(score, predictions, targets), float)

        return cls(score_examples)

    @classmethod
    def from_corpus_scorer(cls, score: Callable[[MetricInputs, MetricInputs], float]) -> "Metric":
        """Return the metric that is `score(predictions, targets)`, called with lists over all examples."""

        def pair_examples(predictions: MetricInputs, targets: MetricInputs) -> Array:
            return np.fromiter(zip(predictions, targets, strict=True), object)

        def score_pairs(pairs: Array) -> float:
            predictions = [prediction for prediction, _ in pairs]
            targets = [target for _, target in pairs]
            return score(predictions, targets)

        return cls(pair_examples, score_pairs)


def _encode_class_ids(predictions: MetricInputs, targets: MetricInputs) -> Array:
    """Return [examples, 2]: the class IDs of the target and of the prediction."""
    label_to_id: dict[str, int] = {}
    class_ids = [label_to_id.setdefault(label.casefold(), len(label_to_id)) for label in (*targets, *predictions)]
    target_ids, predicted_ids = np.array(class_ids, np.int32).reshape(2, -1)
    return np.column_stack([target_ids, predicted_ids])


def _count_by_class(class_ids: Array) -> Array:
    """Return [3, classes]: each class's correct predictions, targets and predictions, from `_encode_class_ids`.

    They replace a confusion matrix, whose size is quadratic in the number of classes.
    """
    target_ids, predicted_ids = class_ids.T
    class_count = class_ids.max() + 1
    correct_ids = target_ids[target_ids == predicted_ids]
    counts = [np.bincount(ids, minlength=class_count) for ids in (correct_ids, target_ids, predicted_ids)]
    return np.array(counts, float)


def _average_class_f1(counts: Array) -> float:
    """Return the mean F1 of the classes that occur. `counts` has the form that `_count_by_class` returns."""
    correct_counts, target_counts, predicted_counts = counts
    total_counts = target_counts + predicted_counts
    is_present = total_counts > 0
    if not is_present.any():
        return 0.0
    return float(np.mean(2 * correct_counts[is_present] / total_counts[is_present]))


def _compute_macro_f1(class_ids: Array) -> float:
    return _average_class_f1(_count_by_class(class_ids))


def _compute_matthews_correlation(class_ids: Array) -> float:
    """Return the multiclass Matthews correlation, or 0 if the targets or the predictions are constant."""
    correct_counts, target_counts, predicted_counts = _count_by_class(class_ids)
    row_count = len(class_ids)
    covariance = correct_counts.sum() * row_count - target_counts @ predicted_counts
    target_variance = row_count**2 - target_counts @ target_counts
    predicted_variance = row_count**2 - predicted_counts @ predicted_counts
    if target_variance * predicted_variance == 0:
        return 0.0
    return float(covariance / np.sqrt(target_variance * predicted_variance))


def _encode_label_sets(predictions: MetricInputs, targets: MetricInputs) -> Any:
    """Return sparse indicators [examples, 3 * classes] of the correct, the target and the predicted classes."""
    with loading_timer():
        import scipy.sparse
        from sklearn.preprocessing import MultiLabelBinarizer

    label_sets = [{label.casefold() for label in labels} for labels in (*targets, *predictions)]
    indicators = MultiLabelBinarizer(sparse_output=True).fit_transform(label_sets)
    is_target = indicators[: len(targets)]
    is_predicted = indicators[len(targets) :]
    return scipy.sparse.hstack([is_target.multiply(is_predicted), is_target, is_predicted], format="csr")


def _compute_multi_label_macro_f1(indicators: Any) -> float:
    counts = np.asarray(indicators.sum(axis=0))
    return _average_class_f1(counts.reshape(3, counts.size // 3))


def _compute_micro_f1(counts: Array) -> float:
    """Return F1 from `counts` [examples, 3] of true positives, false negatives and false positives."""
    true_positives, false_negatives, false_positives = counts.sum(0)
    return float(2 * true_positives / max(1, 2 * true_positives + false_negatives + false_positives))


def create_set_f1_metric(get_members: Callable[[Any], Iterable[Any]]) -> Metric:
    """Return micro F1 over sets. `get_members` maps a prediction or a target to the members of its set."""

    def count_outcomes(predictions: MetricInputs, targets: MetricInputs) -> Array:
        counts = []
        for prediction, target in zip(predictions, targets, strict=True):
            predicted = set(get_members(prediction))
            expected = set(get_members(target))
            counts.append((len(predicted & expected), len(expected - predicted), len(predicted - expected)))
        return np.array(counts)

    return Metric(count_outcomes, _compute_micro_f1)


def create_correlation_metric(function_name: str, to_scalar: Callable[[Any], float] = float) -> Metric:
    """Return the correlation `scipy.stats.<function_name>` of `to_scalar(prediction)` with the target.

    The score is 0 where the correlation is undefined, as it is for constant predictions.
    """

    def pair_examples(predictions: MetricInputs, targets: MetricInputs) -> Array:
        predicted_values = [to_scalar(prediction) for prediction in predictions]
        return np.column_stack([predicted_values, targets])

    def compute_correlation(pairs: Array) -> float:
        import scipy.stats

        if len(pairs) < 2 or not np.ptp(pairs, axis=0).all():  # A range of 0 means that a column is constant.
            return 0.0
        return float(getattr(scipy.stats, function_name)(*pairs.T).statistic)

    return Metric(pair_examples, compute_correlation)


def create_squad_metric(name: str) -> Metric:
    """Return SQuAD's `f1` or `exact_match`, maximized over a question's answers.

    The correct prediction for an unanswerable question is the empty string.
    """

    def score_words(predicted_words: list[str], answer_words: list[str]) -> float:
        if predicted_words == answer_words:  # Both may be empty.
            return 1.0
        if name == "exact_match":
            return 0.0
        return compute_ngram_f1(predicted_words, answer_words)

    def score_answer(prediction: str, target: AnswerTarget | str) -> float:
        answers = [target] if isinstance(target, str) else target["texts"]
        predicted_words = split_squad_words(prediction)
        return max(score_words(predicted_words, split_squad_words(answer)) for answer in answers or [""])

    return Metric.from_example_scorer(score_answer)


def _is_same_label(prediction: str, target: str) -> bool:
    return prediction.casefold() == target.casefold()


ACCURACY = Metric.from_example_scorer(_is_same_label)
MACRO_F1 = Metric(_encode_class_ids, _compute_macro_f1)
MATTHEWS_CORRELATION = Metric(_encode_class_ids, _compute_matthews_correlation)
MULTI_LABEL_MACRO_F1 = Metric(_encode_label_sets, _compute_multi_label_macro_f1)
