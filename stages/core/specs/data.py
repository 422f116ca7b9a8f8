"""The specs of the steps that prepare data: `annotate`, `index`, `mine` and `shard`."""

from pathlib import Path
from typing import ClassVar, Literal

from typing_extensions import override

from stages.config import (
    AnnotatorConfig,
    BaseConfig,
    ClassConfig,
    Column,
)
from stages.core.io import JsonDict
from stages.core.specs.base import ArtifactRef, StepSpec
from stages.core.specs.task import ResolvedTaskConfig

READER_VERSION = 2  # The version of the task file readers. See `pipeline.planning.stale_shards`.


class SoftLabelSpec(BaseConfig):
    """The classes of a task with soft labels, and the source of its probabilities.

    Attributes:
        classes: The class names, or None to take them from the stored probabilities.
        probabilities: The columns of stored probabilities, if the task has no annotator.
        annotations: The annotate step, if it has one.
        label_weight: The weight of a training row's label against its probabilities.
    """

    classes: tuple[str, ...] | None
    probabilities: tuple[Column, ...] | None = None
    annotations: ArtifactRef | None = None
    label_weight: float = 0.5


AnnotatorMethod = Literal["classifier", "nli", "seq2seq", "causal", "endpoint"]


class AnnotatorSpec(BaseConfig):
    """An annotator, and the question that it answers.

    Attributes:
        title: Its name in reports.
        method: How it is run.
        model: The files of a local model.
        settings: The `annotator` section. The `model` of a local one is empty, because its digest identifies it.
        classes: The task's classes.
        text: The task's text columns, which are variables of the prompt.
        multi_label: Whether a text can have any number of classes.
    """

    title: str
    method: AnnotatorMethod
    model: ArtifactRef | None
    settings: AnnotatorConfig
    classes: tuple[ClassConfig, ...]
    text: tuple[Column, ...]
    multi_label: bool


class AnnotateSpec(StepSpec):
    """Compute the annotator's class probabilities for every row of a task.

    Attributes:
        answer_file: The file of the answer store to which new answers are appended.
    """

    stage = "annotate"
    version = 2

    annotator: AnnotatorSpec
    task: ResolvedTaskConfig
    answer_file: Path


class ShardSpec(StepSpec):
    """Tokenize a task or a corpus into shards.

    Attributes:
        max_length_limit: If set, `max_length` is increased to cover the data, up to this many tokens.
        text: The text column of a corpus table that has none called `text`.
        prompt: An embedding teacher's default prompt, which is prepended to each corpus text.
        held_out: The corpus step, whose held-out text is the dev split of a task without files.
        reader_version: Set only if the workdir has shards of the same data that earlier readers misread.
        index: The `index` step of a retrieval task, whose vectors are stored with the documents.
        mined_candidates: The `mine` step of a reranking task.
    """

    stage = "shard"
    version = 1
    relation_task_version: ClassVar[int] = 3
    soft_label_version: ClassVar[int] = 2

    tokenizer: ArtifactRef
    max_length: int
    max_length_limit: int | None = None
    task: ResolvedTaskConfig | None = None
    corpus: tuple[ArtifactRef, ...] = ()
    image_size: int | None = None
    text: str | None = None
    prompt: str | None = None
    held_out: ArtifactRef | None = None
    reader_version: int | None = None
    index: ArtifactRef | None = None
    mined_candidates: ArtifactRef | None = None
    soft_labels: SoftLabelSpec | None = None

    @override
    def get_version(self) -> int:
        if self.task and self.task.kind == "relation":
            return self.relation_task_version
        if self.soft_labels:
            return self.soft_label_version
        return self.version


class IndexSpec(StepSpec):
    """Encode the documents of a search task with the embedder `model`."""

    stage = "index"

    task: ResolvedTaskConfig
    model: ArtifactRef
    tokenizer: ArtifactRef
    max_length: int

    @override
    def get_key_fields(self) -> JsonDict:
        """Keep only what determines the vectors. The step reads the task's other files just to validate them."""
        key_fields = super().get_key_fields()
        key_fields.pop("plugins", None)
        task_fields = key_fields.pop("task")
        return key_fields | {"documents": task_fields["documents"], "prompt": task_fields["prompts"]["document"]}


class MineSpec(StepSpec):
    """Retrieve each query's candidates from the step `index`, which the embedder `model` wrote."""

    stage = "mine"

    task: ResolvedTaskConfig
    model: ArtifactRef
    max_length: int
    index: ArtifactRef
