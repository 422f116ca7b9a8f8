"""The setting that is recommended when no student meets the goal."""

from dataclasses import replace

import pytest

from stages.config import GoalConfig
from stages.gate.advice import TrainingEvidence, advise_setting
from stages.gate.selection import ModelSelector

DEFAULT_EVIDENCE = TrainingEvidence(
    train_row_count=50_000,
    dev_row_count=200,
    best_step_fraction=0.5,
    next_effort="thorough",
    unused_corpora=("corpus", "general_corpus"),
)


def create_metrics(name, accuracy, cost, standard_error=0.003):
    interval = {"low": -1.96 * standard_error, "high": 1.96 * standard_error}
    metrics = {"name": name, "precision": "fp32", "latency_ms": cost, "size_mb": cost, "flops_per_token": cost}
    return metrics | {"dev": {"accuracy": accuracy}, "against_teacher": {"dev": interval}}


def get_advice(large_accuracy=0.85, small_accuracy=0.8, standard_error=0.003, min_speedup=None, **evidence):
    goal = GoalConfig(max_drop=1, min_speedup=min_speedup)
    selector = ModelSelector(goal, create_metrics("teacher", 0.9, 10), "accuracy")
    students = [create_metrics("large", large_accuracy, 4, standard_error), create_metrics("small", small_accuracy, 1)]
    return advise_setting(selector, students, replace(DEFAULT_EVIDENCE, **evidence))


@pytest.mark.parametrize(
    ("situation", "expected_setting", "expected_text"),
    [
        ({"train_row_count": 2000}, "corpus", "only 2,000 training rows"),
        ({"train_row_count": 2000, "unused_corpora": ("general_corpus",)}, "general_corpus", "Wikipedia"),
        ({"best_step_fraction": 0.9}, "effort", "`effort: thorough`"),
        ({"best_step_fraction": 0.9, "next_effort": None}, "distill", "Raise `steps`"),
        ({}, "distill", "Raise `layers` or `hidden`"),
        ({"small_accuracy": 0.86}, "corpus", "stopped improving"),
        ({"small_accuracy": 0.86, "unused_corpora": ()}, "goal.max_drop", "`goal.max_drop: 4` to accept small"),
        ({"large_accuracy": 0.888}, "goal.max_drop", "`goal.max_drop: 1.2` to accept large"),
        ({"large_accuracy": 0.88, "standard_error": 0.02}, "task.dev", "200 dev rows"),
        ({"min_speedup": 5}, "corpus", "`goal.max_drop: 10` to accept small"),
        ({"min_speedup": 50}, "distill", "Lower `layers` or `hidden`"),
    ],
)
def test_advice_follows_the_evidence(situation, expected_setting, expected_text):
    advice = get_advice(**situation)
    assert advice["setting"] == expected_setting
    assert expected_text in advice["message"]
