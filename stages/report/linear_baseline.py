"""The TF-IDF linear baseline in an export's report: its training data, its metrics, and whether it is enough."""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import compress, islice
from typing import Any

import numpy as np

from stages.config import GoalConfig, ServingConfig
from stages.data.shards import ShardSet
from stages.data.tokenizer import TextBatch
from stages.gate.records import ModelMetrics
from stages.gate.rules import ANNOTATOR, TEACHER, compute_drop, find_limit_violations, has_quality_limit
from stages.model_config import HeadConfig
from stages.report.analysis import PairedBootstrap
from stages.report.records import BaselineVerdict
from stages.report.tfidf import TfidfModel, fit_tfidf_model, truncate_texts
from stages.tasks import Kind

TFIDF_BASELINE = "tfidf"
MAX_TRAINING_ROWS = 100_000
MAX_TRAINING_CHARACTERS = 6_000_000  # Each gives about three nonzero features.
MAX_TEACHER_LABELLED_ROWS = 10_000
MAX_TUNING_ROWS = 2000
TIMED_BATCH_COUNT = 16

LabelFunction = Callable[[TextBatch], list[Any]]  # Returns the teacher's prediction for each example.


def _sample_indices(row_count: int, max_row_count: int) -> list[int]:
    """Return at most `max_row_count` row indices, in a seeded random order."""
    indices: list[int] = np.random.default_rng(0).permutation(row_count)[:max_row_count].tolist()
    return indices


def _sample_training_indices(row_count: int, character_count: int, max_row_count: int) -> list[int]:
    """Return at most `max_row_count` row indices, whose expected length is within `MAX_TRAINING_CHARACTERS`."""
    rows_within_budget = MAX_TRAINING_CHARACTERS * row_count // max(1, character_count)
    return _sample_indices(row_count, min(rows_within_budget, max_row_count))


def _sample_training_data(shards: ShardSet, label_texts: LabelFunction) -> tuple[list[Any], list[Any]]:
    """Return the texts and targets of a bounded uniform sample of `train`. The teacher labels an unlabelled split."""
    split = shards.get_split("train")
    has_labels = shards.has_labels("train")
    character_count = sum(len(text) for texts in split.iterate_texts() for text in truncate_texts(texts))
    max_row_count = MAX_TRAINING_ROWS if has_labels else MAX_TEACHER_LABELLED_ROWS
    sampled_indices = set(_sample_training_indices(len(split), character_count, max_row_count))
    texts = [row for index, row in enumerate(split.iterate_texts()) if index in sampled_indices]
    if not has_labels:
        return texts, label_texts(texts)
    all_targets = (target for block in split.blocks for target in block.read_targets())
    return texts, [target for index, target in enumerate(all_targets) if index in sampled_indices]


def _sample_corpus_texts(corpus: ShardSet, shards: ShardSet, kind: Kind) -> list[Any]:
    """Return a bounded sample of the first lines of `corpus`, without the dev and test texts of `shards`."""
    lines = list(islice(corpus.iterate_lines("corpus"), MAX_TRAINING_ROWS))
    indices = _sample_training_indices(len(lines), sum(map(len, lines)), MAX_TEACHER_LABELLED_ROWS)
    texts = [kind.parse_text_line((lines[index],)) for index in indices]
    fingerprints = kind.encode(shards.tokenizer, texts).rows.compute_fingerprints()
    is_held_out = np.isin(fingerprints, shards.compute_held_out_fingerprints())
    return list(compress(texts, ~is_held_out))


def _measure_latency(model: TfidfModel, texts: TextBatch, batch_size: int) -> float:
    """Return the median milliseconds that a batch takes in scikit-learn, including feature extraction."""
    durations = []
    for indices in np.random.default_rng(0).integers(len(texts), size=(TIMED_BATCH_COUNT, batch_size)):
        batch = [texts[index] for index in indices]
        start_time = time.perf_counter()
        model.predict(batch)
        durations.append(time.perf_counter() - start_time)
    return 1000 * statistics.median(durations)


def measure_tfidf_baseline(
    shards: ShardSet,
    head: HeadConfig,
    bootstrap: PairedBootstrap,
    serving: ServingConfig,
    label_texts: LabelFunction,
    corpus: ShardSet | None = None,
) -> ModelMetrics:
    """Train the baseline on `train`, tune it on dev, and score it on every split.

    Args:
        shards: The task's shards.
        head: The teacher's head, which gives the type of the targets.
        bootstrap: Has the evaluation sets, and scores predictions on them.
        serving: Gives the batch size for the latency.
        label_texts: Provides the targets if `train` has no labels.
        corpus: Provides the texts if the task has no `train`.
    """
    dev_set = bootstrap.eval_sets["dev"]
    metric, dev_targets = dev_set.get_metrics()[dev_set.metric_name]
    tuning_indices = _sample_indices(len(dev_set), MAX_TUNING_ROWS)
    tuning_texts = [dev_set.texts[index] for index in tuning_indices]
    tuning_targets = [dev_targets[index] for index in tuning_indices]

    def score_tuning_predictions(predictions: Sequence[Any]) -> float:
        return metric(predictions, tuning_targets)

    if corpus and not len(shards.get_split("train")):
        texts = _sample_corpus_texts(corpus, shards, dev_set.kind)
        targets = label_texts(texts)
    else:
        texts, targets = _sample_training_data(shards, label_texts)
    model = fit_tfidf_model(texts, targets, head.problem_type, tuning_texts, score_tuning_predictions)
    metrics = ModelMetrics(
        name=TFIDF_BASELINE,
        description=model.description,
        precision="fp32",
        parameters=model.parameter_count,
        size_mb=model.size_bytes / 1e6,
        flops_per_token=model.estimate_flops(tuning_texts) / float(dev_set.rows.lengths.mean()),
        latency_ms=_measure_latency(model, tuning_texts, serving.batch_size),
    )
    predictions = {split: model.predict(eval_set.texts) for split, eval_set in bootstrap.eval_sets.items()}
    metrics.update(bootstrap.compute_scores(predictions))
    return metrics


def assess_tfidf_baseline(
    baseline: ModelMetrics, export: ModelMetrics | None, teacher: ModelMetrics, goal: GoalConfig, metric_name: str
) -> BaselineVerdict:
    """State whether the baseline is enough: on dev, it is within `goal.max_drop` or as accurate as `export`.

    `teacher` is the result of `build_reference_metrics`, which may stand for the annotator.
    """
    drop = compute_drop(baseline, teacher, metric_name)
    direction = "below" if drop >= 0 else "above"
    reference_name = ANNOTATOR if teacher["name"] == ANNOTATOR else TEACHER
    comparison = f"{abs(drop):.2f} points {direction} the {reference_name} on dev"
    is_within_max_drop = has_quality_limit(goal) and goal.max_drop is not None and drop <= goal.max_drop
    matches_export = export is not None and compute_drop(baseline, export, metric_name) <= 0
    if not is_within_max_drop and not matches_export:
        return BaselineVerdict(is_enough=False, message=f"A TF-IDF linear model is not enough: it is {comparison}.")

    reason = "at least as accurate as the export" if matches_export else "within `max_drop`"
    violations = find_limit_violations(goal, baseline, teacher, metric_name)
    if violations:
        message = f"A TF-IDF linear model is {reason} ({comparison}), but it {' and '.join(violations)}."
        return BaselineVerdict(is_enough=False, message=message)
    message = f"A TF-IDF linear model is enough: it is {comparison}, and {reason}. This task may need no transformer."
    return BaselineVerdict(is_enough=True, message=message)
