"""The rules that decide whether a model meets the goal and may be published. docs/publishing.md explains them.

Scores are fractions, and points are percentage points. A "loss" is a decrease in a score, not a training loss.

Luigi's process imports this module, so it imports neither torch nor numpy.
"""

import math
from typing import NamedTuple

from stages.config import GoalConfig, PublishConfig
from stages.core.number_format import format_latency, format_score, format_size
from stages.gate.records import (
    AnnotatorMetrics,
    ClassComparison,
    ClassCounts,
    DevSetComparison,
    ModelMetrics,
    ReleaseComparison,
    SplitEvidence,
)

TEACHER = "teacher"  # The teacher's `ModelMetrics.name`.
ANNOTATOR = "annotator"
AGREEMENT_METRIC = "agreement"  # The metric of an unlabelled split: the score against the teacher's predictions.
MIN_DEV_ITEMS = 10
# The best of many checkpoints and subnets is tested, so the usual 0.05 would often pass a model that is at chance.
MAX_CHANCE_P_VALUE = 0.005
# A split is imbalanced if a constant predictor scores at least this. With few minority items, even a perfect model
# cannot reach `MAX_CHANCE_P_VALUE`, and a model rarely exceeds the constant score by chance, so the limit is higher.
IMBALANCED_CONSTANT_SCORE = 0.8
MAX_IMBALANCED_CHANCE_P_VALUE = 0.05
# A class has collapsed if its recall is halved and a sign test is significant. The significance level is the budget
# divided by the number of classes (a Bonferroni correction), but at least `MIN_COLLAPSE_P_VALUE`.
COLLAPSE_P_VALUE_BUDGET = 0.1
MIN_COLLAPSE_P_VALUE = 0.005
# Retraining on equally good data changes a score, so a loss counts only if it is significant at this one-sided level.
LOSS_SIGNIFICANCE = 0.01
LARGE_LOSS_POINTS = 10  # A loss this far past the tolerance needs less evidence.
LARGE_LOSS_SIGNIFICANCE = 0.05
# Stricter than `LOSS_SIGNIFICANCE`: if a release became the best by chance, equally good candidates would then
# violate the `drift` rule.
GAIN_SIGNIFICANCE = 0.001
MAX_LISTED_CLASSES = 3
UNLIMITED_DROP_POINTS = 100  # A `goal.max_drop` of at least this accepts any score.


class Violation(NamedTuple):
    """A violated rule: its name, and a message with the measured values."""

    rule: str
    message: str


def to_points(fraction: float) -> float:
    """Convert a score difference to points, without the floating-point error that would decide a tie."""
    return round(100 * fraction, 9)


def build_reference_metrics(teacher: ModelMetrics, annotator: AnnotatorMetrics | None) -> ModelMetrics:
    """Return what the goal is judged against: `teacher`, with the annotator's dev scores and latency if it has them."""
    if annotator is None:
        return teacher
    reference = teacher.copy()
    if "dev" in annotator:
        reference["name"] = ANNOTATOR
        reference["dev"] = annotator["dev"]
    if "latency_ms" in annotator:
        reference["latency_ms"] = annotator["latency_ms"]
    return reference


def describe_reference(evidence: SplitEvidence) -> str:
    """Return the name in messages of the model that `evidence` compares with."""
    return f"the {evidence.get('reference', TEACHER)}"


def compute_drop(model: ModelMetrics, teacher: ModelMetrics, metric: str) -> float:
    """Return the points that `model` loses against `teacher` on dev."""
    return to_points(teacher["dev"][metric] - model["dev"][metric])


def find_limit_violations(
    goal: GoalConfig, model: ModelMetrics, teacher: ModelMetrics, metric: str
) -> dict[str, float]:
    """Return a description of each limit of `goal` that `model` exceeds, mapped to the relative excess.

    The excess is unitless, so that the values can be summed. For `max_drop` it is the excess points divided by the
    limit, or by 1 if that is larger. For the other limits it is the logarithm of the ratio to the limit.
    """
    excess_by_description = {}
    drop = compute_drop(model, teacher, metric)
    latency = model["latency_ms"]
    speedup = teacher["latency_ms"] / latency
    size = model["size_mb"]
    if goal.max_drop is not None and drop > goal.max_drop:
        description = f"loses {drop:.2f} points on dev (`max_drop` is {goal.max_drop:g})"
        excess_by_description[description] = (drop - goal.max_drop) / max(1, goal.max_drop)
    if goal.min_speedup and speedup < goal.min_speedup:
        description = f"is {speedup:.1f}x faster (`min_speedup` is {goal.min_speedup:g})"
        excess_by_description[description] = math.log(goal.min_speedup / speedup)
    if goal.max_latency_ms and latency > goal.max_latency_ms:
        description = f"takes {format_latency(model)} (`max_latency_ms` is {goal.max_latency_ms:g})"
        excess_by_description[description] = math.log(latency / goal.max_latency_ms)
    if goal.max_size_mb and size > goal.max_size_mb:
        description = f"is {format_size(model)} (`max_size_mb` is {goal.max_size_mb:g})"
        excess_by_description[description] = math.log(size / goal.max_size_mb)
    return excess_by_description


