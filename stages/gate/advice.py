"""The setting that is most likely to help if no student meets the goal. Only dev and the training logs affect it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stages.gate.records import Advice, ModelMetrics
from stages.gate.rules import compute_drop, find_limit_violations
from stages.gate.selection import ModelSelector, compute_standard_error

SMALL_TRAINING_SET_ROWS = 5000  # Below this, a longer run mostly repeats the same texts.
# A round whose best dev score came after this fraction of its steps was still improving when it ended.
LATE_BEST_STEP_FRACTION = 2 / 3
CORPUS_DESCRIPTIONS = {
    "corpus": "unlabelled text like the task's",
    "general_corpus": "general unlabelled text, such as Wikipedia",
}


@dataclass(frozen=True)
class TrainingEvidence:
    """How the students were trained, and which settings can still be raised.

    Attributes:
        train_row_count: The size of the task's training split.
        dev_row_count: The size of its dev split.
        best_step_fraction: The step of the last round's best dev score, divided by its steps. That is the round which
            `next_effort` lengthens.
        next_effort: The next higher `effort`, or None if there is none or the rounds set their own durations.
        unused_corpora: The keys of CORPUS_DESCRIPTIONS that the task can use and that are not set, best first.
    """

    train_row_count: int
    dev_row_count: int
    best_step_fraction: float
    next_effort: str | None
    unused_corpora: Sequence[str]


def _list_within_cost_limits(selector: ModelSelector, students: Sequence[ModelMetrics]) -> list[ModelMetrics]:
    """Return the students that are within the goal's limits on latency and size."""
    cost_goal = selector.goal.model_copy(update={"max_drop": None})
    return [
        student
        for student in students
        if not find_limit_violations(cost_goal, student, selector.reference_metrics, selector.metric_name)
    ]


def _advise_corpus(setting: str, reason: str) -> Advice:
    return Advice(setting=setting, message=f"Set `{setting}` to {CORPUS_DESCRIPTIONS[setting]}: {reason}.")


def _advise_longer_training(next_effort: str | None) -> Advice:
    reason = "the dev score was still rising in the last third of training"
    if next_effort:
        return Advice(setting="effort", message=f"Set `effort: {next_effort}`: {reason}.")
    return Advice(setting="distill", message=f"Raise `steps`, `epochs` or `minutes` in `distill`: {reason}.")


def _advise_quality_setting(best: ModelMetrics, can_be_larger: bool, evidence: TrainingEvidence) -> Advice | None:
    """Return the training setting that is most likely to improve `best`, or None if none is left to change."""
    unused_corpus = next(iter(evidence.unused_corpora), None)
    if unused_corpus and evidence.train_row_count < SMALL_TRAINING_SET_ROWS:
        return _advise_corpus(unused_corpus, f"the task has only {evidence.train_row_count:,} training rows")
    if evidence.best_step_fraction > LATE_BEST_STEP_FRACTION:
        return _advise_longer_training(evidence.next_effort)
    if can_be_larger:
        message = (
            f"Raise `layers` or `hidden` in `distill`: the largest student, {best['name']}, is the most accurate, "
            "and it had stopped improving."
        )
        return Advice(setting="distill", message=message)
    if unused_corpus:
        return _advise_corpus(unused_corpus, "the students had stopped improving on the text that they have")
    return None


def advise_setting(selector: ModelSelector, students: Sequence[ModelMetrics], evidence: TrainingEvidence) -> Advice:
    """Return the change to the params file that is most likely to give a student that meets the goal.

    Args:
        selector: Has the goal and the teacher's metrics.
        students: Every student in every precision. None of them is within the goal's limits.
        evidence: How they were trained.
    """
    eligible_students = _list_within_cost_limits(selector, students)
    if not eligible_students:
        message = "Lower `layers` or `hidden` in `distill`, or loosen `goal`: no student is fast or small enough."
        return Advice(setting="distill", message=message)

    max_drop = selector.goal.max_drop
    assert max_drop is not None  # It is the only other limit.
    best = max(eligible_students, key=lambda student: student["dev"][selector.metric_name])
    drop = compute_drop(best, selector.reference_metrics, selector.metric_name)
    drop_in_tenths = round(10 * drop, 6)  # Without the floating-point error that `ceil` would round up.
    sufficient_setting = f"`goal.max_drop: {math.ceil(drop_in_tenths) / 10:g}`"
    standard_error = compute_standard_error(best)
    is_within_noise = drop - max_drop <= standard_error

    # It is 0 unless the goal is judged against an annotator.
    teacher_drop = compute_drop(selector.teacher_metrics, selector.reference_metrics, selector.metric_name)

    advice = None
    if not is_within_noise and teacher_drop > max(0, max_drop):
        message = (
            "Add texts to `task.train`, or use a larger `teacher.model`: the teacher itself is "
            f"{teacher_drop:.2f} points below the annotator."
        )
        advice = Advice(setting="task.train", message=message)
    elif is_within_noise and standard_error > max_drop > 0:
        message = (
            f"Give a larger `task.dev`: on {evidence.dev_row_count:,} dev rows, the drop has a standard error of "
            f"{standard_error:.2f} points, which exceeds `max_drop`."
        )
        advice = Advice(setting="task.dev", message=message)
    elif not is_within_noise:
        max_flops = max(student["flops_per_token"] for student in students)
        is_largest = best["flops_per_token"] == max_flops
        # A student that is as slow as the int8 teacher would have no advantage over it.
        is_below_half_of_teacher = 2 * max_flops <= selector.teacher_metrics["flops_per_token"]
        advice = _advise_quality_setting(best, is_largest and is_below_half_of_teacher, evidence)
    if advice is None:
        reason = "it misses by less than a standard error" if is_within_noise else "more training is unlikely to help"
        return Advice(setting="goal.max_drop", message=f"Set {sufficient_setting} to accept {best['name']}: {reason}.")
    advice["message"] += f" Or set {sufficient_setting} to accept {best['name']} as it is."
    return advice
