"""Selecting a student and an ONNX file by the goal."""

import pytest

from stages.config import GoalConfig
from stages.gate.rules import filter_export_violations
from stages.gate.selection import ModelSelector


def create_metrics(name, accuracy, latency, size=10, standard_error=0, precision="fp32"):
    interval = {"low": -1.96 * standard_error, "high": 1.96 * standard_error}
    metrics = {"name": name, "precision": precision, "latency_ms": latency, "size_mb": size}
    return metrics | {"dev": {"accuracy": accuracy}, "against_teacher": {"dev": interval}}


def measure_evidence(model):
    classes = {"class_count": 3, "degraded": model.get("degraded", [])}
    scores = {"score": model["dev"]["accuracy"], "constant_score": 0.4, "p_value": 0.0}
    return {"metric": "accuracy", "items": 1000, "classes": classes, **scores}


def create_selector(**goal):
    return ModelSelector(GoalConfig(**goal), create_metrics("teacher", 0.9, 10), "accuracy")


def select_and_summarize(models, **goal):
    selector = create_selector(**goal)
    selected = selector.select_student(models, measure_evidence)
    name = selected["name"] if selected else None
    return name, selector.format_selection_summary(selected, models)


def create_students():
    return [create_metrics("big", 0.899, 4, 30), create_metrics("mid", 0.89, 2), create_metrics("small", 0.8, 1, 5)]


@pytest.mark.parametrize(
    ("goal", "expected"),
    [
        ({"max_drop": 1.0}, "mid"),
        ({"max_drop": 0.5}, "big"),
        ({"max_drop": 50}, "small"),
        ({"min_speedup": 3}, "mid"),
        ({"max_latency_ms": 5}, "big"),
        ({"max_size_mb": 6}, "small"),
    ],
)
def test_goal_selects_the_fastest_good_model_or_the_best_fast_one(goal, expected):
    name, summary = select_and_summarize(create_students(), **goal)
    assert name == expected
    assert "meets the goal" in summary


def test_summary_names_the_nearest_model_when_none_is_within_the_limits():
    name, summary = select_and_summarize(create_students(), max_drop=1.0, min_speedup=6)
    assert name is None
    assert "nearest is mid in fp32, which is 5.0x" in summary


@pytest.mark.parametrize(
    ("max_drop", "expected"),
    [(1.5, "narrow"), (1.0, "margin"), (0.85, "margin"), (0.7, "best"), (0.15, "best"), (0.05, None)],
)
def test_selection_prefers_a_model_that_meets_the_goal_with_a_margin(max_drop, expected):
    accuracy_and_latency = {"narrow": (0.891, 1), "margin": (0.896, 1.5), "best": (0.899, 2.5)}
    students = [create_metrics(name, *values, standard_error=0.005) for name, values in accuracy_and_latency.items()]
    name, summary = select_and_summarize(students, max_drop=max_drop)
    assert name == expected
    assert ("is faster, but" in summary) == (max_drop in (1.0, 0.7))


def test_margin_selection_respects_max_latency_ratio():
    accuracy_and_latency = {"narrow": (0.891, 1), "better": (0.893, 1.5), "slow": (0.9, 2.1)}
    students = [create_metrics(name, *values, standard_error=0.005) for name, values in accuracy_and_latency.items()]
    assert select_and_summarize(students, max_drop=1)[0] == "better"


def test_student_with_a_collapsed_class_is_disqualified_and_the_class_is_named():
    collapsed_class = {"label": "fraud", "items": 22, "correct": 1, "reference_correct": 11, "lost": 10}
    students = [create_metrics("fast", 0.9, 1) | {"degraded": [collapsed_class]}, create_metrics("slow", 0.9, 5)]
    name, summary = select_and_summarize(students, max_drop=1)
    assert name == "slow"
    assert "fast in fp32 is faster, but is disqualified" in summary
    assert "from 50.00% to 4.55% for 'fraud'" in summary
    assert "meets the goal" not in select_and_summarize(students[:1], max_drop=1)[1]


def test_a_rejection_on_test_offers_the_int8_teacher():
    selector = create_selector(max_drop=1)
    student = selector.select_student(create_students(), measure_evidence)
    student["evidence"]["test"] = measure_evidence(student)
    student["against_teacher"]["test"] = {"difference": -0.035, "low": -0.055, "high": -0.016}
    summary = selector.format_selection_summary(student, [student])
    assert "loses 3.50 points on test" in summary
    assert "or else the int8 teacher" in summary
    assert "Publish will reject it" in summary


@pytest.mark.parametrize(
    ("goal", "is_rejected"), [({"max_drop": 1}, True), ({"max_drop": 100}, False), ({"min_speedup": 2}, False)]
)
def test_summary_denies_the_goal_only_if_export_fails(goal, is_rejected):
    selector = create_selector(**goal)
    student = selector.select_student(create_students(), lambda model: measure_evidence(model) | {"items": 5})
    summary = selector.format_selection_summary(student, [student])
    assert bool(filter_export_violations(selector.goal, selector.list_violations(student))) == is_rejected
    assert ("does not support the goal" in summary) == is_rejected
    assert ("Publish will reject it" in summary) != is_rejected
    assert "dev has 5" in summary


def test_degraded_class_with_few_items_is_reported_but_does_not_disqualify():
    degraded_class = {"label": "fraud", "items": 4, "correct": 0, "reference_correct": 2, "lost": 2}
    name, summary = select_and_summarize([create_metrics("fast", 0.9, 1) | {"degraded": [degraded_class]}], max_drop=1)
    assert name == "fast"
    assert "meets the goal" in summary
    assert "'fraud' (4 items)" in summary


@pytest.mark.parametrize(
    ("int8_latency", "goal", "expected"),
    [
        (0.8, {"max_drop": 1}, "int8"),
        (1.15, {"max_drop": 1}, "fp32"),
        (1.15, {"min_speedup": 2}, "fp32"),
        (1.15, {"max_drop": 1, "max_size_mb": 5}, "int8"),
    ],
)
def test_faster_precision_is_exported_unless_the_size_limit_needs_the_other(int8_latency, goal, expected):
    files = [
        create_metrics("2x128", 0.9, int8_latency, size=3, precision="int8"),
        create_metrics("2x128", 0.899, 1, size=12),
    ]
    assert create_selector(**goal).select_file(files, measure_evidence)["precision"] == expected
    assert create_selector(**goal).select_student(files, measure_evidence)["precision"] == expected
