"""Text-to-text generation and multiple choice with an encoder-decoder."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np
from typing_extensions import override

from stages.config import KIND_SCHEMAS, BaseTaskConfig, Column, GenerationConfig
from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.data.images import split_image_and_texts
from stages.data.readers.data_file import DataFile
from stages.data.sequences import IGNORE_INDEX, Array, PackedSequences
from stages.data.tokenizer import EncodedExamples, TextBatch, TextTokenizer
from stages.model_config import HeadConfig
from stages.tasks.boxes import parse_box
from stages.tasks.errors import InvalidRowError
from stages.tasks.examples import Example, GenerationTarget
from stages.tasks.kind import Kind
from stages.tasks.output_scores import round_score, softmax
from stages.tasks.templates import PromptTemplate
from stages.tasks.text_metrics import EXACT_MATCH, GENERATION_METRICS, get_references

if TYPE_CHECKING:
    from torch import Tensor

    from stages.models.batch import Batch

DEFAULT_GENERATION_LENGTH = 128
MAX_INSPECTED_EXAMPLES = 1_000_000  # The check for a constant target reads at most this many examples.
MIN_CONSTANT_TARGET_COUNT = 20  # A constant target is an error only if it occurs at least this many times.


def _get_choices(texts: Sequence[str]) -> Sequence[str]:
    """Return the choices of an example, which follow its image and its input."""
    _, prompt_texts = split_image_and_texts(texts)
    return prompt_texts[1:]


def _encode_with_targets(
    tokenizer: TextTokenizer, texts: TextBatch, targets: Sequence[Sequence[str]]
) -> EncodedExamples:
    """Encode one row for each of an example's `targets`, or a single row if it has none.

    A row is the input, with token type 0, followed by the target, with token type 1.
    """
    images, prompt_texts = zip(*map(split_image_and_texts, texts), strict=True)
    encoded_inputs = tokenizer.encode_truncated([example_texts[:1] for example_texts in prompt_texts])
    encoded_targets = tokenizer.encode_truncated([[target] for target in chain.from_iterable(targets)])

    target_counts = np.array([len(example_targets) for example_targets in targets])
    row_counts = np.maximum(1, target_counts)  # [examples]
    example_indices = np.arange(len(texts)).repeat(row_counts)  # [rows]
    has_target = target_counts[example_indices] > 0  # [rows]
    target_lengths = np.zeros(len(example_indices), int)
    target_lengths[has_target] = encoded_targets.rows.lengths

    input_rows = replace(encoded_inputs.rows, images=np.fromiter(images, object))
    rows = input_rows.take(example_indices).append_targets(encoded_targets.rows.tokens, target_lengths)
    target_example_indices = example_indices[has_target]  # [targets]
    truncated_indices = np.union1d(
        encoded_inputs.truncated_indices, target_example_indices[encoded_targets.truncated_indices]
    )
    return EncodedExamples(rows, example_indices, truncated_indices)


class Text2Text(Kind):
    """Generates a text, or ranks a list of choices. A target is a `GenerationTarget`.

    The texts of an example are its image if it has one, its input, and then any choices.

    Attributes:
        default_max_answer_tokens: The default of `generation.max_length`. If None, it is the project's `max_length`.
        prompt_templates: The task's prompts. Input for `predict` is rendered with the first.
    """

    capabilities = KIND_SCHEMAS["text2text"].capabilities
    agreement = GENERATION_METRICS["rougel"]
    prediction_field = "output"
    pipeline_tag = "text2text-generation"
    default_max_answer_tokens: int | None = None

    def __init__(self, task: BaseTaskConfig, metadata: JsonDict) -> None:
        super().__init__(task, metadata)
        self.prompt_templates = [PromptTemplate(template) for template in task.all_templates]
        if self.prompt_templates and all(prompt.choice_templates for prompt in self.prompt_templates):
            self.metrics = {"accuracy": EXACT_MATCH}
        else:
            self.metrics = GENERATION_METRICS
        generation = task.generation or GenerationConfig()
        default_max_length = self.default_max_answer_tokens or metadata.get("max_length", DEFAULT_GENERATION_LENGTH)
        self.generation = generation.model_copy(update={"max_length": generation.max_length or default_max_length})

    def _resolve_columns(self, variable_names: Sequence[str]) -> list[Column]:
        """Return the columns of template variables: indices into `task.columns` if that is set, and otherwise names."""
        column_names = self.task.columns
        if not column_names:
            return list(variable_names)
        for name in variable_names:
            if name not in column_names:
                raise StillhouseError(f"A template uses `{name}`, which is not in `task.columns`. Add it.")
        return [column_names.index(name) for name in variable_names]

    @property
    @override
    def input_columns(self) -> list[Column]:
        if not self.prompt_templates:
            return list(self.task.text)
        return self._resolve_columns(self.prompt_templates[0].input_variables)

    @property
    @override
    def label_columns(self) -> Sequence[Column]:
        if not self.prompt_templates:
            return []
        return self._resolve_columns(self.prompt_templates[0].target_variables)

    @override
    def parse_texts(self, values: Sequence[Any]) -> tuple[str, ...]:
        if not self.prompt_templates:
            return super().parse_texts(values)
        prompt = self.prompt_templates[0]
        return prompt.render_inputs(dict(zip(prompt.input_variables, values, strict=True)))

    @override
    def parse_text_line(self, texts: tuple[str, ...]) -> tuple[str, ...]:
        """Render the line with a template that has one column. With more columns, the line is the complete input."""
        if len(self.input_columns) == 1:
            return self.parse_texts(texts)
        return texts

    @override
    def read_examples(self, file: DataFile, labelled: bool) -> Iterator[Example]:
        """Yield one example for each combination of a row and a template."""
        variable_names = []
        for prompt in self.prompt_templates:
            variable_names.extend(prompt.input_variables)
            if labelled:
                variable_names.extend(prompt.target_variables)
        variable_names = list(dict.fromkeys(variable_names))

        columns = self._resolve_columns(variable_names)
        rows = file.read_labelled_rows(columns, label_columns=()) if labelled else file.read_rows(columns)
        for line_number, values in rows:
            row = dict(zip(variable_names, values, strict=True))
            try:
                yield from self._render_examples(row, line_number, labelled)
            except InvalidRowError as error:
                raise error.add_location(file, line_number) from None

    def _render_examples(self, row: JsonDict, line_number: int, labelled: bool) -> Iterator[Example]:
        input_values = [str(row[name]) for name in self.prompt_templates[0].input_variables]
        if not any(value.strip() for value in input_values):
            first_column = list(row)[0]
            raise InvalidRowError(f"column `{first_column}` is empty. Fill it in or delete the row.")
        for template_index, prompt in enumerate(self.prompt_templates):
            texts = prompt.render_inputs(row)
            target: GenerationTarget | None = None
            if labelled:
                references = prompt.render_references(row, choices=texts[1:])
                target = {"references": references, "task": 0, "template": template_index}
            yield Example(texts, target, line_number, split_key=input_values)

    @override
    def merge_references(self, examples: Iterable[Example]) -> Iterable[Example]:
        """Merge labelled examples with equal texts and template, and no choices, into one with all references."""
        merged_examples: dict[Hashable, Example] = {}
        for index, example in enumerate(examples):
            if example.target is None or _get_choices(example.texts):
                merged_examples[index] = example
                continue
            key = (example.texts, example.target["template"])
            first_example = merged_examples.setdefault(key, example)
            if first_example is not example:
                first_example.target["references"] += example.target["references"]
        return merged_examples.values()

    @override
    def infer_metadata(
        self, examples: Iterable[Example], teacher_head: HeadConfig | None, head_is_fixed: bool
    ) -> JsonDict:
        """Reject a target template that renders the same text for every row. No metadata is needed."""
        counts_by_template: dict[int, Counter[str]] = defaultdict(Counter)
        for example in islice(examples, MAX_INSPECTED_EXAMPLES):
            counts_by_template[example.target["template"]].update(example.target["references"])
        for template_index, reference_counts in counts_by_template.items():
            if len(reference_counts) == 1 and reference_counts.total() >= MIN_CONSTANT_TARGET_COUNT:
                (reference,) = reference_counts
                template = self.prompt_templates[template_index].target_template
                raise InvalidRowError(f"the target {template!r} gives {reference!r} for every row. Correct it.")
        return {}

    @override
    def get_generated_texts(self, target: GenerationTarget) -> Sequence[str]:
        return target["references"]

    @override
    def get_class_items(self, value: GenerationTarget | str) -> dict[Hashable, str] | None:
        has_fixed_choices = self.prompt_templates and all(prompt.has_fixed_choices for prompt in self.prompt_templates)
        if not (has_fixed_choices or self.metadata.get("classes")):
            return None
        label = get_references(value)[0]
        return {label.casefold(): label}

    @override
    def get_stratum(self, target: GenerationTarget | str) -> Hashable:
        if isinstance(target, str):  # The teacher's output, used as the label.
            return None
        return target.get("task"), target.get("template")

    @override
    def get_label_aliases(self, target: GenerationTarget | str) -> set[str]:
        return {reference.casefold() for reference in get_references(target)}

    @override
    def head(self, teacher_head: HeadConfig | None) -> HeadConfig:
        if teacher_head is not None and teacher_head.type == "text":
            return teacher_head
        message = "`text2text` needs an encoder-decoder. Set `teacher.model` to a T5 or a BART."
        if self.task.schema_name not in KIND_SCHEMAS:
            message += f" Also set `task.base` to the built-in kind that {self.task.kind} subclasses."
        raise StillhouseError(message)

    @override
    def encode_sources(self, tokenizer: TextTokenizer, texts: TextBatch) -> PackedSequences:
        no_targets = [() for _ in texts]
        return _encode_with_targets(tokenizer, texts, no_targets).rows

    @override
    def encode(self, tokenizer: TextTokenizer, texts: TextBatch) -> EncodedExamples:
        """Encode one row for each choice of an example, or a row without a target if the output is generated."""
        choices = [_get_choices(example_texts) for example_texts in texts]
        return _encode_with_targets(tokenizer, texts, choices)

    @override
    def encode_training_examples(self, tokenizer: TextTokenizer, examples: Sequence[Example]) -> EncodedExamples:
        """Encode one row for each reference of an example."""
        references = [example.target["references"] if example.target else () for example in examples]
        return _encode_with_targets(tokenizer, [example.texts for example in examples], references)

    @override
    def mark(self, encoded: EncodedExamples, examples: Sequence[Example]) -> dict[str, Array]:
        """Return `values` [rows, 1]: the subtask index. The target tokens are already part of each row."""
        subtask_indices = [[examples[index].target["task"]] for index in encoded.example_indices]
        return {"values": np.array(subtask_indices, np.int32)}

    @override
    def count_items(self, rows: PackedSequences) -> tuple[int, int]:
        target_token_count = int(rows.token_type_ids.sum())  # Target tokens have type 1, and input tokens type 0.
        return target_token_count, target_token_count

    @override
    def flatten_logits(self, outputs: "Tensor", batch: "Batch") -> "tuple[Tensor, Tensor | None]":
        assert batch.decoder_batch is not None
        attention_mask = batch.decoder_batch.attention_mask
        if attention_mask is None:
            return outputs, None
        return outputs, attention_mask.flatten()

    @override
    def targets(self, batch: "Batch") -> "tuple[Tensor, Tensor]":
        assert batch.decoder_batch is not None
        token_ids = batch.decoder_batch.tags
        return token_ids.clamp(min=0), token_ids != IGNORE_INDEX

    @override
    def compute_label_loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        """Return the label-smoothed cross-entropy [tokens] of `logits` [tokens, vocab_size]."""
        import torch.nn.functional as F

        return F.cross_entropy(logits, targets, reduction="none", label_smoothing=self.task.label_smoothing or 0.0)

    @override
    def get_answer_ids(self, answers: Sequence[str], tokenizer: TextTokenizer) -> list[int]:
        return tokenizer.encode_truncated([[answer] for answer in answers]).rows.tokens.tolist()

    @override
    def answers(
        self, outputs: Sequence[Array], encoded: EncodedExamples, texts: TextBatch, tokenizer: TextTokenizer
    ) -> list[JsonDict]:
        """Decode `outputs`, in which a row has the log-probability of its choice, or its generated token IDs."""
        results: list[JsonDict] = []
        for example_texts, example_outputs in zip(texts, encoded.group_by_example(outputs), strict=True):
            image, prompt_texts = split_image_and_texts(example_texts)
            choices = prompt_texts[1:]
            if choices:
                probabilities = softmax(np.concatenate(example_outputs))
                best_choice = choices[int(probabilities.argmax())]
                results.append({"output": best_choice, "score": round_score(probabilities.max())})
                continue
            token_ids = example_outputs[0].astype(int).tolist()
            output = tokenizer.backend.decode(token_ids).strip()
            result: JsonDict = {"output": output}
            box = parse_box(output, image.size) if image else None
            if box:
                result["box"] = box
            results.append(result)
        return results

    @override
    def format_prediction(self, value: GenerationTarget | str, texts: Sequence[str]) -> str:
        return get_references(value)[0]


KIND = Text2Text
