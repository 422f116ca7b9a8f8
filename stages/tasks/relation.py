"""Relation classification. The input has entity markers, as in `@ Ada @ wrote to # Babbage #`."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from typing_extensions import override

from stages.config import KIND_SCHEMAS, BaseTaskConfig, Column
from stages.core.io import JsonDict
from stages.data.readers.records import parse_nested_value
from stages.data.sequences import IGNORE_INDEX
from stages.data.tokenizer import EncodedExamples, TextBatch, TextTokenizer
from stages.model_config import HeadConfig
from stages.tasks.classification import Classification
from stages.tasks.errors import InvalidRowError
from stages.tasks.examples import Example, parse_text_cell
from stages.tasks.metrics import create_set_f1_metric

ENTITY_MARKERS = "@#"  # The subject's marker, then the object's.
# A standalone `@` or `#` of the sentence itself is followed by a no-break space, which distinguishes it from a marker.
# `encode` restores the space, so the model's input is not affected.
_NO_BREAK_SPACE = "\u00a0"
_LITERAL_MARKER_PATTERN = re.compile(rf"(?<!\S)([{ENTITY_MARKERS}]) +(?=\S)")
_ESCAPED_MARKER_PATTERN = re.compile(rf"([{ENTITY_MARKERS}]){_NO_BREAK_SPACE}")
_OFFSET_PATTERN = re.compile(r"\s*\d{1,18}\s*")
Sentence = str | list[str]  # A text, or its words.
Span = tuple[int, int]  # The start and the exclusive end: character offsets in a text, or indices in a list of words.


def _find_field(entity: JsonDict, name_pattern: str) -> Any:
    """Return the value of the first key that matches `name_pattern`, or None."""
    for name, value in entity.items():
        if re.fullmatch(name_pattern, str(name), re.IGNORECASE):
            return value
    return None


def _find_unique_span(entity_text: str, sentence: Sentence, column: Column) -> Span:
    """Return the span of the only occurrence of `entity_text`. Whole-word matches take precedence over substrings."""
    stripped_text = parse_text_cell(entity_text, column)
    if isinstance(sentence, str):
        pattern = re.escape(stripped_text)
        spans = [match.span() for match in re.finditer(rf"(?<!\w){pattern}(?!\w)", sentence)]
        if not spans:
            spans = [match.span() for match in re.finditer(pattern, sentence)]
    else:
        words = stripped_text.split()
        spans = []
        for start in range(len(sentence)):
            end = start + len(words)
            if sentence[start:end] == words:
                spans.append((start, end))
    if len(spans) != 1:
        raise InvalidRowError(
            f"`{column}`, {entity_text!r}, occurs {len(spans)} times in the text. Give its start and end."
        )
    return spans[0]


def _is_offset_pair(value: Any) -> bool:
    return (
        isinstance(value, list) and len(value) == 2 and all(_OFFSET_PATTERN.fullmatch(str(offset)) for offset in value)
    )


def _get_span_text(sentence: Sentence, start: int, end: int) -> str:
    if isinstance(sentence, str):
        return sentence[start:end]
    return " ".join(sentence[start:end])


def _join_with_markers(pieces: Sequence[str], separator: str, spans: Sequence[Span]) -> str:
    """Join characters or words, with markers around the subject's and the object's `spans`, and collapse whitespace."""
    marked_pieces = [piece.replace("\n", " ") for piece in pieces]
    # A temporary newline follows each marker, so that `_LITERAL_MARKER_PATTERN` does not match it.
    for (start, end), marker in zip(spans, ENTITY_MARKERS, strict=True):
        marked_pieces[start] = f" {marker}\n{marked_pieces[start]}"
        marked_pieces[end - 1] += f" {marker}\n"
    text = re.sub(r"[^\S\n]", " ", separator.join(marked_pieces))  # All other whitespace becomes spaces.
    text = _LITERAL_MARKER_PATTERN.sub(rf"\1{_NO_BREAK_SPACE}", text)
    return re.sub(r"[ \n]+", " ", text).strip()


class RelationClassification(Classification):
    """Predicts the relation between the subject and the object of a sentence. A target is a class name."""

    capabilities = KIND_SCHEMAS["relation"].capabilities

    def __init__(self, task: BaseTaskConfig, metadata: JsonDict) -> None:
        super().__init__(task, metadata)
        negative_labels = {(task.negative or "no_relation").casefold()}
        # The negative class maps to the empty set, so predicting it correctly is not a true positive.
        micro_f1 = create_set_f1_metric(lambda label: {label.casefold()} - negative_labels)
        other_metrics = {name: metric for name, metric in self.metrics.items() if name != "micro_f1"}
        self.metrics = {"micro_f1": micro_f1} | other_metrics  # The first metric is primary.
        self.subject_columns = task.subject or ("subject",)
        self.object_columns = task.object or ("object",)

    @property
    @override
    def input_columns(self) -> list[Column]:
        return [self.task.text[0], *self.subject_columns, *self.object_columns]

    def _parse_entity_span(self, values: Sequence[Any], sentence: Sentence, column: Column) -> Span:
        """Return an entity's span from two offsets, an object that has them, or the entity's text."""
        entity = list(values) if len(values) == 2 else parse_nested_value(values[0])
        expected_text = None
        if isinstance(entity, dict):
            expected_text = _find_field(entity, "word|text|name")
            offsets = [_find_field(entity, "(start|begin).*"), _find_field(entity, "end.*")]
            entity = expected_text if None in offsets else offsets
        if isinstance(entity, str):
            return _find_unique_span(entity, sentence, column)
        if not _is_offset_pair(entity):
            raise InvalidRowError(
                f"`{column}` must be a start and an end, an object that has them, or the entity's text."
            )

        start, annotated_end = map(int, entity)
        if expected_text:  # The text determines whether the end is inclusive.
            candidate_ends = [annotated_end, annotated_end + 1]
        elif self.task.inclusive_end:
            candidate_ends = [annotated_end + 1]
        else:
            candidate_ends = [annotated_end]
        for end in candidate_ends:
            matches_text = not expected_text or _get_span_text(sentence, start, end) == expected_text
            if start < end <= len(sentence) and matches_text:
                return start, end
        raise InvalidRowError(
            f"`{column}` is not at {start} to {annotated_end} in the text. Correct it, or see `task.inclusive_end`."
        )

    @override
    def parse_texts(self, values: Sequence[Any]) -> tuple[str, ...]:
        sentence_cell, *entity_values = values
        try:
            return (self._insert_markers(parse_nested_value(sentence_cell), entity_values),)
        except InvalidRowError:
            if not isinstance(sentence_cell, str):
                raise
            # The offsets may refer to the text with LF line endings and no leading spaces, so retry with that.
            normalized_cell = re.sub(r"\r\n?", "\n", sentence_cell).lstrip(" ")
            with suppress(InvalidRowError):
                return (self._insert_markers(parse_nested_value(normalized_cell), entity_values),)
            raise

    def _insert_markers(self, sentence: Any, entity_values: Sequence[Any]) -> str:
        """Return `sentence` with markers around both entities. `entity_values` are the subject's, then the object's."""
        text_column = self.input_columns[0]
        if isinstance(sentence, list):
            pieces = [parse_text_cell(word, text_column) for word in sentence]
            separator = " "
        else:
            parse_text_cell(sentence, text_column)  # Only validates: offsets refer to the unstripped text.
            pieces = list(sentence)
            separator = ""

        subject_count = len(self.subject_columns)
        subject_span = self._parse_entity_span(entity_values[:subject_count], sentence, self.subject_columns[0])
        object_span = self._parse_entity_span(entity_values[subject_count:], sentence, self.object_columns[0])
        return _join_with_markers(pieces, separator, (subject_span, object_span))

    @override
    def get_split_key(self, texts: Sequence[str]) -> Sequence[str]:
        """Return the sentence without markers, so that all of its entity pairs are in the same split."""
        return [re.sub(rf"[\s{ENTITY_MARKERS}]", "", texts[0])]

    @override
    def infer_metadata(
        self, examples: Iterable[Example], teacher_head: HeadConfig | None, head_is_fixed: bool
    ) -> JsonDict:
        metadata = super().infer_metadata(examples, teacher_head, head_is_fixed)
        casefolded_labels = {label.casefold() for label in metadata["labels"]}
        if self.task.negative and self.task.negative.casefold() not in casefolded_labels:
            raise InvalidRowError(f"no row has the label {self.task.negative!r}. Correct `task.negative`.")
        return metadata

    @override
    def encode(self, tokenizer: TextTokenizer, texts: TextBatch) -> EncodedExamples:
        """Encode `texts`, and tag the subject's tokens with 0 and the object's with 1, for a span-pooling teacher."""
        unescaped_texts = [(_ESCAPED_MARKER_PATTERN.sub(r"\1 ", text), *other_texts) for text, *other_texts in texts]
        encoded = tokenizer.encode_truncated(unescaped_texts, return_offsets=True)
        tags = np.full(len(encoded.offsets), IGNORE_INDEX, np.int32)
        tags_by_row = encoded.rows.split_by_sequence(tags)  # Views of `tags`.
        offsets_by_row = encoded.rows.split_by_sequence(encoded.offsets)
        for (text, *_), row_tags, offsets in zip(texts, tags_by_row, offsets_by_row, strict=True):
            for entity_index, marker in enumerate(ENTITY_MARKERS):
                match = re.search(rf"(?<!\S){marker} (.+?)\s{marker}(?= |$)", text)
                if match:
                    start, end = match.span(1)
                    overlaps_entity = (offsets[:, 1] > start) & (offsets[:, 0] < end)
                    row_tags[overlaps_entity] = entity_index
        return replace(encoded, rows=replace(encoded.rows, tags=tags))


KIND = RelationClassification
