"""The specs of the steps that produce models: `merge`, `train_teacher`, `distill` and `prune`."""

from typing import ClassVar

from pydantic import field_serializer
from typing_extensions import override

from stages.config import (
    BaseConfig,
    DistillationConfig,
    ModelShape,
    TrainingConfig,
)
from stages.core.io import JsonDict
from stages.core.specs.base import ArtifactRef, StepSpec
from stages.core.specs.task import ResolvedTaskConfig


class MergeSpec(StepSpec):
    """Merge a PEFT adapter into its base model.

    Attributes:
        task: The task whose training labels name the head's outputs, if the adapter's directory has no names.
        is_multi_label: Whether the head is used unchanged for a multi-label task, which an adapter does not record.
    """

    stage = "merge"

    adapter: ArtifactRef
    base: ArtifactRef
    base_tokenizer: ArtifactRef
    task: ResolvedTaskConfig | None = None
    is_multi_label: bool | None = None


class ImageEncoderSpec(BaseConfig):
    """A pretrained image encoder, with the `image_size`, `image_layers` and `image_grid` to use it at."""

    model: ArtifactRef
    size: int
    layers: int | None
    grid: int | None


class TeacherSpec(StepSpec):
    """Fine-tune the teacher, or only prepare it for use if `training` is None.

    Attributes:
        shards: The task's shards. If `training` is None, they may be those of the corpus.
        start: Initial weights that replace those of `model`.
        corpus: The corpus's shards, for a self-supervised task.
        pretrain: Train from random weights, using only the architecture of `model`. It does not mean "is pretrained".
            If `start` is set, its weights are loaded regardless.
        crf: Add a conditional random field to a tagging head.
        pooling: How the head pools the hidden states of a sequence.
        image_encoder: The image encoder to add to a model that has none.
        train_images: Also train the image encoder, which is otherwise frozen.
        self_critical: Train with `SelfCriticalObjective`. `start` is then the maximum-likelihood step's model.
    """

    stage = "train_teacher"

    model: ArtifactRef
    shards: ArtifactRef
    seed: int | None
    training: TrainingConfig | None
    start: ArtifactRef | None = None
    corpus: ArtifactRef | None = None
    pretrain: bool | None = None
    crf: bool | None = None
    pooling: str | None = None
    image_encoder: ImageEncoderSpec | None = None
    train_images: bool | None = None
    self_critical: bool | None = None


class DistillSpec(StepSpec):
    """Run one round of distillation.

    Attributes:
        teacher: The step whose model the student learns from: the teacher step or the previous round.
        start: The model that the student is initialized from, unless `round.init` names a method.
        task: The task's shards.
        corpus: The corpus's shards.
        general_corpus: The shards of out-of-domain text, for the round's transfer set.
        round: The round's entry in the `distill` section.
        image_encoder: The pretrained model that the round's `image_encoder` setting names.
        query_filter_version: Set only for a search task with a corpus, whose held-out queries are not trained on.
    """

    stage = "distill"
    version = 1  # Without a task.
    task_version: ClassVar[int] = 2
    temperature_schedule_version: ClassVar[int] = 3  # A temperature schedule requires a task.

    teacher: ArtifactRef
    start: ArtifactRef | None
    task: ArtifactRef | None
    corpus: ArtifactRef | None
    seed: int
    round: DistillationConfig
    general_corpus: ArtifactRef | None = None
    query_filter_version: int | None = None
    image_encoder: ArtifactRef | None = None

    @override
    def get_version(self) -> int:
        if self.round.temperature_schedule:
            return self.temperature_schedule_version
        if self.task:
            return self.task_version
        return self.version


class StudentRef(BaseConfig):
    """One subnet of the model that a distillation step trained."""

    step: ArtifactRef
    shape: ModelShape

    @field_serializer("shape")
    def _serialize_shape(self, shape: ModelShape) -> tuple[int, ...]:
        """Omit `num_decoder_layers` from the stored form and the cache key if it is 0."""
        if shape.num_decoder_layers:
            return shape
        return (shape.num_layers, shape.hidden_size)


class PruneSpec(StepSpec):
    """Extract each student from its supernet as a standalone model.

    Attributes:
        task: The task's `kind` and `text`, which are written into each config.json for `predict`.
        students: The subnets to extract, by the name of their output subdirectory.
        teacher: The teacher step, whose checkpoints are deleted afterwards.
    """

    stage = "prune"

    task: JsonDict | None
    students: dict[str, StudentRef]
    teacher: ArtifactRef