def has_quality_limit(goal: GoalConfig) -> bool:
    """Return whether `goal` makes a claim about quality, for which Export requires evidence."""
    return goal.max_drop is not None and goal.max_drop < UNLIMITED_DROP_POINTS


def filter_export_violations(goal: GoalConfig, violations: list[Violation]) -> list[Violation]:
    """Return those of `violations` for which Export fails. Only Publish enforces the others.

    There are none unless `goal` has a quality limit, and Export never enforces the rule named `test`.
    """
    if not has_quality_limit(goal):
        return []
    return [violation for violation in violations if violation.rule != "test"]


def is_recall_halved(counts: ClassCounts) -> bool:
    """Return whether the model has at most half of the reference's recall in this class."""
    return 2 * counts["correct"] <= counts["reference_correct"]


def _compute_sign_test_p_value(success_count: int, trial_count: int) -> float:
    """Return P(X <= success_count) for X ~ Binomial(trial_count, 0.5). Logarithms keep the time linear."""
    log_scale = math.lgamma(trial_count + 1) - trial_count * math.log(2)
    return sum(
        math.exp(log_scale - math.lgamma(count + 1) - math.lgamma(trial_count - count + 1))
        for count in range(success_count + 1)
    )


def is_collapsed(counts: ClassCounts, class_count: int) -> bool:
    """Return whether recall is halved, and a sign test on the items where the two models differ confirms the loss."""
    if not is_recall_halved(counts):
        return False
    both_correct_count = counts["reference_correct"] - counts["lost"]
    gained_count = counts["correct"] - both_correct_count
    discordant_count = counts["lost"] + gained_count
    p_value = _compute_sign_test_p_value(gained_count, discordant_count)
    significance_level = max(MIN_COLLAPSE_P_VALUE, COLLAPSE_P_VALUE_BUDGET / class_count)
    return bool(p_value <= significance_level)


def describe_classes(classes: list[ClassCounts], reference: str, split: str) -> str:
    """Describe the recall of the first `MAX_LISTED_CLASSES` of `classes`. `reference` names the other model."""
    parts = []
    for counts in classes[:MAX_LISTED_CLASSES]:
        reference_recall = counts["reference_correct"] / counts["items"]
        recall = counts["correct"] / counts["items"]
        parts.append(f"from {reference_recall:.2%} to {recall:.2%} for {counts['label']!r} ({counts['items']:,} items)")
    if len(classes) > MAX_LISTED_CLASSES:
        parts.append(f"likewise for {len(classes) - MAX_LISTED_CLASSES:,} more classes")
    return f"Against {reference}, recall on {split} falls {', and '.join(parts)}."


def _find_collapses(comparison: ClassComparison, reference: str, split: str) -> list[Violation]:
    collapsed = [counts for counts in comparison["degraded"] if is_collapsed(counts, comparison["class_count"])]
    if not collapsed:
        return []
    return [Violation("classes", describe_classes(collapsed, reference, split))]


def _get_max_p_value(evidence: SplitEvidence) -> float:
    if evidence["constant_score"] >= IMBALANCED_CONSTANT_SCORE:
        return MAX_IMBALANCED_CHANCE_P_VALUE
    return MAX_CHANCE_P_VALUE


def _is_better_than_constant(evidence: SplitEvidence) -> bool:
    return evidence["score"] > evidence["constant_score"] and evidence["p_value"] <= _get_max_p_value(evidence)


def _describe_baseline_violation(evidence: SplitEvidence, split: str) -> str:
    score = format_score(evidence["metric"], evidence["score"], evidence.get("task_kind"))
    constant_score = format_score(evidence["metric"], evidence["constant_score"], evidence.get("task_kind"))
    message = (
        f"It cannot be told from a constant predictor: its {split} {evidence['metric']} is {score} "
        f"against {constant_score}, on {evidence['items']:,} items"
    )
    max_p_value = _get_max_p_value(evidence)
    if evidence["p_value"] > max_p_value:
        message += f" (p = {evidence['p_value']:.2g} in a permutation test, and at most {max_p_value} is needed)"
    return f"{message}. Check the labels, or add data."


