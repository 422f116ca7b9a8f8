"""A model's metrics and the evidence that the rules apply to, as stored in report.json and result.json."""

from typing import Literal, NotRequired, TypedDict

from stages.core.io import JsonDict

Precision = Literal["fp32", "int8"]
EvaluationSplit = Literal["dev", "test"]
EVALUATION_SPLITS: tuple[EvaluationSplit, ...] = ("dev", "test")


class ClassCounts(TypedDict):
    """The items of one class on which a model and a reference model (its teacher, or a release) are correct."""

    label: str
    items: int
    correct: int
    reference_correct: int
    lost: int  # Items on which only the reference is correct.


class ClassComparison(TypedDict):
    """`degraded` lists the classes in which the model has fewer correct items than the reference."""

    class_count: int
    degraded: list[ClassCounts]


class SplitEvidence(TypedDict):
    """One model on dev or test, against a constant predictor and against its teacher.

    Attributes:
        metric: The name of the metric of `score` and `constant_score`.
        task_kind: The task's built-in kind, which determines how `agreement` is formatted.
        items: The number of rows, or of the entities or labels in them if that is smaller.
        score: The model's score, as a fraction.
        constant_score: The score of the best predictor that ignores its input.
        p_value: The p-value of a permutation test. The null hypothesis is that predictions do not depend on the input.
        classes: The per-class comparison with the teacher.
        reference: "annotator" if that replaces the teacher in `classes`.
    """

    metric: str
    task_kind: NotRequired[str]
    items: int
    score: float
    constant_score: float
    p_value: float
    classes: ClassComparison
    reference: NotRequired[str]


class ScoreDifference(TypedDict):
    """A model's primary metric minus its teacher's or annotator's, with a 95% paired bootstrap interval."""

    difference: float
    low: float
    high: float


class ModelScores(TypedDict, total=False):
    """A model's scores on the splits that it was run on."""

    dev: dict[str, float]  # By metric name.
    test: dict[str, float]
    against_teacher: dict[str, ScoreDifference]  # By split.
    tasks: dict[str, JsonDict]  # For a mixture: `Kind.compute_subtask_scores`, by split.


class ModelMetrics(ModelScores):
    """One model in one precision. The optional keys are added as they are measured."""

    name: str  # `teacher`, a student's name or a baseline's.
    precision: Precision
    parameters: int
    size_mb: float
    flops_per_token: float
    latency_ms: NotRequired[float]
    description: NotRequired[str]  # The TF-IDF baseline's estimator and number of training rows.
    int8: NotRequired["ModelMetrics"]  # Set by the Evaluate stage: the metrics of the quantized weights.
    finished: NotRequired[bool]  # Set by the Export stage: whether the weights have had the final fine-tuning.
    evidence: NotRequired[dict[str, SplitEvidence]]  # By split, for the models that `ModelSelector` has tried.


class AnnotatorMetrics(ModelScores):
    """The annotator, or the stored probabilities, which have no latency and may lack a split."""

    name: str
    latency_ms: NotRequired[float]


class Advice(TypedDict):
    """The change to the params file that is most likely to give a student that meets the goal."""

    setting: str  # A key of the params file, such as `effort`.
    message: str


class Shortfall(TypedDict):
    """Why no student meets the goal, and what to change."""

    nearest: str  # The nearest student, and the limits or the rule that it violates.
    advice: Advice


class DevSetComparison(TypedDict):
    """The candidate (the export to publish) and an earlier release, on the dev rows that neither trained on.

    Scores are fractions. Each bound is a one-sided lower confidence bound from a paired bootstrap, at a significance
    level that `stages.gate.rules` defines.

    Attributes:
        rows: The number of rows compared.
        candidate_score: The candidate's score.
        release_score: The release's score.
        loss_bound: The bound on `release_score - candidate_score`, at `LOSS_SIGNIFICANCE`.
        large_loss_bound: The bound on the same difference, at `LARGE_LOSS_SIGNIFICANCE`.
        gain_bound: The bound on `candidate_score - release_score`, at `GAIN_SIGNIFICANCE`.
        classes: The per-class comparison, with the release as the reference.
    """

    rows: int
    candidate_score: float
    release_score: float
    loss_bound: float
    large_loss_bound: float
    gain_bound: float
    classes: ClassComparison


class ReleaseComparison(TypedDict):
    """The candidate against one earlier release.

    Attributes:
        metric: The name of the metric of the scores in `dev_sets`.
        task_kind: The task's built-in kind, which determines how `agreement` is formatted.
        error: The reason that the two cannot be compared, or None. If it is set, the other fields are empty.
        dev_sets: The comparison on each model's dev set. The keys are `candidate` and `release`.
        pooled: The comparison on the union of the two dev sets, or None if that is one of them.
        missing_classes: The release's classes that the candidate's training data lacks.
        shared_texts: The number of labelled texts that are in both dev sets.
        relabelled_texts: The number of shared texts whose label differs between the two dev sets.
        teacher_change: The release's agreement with its own teacher minus its agreement with the candidate's teacher.
            It is 0 if dev has labels or the teacher is unchanged.
        index: For a retrieval task's live release, both models' queries on its index and its dev set.
        index_metric: The name of the metric of the scores in `index`.
    """

    metric: str
    task_kind: NotRequired[str]
    error: str | None
    dev_sets: dict[str, DevSetComparison]
    pooled: DevSetComparison | None
    missing_classes: list[str]
    shared_texts: int
    relabelled_texts: int
    teacher_change: float
    index: NotRequired[DevSetComparison]
    index_metric: NotRequired[str]
