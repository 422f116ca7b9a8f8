"""Masked language modelling (Devlin et al. 2019). Training batches are masked dynamically, and dev and test once."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from typing_extensions import override

from stages.config import KIND_SCHEMAS
from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.data.sequences import IGNORE_INDEX, Array, PackedSequences, compute_text_hash
from stages.data.tokenizer import EncodedExamples, TextBatch, TextTokenizer
from stages.data.windows import encode_windows
from stages.model_config import HeadConfig
from stages.tasks.examples import Example
from stages.tasks.kind import Kind
from stages.tasks.metrics import Metric
from stages.tasks.output_scores import round_score, softmax

if TYPE_CHECKING:
    from torch import Tensor

    from stages.models.batch import Batch

DEFAULT_MASK_RATE = 0.15
# A selected token is replaced by the mask token or by a random token, and is otherwise unchanged.
MLM_MASK_TOKEN_PROBABILITY = 0.8
MLM_RANDOM_TOKEN_PROBABILITY = 0.1
_BYTE_LEVEL_SPACE = "\u0120"  # Byte-level BPE's encoding of a space, which starts a word.
_PLACEHOLDER_TAG = 0  # Marks a masked position whose original ID is unknown. The head skips IGNORE_INDEX tags.


def _get_mask_token(tokenizer: TextTokenizer) -> tuple[str, int]:
    """Return the mask token and its ID."""
    token = tokenizer.get_special_token("mask")
    if token is not None:
        token_id = tokenizer.backend.token_to_id(token)
        if token_id is not None:
            return token, token_id
    raise StillhouseError("The teacher's tokenizer has no mask token. For `mlm`, give an encoder such as BERT.")


@cache
def _find_continuation_tokens(tokenizer: TextTokenizer) -> Array:
    """Return a mask [vocab_size] that is True for the tokens that continue a word."""
    tokens = [tokenizer.backend.id_to_token(token_id) or "" for token_id in range(tokenizer.vocab_size)]
    prefix = getattr(tokenizer.backend.model, "continuing_subword_prefix", None)
    if prefix:  # WordPiece marks a continuation, usually with `##`.
        return np.array([token.startswith(prefix) for token in tokens])
    # Byte-level BPE and SentencePiece mark the start of a word instead. SentencePiece's marker is not alphanumeric.
    return np.array([token[:1].isalnum() and token[0] != _BYTE_LEVEL_SPACE for token in tokens])


def _find_maskable_positions(word_ids: Sequence[int | None], offsets: Sequence[tuple[int, int]]) -> list[int]:
    """Return the positions of the tokens that end a word and do not share a character with the previous token."""
    padded_word_ids = [*word_ids, None]
    positions = []
    for position, (start, _) in enumerate(offsets):
        ends_word = padded_word_ids[position] != padded_word_ids[position + 1]
        overlaps_previous = position > 0 and offsets[position - 1][1] > start
        if ends_word and not overlaps_previous:
            positions.append(position)
    return positions


def _mask_example(example: Example, tokenizer: TextTokenizer, mask_token: str) -> Example:
    """Mask tokens in an example's text, seeded by the text. The new target is the list of masked tokens."""
    text = example.texts[0].replace(mask_token, " ")
    encoding = tokenizer.backend.encode(text, add_special_tokens=False)
    tokens = encoding.tokens
    offsets = encoding.offsets
    candidates = _find_maskable_positions(encoding.word_ids, offsets)
    mask_count = min(len(candidates), max(1, round(DEFAULT_MASK_RATE * len(tokens))))
    rng = np.random.default_rng(compute_text_hash([text]))
    masked_positions = sorted(rng.choice(candidates, mask_count, replace=False).astype(int))
    for position in reversed(masked_positions):  # Right to left, so that the remaining offsets stay valid.
        start, end = offsets[position]
        leading_space = " " if text[start:end].startswith(" ") else ""
        text = text[:start] + leading_space + mask_token + text[end:]
    return Example((text,), [tokens[position] for position in masked_positions], example.line_number)


def _count_correct_tokens(predictions: Sequence[Sequence[str]], targets: Sequence[Sequence[str]]) -> Array:
    """Return [examples, 2]: the number of correct tokens and of masked tokens."""
    counts = []
    for prediction, target in zip(predictions, targets, strict=True):
        correct_count = sum(predicted == expected for predicted, expected in zip(prediction, target, strict=False))
        counts.append((correct_count, len(target)))
    return np.array(counts)


def _compute_token_accuracy(counts: Array) -> float:
    return counts[:, 0].sum() / max(1, counts[:, 1].sum())


