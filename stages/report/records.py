"""The schema of report.json, which the measure, evaluate and export steps extend in turn."""

from typing import Literal, NotRequired, Required, TypedDict

from stages.core.io import JsonDict
from stages.gate.records import AnnotatorMetrics, ModelMetrics, Precision, Shortfall
from stages.gate.rules import Violation

RELATION_LOSS = "relation_loss"  # The metric of a project without a task. Lower is better.

AnswerSource = Literal["label", "teacher", "student"]


class ExampleImage(TypedDict):
    """An example's image, with each answer that is a bounding box."""

    size: tuple[int, int]  # The original width and height in pixels.
    boxes: dict[AnswerSource, tuple[float, ...]]  # Left, top, right and bottom.
    jpeg: str  # A thumbnail, in base64.


class DisplayedExample(TypedDict, total=False):
    """A dev example with its label and both models' predictions, formatted as text."""

    text: Required[list[str]]
    label: str
    teacher: str
    student: str
    picture: ExampleImage


class DisplayedResult(TypedDict):
    """The start of a document in a ranking, and whether it is judged relevant."""

    text: str
    is_relevant: bool


class DisplayedQuery(TypedDict):
    """A dev query with both models' best results, and its score under the primary metric for each."""

    text: str
    teacher: list[DisplayedResult]
    student: list[DisplayedResult]
    teacher_score: float
    student_score: float


class ClassCounts(TypedDict):
    """A class's number of dev rows, and how many of them each model predicts correctly."""

    label: str
    rows: int
    teacher: int
    student: int


class Disagreements(TypedDict):
    """The dev examples on which the student `name` differs from the teacher."""

    name: str
    disagreements: int  # The number of such examples.
    examples: list[DisplayedExample]  # A sample for display. With images, it may include agreements.
    classes: NotRequired[list[ClassCounts]]  # Single-label tasks only. The largest drop in correct rows is first.
    queries: NotRequired[list[DisplayedQuery]]  # Search tasks only, instead of `examples`.


class TruncationCounts(TypedDict):
    """How many of a split's examples were truncated."""

    truncated: int
    sequences: int  # The number of examples in the split.


class Truncation(TypedDict):
    """The length limit in tokens, and the splits that have longer texts."""

    max_length: int
    splits: dict[str, TruncationCounts]


class SelectedModel(TypedDict):
    """The selected model: a student, or the int8 teacher if no student meets the goal."""

    name: str
    precision: Precision


class BaselineVerdict(TypedDict):
    """Whether the TF-IDF linear baseline could be used instead of the export."""

    is_enough: bool
    message: str


class SuspectAnnotation(TypedDict):
    """A train or dev row whose annotation is probably wrong, with its `label` or else the `teacher`'s prediction."""

    split: str
    line: int  # In the split's file.
    text: list[str]
    annotator: str
    confidence: float  # The annotator's probability of its own answer.
    label: NotRequired[str]
    teacher: NotRequired[str]


class AnnotatorReport(AnnotatorMetrics, total=False):
    """The source of a task's soft labels. Stored probabilities have only `name`, scores and `suspects`."""

    suspects: Required[list[SuspectAnnotation]]
    method: str
    runtime: str  # What `latency_ms` is the time of.
    parameters: int  # Set only for a local model.
    calibrated: bool  # Whether its class prior was removed.
    texts: int  # The distinct texts of all splits.
    unanswered_texts: int
    truncated_texts: int


class Report(TypedDict, total=False):
    """The contents of report.json."""

    metric: Required[str]  # The primary metric on dev.
    teacher: Required[ModelMetrics]
    students: Required[dict[str, ModelMetrics]]
    rows: Required[dict[str, int]]  # The number of examples, by split.
    chosen: Required[SelectedModel | None]  # None if Evaluate selected no model.
    verdict: Required[str]  # `ModelSelector.format_selection_summary`.

    # Added when the report is written.
    metrics: dict[str, str]  # The primary metric, by split.
    goal: JsonDict  # The fields of `GoalConfig` that are set.
    # The fields of `ServingConfig`, the CPU name as `processor`, and Evaluate's as `students_processor` if it differs.
    serving: JsonDict

    # Only with a task.
    task: str  # The Hugging Face pipeline tag.
    task_kind: str  # `EvaluationSet.base_kind_name`, which determines how `agreement` is formatted.
    overlap: dict[str, dict[str, int]]  # By split: its sequences that also occur in `train` and in `corpus`.
    index: str  # For retrieval, `task.index`: whose document vectors the primary metric is computed on.
    violations: list[Violation]  # Each is stored as a list of its rule and its message.
    truncation: Truncation
    differences: Disagreements
    annotator: AnnotatorReport  # Only with soft labels. `agreement` and `against_teacher` are then relative to it.
    shortfall: Shortfall  # Only if no student is within the goal's limits, or the int8 teacher is exported.

    # Only in Export.
    export: ModelMetrics | None  # model.onnx, or None if no candidate meets the goal.
    folder: ModelMetrics  # The fp32 model directory beside it.
    baselines: dict[str, ModelMetrics]
    tfidf_verdict: BaselineVerdict  # Only for the tasks that have that baseline.


def list_student_variants(report: Report) -> list[ModelMetrics]:
    """Return every student's metrics in fp32 and, if it was measured, in int8."""
    variants = []
    for student in report["students"].values():
        variants.append(student)
        if "int8" in student:
            variants.append(student["int8"])
    return variants
