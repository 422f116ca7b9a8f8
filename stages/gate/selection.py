"""Selecting a model by the user's goal, and explaining the selection. Only the dev split affects it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stages.config import GoalConfig
from stages.gate.records import AnnotatorMetrics, ClassCounts, ModelMetrics, Shortfall, SplitEvidence
from stages.gate.rules import (
    ANNOTATOR,
    TEACHER,
    Violation,
    build_reference_metrics,
    compute_drop,
    describe_classes,
    describe_reference,
    filter_export_violations,
    find_dev_violations,
    find_limit_violations,
    find_test_violations,
    is_collapsed,
    is_recall_halved,
)

INTERVAL_STANDARD_ERRORS = 3.92  # The width of a 95% confidence interval, in standard errors: 2 * 1.96.
MAX_LATENCY_RATIO = 2  # The latency increase that is accepted for a model that meets `max_drop` with a margin.
TEST_REJECTION_ADVICE = (
    "Dev did not show this: give a larger `task.dev`, or one more like test. "
    "A lower `goal.max_drop` selects a more accurate student, or else the int8 teacher."
)
PUBLISH_WARNING = "However, Publish will reject it without `--confirm`."
MIN_REPORTED_ITEM_LOSS = 2  # A class is reported only if the model has this many fewer correct items than the teacher.

MeasureFunction = Callable[[ModelMetrics], SplitEvidence]  # Measures a model's evidence on dev.


def compute_standard_error(model: ModelMetrics) -> float:
    """Return the standard error of the model's drop on dev, in points."""
    interval = model["against_teacher"]["dev"]
    return 100 * (interval["high"] - interval["low"]) / INTERVAL_STANDARD_ERRORS


def _format_name(model: ModelMetrics) -> str:
    return f"{model['name']} in {model['precision']}"


def _is_weak_class(counts: ClassCounts, class_count: int) -> bool:
    """Return whether the class's recall is halved, but on too few items to violate the `is_collapsed` rule."""
    item_loss = counts["reference_correct"] - counts["correct"]
    return is_recall_halved(counts) and item_loss >= MIN_REPORTED_ITEM_LOSS and not is_collapsed(counts, class_count)


def _describe_weak_classes(model: ModelMetrics) -> list[str]:
    sentences = []
    for split, evidence in model["evidence"].items():
        classes = evidence["classes"]
        weak_classes = [counts for counts in classes["degraded"] if _is_weak_class(counts, classes["class_count"])]
        if weak_classes:
            description = describe_classes(weak_classes, describe_reference(evidence), split)
            sentences.append(f"{description} That is too few items to be sure.")
    return sentences