class MaskedLanguageModeling(Kind):
    """Predicts the token at each masked position. A dev or test target is the list of masked tokens."""

    capabilities = KIND_SCHEMAS["mlm"].capabilities
    metrics = {"accuracy": Metric(_count_correct_tokens, _compute_token_accuracy)}
    agreement = metrics["accuracy"]
    prediction_field = "tokens"
    pipeline_tag = "fill-mask"
    default_text_format = "text"

    @override
    def head(self, teacher_head: HeadConfig | None) -> HeadConfig:
        return HeadConfig("vocabulary")

    @override
    def prepare_eval_examples(self, examples: list[Example], tokenizer: TextTokenizer) -> list[Example]:
        """Mask only the last subword of a word, so that the tokenization of the remaining text does not change."""
        mask_token, _ = _get_mask_token(tokenizer)
        return [_mask_example(example, tokenizer, mask_token) for example in examples]

    @override
    def encode(self, tokenizer: TextTokenizer, texts: TextBatch) -> EncodedExamples:
        """Encode `texts` as windows, and tag the masked positions, at which the head is applied."""
        encoded = encode_windows(tokenizer, texts)
        _, mask_token_id = _get_mask_token(tokenizer)
        tags = np.where(encoded.rows.tokens == mask_token_id, _PLACEHOLDER_TAG, IGNORE_INDEX).astype(np.int32)
        return replace(encoded, rows=replace(encoded.rows, tags=tags))

    @override
    def mask_tokens(self, rows: PackedSequences, rng: np.random.Generator, tokenizer: TextTokenizer) -> PackedSequences:
        """Apply BERT's masking. The `tags` of the result are the original IDs of the selected tokens."""
        token_count = len(rows.tokens)
        is_maskable = ~np.isin(rows.tokens, tokenizer.special_token_ids)
        # The tokens of a group share their random draws. A group is a word with `whole_word`, and otherwise a token.
        starts_group = np.ones(token_count, bool)
        if self.task.whole_word:
            is_continuation = _find_continuation_tokens(tokenizer)[rows.tokens[1:]]
            starts_group[1:] = ~(is_continuation & is_maskable[:-1])
        group_indices = np.cumsum(starts_group) - 1

        selection_draws = rng.random(token_count)[group_indices]
        replacement_draws = rng.random(token_count)[group_indices]
        random_token_ids = rng.integers(tokenizer.vocab_size, size=token_count)

        is_selected = is_maskable & (selection_draws < (self.task.mask_rate or DEFAULT_MASK_RATE))
        is_replaced = is_selected & (replacement_draws < MLM_MASK_TOKEN_PROBABILITY + MLM_RANDOM_TOKEN_PROBABILITY)
        _, mask_token_id = _get_mask_token(tokenizer)
        replacements = np.where(replacement_draws < MLM_MASK_TOKEN_PROBABILITY, mask_token_id, random_token_ids)
        no_dataset_indices = np.full(len(rows), IGNORE_INDEX)  # Masked rows match no cached teacher output.
        return replace(
            rows,
            tokens=np.where(is_replaced, replacements, rows.tokens).astype(np.int32),
            tags=np.where(is_selected, rows.tokens, IGNORE_INDEX),
            dataset_indices=no_dataset_indices,
            dataset_token_offsets=no_dataset_indices,
        )

    @override
    def count_items(self, rows: PackedSequences) -> tuple[int, int]:
        """Return the numbers of items and of labelled items. An item is a masked position, and each has a label."""
        masked_count = int((rows.tags != IGNORE_INDEX).sum())
        return masked_count, masked_count

    @override
    def targets(self, batch: "Batch") -> "tuple[Tensor, Tensor]":
        """Return the original token IDs [masked positions], and a mask of the labelled ones."""
        token_ids = batch.tags[batch.tagged_indices]
        return token_ids, token_ids != IGNORE_INDEX

    @override
    def reduce_outputs(self, outputs: Array) -> Array:
        """Reduce logits [masked positions, vocab_size] to [masked positions, 2]: the top ID and its probability."""
        return np.column_stack([outputs.argmax(1), softmax(outputs).max(1)])

    @override
    def answers(
        self, outputs: Sequence[Array], encoded: EncodedExamples, texts: TextBatch, tokenizer: TextTokenizer
    ) -> list[JsonDict]:
        results: list[JsonDict] = []
        for window_outputs in encoded.group_by_example(outputs):
            token_ids, probabilities = np.concatenate(window_outputs).T
            tokens = [tokenizer.backend.id_to_token(int(token_id)) or "" for token_id in token_ids]
            scores = [round_score(probability) for probability in probabilities]
            results.append({"tokens": tokens, "scores": scores})
        return results

    @override
    def format_prediction(self, value: Any, texts: Sequence[str]) -> str:
        return " ".join(value)


KIND = MaskedLanguageModeling
