"""The settings of `task` that do not name data files. They are saved with every model."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from stages.config.base import (
    IMPORT_PATH_PATTERN,
    BaseConfig,
    Column,
    Columns,
    FileFormat,
    OptionalStrings,
    PositiveFloat,
    PositiveInt,
    StringTuple,
    ensure_sequence,
    is_import_path,
)
from stages.config.task_kinds import KIND_SCHEMAS, KindSchema, TaskCapabilities

DEFAULT_CANDIDATE_COUNT = 20


class TemplateConfig(BaseConfig):
    """A prompt: Jinja templates over the columns of a row."""

    input: str = Field(description="Template of the model's input, or a column name.")
    target: str | None = Field(default=None, description="Template of the expected output, or a column name.")
    choices: StringTuple | None = Field(
        default=None, description="Templates of the outputs to rank. Without them, the model generates its output."
    )


class GenerationConfig(BaseConfig):
    """Beam search settings. Lengths count generated tokens."""

    beams: int = Field(default=1, ge=1, le=64, description="Beam width. 1 is greedy decoding.")
    min_length: int = Field(default=0, ge=0, description="Minimum number of generated tokens.")
    max_length: PositiveInt | None = Field(
        default=None,
        description="Maximum number of generated tokens. The default depends on the task kind, and for `text2text` is "
        "the top-level `max_length`.",
    )
    no_repeat_ngram: int = Field(default=0, ge=0, description="Size of the n-grams that may not repeat. 0 disables it.")
    length_penalty: float = Field(default=1.0, description="Exponent of the length that divides a beam's score.")


class SamplingConfig(BaseConfig):
    """How the tasks of a mixture are sampled, unless each has a `weight`."""

    cap: PositiveInt = Field(default=500_000, description="Maximum row count that is credited to one task.")
    temperature: PositiveFloat = Field(
        default=1.0, description="A task is sampled in proportion to its capped row count to the power 1 / temperature."
    )


class PromptsConfig(BaseConfig):
    """The texts that an embedder prepends to its inputs. One that is not set comes from the embedder's files."""

    query: str | None = Field(default=None, description="The prefix of every query.")
    document: str | None = Field(default=None, description="The prefix of every document.")


