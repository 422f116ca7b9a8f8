"""The specs of the steps that score models: `measure`, `evaluate`, `export`, `compare` and `score`."""

from stages.config import (
    BaseConfig,
    ExportOptions,
    GoalConfig,
    ServingConfig,
)
from stages.core.specs.base import ArtifactRef, StepSpec
from stages.core.specs.data import AnnotatorSpec
from stages.core.specs.models import StudentRef
from stages.core.specs.task import ResolvedTaskConfig


class MeasurementInputs(BaseConfig):
    """The inputs that determine a model's measured scores, size and latency.

    Attributes:
        steps: All upstream steps, by name.
        packing: The export options `int8` and `trim_vocabulary`. It is unrelated to sequence packing.
        processor: The scheduler's CPU model, so that latency is measured again on another kind of machine.
            Reports name the worker's CPU instead.
    """

    steps: dict[str, ArtifactRef]
    serving: ServingConfig
    packing: ExportOptions
    processor: str


class ScoreTeacherSpec(StepSpec):
    """Predict the dev and test queries in `shards` with a search task's teacher, for `measure` and `export`.

    Attributes:
        processor: See `MeasurementInputs`. The outputs of an int8 graph depend on it.
    """

    stage = "score_teacher"
    version = 2

    teacher: ArtifactRef
    shards: ArtifactRef
    serving: ServingConfig
    processor: str


class MeasureSpec(StepSpec, MeasurementInputs):
    """Measure the quality and latency of the teacher and of every student.

    Attributes:
        relation_layer: The teacher layer, counted from 1, whose relation loss ranks the students if there is no task.
            None means the last layer.
        annotator: The annotator, whose latency is measured too.
    """

    stage = "measure"
    version = 3

    students: dict[str, StudentRef]
    relation_layer: int | None
    annotator: AnnotatorSpec | None = None


class EvaluationInputs(MeasurementInputs):
    """The inputs of a step that selects a model and writes a report. `title` is the project's name."""

    title: str
    goal: GoalConfig


class EvaluateSpec(StepSpec, EvaluationInputs):
    """Select a model for the goal, from the results of the `measure` step.

    Attributes:
        next_effort: The `effort` to advise if the students need more training, or None if it cannot lengthen it.
        unused_corpora: The settings for unlabelled text that are not set, which may be advised.
    """

    stage = "evaluate"
    version = 5

    students: dict[str, StudentRef]
    next_effort: str | None = None
    unused_corpora: tuple[str, ...] = ()


class ExportSpec(StepSpec, EvaluationInputs):
    """Export the selected model.

    Attributes:
        inputs: The input files by role, for the model card.
        earlier: The export whose run provided this run's warm start.
    """

    stage = "export"
    version = 6

    inputs: dict[str, ArtifactRef]
    earlier: ArtifactRef | None


class ReleaseRef(BaseConfig):
    """An export and the shards that it was evaluated on."""

    export: ArtifactRef
    shards: ArtifactRef


class CompareSpec(StepSpec):
    """Compare a candidate release with the live one before publishing.

    Attributes:
        best: The best earlier release, unless that is the live one.
        reference: The candidate's `measure` step, whose teacher provides the targets of unlabelled rows.
    """

    stage = "compare"
    version = 2

    candidate: ReleaseRef
    live: ReleaseRef
    best: ReleaseRef | None = None
    serving: ServingConfig
    reference: ArtifactRef | None = None


class ScoreSpec(StepSpec):
    """Score an existing model on a task, for `Evaluate --model`."""

    stage = "score"
    version = 4

    model: ArtifactRef
    task: ResolvedTaskConfig
    max_length: int
    serving: ServingConfig
    mined_candidates: ArtifactRef | None = None
