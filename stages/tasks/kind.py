"""The interface of a task kind: parsing, encoding, losses, decoding and metrics. It does not import torch."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from stages.config import BaseTaskConfig, Column, GenerationConfig, is_import_path
from stages.config.task_kinds import TaskCapabilities
from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.core.plugins import resolve_import_path
from stages.core.specs import SplitRef
from stages.data.readers.data_file import DataFile
from stages.data.readers.lines import Row, normalize_name
from stages.data.sequences import IGNORE_INDEX, Array, PackedSequences
from stages.data.shards import BlockDataset
from stages.data.tokenizer import EncodedExamples, TextBatch, TextTokenizer
from stages.model_config import HeadConfig
from stages.tasks.errors import InvalidRowError
from stages.tasks.examples import Example, parse_text_cell
from stages.tasks.label_cells import find_skipped_label
from stages.tasks.labels import canonicalize_label
from stages.tasks.metrics import Metric

if TYPE_CHECKING:
    from torch import Tensor

    from stages.models.batch import Batch

# Maps a prefix of generated token IDs to the IDs that may follow it.
AllowedTokensFunction = Callable[[tuple[int, ...]], Iterable[int]]


def _forward_capability(name: str) -> Any:
    """Return a read-only property that exposes a field of `Kind.capabilities`."""
    return property(lambda kind: getattr(kind.capabilities, name), doc=f"See `TaskCapabilities.{name}`.")


class Kind(ABC):
    """The base class of task kinds. The default methods implement a single-label loss per row.

    An *example* is a parsed row of a data file. It is encoded as one or more *rows*, which are token sequences. An
    *item* is the unit of the loss: a row for classification, and a token for tagging, MLM and generation.

    Attributes:
        capabilities: What the pipeline can do with this kind.
        metrics: Metrics against the labels. The first is primary, unless `task.metric` names another.
        agreement: The metric of a model's predictions against its teacher's.
        secondary_agreements: More metrics against the teacher. They are reported, but never used for selection.
        prediction_field: The key, in each result of `answers`, whose value is scored.
        pipeline_tag: The task's name in transformers.
        default_text_format: The format of a text file whose extension does not determine it.
        generation: Beam search settings, for a generative kind.
        task: The task's settings.
        metadata: The result of `infer_metadata`.
        allowed_tokens_function: The constraint on generation, if any. `encode` sets it.
    """

    capabilities: ClassVar[TaskCapabilities] = TaskCapabilities()
    metrics: dict[str, Metric]
    agreement: Metric
    secondary_agreements: dict[str, Metric] = {}
    prediction_field: ClassVar[str] = "label"
    pipeline_tag: str = "text-classification"
    default_text_format: ClassVar[str] = "tsv"
    generation = GenerationConfig()

    is_generative: bool = _forward_capability("is_generative")
    has_dynamic_masking: bool = _forward_capability("has_dynamic_masking")
    has_label_loss: bool = _forward_capability("has_label_loss")
    has_open_vocabulary: bool = _forward_capability("has_open_vocabulary")
    has_entity_spans: bool = _forward_capability("has_entity_spans")
    is_bi_encoder: bool = _forward_capability("is_bi_encoder")
    is_search: bool = _forward_capability("is_search")
    returns_offsets: bool = _forward_capability("returns_offsets")
    supports_augmentation: bool = _forward_capability("supports_augmentation")
    supports_unlabelled_text: bool = _forward_capability("supports_unlabelled_text")
    uses_softmax: bool = _forward_capability("uses_softmax")

    def __init__(self, task: BaseTaskConfig, metadata: JsonDict) -> None:
        self.task = task
        self.metadata = metadata
        self.allowed_tokens_function: AllowedTokensFunction | None = None

    @property
    def serialized_config(self) -> JsonDict:
        """The argument from which `create_task_kind` recreates this kind."""
        settings = self.task.model_dump(mode="json", exclude_none=True)
        settings["label"] = self.task.label  # Stored even if None, or loading would restore the default column.
        return settings | self.metadata

    @property
    def labels(self) -> list[str]:
        """The class names, in the order of the head's outputs."""
        return self.metadata.get("labels") or []

    @cached_property
    def label_to_id(self) -> dict[str, int]:
        """The index of each class name in `labels`."""
        return {label: label_id for label_id, label in enumerate(self.labels)}

    @property
    def has_soft_labels(self) -> bool:
        """Whether the task is trained on class probabilities, which its shards then store."""
        return False

    @property
    def background_label_id(self) -> int | None:
        """The ID of the class that means "no entity", if the kind has one whose bias can be calibrated."""
        return None

    # Parsing

    @property
    def input_columns(self) -> list[Column]:
        """The columns whose values are passed to `parse_texts`."""
        return list(self.task.text)

    @property
    def label_columns(self) -> Sequence[Column]:
        """The columns from which a target is parsed."""
        return self.task.label_columns

    def parse_text_line(self, texts: tuple[str, ...]) -> tuple[str, ...]:
        """Return an example's texts from a line of input that has no named columns."""
        return texts

    def parse_texts(self, values: Sequence[Any]) -> tuple[str, ...]:
        """Return an example's texts from the values of `input_columns`."""
        return tuple(map(parse_text_cell, values, self.input_columns))

    def parse_prediction_row(self, values: Sequence[Any]) -> tuple[str, ...]:
        """Return an example's texts from a table row that `predict` reads."""
        return self.parse_texts(values)

    def target(self, values: Sequence[Any], inputs: Sequence[Any]) -> Any:
        """Parse an example's target.

        Args:
            values: The values of the label columns.
            inputs: The values of `input_columns`.
        """
        return parse_text_cell(values[0], self.task.label_columns[0])

    def open_file(
        self,
        source: SplitRef | Path,
        format: str | None,
        image_directory: Path | None = None,
        document_cache: dict[Any, Any] | None = None,
    ) -> DataFile:
        """Return the file from which this kind's rows are read. `DataFile` describes the arguments."""
        return DataFile(source, format, self.default_text_format, image_directory, document_cache)

    def infer_parse_settings(self, file: DataFile) -> JsonDict:
        """Return the settings and metadata for parsing labels that only the whole of a labelled file determines.

        It is called before `infer_metadata`, with the training file, and the result applies to all splits.

        Raises:
            InvalidRowError: If the labels are ambiguous. The message names the setting that decides.
        """
        return {}

    def read_labelled_rows(self, file: DataFile) -> Iterator[Row]:
        """Yield the inputs and the labels of each row of `file`, except those that have one of `task.skip_labels`."""
        skipped_labels = set(map(canonicalize_label, self.task.skip_labels or ()))
        for row in file.read_labelled_rows(self.input_columns, self.task.label_columns, self.has_entity_spans):
            label = find_skipped_label(row.values[-1], skipped_labels)
            if label is None:
                yield row
            else:
                file.notices.add_skipped_row(f"their label is {label.strip()!r} (`task.skip_labels`)", row.line_number)

    def read_examples(self, file: DataFile, labelled: bool) -> Iterator[Example]:
        """Yield the examples of `file`, with targets if `labelled`.

        Raises:
            StillhouseError: If a row is invalid. The message has its file and line.
        """
        input_count = len(self.input_columns)
        rows = self.read_labelled_rows(file) if labelled else file.read_rows(self.input_columns, self.has_entity_spans)
        for line_number, values in rows:
            inputs = values[:input_count]
            try:
                texts = self.parse_texts(inputs)
                target = self.target(values[input_count:], inputs) if labelled else None
            except InvalidRowError as error:
                raise error.add_location(file, line_number) from None
            yield Example(texts, target, line_number)

    def infer_metadata(
        self, examples: Iterable[Example], teacher_head: HeadConfig | None, head_is_fixed: bool
    ) -> JsonDict:
        """Return what must be stored about the training data, such as `labels`.

        Args:
            examples: The labelled training examples.
            teacher_head: The teacher's head, if it has the type that the task needs.
            head_is_fixed: Whether the teacher is used without training.
        """
        return {}

    def count_unpredictable_targets(self, file: DataFile, tokenizer: TextTokenizer) -> None:
        """Add to `file.notices` the targets in a labelled file that a model with `tokenizer` cannot predict exactly."""
        return

    def get_target_classes(self, target: Any) -> list[str]:
        """Return the classes in `target`. The dev split keeps a training example for each class."""
        if self.labels and isinstance(target, str):
            return [target]
        return []

    def get_generated_texts(self, target: Any) -> Sequence[str]:
        """Return the texts that `target` trains a model to generate."""
        return ()

    def normalize_target(self, target: Any) -> Any:
        """Return `target` with its class names spelled as in `labels`.

        Raises:
            InvalidRowError: If `target` has a class that is not in the training data.
        """
        return target

    def get_split_key(self, texts: Sequence[str]) -> Sequence[str]:
        """Return the key that groups examples when dev is split from train. Equal keys go to the same split."""
        return texts

    def get_identifying_texts(self, texts: Sequence[str]) -> Sequence[str]:
        """Return the part of an example's texts by which the gate recognizes it in another release's data."""
        return texts

    def merge_references(self, examples: Iterable[Example]) -> Iterable[Example]:
        """Return a dev or test split in which rows with the same input are one example with several references."""
        return examples

    def prepare_eval_examples(self, examples: list[Example], tokenizer: TextTokenizer) -> list[Example]:
        """Return dev or test examples in the form in which a model is evaluated on them."""
        return examples

    # Encoding and losses

    @abstractmethod
    def head(self, teacher_head: HeadConfig | None) -> HeadConfig:
        """Return the head of this task's models, given the head that the teacher already has."""

    def encode(self, tokenizer: TextTokenizer, texts: TextBatch) -> EncodedExamples:
        """Tokenize examples for inference."""
        return tokenizer.encode_truncated(texts)

    def encode_training_examples(self, tokenizer: TextTokenizer, examples: Sequence[Example]) -> EncodedExamples:
        """Tokenize examples for training."""
        return self.encode(tokenizer, [example.texts for example in examples])

    def encode_sources(self, tokenizer: TextTokenizer, texts: TextBatch) -> PackedSequences:
        """Tokenize only the encoder inputs of examples, without any decoder tokens."""
        return self.encode(tokenizer, texts).rows

    def mark(self, encoded: EncodedExamples, examples: Sequence[Example]) -> dict[str, Array]:
        """Return the encoded targets, by field of `PackedSequences`.

        The fields are `labels` [rows], `values` [rows, values] and `tags` [tokens].
        """
        return {}

    def mask_tokens(self, rows: PackedSequences, rng: np.random.Generator, tokenizer: TextTokenizer) -> PackedSequences:
        """Return a training batch with randomly masked tokens. It is called only if `has_dynamic_masking`."""
        return rows

    def count_items(self, rows: PackedSequences) -> tuple[int, int]:
        """Return the number of items in `rows`, and the number of labelled items."""
        return len(rows), int((rows.labels != IGNORE_INDEX).sum())

    def flatten_logits(self, outputs: "Tensor", batch: "Batch") -> "tuple[Tensor, Tensor | None]":
        """Return a head's outputs as [items, classes], and a mask [items] that is False for padding, or None."""
        return outputs, None

    def targets(self, batch: "Batch") -> "tuple[Tensor, Tensor]":
        """Return the targets [items, ...], and a mask [items] that is True for labelled items."""
        return batch.labels.clamp(min=0), batch.labels != IGNORE_INDEX

    def compute_label_loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        """Return the loss [items] of `logits` [items, classes] against `targets`. The default is cross-entropy."""
        return -logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]

    def compute_logit_loss(self, logits: "Tensor", teacher_logits: "Tensor", temperature: Any) -> "Tensor":
        """Return the distillation loss [items]. The default is KL(teacher || student), as in Hinton et al. 2015.

        Args:
            logits: The student's logits, [items, classes].
            teacher_logits: [items, classes].
            temperature: A scalar, or a tensor [items, 1].
        """
        teacher_log_probs = (teacher_logits / temperature).log_softmax(-1)
        student_log_probs = (logits / temperature).log_softmax(-1)
        # [items, 1], to broadcast with a per-item `temperature`.
        divergence = (teacher_log_probs.exp() * (teacher_log_probs - student_log_probs)).sum(-1, keepdim=True)
        return (temperature**2 * divergence)[:, 0]

    def get_answer_ids(self, answers: Sequence[str], tokenizer: TextTokenizer) -> list[int]:
        """Return the logit indices of `answers`: class IDs, or token IDs for a generative kind."""
        for answer in answers:
            if answer not in self.label_to_id:
                class_names = ", ".join(self.labels[:10])
                raise StillhouseError(f"`answers`: there is no class {answer!r}. Use some of {class_names}.")
        return [self.label_to_id[answer] for answer in answers]

    def compute_target_logits(self, targets: "Tensor", confidence: float) -> "Tensor | None":
        """Return the logits [items, classes] to which a new head is fitted before fine-tuning.

        Args:
            targets: The targets [items, ...], in the format that the method `targets` returns.
            confidence: A scale factor for the logits.

        Returns:
            The logits, or None to keep the head's random initialization.
        """
        return None

    # Multi-task mixtures. By default a task is a single subtask with index 0.

    @property
    def subtask_names(self) -> dict[int, str]:
        """The names of the subtasks that are sampled and logged separately, by index."""
        return {}

    def compute_sampling_probabilities(self, row_counts: dict[int, int]) -> tuple[dict[int, float], int]:
        """Return each subtask's sampling probability and the rows per epoch, from each subtask's stored row count."""
        return {0: 1.0}, sum(row_counts.values())

    def count_subtask_items(self, rows: PackedSequences) -> Array:
        """Return the number of labelled items in `rows` for each subtask, [subtasks]."""
        _, labelled_count = self.count_items(rows)
        return np.array([labelled_count])

    def get_subtask_indices(self, batch: "Batch") -> "Tensor | int":
        """Return the subtask index of each item, [items], or one index for all items."""
        return 0

    # Decoding and evaluation

    def reduce_outputs(self, outputs: Array) -> Array:
        """Return the part of one row's outputs that `answers` needs, to save memory."""
        return outputs

    @abstractmethod
    def answers(
        self, outputs: Sequence[Array], encoded: EncodedExamples, texts: TextBatch, tokenizer: TextTokenizer
    ) -> list[JsonDict]:
        """Decode model outputs into one result per example, as `predict` prints it.

        Args:
            outputs: The result of `reduce_outputs` for each row of `encoded`.
            encoded: The result of `encode` for `texts`.
            texts: The texts of each example.
            tokenizer: The model's tokenizer.
        """

    def build_predictions(self, results: Sequence[JsonDict], documents: BlockDataset | None) -> list[Any]:
        """Return the value that the metrics score for each result of `answers`.

        Args:
            results: The results for all examples of a split.
            documents: The documents with the teacher's vectors, if the task has an index.
        """
        return [result[self.prediction_field] for result in results]

    def list_prediction_variants(self, predictions: Sequence[Any]) -> dict[str, list[Any]]:
        """Return other forms of `predictions` by name. Each is reported under `<primary metric>_on_<name>`."""
        return {}

    def list_timed_examples(self, texts: TextBatch, documents: BlockDataset | None) -> TextBatch:
        """Return the examples on which latency is measured. By default they are `texts`, the dev examples."""
        return texts

    def format_prediction(self, value: Any, texts: Sequence[str]) -> str:
        """Format a prediction or a target for the report, which treats equal strings as agreement."""
        return str(value)

    def get_label_aliases(self, target: Any) -> set[str]:
        """Return the equivalent forms of `target`. Two targets of one text conflict if their sets are disjoint."""
        return {json.dumps(target, default=str).casefold()}

    def get_class_items(self, value: Any) -> dict[Hashable, str] | None:
        """Return the class name of each item in a prediction or a target, or None if `value` has no classes.

        A key identifies an item together with its class. For classification it is the case-folded class name. A
        predicted item is correct if its key is among the target's.
        """
        if self.prediction_field == "label" and isinstance(value, str):
            return {value.casefold(): value}
        return None

    def get_stratum(self, target: Any) -> Hashable:
        """Return a key for the examples that share a subtask and a prompt template. The default is one group.

        The gate's constant-prediction baseline chooses a separate constant for each group.
        """
        return None

    def compute_subtask_scores(self, predictions: Sequence[Any], targets: Sequence[Any]) -> JsonDict:
        """Return the scores of each subtask of a mixture, by name."""
        return {}

    @cached_property
    def all_metrics(self) -> dict[str, Metric]:
        """The primary metric, followed by the other entries of `metrics`."""
        requested_name = self.task.metric or next(iter(self.metrics), "agreement")
        if is_import_path(requested_name):
            name, metric = self._import_metric(requested_name)
        else:
            name, metric = self._find_metric(requested_name)
        return {name: metric} | self.metrics

    def check_metric(self) -> None:
        """Raise `StillhouseError` if `task.metric` is unknown or cannot be imported."""
        _metrics = self.all_metrics

    def _import_metric(self, import_path: str) -> tuple[str, Metric]:
        """Return a plugin metric under its attribute name, or under `import_path` if a built-in one has that name."""
        metric = resolve_import_path(import_path)
        if not isinstance(metric, Metric):
            metric = Metric.from_corpus_scorer(metric)
        attribute_name = import_path.replace(":", ".").rpartition(".")[2]
        if attribute_name in self.metrics or attribute_name == "agreement":
            return import_path, metric
        return attribute_name, metric

    def _find_metric(self, requested_name: str) -> tuple[str, Metric]:
        """Return a built-in metric and its canonical name, ignoring case and word separators."""
        available_metrics = self.metrics | {"agreement": self.agreement}
        for name, metric in available_metrics.items():
            if _normalize_metric_name(name) == _normalize_metric_name(requested_name):
                return name, metric
        raise StillhouseError(
            f"`task.metric`: {self.task.kind} has no `{requested_name}`. "
            f"Use {', '.join(available_metrics)}, or module:function."
        )


def _normalize_metric_name(name: str) -> str:
    return normalize_name(name).replace(" ", "")
