"""The `task` section of a params file: the data files, and the checks across all of its settings."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from stages.config.base import BaseConfig, ClassName, Column, ensure_sequence, is_import_path
from stages.config.base_task import BaseTaskConfig
from stages.config.mixture import apply_mixture_defaults, check_mixture
from stages.config.task_kinds import KIND_SCHEMAS, KindSchema


class ClassConfig(BaseConfig):
    """One entry of `task.classes`."""

    name: ClassName = Field(description="The name that models predict.")
    description: str | None = Field(default=None, description="What the class means, for an annotator's prompt.")


def _parse_classes(value: Any) -> Any:
    """Convert a mapping from names to descriptions, or a list of names or of such mappings, to `ClassConfig` fields."""
    if isinstance(value, dict):
        return [{"name": name, "description": description} for name, description in value.items()]
    entries = []
    for item in ensure_sequence(value):
        if not isinstance(item, dict):
            entries.append({"name": item})
        elif "name" in item:
            entries.append(item)
        else:
            entries.extend(_parse_classes(item))
    return entries


class TaskConfig(BaseTaskConfig):
    """A task and its data files, or a mixture of tasks."""

    train: str | None = Field(default=None, description="The training file, URL or split, with an optional slice.")
    dev: str | None = Field(
        default=None,
        description="The validation data, on which every model is selected. By default, about a tenth of `train`.",
    )
    test: str | None = Field(
        default=None, description="The test data. It is reported and can block publishing, but never selects a model."
    )
    dataset: str | None = Field(
        default=None,
        description="A Hugging Face dataset, as a hub name or a directory. `train`, `dev` and `test` then name its "
        "splits.",
    )
    subset: str | None = Field(default=None, description="The configuration name of `dataset`.")
    images: str | None = Field(default=None, description="The directory to which image paths are relative.")
    documents: str | None = Field(
        default=None,
        description="The documents that a search task ranks. `train`, `dev` and `test` are then files of relevance "
        "judgements.",
    )
    queries: str | None = Field(default=None, description="The queries that judgements refer to, or a query log.")
    candidates: str | None = Field(default=None, description="A first-stage ranking of `documents` for each query.")
    embedder: str | None = Field(
        default=None, description="The model that mines candidates, if none are given. By default, all-MiniLM-L6-v2."
    )
    mixture: "Annotated[tuple[TaskConfig, ...], Field(min_length=1)] | None" = Field(
        default=None, description="Generative tasks that are trained together. Each entry takes the keys of `task`."
    )

    # Soft labels. They are not fields of `BaseTaskConfig`, which is saved with every model.
    probabilities: Annotated[tuple[Column, ...], BeforeValidator(ensure_sequence), Field(min_length=1)] | None = Field(
        default=None, description="The column that maps each class to its probability, or one column for each class."
    )
    classes: Annotated[tuple[ClassConfig, ...], BeforeValidator(_parse_classes), Field(min_length=2)] | None = Field(
        default=None, description="The class names, or a mapping from each name to its description."
    )
    label_weight: Annotated[float, Field(ge=0, le=1)] | None = Field(
        default=None, description="The weight of a training row's label against its probabilities. By default, 0.5."
    )

    @model_validator(mode="before")
    @classmethod
    def _apply_kind_defaults(cls, raw_config: Any) -> Any:
        if not isinstance(raw_config, dict):
            return raw_config
        if isinstance(raw_config.get("mixture"), list):
            raw_config = apply_mixture_defaults(raw_config)
        kind = raw_config.get("kind", "classification")
        if not isinstance(kind, str):
            return raw_config  # Field validation reports the type.
        base = raw_config.get("base")
        _check_kind_names(kind, base)

        schema = KindSchema()
        schema_name = base or kind
        if schema_name in KIND_SCHEMAS:
            _reject_other_kinds_settings(raw_config, schema_name)
            schema = KIND_SCHEMAS[schema_name]

        defaults: dict[str, Any] = {"text": schema.text, "label": schema.label}
        if schema.capabilities.has_images:
            defaults["image"] = "image"
        if raw_config.get("dataset") and not raw_config.get("held_out"):
            defaults["train"] = "train"
        return defaults | raw_config

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        columns = [*self.label_columns, *(self.probabilities or ())]
        if self.schema_name != "caption":  # Captioning reads no text column.
            columns.extend(self.text)
        if self.image is not None:
            columns.append(self.image)
        elif self.declared_capabilities.has_images:
            raise ValueError(f"`{self.kind}` needs an `image` column")

        mixes_names_and_indices = len({type(column) for column in columns}) > 1
        if mixes_names_and_indices:
            raise ValueError("give the columns (`text`, `label` and any `image`) all by name or all by position")
        distinct_columns = {str(column).casefold() for column in columns}
        if len(distinct_columns) < len(columns) and self.probabilities:
            raise ValueError("`text`, `label` and `probabilities` must be different columns")
        if len(distinct_columns) < len(columns):
            raise ValueError("`text` and `label` must be different columns")
        if len(self.label_columns) > 1 and not self.multi_label and self.kind in KIND_SCHEMAS:
            raise ValueError("`label` is one column. Several need `multi_label: true`")
        return self

    @model_validator(mode="after")
    def _check_search_settings(self) -> Self:
        capabilities = self.declared_capabilities
        if not capabilities.is_search:
            return self
        if capabilities.has_document_index and not self.documents:
            raise ValueError(f"`{self.kind}` needs `documents`: the file of the texts that are searched")
        if capabilities.has_document_index and (len(self.text) != 1 or self.label is not None):
            raise ValueError("`text` is the one column of `queries`, and judgements need no `label`")
        if capabilities.has_candidate_lists and len(self.text) != 2:
            raise ValueError("`text` is two columns: the query and the passage")
        if self.documents and not self.queries and (self.train or self.dev or self.test or self.candidates):
            raise ValueError("with `documents`, the other files refer to queries by ID, so set `queries` too")
        is_mined = self.documents and not self.candidates
        unused_settings = set() if is_mined else {"embedder", "prompts", "similarity"}
        if not self.documents:
            unused_settings |= {"queries", "candidates", "top_k"}
        for name in sorted(unused_settings):
            if getattr(self, name) is not None:
                condition = "is for mining, which `candidates` replaces" if self.documents else "needs `documents`"
                raise ValueError(f"`{name}` {condition}")
        return self

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        names = [" ".join(entry.name.casefold().split()) for entry in self.classes or ()]
        if len(set(names)) < len(names):
            raise ValueError("`classes` has a name twice, ignoring case and spacing. Remove or rename one")
        return self

    @model_validator(mode="after")
    def _check_templates(self) -> Self:
        prompt_sources = [source for source in (self.input, self.templates, self.mixture) if source]
        if self.schema_name == "text2text" and len(prompt_sources) != 1:
            raise ValueError("`text2text` needs one of `input` (with a `target`), `templates` and `mixture`")
        if self.templates and (self.target or self.choices):
            raise ValueError("with `templates`, give `target` and `choices` in each of them")
        return self

    @model_validator(mode="after")
    def _check_mixture(self) -> Self:
        check_mixture(self)
        return self

    @property
    def is_generative(self) -> bool:
        """Whether the task's models are encoder-decoders."""
        return self.declared_capabilities.is_generative or self.has_images

    @property
    def has_images(self) -> bool:
        """Whether the task, or any task of its mixture, has an image column. The vision-language kinds always do."""
        return any(subtask.image is not None for subtask in self.mixture or [self])

    @property
    def has_frozen_teacher(self) -> bool:
        """Whether the teacher is never trained, to preserve the vector space that its students must reproduce."""
        return self.declared_capabilities.has_frozen_teacher

    @property
    def supports_transfer_set(self) -> bool:
        """Whether synthetic inputs can be generated for the teacher to label."""
        return self.declared_capabilities.supports_augmentation and not self.is_generative

    @property
    def prefers_deep_students(self) -> bool:
        """Whether the default supernet is deep and narrow."""
        return self.declared_capabilities.prefers_deep_students

    @property
    def is_self_supervised(self) -> bool:
        """Whether the teacher can be trained on the unlabelled corpus."""
        return self.declared_capabilities.is_self_supervised


def _check_kind_names(kind: str, base: Any) -> None:
    builtin_names = ", ".join(KIND_SCHEMAS)
    if kind not in KIND_SCHEMAS and not is_import_path(kind):
        raise ValueError(f"`kind` is one of {builtin_names}, or your own class as module:Name")
    if base is None:
        return
    if kind in KIND_SCHEMAS:
        raise ValueError(f"`base` applies only to a plugin `kind`, written as module:Name, and {kind} is built in")
    if not isinstance(base, str) or base not in KIND_SCHEMAS:
        raise ValueError(f"`base` is one of {builtin_names}")


def _reject_other_kinds_settings(raw_config: dict[str, Any], kind: str) -> None:
    """Reject the settings of built-in kinds other than `kind`."""
    allowed_settings = set(KIND_SCHEMAS[kind].settings)
    for other_kind, schema in KIND_SCHEMAS.items():
        misplaced_settings = (raw_config.keys() & schema.settings) - allowed_settings
        if misplaced_settings:
            raise ValueError(f"`{min(misplaced_settings)}` is a setting of the kind {other_kind}, not of {kind}")
