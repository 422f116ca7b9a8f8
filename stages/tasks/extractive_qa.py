"""Extractive question answering. A long context is encoded as overlapping windows."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from typing_extensions import override

from stages.config import KIND_SCHEMAS
from stages.config.base import ensure_sequence
from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.data.readers.records import parse_nested_value
from stages.data.sequences import IGNORE_INDEX, Array, PackedSequences
from stages.data.tokenizer import EncodedExamples, TextBatch, TextTokenizer
from stages.data.windows import encode_windows
from stages.model_config import HeadConfig
from stages.tasks.errors import InvalidRowError
from stages.tasks.examples import AnswerTarget, Example, parse_text_cell
from stages.tasks.kind import Kind
from stages.tasks.metrics import create_squad_metric
from stages.tasks.output_scores import round_score, softmax

if TYPE_CHECKING:
    from torch import Tensor

    from stages.models.batch import Batch

DEFAULT_MAX_ANSWER_TOKENS = 30


class _AnswerSpan(NamedTuple):
    """A candidate answer. Candidates compare as tuples, so `max` selects the highest `logit`.

    Attributes:
        logit: The sum of the start logit and the end logit.
        start: The character offset in the context.
        end: The exclusive end offset.
        probability: The product of the start and end probabilities within the window.
    """

    logit: float
    start: int
    end: int
    probability: float


def _parse_answers(value: Any) -> list[JsonDict]:
    """Return answers in SQuAD's format, from that format, Hugging Face's object of lists, or plain text."""
    answers = parse_nested_value(value)
    if isinstance(answers, dict) and isinstance(answers.get("text"), list):
        texts = answers["text"]
        starts = chain(ensure_sequence(answers.get("answer_start") or []), repeat(""))
        return [{"text": text, "answer_start": start} for text, start in zip(texts, starts, strict=False)]
    if not isinstance(answers, list):
        answers = [answers]
    return [answer if isinstance(answer, dict) else {"text": answer} for answer in answers]


def _locate_answer(answer: str, context: str, annotated_start: str) -> int:
    """Return the character offset of `answer` in `context`.

    If `annotated_start` is a number, only whitespace may lie between it and the answer. Otherwise the first
    whole-word match is preferred to the first substring match.
    """
    if annotated_start.isdecimal():
        search_start = int(annotated_start)
        start = context.find(answer, search_start)
        if start >= 0 and not context[search_start:start].strip():
            return start
        location = f"at character {annotated_start} of"
    else:
        whole_word_match = re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", context)
        if whole_word_match:
            return whole_word_match.start()
        if answer in context:
            return context.index(answer)
        location = "in"
    raise InvalidRowError(f"the answer {answer!r} is not {location} its context. Correct it or delete the row.")


def _find_answer_tokens(target: AnswerTarget, offsets: Array) -> tuple[int, int]:
    """Return the answer's first and last token in a window with character `offsets` [tokens, 2].

    It is (0, 0), which means "no answer", if the window does not contain the whole answer.
    """
    context_offsets = offsets[offsets[:, 0] != IGNORE_INDEX]
    if not target["texts"] or not len(context_offsets):
        return 0, 0
    start = target["start"]
    end = start + len(target["texts"][0])
    token_indices = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < end))
    if len(token_indices) and context_offsets[0, 0] <= start and end <= context_offsets[-1, 1]:
        return token_indices[0], token_indices[-1]
    return 0, 0


class ExtractiveQA(Kind):
    """Predicts the span of a context that answers a question. A target is an `AnswerTarget`."""

    capabilities = KIND_SCHEMAS["extractive_qa"].capabilities
    metrics = {"token_f1": create_squad_metric("f1"), "exact_match": create_squad_metric("exact_match")}
    agreement = metrics["token_f1"]
    prediction_field = "answer"
    pipeline_tag = "question-answering"

    @override
    def parse_texts(self, values: Sequence[Any]) -> tuple[str, ...]:
        if len(values) != 2:
            raise StillhouseError("`task.text` must name two columns: the question, then its context.")
        question, _ = super().parse_texts(values)
        return question, values[1]  # The context is not stripped, because answer offsets refer to it.

    @override
    def target(self, values: Sequence[Any], inputs: Sequence[Any]) -> AnswerTarget:
        answers = _parse_answers(values[0])
        if not answers:
            return {"texts": [], "start": IGNORE_INDEX}
        column = self.task.label_columns[0]
        texts = [parse_text_cell(answer.get("text", ""), column) for answer in answers]
        annotated_start = str(answers[0].get("answer_start", "")).removesuffix(".0")  # pandas writes 17 as 17.0.
        return {"texts": texts, "start": _locate_answer(texts[0], inputs[1], annotated_start)}

    @override
    def infer_metadata(
        self, examples: Iterable[Example], teacher_head: HeadConfig | None, head_is_fixed: bool
    ) -> JsonDict:
        """Return `labels`, and `abstains`, which is whether the model may predict that there is no answer."""
        has_unanswerable_question = any(not example.target["texts"] for example in examples)
        return {"labels": ["start", "end"], "abstains": has_unanswerable_question}

    @override
    def get_split_key(self, texts: Sequence[str]) -> Sequence[str]:
        """Return the context, so that all of its questions are in the same split."""
        return texts[1:]

    @override
    def head(self, teacher_head: HeadConfig | None) -> HeadConfig:
        return HeadConfig("span", ("start", "end"))

    @override
    def encode(self, tokenizer: TextTokenizer, texts: TextBatch) -> EncodedExamples:
        stride = self.task.stride
        if stride is None:
            stride = tokenizer.max_length // 4
        return encode_windows(tokenizer, texts, stride)

    @override
    def mark(self, encoded: EncodedExamples, examples: Sequence[Example]) -> dict[str, Array]:
        """Return `values` [rows, 2]: the first and last token of the answer in each window."""
        positions = np.zeros((len(encoded.rows), 2), np.int32)
        window_offsets = encoded.rows.split_by_sequence(encoded.offsets)
        for row_index, (example_index, offsets) in enumerate(zip(encoded.example_indices, window_offsets, strict=True)):
            positions[row_index] = _find_answer_tokens(examples[example_index].target, offsets)
        return {"values": positions}

    @override
    def count_items(self, rows: PackedSequences) -> tuple[int, int]:
        labelled_row_count = int((rows.labels != IGNORE_INDEX).sum())
        return 2 * len(rows), 2 * labelled_row_count  # A row has two items: the answer's start and its end.

    @override
    def flatten_logits(self, outputs: "Tensor", batch: "Batch") -> "tuple[Tensor, Tensor | None]":
        """Return logits [2 * rows, positions]: a row's start and its end are each a classification over positions."""
        return batch.to_padded_scores(outputs).transpose(1, 2).flatten(0, 1), None

    @override
    def targets(self, batch: "Batch") -> "tuple[Tensor, Tensor]":
        """Return token positions [2 * rows], each row's start and then its end, and a mask of the labelled ones."""
        positions = batch.values
        if not positions.shape[1]:  # No row of the batch is labelled.
            positions = positions.new_zeros(len(batch), 2)
        is_labelled = (batch.labels != IGNORE_INDEX).repeat_interleave(2)
        return positions.long().flatten().clamp(min=0), is_labelled

    def _find_best_span(self, logits: Array, offsets: Array) -> _AnswerSpan:
        """Return the best span of one window, from its `logits` and character `offsets`, both [tokens, 2]."""
        max_length = min(self.task.max_answer_length or DEFAULT_MAX_ANSWER_TOKENS, len(logits))
        is_context = offsets[:, :1] != IGNORE_INDEX
        start_logits, end_logits = np.where(is_context, logits, -np.inf).T
        padded_end_logits = np.pad(end_logits, (0, max_length - 1), constant_values=-np.inf)
        # [tokens, max_length]: entry (i, j) is the span from token i to token i + j.
        end_logit_windows = np.lib.stride_tricks.sliding_window_view(padded_end_logits, max_length)
        span_logits = start_logits[:, None] + end_logit_windows
        first_token, token_distance = np.unravel_index(span_logits.argmax(), span_logits.shape)
        last_token = first_token + token_distance
        probabilities = softmax(logits.T)  # [2, tokens]: start and end.
        return _AnswerSpan(
            logit=span_logits[first_token, token_distance],
            start=max(0, offsets[first_token, 0]),
            end=max(0, offsets[last_token, 1]),
            probability=probabilities[0, first_token] * probabilities[1, last_token],
        )

    def _decode_answer(self, context: str, window_logits: Sequence[Array], window_offsets: Sequence[Array]) -> JsonDict:
        """Return the best answer over an example's windows, each with logits and character offsets [tokens, 2]."""
        span = max(map(self._find_best_span, window_logits, window_offsets))
        if self.task.may_abstain or self.metadata.get("abstains"):
            # The span at token 0 means "no answer".
            no_answer_logit = min(logits[0].sum() for logits in window_logits)
            if no_answer_logit > span.logit:
                return {"answer": "", "start": None, "end": None, "score": round_score(1 - span.probability)}
        end = int(span.end)
        answer = context[span.start : end].lstrip()
        start = end - len(answer)  # After any leading whitespace of the span.
        return {"answer": answer, "start": start, "end": end, "score": round_score(span.probability)}

    @override
    def answers(
        self, outputs: Sequence[Array], encoded: EncodedExamples, texts: TextBatch, tokenizer: TextTokenizer
    ) -> list[JsonDict]:
        logits_by_example = encoded.group_by_example(outputs)
        offsets_by_example = encoded.group_by_example(encoded.rows.split_by_sequence(encoded.offsets))
        return [
            self._decode_answer(context, logits, offsets)
            for (_, context), logits, offsets in zip(texts, logits_by_example, offsets_by_example, strict=True)
        ]

    @override
    def format_prediction(self, value: AnswerTarget | str, texts: Sequence[str]) -> str:
        if not isinstance(value, str):
            value = value["texts"][0] if value["texts"] else ""
        return value or "(none)"


KIND = ExtractiveQA