def find_dev_violations(model: ModelMetrics) -> list[Violation]:
    """Apply the rules that disqualify a student: `dev_size`, `baseline` and `classes`."""
    evidence = model["evidence"]["dev"]
    if evidence["items"] < MIN_DEV_ITEMS:
        message = (
            f"At least {MIN_DEV_ITEMS} dev items (rows, and entities or labels in them) are needed, and dev has "
            f"{evidence['items']}. Add data, or give a larger `task.dev`."
        )
        return [Violation("dev_size", message)]
    violations = []
    if not _is_better_than_constant(evidence):
        violations.append(Violation("baseline", _describe_baseline_violation(evidence, "dev")))
    return violations + _find_collapses(evidence["classes"], describe_reference(evidence), "dev")


def find_test_violations(goal: GoalConfig, model: ModelMetrics) -> list[Violation]:
    """Apply the `test` rule. Test never selects a model, and rejects one only for a significant loss."""
    evidence = model["evidence"].get("test")
    if evidence is None or evidence["items"] < MIN_DEV_ITEMS:
        return []
    messages = []
    interval = model["against_teacher"]["test"]
    min_drop = to_points(-interval["high"])
    # On an unlabelled test file the teacher scores 100%, so disagreement there is not a loss in the goal's metric.
    uses_goal_metric = evidence["metric"] != AGREEMENT_METRIC or model["evidence"]["dev"]["metric"] == AGREEMENT_METRIC
    if goal.max_drop is not None and uses_goal_metric and min_drop > goal.max_drop:
        messages.append(
            f"It loses {to_points(-interval['difference']):.2f} points on test (95% interval {min_drop:.2f} to "
            f"{to_points(-interval['low']):.2f}), and `max_drop` is {goal.max_drop:g}."
        )
    # If a constant predictor makes only a few errors, the split is too small to show that the model is better.
    constant_error_count = (1 - evidence["constant_score"]) * evidence["items"]
    if constant_error_count >= MIN_DEV_ITEMS and evidence["score"] <= evidence["constant_score"]:
        messages.append(_describe_baseline_violation(evidence, "test"))
    collapses = _find_collapses(evidence["classes"], describe_reference(evidence), "test")
    messages += [violation.message for violation in collapses]
    return [Violation("test", message) for message in messages]


def describe_dev_set(comparison: ReleaseComparison, owner: str, release: str) -> str:
    """Describe the scores of the candidate and of `release` on one dev set, as one sentence.

    Args:
        comparison: The candidate against the release.
        owner: The model whose dev set is described: "candidate" or "release".
        release: The release's name in the message, such as "the live model".
    """
    dev_set = comparison["dev_sets"][owner]
    owner_name = "the candidate's" if owner == "candidate" else f"{release}'s"
    return _describe_scores(dev_set, comparison, owner_name, release)


def _describe_scores(dev_set: DevSetComparison, comparison: ReleaseComparison, owner_name: str, release: str) -> str:
    metric = comparison["metric"]
    candidate_score = format_score(metric, dev_set["candidate_score"], comparison.get("task_kind"))
    release_score = format_score(metric, dev_set["release_score"], comparison.get("task_kind"))
    return (
        f"The candidate's {metric} is {candidate_score} and {release}'s {release_score}, "
        f"on the {dev_set['rows']:,} of {owner_name} dev rows that neither trained on."
    )


def _is_significant_loss(dev_set: DevSetComparison, owner: str, tolerance: float) -> bool:
    loss = to_points(dev_set["release_score"] - dev_set["candidate_score"])
    if loss > tolerance + LARGE_LOSS_POINTS:
        return to_points(dev_set["large_loss_bound"]) > 0
    # A release was selected on its own dev set, so its score there is biased upwards. The lower bound of the loss must
    # therefore exceed `tolerance`, not just 0.
    if owner == "release":
        return to_points(dev_set["loss_bound"]) > tolerance
    return loss > tolerance and to_points(dev_set["loss_bound"]) > 0


def _is_significant_pooled_loss(pooled: DevSetComparison, tolerance: float) -> bool:
    """Test both dev sets together. About half of the rows favour the release, so half of its allowance applies."""
    loss = to_points(pooled["release_score"] - pooled["candidate_score"])
    return loss > tolerance and to_points(pooled["loss_bound"]) > tolerance / 2