@dataclass(frozen=True)
class ModelSelector:
    """Applies `goal` to the metrics of candidate models.

    Attributes:
        goal: The limits on quality loss, latency and size.
        teacher_metrics: The metrics of the fp32 teacher.
        metric_name: The name of the primary metric on dev.
        annotator_metrics: Those of the annotator, which then replaces the teacher as the goal's reference.
    """

    goal: GoalConfig
    teacher_metrics: ModelMetrics
    metric_name: str
    annotator_metrics: AnnotatorMetrics | None = None

    @property
    def reference_metrics(self) -> ModelMetrics:
        """The dev scores and the latency that the goal's limits are relative to."""
        return build_reference_metrics(self.teacher_metrics, self.annotator_metrics)

    def _compute_drop(self, model: ModelMetrics) -> float:
        return compute_drop(model, self.reference_metrics, self.metric_name)

    def _find_limit_violations(self, model: ModelMetrics) -> dict[str, float]:
        return find_limit_violations(self.goal, model, self.reference_metrics, self.metric_name)

    def _compute_total_excess(self, model: ModelMetrics) -> float:
        """Return the sum of the relative amounts by which `model` exceeds the goal's limits."""
        return sum(self._find_limit_violations(model).values())

    def _has_margin(self, model: ModelMetrics) -> bool:
        """Return whether the drop is below `max_drop` by one standard error, or by half of `max_drop` if less."""
        if self.goal.max_drop is None:
            return True
        margin = min(compute_standard_error(model), max(0, self.goal.max_drop) / 2)
        return self._compute_drop(model) + margin <= self.goal.max_drop

    def _is_dominated_by_fp32(self, model: ModelMetrics, models: Sequence[ModelMetrics]) -> bool:
        """Return whether the same weights are faster in fp32, as on some CPUs, and within `max_size_mb`."""
        if model["precision"] != "int8":
            return False
        max_size_mb = self.goal.max_size_mb or math.inf
        for other in models:
            has_same_weights = other["name"] == model["name"] and other.get("finished") == model.get("finished")
            is_faster_fp32 = other["precision"] == "fp32" and other["latency_ms"] < model["latency_ms"]
            if has_same_weights and is_faster_fp32 and other["size_mb"] <= max_size_mb:
                return True
        return False

    def _list_non_dominated(self, models: Sequence[ModelMetrics]) -> list[ModelMetrics]:
        return [model for model in models if not self._is_dominated_by_fp32(model, models)]

    def _list_within_limits(self, models: Sequence[ModelMetrics]) -> list[ModelMetrics]:
        return [model for model in self._list_non_dominated(models) if not self._find_limit_violations(model)]

    def _pick_with_margin(self, models: Sequence[ModelMetrics]) -> ModelMetrics:
        """Return the first model that satisfies `_has_margin`, or else the most accurate one.

        Only models within MAX_LATENCY_RATIO times the latency of `models[0]` are considered.
        The fastest of many models that narrowly pass on dev has usually passed by chance.
        """
        max_latency = MAX_LATENCY_RATIO * models[0]["latency_ms"]
        within_latency_ratio = [model for model in models if model["latency_ms"] <= max_latency]
        for model in within_latency_ratio:
            if self._has_margin(model):
                return model
        return self._pick_most_accurate(within_latency_ratio)

    def _pick_most_accurate(self, models: Sequence[ModelMetrics]) -> ModelMetrics:
        return min(models, key=self._compute_drop)

    def _select_passing_model(
        self,
        models: Sequence[ModelMetrics],
        pick: Callable[[Sequence[ModelMetrics]], ModelMetrics],
        measure: MeasureFunction,
    ) -> ModelMetrics | None:
        """Pick among the models within the limits until one passes the dev rules. If none does, return the first pick.

        Args:
            models: The candidates, in order of preference.
            pick: Chooses one of the remaining candidates.
            measure: Computes a model's evidence on dev. It takes a dozen passes, so it runs only for picked models.

        Returns:
            The selected model, or None if no model is within the goal's limits.
        """
        within_limits = self._list_within_limits(models)
        if not within_limits:
            return None
        remaining = within_limits
        while remaining:
            model = pick(remaining)
            model["evidence"] = {"dev": measure(model)}
            if not find_dev_violations(model):
                return model
            remaining = [other for other in remaining if other is not model]
        return pick(within_limits)

    def select_student(self, models: Sequence[ModelMetrics], measure: MeasureFunction) -> ModelMetrics | None:
        """Return the fastest model that meets the goal with a margin or, without `max_drop`, the most accurate one.

        Returns None if no model is within the goal's limits. `evidence` is added to the models that are tried.
        """
        by_latency = sorted(models, key=lambda model: model["latency_ms"])
        pick = self._pick_most_accurate if self.goal.max_drop is None else self._pick_with_margin
        return self._select_passing_model(by_latency, pick, measure)

    def select_file(self, models: Sequence[ModelMetrics], measure: MeasureFunction) -> ModelMetrics | None:
        """Return the first of one student's exports, in order of preference, that meets the goal with a margin."""
        return self._select_passing_model(models, self._pick_with_margin, measure)

    def select_teacher(self, int8_teacher: ModelMetrics | None, measure: MeasureFunction) -> ModelMetrics | None:
        """Return `int8_teacher` if it is within the goal's limits and passes the dev rules.

        It is the fallback for when no student is within the limits, or Export would reject the selected one.
        """
        if int8_teacher is None or self._find_limit_violations(int8_teacher):
            return None
        int8_teacher["evidence"] = {"dev": measure(int8_teacher)}
        if find_dev_violations(int8_teacher):
            return None
        return int8_teacher

    def _describe_faster_model(self, selected: ModelMetrics, models: Sequence[ModelMetrics]) -> list[str]:
        """Return sentences that explain why the fastest model within the limits was not selected, if there are any."""
        fastest = min(self._list_within_limits(models), key=lambda model: model["latency_ms"])
        if _format_name(fastest) == _format_name(selected):
            return []
        if "evidence" in fastest:
            violations = find_dev_violations(fastest)
            if violations:
                return [f"{_format_name(fastest)} is faster, but is disqualified.", violations[0].message]
        if self._has_margin(fastest):
            return []
        return [
            f"{_format_name(fastest)} is faster, but its {self._compute_drop(fastest):.2f} points are too near "
            "`max_drop` to trust. Raise `max_drop` to have it."
        ]

    def list_violations(self, selected: ModelMetrics | None) -> list[Violation]:
        """Return the rules that `selected` violates on dev and on test."""
        if selected is None:
            return []
        return find_dev_violations(selected) + find_test_violations(self.goal, selected)

    def describe_nearest_model(self, models: Sequence[ModelMetrics]) -> str:
        """Name the one of `models` that is nearest to the goal's limits, and the limits that it exceeds."""
        nearest = min(self._list_non_dominated(models), key=self._compute_total_excess)
        reasons = " and ".join(self._find_limit_violations(nearest))
        return f"{_format_name(nearest)}, which {reasons}"

    def _describe_selected_model(self, selected: ModelMetrics) -> list[str]:
        name = _format_name(selected)
        reference = "the teacher"
        if selected["name"] == TEACHER:
            name = "The int8 teacher"
            reference = "the fp32 teacher"
        drop = self._compute_drop(selected)
        speedup = self.reference_metrics["latency_ms"] / selected["latency_ms"]
        direction = "below" if drop >= 0 else "above"
        score_reference = "it"
        if self.annotator_metrics and "latency_ms" in self.annotator_metrics:
            reference = "the annotator"
        elif self.reference_metrics["name"] == ANNOTATOR:
            score_reference = "the stored probabilities"
        comparison = (
            f"{speedup:.1f}x faster than {reference}, and {abs(drop):.2f} points {direction} {score_reference} on dev"
        )
        violations = self.list_violations(selected)
        if not violations:
            return [f"{name} meets the goal: {comparison}."]
        messages = [violation.message for violation in violations]
        if filter_export_violations(self.goal, violations):
            return [f"{name} is {comparison}, but the evidence does not support the goal.", *messages]
        return [f"{name} meets the goal on dev: {comparison}.", PUBLISH_WARNING, *messages]

    def format_selection_summary(
        self, selected: ModelMetrics | None, models: Sequence[ModelMetrics], shortfall: Shortfall | None = None
    ) -> str:
        """State whether `selected` meets the goal, with the measured values.

        Args:
            selected: One of `models`, the int8 teacher, or None.
            models: The candidates that were considered.
            shortfall: Why no student was selected, and what to change. It is required if the teacher is selected.
        """
        if selected is None:
            sentences = ["No model meets the goal.", f"The nearest is {self.describe_nearest_model(models)}."]
        elif selected["name"] == TEACHER:
            assert shortfall is not None
            sentences = ["No student meets the goal, so the int8 teacher is selected instead."]
            sentences += self._describe_selected_model(selected)
            sentences += _describe_weak_classes(selected)
            sentences.append(f"The nearest student is {shortfall['nearest']}.")
        else:
            sentences = self._describe_selected_model(selected)
            violated_rules = {violation.rule for violation in self.list_violations(selected)}
            if not violated_rules:
                sentences += self._describe_faster_model(selected, models)
            elif violated_rules == {"test"} and self.goal.max_drop is not None:
                sentences.append(TEST_REJECTION_ADVICE)
            sentences += _describe_weak_classes(selected)
        if shortfall:
            sentences.append(shortfall["advice"]["message"])
        return " ".join(sentences)
