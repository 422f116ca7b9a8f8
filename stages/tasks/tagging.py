"""Sequence tagging, such as named-entity recognition.

`stages.tasks.tagging_units` defines a *unit*, which has one tag.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from typing_extensions import override

from stages.config import KIND_SCHEMAS, Column
from stages.core.io import JsonDict
from stages.core.specs import SplitRef
from stages.data.readers.data_file import DataFile
from stages.data.readers.records import parse_nested_value
from stages.data.readers.sentence_file import SentenceFile
from stages.data.sequences import IGNORE_INDEX, Array, PackedSequences
from stages.data.shard_writer import iterate_chunks
from stages.data.tokenizer import EncodedExamples, TextBatch, TextTokenizer
from stages.data.windows import encode_windows
from stages.model_config import HeadConfig
from stages.tasks.classification import compute_one_hot_logits
from stages.tasks.errors import HeadMismatchError, InvalidRowError
from stages.tasks.examples import Entity, Example, ParsedEntity, PredictedEntity, parse_text_cell
from stages.tasks.kind import Kind
from stages.tasks.labels import LabelNormalizer, collect_label_line_numbers, sort_labels
from stages.tasks.metrics import create_set_f1_metric
from stages.tasks.output_scores import round_score, softmax
from stages.tasks.span_examples import has_spans, infer_file_convention, read_span_examples
from stages.tasks.tag_schemes import OUTSIDE_TAG, check_tags, decode_entities, split_tag
from stages.tasks.tagging_units import (
    Unit,
    find_pretokenized_units,
    find_raw_text_units,
    iterate_text_tokens,
    join_units,
)
from stages.tasks.word_boundaries import (
    is_word_edge,
    separate_punctuation,
)

if TYPE_CHECKING:
    from torch import Tensor

    from stages.models.batch import Batch

# If more of the spans than this start or end inside a word, as in Korean or Thai, each token is a unit.
MAX_SUBWORD_SPAN_FRACTION = 0.2
MAX_SHORT_SPAN_FRACTION = 0.7  # If more of the spans lack a word's last character, their ends may be inclusive.
SPAN_CHECK_BATCH_SIZE = 1024


def _parse_string_list(value: Any, column: Column) -> list[str]:
    """Parse a cell that is a list of strings, or a string of whitespace-separated items."""
    items = parse_nested_value(value)
    if not isinstance(items, list):
        items = parse_text_cell(items, column).split()
    if not items or not all(isinstance(item, str) for item in items):
        raise InvalidRowError(f"column `{column}` must hold words, as a list or with spaces between them.")
    return items


def _list_entity_keys(entities: Iterable[Entity]) -> list[tuple[int, int, str]]:
    """Return the start, the end and the case-folded label of each entity, which `entity_f1` compares."""
    return [(entity["start"], entity["end"], entity["label"].casefold()) for entity in entities]


def _iterate_character_keys(entities: Iterable[Entity]) -> Iterator[tuple[int, str]]:
    """Yield the offset and the case-folded label of each character of `entities`, which `character_f1` compares."""
    for start, end, label in _list_entity_keys(entities):
        for offset in range(start, end):
            yield offset, label


def _is_inside_word(text: str, entity: Entity) -> bool:
    return not (is_word_edge(text, entity["start"]) and is_word_edge(text, entity["end"]))


def _lacks_last_character(text: str, entity: Entity) -> bool:
    return not is_word_edge(text, entity["end"]) and is_word_edge(text, entity["end"] + 1)


class Tagging(Kind):
    """Predicts labelled character spans. A target is a list of `Entity`, whichever tagging scheme its file uses."""

    capabilities = KIND_SCHEMAS["tagging"].capabilities
    metrics = {
        "entity_f1": create_set_f1_metric(_list_entity_keys),
        "character_f1": create_set_f1_metric(_iterate_character_keys),
    }
    agreement = metrics["entity_f1"]
    prediction_field = "entities"
    pipeline_tag = "token-classification"
    default_text_format = "conll"

    @property
    @override
    def background_label_id(self) -> int | None:
        return self.label_to_id.get(OUTSIDE_TAG)

    @property
    def is_character_level(self) -> bool:
        """Whether most training examples have one tag per character."""
        return bool(self.metadata.get("characters"))

    @override
    def open_file(
        self,
        source: SplitRef | Path,
        format: str | None,
        image_directory: Path | None = None,
        document_cache: dict[Any, Any] | None = None,
    ) -> DataFile:
        file = SentenceFile(source, format, self.default_text_format, image_directory, document_cache)
        columns = [self.input_columns[0], *self.task.label_columns[:1]]
        file.configure(columns, self.task.sentence_id, is_format_set=format is not None)
        return file

    @override
    def infer_parse_settings(self, file: DataFile) -> JsonDict:
        """Return `span_unit`, what the offsets count, if the file has character spans."""
        if not has_spans(file, self.task):
            return {}
        return {"span_unit": infer_file_convention(file, self.task, training_unit=None).unit}

    @override
    def read_examples(self, file: DataFile, labelled: bool) -> Iterator[Example]:
        if labelled and has_spans(file, self.task):
            return read_span_examples(file, self.task, self.metadata.get("span_unit"))
        return super().read_examples(file, labelled)

    @override
    def parse_texts(self, values: Sequence[Any]) -> tuple[str, ...]:
        text, _ = join_units(_parse_string_list(values[0], self.input_columns[0]))
        return (text,)

    @override
    def parse_prediction_row(self, values: Sequence[Any]) -> tuple[str, ...]:
        """Treat a cell as raw text, unless it is a list, or space-separated characters for a character-level model."""
        cell = values[0]
        parsed_cell = parse_nested_value(cell)
        if parsed_cell == []:
            return ("",)
        if not isinstance(cell, str) or isinstance(parsed_cell, list):
            return self.parse_texts(values)
        if self.is_character_level and all(len(unit) == 1 for unit in cell.split()):
            return self.parse_texts(values)
        return (cell.replace("\t", " "),)

    @override
    def get_target_classes(self, target: Sequence[Entity]) -> list[str]:
        return [entity["label"] for entity in target]

    @override
    def target(self, values: Sequence[Any], inputs: Sequence[Any]) -> list[ParsedEntity]:
        column = self.task.label_columns[0]
        _, unit_spans = join_units(_parse_string_list(inputs[0], self.input_columns[0]))
        raw_tags = _parse_string_list(values[0], column)
        if len(raw_tags) != len(unit_spans):
            raise InvalidRowError(f"{len(unit_spans)} words have {len(raw_tags)} tags. Give each word one tag.")
        tags = [parse_text_cell(tag, column) for tag in raw_tags]
        check_tags(tags)

        line_numbers = getattr(values[0], "line_numbers", None)  # The CoNLL reader records one for each tag.
        entities = []
        for first_index, last_index, entity_type in decode_entities(tags):
            prefix, _ = split_tag(tags[first_index])
            entity: ParsedEntity = {
                "start": unit_spans[first_index][0],
                "end": unit_spans[last_index][1],
                "label": entity_type,
                "bare": not prefix,
            }
            if line_numbers:
                entity["line"] = line_numbers[first_index]
            entities.append(entity)
        return entities

    @override
    def infer_metadata(
        self, examples: Iterable[Example], teacher_head: HeadConfig | None, head_is_fixed: bool
    ) -> JsonDict:
        """Return the tag set as `labels`, and `characters` if the examples tag units that are smaller than words."""
        prefixed_types: set[str] = set()
        is_word_level: list[bool] = []
        is_subword_span: list[bool] = []
        is_short_span: list[bool] = []
        has_span_labels = "span_unit" in self.metadata

        def iterate_type_occurrences() -> Iterator[tuple[str, int]]:
            # It also fills the collections above, because `examples` can be iterated only once.
            for example in examples:
                is_word_level.append("\t" in example.texts[0])
                for entity in example.target:
                    if not entity["bare"]:
                        prefixed_types.add(entity["label"])
                    if has_span_labels:
                        is_subword_span.append(_is_inside_word(example.texts[0], entity))
                        is_short_span.append(_lacks_last_character(example.texts[0], entity))
                    yield entity["label"], entity.get("line", example.line_number)

        line_numbers = collect_label_line_numbers(iterate_type_occurrences())
        if self.task.inclusive_end is None and sum(is_short_span) > MAX_SHORT_SPAN_FRACTION * len(is_short_span):
            raise InvalidRowError(
                f"{sum(is_short_span):,} of {len(is_short_span):,} spans end one character before the end of a word. "
                "Set `task.inclusive_end: true` if that character belongs to them, or `task.inclusive_end: false`."
            )
        metadata: JsonDict = {}
        word_level_count = sum(is_word_level)
        character_level_count = len(is_word_level) - word_level_count
        is_character_level = character_level_count > word_level_count
        if has_span_labels:
            is_character_level = sum(is_subword_span) > MAX_SUBWORD_SPAN_FRACTION * len(is_subword_span)
        if is_character_level:
            metadata["characters"] = True

        if teacher_head and teacher_head.type == "token":
            teacher_types = {split_tag(tag)[1].casefold() for tag in teacher_head.labels}
            unknown_types = [name for name in line_numbers if name.casefold() not in teacher_types]
            if not unknown_types:
                return metadata | {"labels": list(teacher_head.labels)}
            if head_is_fixed:
                unknown_type = unknown_types[0]
                raise HeadMismatchError(f"has no tag for {unknown_type!r}", line_numbers[unknown_type])
        if not line_numbers:
            raise InvalidRowError("it has no entities. Check that `task.label` is the right column.")

        tags = [OUTSIDE_TAG]
        for entity_type in sort_labels(line_numbers):
            if entity_type in prefixed_types:
                tags.extend([f"B-{entity_type}", f"I-{entity_type}"])
            else:
                tags.append(entity_type)
        return metadata | {"labels": tags}

    @cached_property
    def label_normalizer(self) -> LabelNormalizer:
        """Maps an entity type in a data file to its spelling in `labels`."""
        entity_types = [split_tag(tag)[1] for tag in self.labels]
        return LabelNormalizer(entity_types, accepts_indices=False)

    @override
    def normalize_target(self, target: Sequence[ParsedEntity]) -> list[Entity]:
        entities: list[Entity] = []
        for entity in target:
            try:
                label = self.label_normalizer(entity["label"])
            except InvalidRowError as error:
                raise InvalidRowError(str(error), entity.get("line")) from None
            entities.append({"start": entity["start"], "end": entity["end"], "label": label})
        return entities

    @override
    def head(self, teacher_head: HeadConfig | None) -> HeadConfig:
        return HeadConfig("token", tuple(self.labels))

    @override
    def encode(self, tokenizer: TextTokenizer, texts: TextBatch) -> EncodedExamples:
        """Encode `texts` as windows, with offsets into `texts`.

        Raw text is first split at punctuation, as the words of a training file are.
        """
        inputs: list[list[str]] = []
        offset_maps: dict[int, Array] = {}
        for example_index, (text, *_) in enumerate(texts):
            if "\t" not in text and not self.is_character_level:
                text, offset_maps[example_index] = separate_punctuation(text)
            inputs.append([text.replace("\t", " ")])
        encoded = encode_windows(tokenizer, inputs)
        offsets = encoded.offsets.copy()
        offsets_by_row = encoded.rows.split_by_sequence(offsets)  # Views of `offsets`.
        for example_index, row_offsets in zip(encoded.example_indices.tolist(), offsets_by_row, strict=True):
            if example_index in offset_maps:
                is_text = row_offsets != IGNORE_INDEX
                row_offsets[is_text] = offset_maps[example_index][row_offsets[is_text]]
        return replace(encoded, offsets=offsets)

    def _find_tag_id(self, *candidate_tags: str) -> int:
        """Return the ID of the first candidate that is in `labels`, or 0 if none is."""
        for tag in candidate_tags:
            if tag in self.label_to_id:
                return self.label_to_id[tag]
        return 0

    @override
    def mark(self, encoded: EncodedExamples, examples: Sequence[Example]) -> dict[str, Array]:
        """Return `tags` [tokens]. Every subword is tagged: the first of an entity with B, and the others with I."""
        tags = np.full(len(encoded.offsets), self._find_tag_id(OUTSIDE_TAG), np.int32)
        tags_by_row = encoded.rows.split_by_sequence(tags)  # Views of `tags`.
        offsets_by_row = encoded.rows.split_by_sequence(encoded.offsets)
        for example_index, row_tags, offsets in zip(encoded.example_indices, tags_by_row, offsets_by_row, strict=True):
            for entity in examples[example_index].target:
                label = entity["label"]
                overlaps_entity = (offsets[:, 1] > entity["start"]) & (offsets[:, 0] < entity["end"])
                token_indices = np.flatnonzero(overlaps_entity)
                row_tags[token_indices] = self._find_tag_id(f"I-{label}", label, f"B-{label}", "I")
                starts_in_window = len(token_indices) > 0 and offsets[token_indices[0], 0] <= entity["start"]
                if starts_in_window:
                    row_tags[token_indices[0]] = self._find_tag_id(f"B-{label}", label, f"I-{label}", "B")
        return {"tags": tags}

    @override
    def count_items(self, rows: PackedSequences) -> tuple[int, int]:
        return len(rows.tokens), int((rows.tags != IGNORE_INDEX).sum())

    @override
    def flatten_logits(self, outputs: "Tensor", batch: "Batch") -> "tuple[Tensor, Tensor | None]":
        if batch.attention_mask is None:
            return outputs, None
        return outputs, batch.attention_mask.flatten()

    @override
    def targets(self, batch: "Batch") -> "tuple[Tensor, Tensor]":
        return batch.tags.clamp(min=0), batch.tags != IGNORE_INDEX

    @override
    def compute_target_logits(self, targets: "Tensor", confidence: float) -> "Tensor | None":
        return compute_one_hot_logits(targets, len(self.labels), confidence)

    def _find_units(self, text: str, offsets: Array, word_ids: Array) -> list[Unit]:
        """Return the units of `text`, from the `offsets` [tokens, 2] and `word_ids` [tokens] of non-special tokens."""
        if "\t" in text:
            return find_pretokenized_units(text, offsets)
        return find_raw_text_units(text, offsets, word_ids, self.is_character_level)

    @override
    def count_unpredictable_targets(self, file: DataFile, tokenizer: TextTokenizer) -> None:
        """Count the character spans that start or end inside a unit."""
        if not has_spans(file, self.task):
            return
        examples = self.read_examples(file, labelled=True)
        for batch in iterate_chunks(examples, SPAN_CHECK_BATCH_SIZE, lambda example: len(example.texts[0])):
            encoded = self.encode(tokenizer, [example.texts for example in batch])
            for example, (_, offsets, word_ids) in zip(batch, iterate_text_tokens(encoded), strict=True):
                units = self._find_units(example.texts[0], offsets, word_ids)
                starts = {unit.start for unit in units}
                ends = {unit.end for unit in units}
                aligned_count = sum(entity["start"] in starts and entity["end"] in ends for entity in example.target)
                description = "Spans that cut a token, and so cannot be predicted exactly"
                file.notices.add(description, example.line_number, len(example.target) - aligned_count)
                if self.is_character_level:
                    subword_count = sum(_is_inside_word(example.texts[0], entity) for entity in example.target)
                    description = "Spans that cut a word, because of which models tag subword tokens"
                    file.notices.add(description, example.line_number, subword_count)

    def _predict_entities(self, text: str, logits: Array, offsets: Array, word_ids: Array) -> list[PredictedEntity]:
        """Decode `logits` [tokens, tags], given `offsets` [tokens, 2] and `word_ids` [tokens] of non-special tokens."""
        units = self._find_units(text, offsets, word_ids)
        probabilities = softmax(logits[[unit.token_index for unit in units]])  # [units, tags]
        tags = [self.labels[tag_id] for tag_id in probabilities.argmax(1)]
        display_text = text.replace("\t", " ")
        entities: list[PredictedEntity] = []
        for first_index, last_index, label in decode_entities(tags):
            start = units[first_index].start
            end = units[last_index].end
            tag_probabilities = probabilities[first_index : last_index + 1].max(axis=1)
            score = round_score(tag_probabilities.mean())
            entities.append(
                {"start": start, "end": end, "label": label, "text": display_text[start:end], "score": score}
            )
        return entities

    @override
    def answers(
        self, outputs: Sequence[Array], encoded: EncodedExamples, texts: TextBatch, tokenizer: TextTokenizer
    ) -> list[JsonDict]:
        """Decode the entities of each example from `outputs`, the logits [tokens, tags] of each window."""
        logits_by_example = encoded.group_by_example(outputs)
        results: list[JsonDict] = []
        for (text, *_), window_logits, (is_text, offsets, word_ids) in zip(
            texts, logits_by_example, iterate_text_tokens(encoded), strict=True
        ):
            logits = np.concatenate(window_logits)[is_text]
            results.append({"entities": self._predict_entities(text, logits, offsets, word_ids)})
        return results

    @override
    def get_class_items(self, value: Sequence[Entity]) -> dict[Hashable, str]:
        return {key: entity["label"] for key, entity in zip(_list_entity_keys(value), value, strict=True)}

    @override
    def format_prediction(self, value: Sequence[Entity], texts: Sequence[str]) -> str:
        descriptions = []
        for entity in value:
            entity_text = texts[0][entity["start"] : entity["end"]]
            descriptions.append(f"{entity_text} ({entity['label']})")
        return "; ".join(descriptions) or "(none)"


KIND = Tagging