def _find_release_violations(comparison: ReleaseComparison, settings: PublishConfig, release: str) -> list[Violation]:
    """Apply the `labels` and `no_loss` rules, and find collapsed classes. `release` names the release in messages."""
    violations = []
    # The denominator has a minimum, since one corrected label among a few shared texts does not indicate corrupt data.
    relabelled_fraction = comparison["relabelled_texts"] / max(MIN_DEV_ITEMS, comparison["shared_texts"])
    limit = f"`publish.max_relabelled` is {settings.max_relabelled:g}."
    if relabelled_fraction > settings.max_relabelled:
        counts = f"{comparison['relabelled_texts']:,} of {comparison['shared_texts']:,}"
        violations.append(Violation("labels", f"{counts} of {release}'s dev texts now have another label, and {limit}"))
    if comparison["teacher_change"] > settings.max_relabelled:
        change = f"{to_points(comparison['teacher_change']):.2f} points less"
        message = f"The new teacher agrees with {release} {change} than that model's own teacher did, and {limit}"
        violations.append(Violation("labels", message))
    excess = f"That is worse by more than `publish.tolerance`, {settings.tolerance:g} points."
    for owner, dev_set in comparison["dev_sets"].items():
        if _is_significant_loss(dev_set, owner, settings.tolerance):
            violations.append(Violation("no_loss", f"{describe_dev_set(comparison, owner, release)} {excess}"))
        violations += _find_collapses(dev_set["classes"], release, "dev")
    pooled = comparison["pooled"]
    if not violations and pooled and _is_significant_pooled_loss(pooled, settings.tolerance):
        scores = _describe_scores(pooled, comparison, "both models'", release)
        violations.append(Violation("no_loss", f"{scores} {excess}"))
    return violations


def _find_index_violations(comparison: ReleaseComparison, settings: PublishConfig) -> list[Violation]:
    """Apply the `index` rule: the candidate's query vectors must work on the index that the live model searches."""
    scores = comparison.get("index")
    if scores is None or not _is_significant_loss(scores, "release", settings.tolerance):
        return []
    metric = comparison["index_metric"]
    message = (
        f"Its vectors do not match the live index. On that index and {scores['rows']:,} dev queries, its {metric} is "
        f"{format_score(metric, scores['candidate_score'])} and the live model's "
        f"{format_score(metric, scores['release_score'])}. Restore the teacher and its prompts, or confirm this export "
        "and encode the documents again."
    )
    return [Violation("index", message)]


def find_live_violations(comparison: ReleaseComparison, settings: PublishConfig) -> list[Violation]:
    """Apply the rules that compare the candidate with the live model: `classes`, `labels`, `no_loss` and `index`."""
    if comparison["error"]:
        return [Violation("no_loss", f"It cannot be compared with the live model. {comparison['error']}")]
    violations = []
    missing_classes = comparison["missing_classes"]
    if missing_classes:
        examples = ", ".join(map(repr, missing_classes[:MAX_LISTED_CLASSES]))
        message = f"Its training data lacks {len(missing_classes):,} of the live model's classes, such as {examples}."
        violations.append(Violation("classes", message))
    row_count = max((dev_set["rows"] for dev_set in comparison["dev_sets"].values()), default=0)
    if row_count < MIN_DEV_ITEMS:
        message = (
            f"Comparing it with the live model needs {MIN_DEV_ITEMS} dev rows that neither trained on, and there are "
            f"{row_count}. Give new dev rows."
        )
        violations.append(Violation("dev_size", message))
    violations += _find_release_violations(comparison, settings, "the live model")
    return violations + _find_index_violations(comparison, settings)


def find_fallback_violations(is_candidate_teacher: bool, is_live_teacher: bool) -> list[Violation]:
    """Apply the `teacher` rule: a server that is sized for a student must not get the teacher without notice."""
    if is_live_teacher or not is_candidate_teacher:
        return []
    message = "No student meets the goal, so the candidate is the int8 teacher. It would replace a live student."
    return [Violation("teacher", message)]


def find_drift_violations(comparison: ReleaseComparison, settings: PublishConfig) -> list[Violation]:
    """Apply the `drift` rule: repeat the live model's loss checks against the best earlier release."""
    violations = _find_release_violations(comparison, settings, "the best earlier release")
    return [Violation("drift", violation.message) for violation in violations]


def is_new_best(comparison: ReleaseComparison) -> bool:
    """Return whether the candidate replaces the best release. A gain by chance must not raise the reference score."""
    dev_set = comparison["dev_sets"].get("candidate")
    return dev_set is None or to_points(dev_set["gain_bound"]) > 0
