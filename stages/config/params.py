"""The top level of a params file, and the checks that involve several sections."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from stages.config.base import BaseConfig, Effort, ensure_sequence
from stages.config.distill import DistillationConfig
from stages.config.export import ExportConfig
from stages.config.goal import GoalConfig
from stages.config.launch import LaunchConfig
from stages.config.publish import PublishConfig
from stages.config.serving import ServingConfig
from stages.config.task import TaskConfig
from stages.config.teacher import AnnotatorConfig, TeacherConfig


class Params(BaseConfig):
    """A validated params file."""

    workdir: str = Field(default="runs", description="Directory for all outputs. `--workdir` overrides it.")
    seed: int = Field(
        default=776, ge=0, lt=2**32, description="Seed for the dev split, data order, dropout and initialization."
    )
    max_length: int = Field(
        default=128,
        ge=8,
        description="Maximum tokens in a sequence. Unless set, it doubles until no train or dev row is truncated, up "
        "to the teacher's limit.",
    )
    image_size: Annotated[int, Field(ge=16, le=2048)] | None = Field(
        default=None, description="Height and width of an input image, in pixels. By default, 224."
    )
    task: TaskConfig | None = Field(
        default=None, description="The task to train and evaluate on. Without it, distillation is task-agnostic."
    )
    corpus: Annotated[tuple[str, ...], BeforeValidator(ensure_sequence)] = Field(
        default=(), description="Files, glob patterns or URLs of unlabelled text that resembles the task's."
    )
    general_corpus: Annotated[tuple[str, ...], BeforeValidator(ensure_sequence)] = Field(
        default=(),
        description="Files, glob patterns or URLs of out-of-domain text, such as Wikipedia, for the transfer set. "
        "Projects in one workdir share its shards.",
    )
    batch_scale: int = Field(
        default=1,
        ge=1,
        le=64,
        description="Multiplies the default `batch_size` of the teacher and of each round, and their default `lr` by "
        "its square root.",
    )
    effort: Effort | None = Field(
        default=None,
        description="The training budget of a round without a duration: up to 1, 5 or 25 times the default duration. "
        "By default, `standard` for a task with a default transfer set, and otherwise `quick`.",
    )
    annotator: AnnotatorConfig | None = Field(default=None, description="The model that labels the task's texts.")
    teacher: TeacherConfig = Field(default=TeacherConfig(), description="The teacher and its fine-tuning.")
    distill: tuple[DistillationConfig, ...] = Field(
        default=(DistillationConfig(method="minilm"), DistillationConfig(method="ofa")),
        min_length=1,
        description="The distillation rounds. Entry N is `--iteration N`. By default, a `minilm` and an `ofa` round, "
        "or one `ofa` round for a search task.",
    )
    goal: GoalConfig = Field(
        default=GoalConfig(max_drop=1.0), description="Constraints on the exported model. By default, `max_drop: 1.0`."
    )
    serving: ServingConfig = Field(default=ServingConfig(), description="Conditions for measuring latency.")
    export: ExportConfig = Field(default=ExportConfig(), description="Final fine-tuning and export options.")
    publish: PublishConfig = Field(default=PublishConfig(), description="Conditions for replacing the live release.")
    launch: LaunchConfig = Field(default=LaunchConfig(), description="Where and how steps run.")

    @field_validator("launch")
    @classmethod
    def _unset_api_key_in_slurm(cls, launch: LaunchConfig, info: ValidationInfo) -> LaunchConfig:
        """Add the annotator's API key to `slurm.unset_variables`, because Slurm stores a job's environment on disk."""
        annotator = info.data.get("annotator")
        if not (launch.slurm and annotator and annotator.resolved_api_key_variable):
            return launch
        variables = (*launch.slurm.unset_variables, annotator.resolved_api_key_variable)
        slurm = launch.slurm.model_copy(update={"unset_variables": variables})
        return launch.model_copy(update={"slurm": slurm})

    @property
    def round_count(self) -> int:
        """The number of rounds. Without a `distill` section, a search task has one."""
        is_search = self.task is not None and self.task.declared_capabilities.is_search
        if is_search and "distill" not in self.model_fields_set:
            return 1
        return len(self.distill)

    @property
    def resolved_effort(self) -> Effort:
        """`effort`, whose default is `standard` only with a transfer set, which longer training cannot overfit."""
        if self.effort:
            return self.effort
        return "standard" if self.task and self.task.supports_transfer_set else "quick"

    @property
    def has_soft_labels(self) -> bool:
        """Whether the teacher is trained on class probabilities, from `annotator` or from `task.probabilities`."""
        return bool(self.annotator or (self.task and self.task.probabilities))

    @model_validator(mode="after")
    def _check_soft_labels(self) -> Self:
        task = self.task
        if not self.has_soft_labels:
            if task and (task.classes or task.label_weight is not None):
                raise ValueError("`task.classes` and `task.label_weight` need an `annotator` or `task.probabilities`")
            return self
        source = "`annotator`" if self.annotator else "`task.probabilities`"
        if task is None or task.kind != "classification" or not task.train:
            raise ValueError(f"{source} needs a `task` of the kind classification, with its texts in `task.train`")
        if self.annotator and task.probabilities:
            raise ValueError("set `annotator` or `task.probabilities`, not both")
        if not self.teacher.train:
            raise ValueError(f"the teacher is trained on {source}, so remove `teacher.train: false`")
        if task.loss or any(round_config.probability_shift for round_config in self.distill):
            raise ValueError(f"`task.loss` and `probability_shift` need hard labels, so they do not apply to {source}")
        choices = self.annotator.choices if self.annotator else None
        if choices and len(choices) != len(task.classes or ()):
            raise ValueError("`annotator.choices` must have one entry for each of `task.classes`, in the same order")
        return self

    @model_validator(mode="after")
    def _check_data_sources(self) -> Self:
        if self.task is None and not self.corpus:
            raise ValueError("there is no data: set `task`, `corpus` or both")
        if self.task and self.task.mixture and self.corpus:
            raise ValueError(
                "a `corpus` cannot be combined with a `mixture`: add it as a task with an `input` and a `target`"
            )
        return self

    @model_validator(mode="after")
    def _check_candidate_list_settings(self) -> Self:
        has_candidate_lists = self.task is not None and self.task.declared_capabilities.has_candidate_lists
        if has_candidate_lists and self.corpus:
            raise ValueError("a `corpus` has single texts, and a reranker reads pairs: use `task.documents` instead")
        if not has_candidate_lists and any(config.losses.compares_candidates for config in self.distill):
            raise ValueError("the losses `margin` and `listwise` are for a `reranking` task")
        return self

    @model_validator(mode="after")
    def _check_sharded_optimizers(self) -> Self:
        if not self.launch.fsdp and self.launch.tensor_parallel == 1:
            return self
        for training in (self.teacher, *self.distill, self.export.finish):
            if training.optimizer in ("adafactor", "soap"):
                raise ValueError(
                    f"`optimizer: {training.optimizer}` needs unsharded weight matrices: use `adamw` with "
                    "`launch.fsdp` or `tensor_parallel`"
                )
        return self

    @model_validator(mode="after")
    def _check_image_settings(self) -> Self:
        has_images = self.task is not None and self.task.has_images
        image_keys: set[str] = set()
        sections: list[BaseConfig] = [self, self.teacher, *self.distill]
        for section in sections:
            image_keys.update(key for key in section.model_fields_set if "image" in key)
        if image_keys and not has_images:
            raise ValueError(f"`{min(image_keys)}` is for a task with images")
        if has_images and (self.corpus or self.export.trim_vocabulary or self.export.baselines):
            raise ValueError("a task with images takes no `corpus`, `export.trim_vocabulary` or `export.baselines`")
        is_captioning = self.task is not None and self.task.kind == "caption"
        if self.teacher.self_critical and not (is_captioning and self.teacher.train):
            raise ValueError("`teacher.self_critical` is for a `caption` task, and a teacher that is trained on it")
        return self