class BaseTaskConfig(BaseConfig):
    """How a task is parsed and evaluated, independently of its data files.

    An unset setting is None, which is left out of cache keys, so adding a setting invalidates no step.
    """

    kind: str = Field(
        default="classification", description="A built-in task kind, or a `Kind` subclass as `module:Name`."
    )
    base: str | None = Field(
        default=None,
        description="The built-in kind that a plugin `kind` subclasses. Its defaults and capabilities then apply.",
    )
    text: Columns = Field(
        default=("text",),
        description="The input column, or two for a text pair: names, or indices from 0 for a file without a header. "
        "The default depends on `kind`.",
    )
    label: Column | tuple[Column, ...] | None = Field(
        default="label",
        description="The label column, or with `multi_label` one indicator column per class. `null` means no labels. "
        "The default depends on `kind`.",
    )
    format: FileFormat | None = Field(default=None, description="File format. By default, inferred from the extension.")
    metric: str | None = Field(
        default=None,
        description="The primary metric: one of the kind's metrics, or a function as `module:function`. By default, "
        "the kind's first.",
    )
    loss: Annotated[str, Field(pattern=f"^{IMPORT_PATH_PATTERN.pattern}$")] | None = Field(
        default=None, description="A function, as `module:function`, that replaces the kind's label loss."
    )
    options: dict[str, bool | int | float | str] | None = Field(default=None, description="Settings of a plugin kind.")

    # classification
    multi_label: bool | None = Field(default=None, description="Whether an example can have any number of labels.")
    label_separator: Annotated[str, Field(min_length=1)] | None = Field(
        default=None, description="Separator of the labels in a cell. By default, it is inferred."
    )
    skip_labels: OptionalStrings | None = Field(
        default=None, description="Label values that mark a row as unlabelled. By default, `-` and `-1` in NLI data."
    )

    # tagging
    sentence_id: Columns | None = Field(
        default=None,
        description="The columns that identify a sentence, in a table with one token per row. By default, they are "
        "inferred.",
    )
    offset_unit: Literal["character", "utf16"] | None = Field(
        default=None, description="What the offsets of spans count. By default, it is inferred from the spans."
    )

    # relation
    subject: Columns | None = Field(default=None, description="The subject's column, or its start and end columns.")
    object: Columns | None = Field(default=None, description="The object's column, or its start and end columns.")
    inclusive_end: bool | None = Field(default=None, description="Whether an entity's end offset is inclusive.")
    negative: Annotated[str, BeforeValidator(str)] | None = Field(
        default=None, description="The class that `micro_f1` excludes. By default, `no_relation`."
    )

    # extractive_qa
    stride: Annotated[int, Field(ge=0)] | None = Field(
        default=None, description="Overlap of context windows, in tokens. By default, a quarter of `max_length`."
    )
    max_answer_length: PositiveInt | None = Field(
        default=None, description="Maximum length of a predicted answer, in tokens. By default, 30."
    )
    may_abstain: bool | None = Field(
        default=None, description="Allow an empty answer even if every training question has an answer."
    )

    # retrieval and reranking
    prompts: PromptsConfig | None = Field(default=None, description="The embedder's prefixes. By default, its own.")
    similarity: Literal["cosine", "dot"] | None = Field(
        default=None, description="How the embedder's vectors are compared. By default, the embedder's own function."
    )
    index: Literal["teacher", "student"] | None = Field(
        default=None, description="The model whose document vectors the goal is checked on. By default, the teacher."
    )
    top_k: Annotated[int, Field(ge=2, le=1000)] | None = Field(
        default=None, description="The number of candidates that are reranked for each query. By default, 20."
    )

    # mlm
    mask_rate: Annotated[float, Field(gt=0, lt=1)] | None = Field(
        default=None, description="Fraction of tokens that is masked in training. By default, 0.15."
    )
    whole_word: bool | None = Field(default=None, description="Whether all tokens of a word are masked together.")

    # text2text
    input: str | None = Field(default=None, description="Jinja template of the model's input, or a column name.")
    target: str | None = Field(default=None, description="Jinja template of the expected output, or a column name.")
    choices: StringTuple | None = Field(default=None, description="Jinja templates of the outputs to rank.")
    templates: Annotated[tuple[TemplateConfig, ...], Field(min_length=1)] | None = Field(
        default=None, description="Several prompts, each applied to every row. It replaces `input`."
    )
    columns: StringTuple | None = Field(default=None, description="Column names for a file without a header.")
    generation: GenerationConfig | None = Field(default=None, description="Beam search settings.")
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] | None = Field(
        default=None, description="Label smoothing of the cross-entropy loss. By default, 0."
    )
    sampling: SamplingConfig | None = Field(default=None, description="How the tasks of a `mixture` are sampled.")

    # Vision-language kinds
    image: Column | None = Field(
        default=None, description="The image column, or a Jinja template of the image's path. By default, `image`."
    )
    answers: StringTuple | None = Field(
        default=None, description="The only answers that `vqa` may generate, or `train` for those of the training file."
    )
    box_format: Literal["xyxy", "xywh"] | None = Field(
        default=None, description="Whether a box ends with its right and bottom (the default) or its width and height."
    )

    # A task in a mixture
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = Field(
        default=None, description="The name of a mixture's task in logs and reports."
    )
    weight: PositiveFloat | None = Field(default=None, description="The relative sampling weight of a mixture's task.")
    held_out: bool | None = Field(default=None, description="Whether a mixture's task is only tested, never trained.")

    @property
    def all_templates(self) -> tuple[TemplateConfig, ...]:
        """The task's prompts, whether they are configured by `templates` or by `input`."""
        if self.templates:
            return self.templates
        if self.input:
            return (TemplateConfig(input=self.input, target=self.target, choices=self.choices),)
        return ()

    @property
    def label_columns(self) -> tuple[Column, ...]:
        """`label` as a tuple, which is empty for an unlabelled task."""
        if self.label is None:
            return ()
        return tuple(ensure_sequence(self.label))

    @property
    def import_paths(self) -> list[str]:
        """The import paths of the plugins that the task uses."""
        return [name for name in (self.kind, self.metric, self.loss) if name and is_import_path(name)]

    @property
    def schema_name(self) -> str:
        """The kind whose declaration applies: `base` for a plugin that sets it, and otherwise `kind`."""
        return self.base or self.kind

    @property
    def declared_capabilities(self) -> TaskCapabilities:
        """The capabilities that are known without importing a plugin."""
        return KIND_SCHEMAS.get(self.schema_name, KindSchema()).capabilities

    @property
    def resolved_similarity(self) -> str:
        """`similarity`, with its default."""
        return self.similarity or "cosine"

    @property
    def resolved_top_k(self) -> int:
        """`top_k`, with its default."""
        return self.top_k or DEFAULT_CANDIDATE_COUNT
