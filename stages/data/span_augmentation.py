"""Data augmentation that replaces spans of text: entities, the second text of a pair, or all of a row's content.

Each function is an `Augmenter` once its other arguments are bound, and returns rows without labels.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stages.data.augmentation import find_editable_tokens, remove_labels
from stages.data.decontamination import HeldOutText
from stages.data.sequences import Array, PackedSequences, expand_spans
from stages.data.shards import BlockDataset

ENTITY_SWAP_PROBABILITY = 0.5
RANDOM_ENTITY_TOKEN_PROBABILITY = 0.45
RANDOM_CONTEXT_TOKEN_PROBABILITY = 0.08
LENGTH_NEIGHBOR_RATIO = 4  # A batch is drawn from this many times its row count of rows of similar length.


def _find_runs(mask: Array) -> tuple[Array, Array]:
    """Return the start and the length of each run of true values in a one-dimensional `mask`."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    starts = edges[::2]
    return starts, edges[1::2] - starts


class EntitySwapper:
    """Swaps entities between sentences, and replaces their tokens with tokens from the whole vocabulary.

    It draws only sentences that have an entity, because the others teach a tagger little.

    Args:
        rows: Tagged rows, at least one of which has an entity.
        background_tag: The tag of tokens outside any entity.
        special_token_ids: Tokens that are neither replaced nor inserted.
        vocab_size: The number of tokens to draw from.
    """

    def __init__(self, rows: PackedSequences, background_tag: int, special_token_ids: Array, vocab_size: int) -> None:
        self.background_tag = background_tag
        self.special_token_ids = special_token_ids
        self.content_token_ids = np.setdiff1d(np.arange(vocab_size), special_token_ids)

        is_entity = self._mask_entities(rows)
        self.entities_by_length: dict[int, list[Array]] = defaultdict(list)
        for start, length in zip(*_find_runs(is_entity), strict=True):
            self.entities_by_length[length].append(rows.tokens[start : start + length])
        row_indices = np.flatnonzero(np.add.reduceat(is_entity, rows.start_offsets))
        self.rows = rows.take(row_indices[np.argsort(rows.lengths[row_indices], kind="stable")])

    def _mask_entities(self, rows: PackedSequences) -> Array:
        """Return a [tokens] mask that is true inside entities."""
        has_entity_tag = (rows.tags >= 0) & (rows.tags != self.background_tag)
        return has_entity_tag & ~np.isin(rows.tokens, self.special_token_ids)

    def _sample_rows(self, row_count: int, rng: np.random.Generator) -> PackedSequences:
        """Return `row_count` rows of similar length, so that the batch needs little padding."""
        candidate_count = min(len(self.rows), LENGTH_NEIGHBOR_RATIO * row_count)
        first_candidate = rng.integers(len(self.rows) - candidate_count + 1)
        return self.rows.take(first_candidate + rng.integers(candidate_count, size=row_count))

    def __call__(self, batch: PackedSequences, rng: np.random.Generator) -> PackedSequences:
        """Return as many new rows as `batch` has."""
        rows = self._sample_rows(len(batch), rng)
        tokens = rows.tokens.copy()
        is_entity = self._mask_entities(rows)
        for start, length in zip(*_find_runs(is_entity), strict=True):
            if rng.random() < ENTITY_SWAP_PROBABILITY:
                candidates = self.entities_by_length[length]
                tokens[start : start + length] = candidates[rng.integers(len(candidates))]

        probabilities = np.where(is_entity, RANDOM_ENTITY_TOKEN_PROBABILITY, RANDOM_CONTEXT_TOKEN_PROBABILITY)
        is_replaced = (rng.random(len(tokens)) < probabilities) & ~np.isin(tokens, self.special_token_ids)
        tokens[is_replaced] = rng.choice(self.content_token_ids, is_replaced.sum())
        return remove_labels(replace(rows, tokens=tokens))


def _count_first_text_tokens(rows: PackedSequences, separator_id: int) -> Array:
    """Return [rows], the length of each row up to and including its first separator."""
    is_separator = rows.pad_values(rows.tokens, fill=-1) == separator_id
    is_separator[np.arange(len(rows)), rows.lengths - 1] = True
    return is_separator.argmax(axis=1) + 1


def swap_second_texts(
    rows: PackedSequences, rng: np.random.Generator, separator_id: int, max_length: int
) -> PackedSequences:
    """Pair the first text of each row, such as a question, with the second text of another row.

    A row whose new pair would exceed `max_length` tokens keeps its own second text.
    """
    first_lengths = _count_first_text_tokens(rows, separator_id)
    second_lengths = rows.lengths - first_lengths
    partner_indices = rng.permutation(len(rows))
    is_within_max_length = first_lengths + second_lengths[partner_indices] <= max_length
    partner_indices = np.where(is_within_max_length, partner_indices, np.arange(len(rows)))

    second_starts = rows.start_offsets + first_lengths
    span_starts = np.column_stack([rows.start_offsets, second_starts[partner_indices]])
    span_lengths = np.column_stack([first_lengths, second_lengths[partner_indices]])
    token_indices = expand_spans(span_starts.ravel(), span_lengths.ravel())
    swapped_rows = replace(
        rows,
        tokens=rows.tokens[token_indices],
        token_type_ids=rows.token_type_ids[token_indices],
        lengths=span_lengths.sum(axis=1),
    )
    return remove_labels(swapped_rows)


def fill_with_general_text(
    rows: PackedSequences,
    rng: np.random.Generator,
    corpus: BlockDataset,
    held_out_text: HeldOutText,
    prompts: Sequence[Array] = (),
) -> PackedSequences:
    """Replace the content of each row with consecutive tokens from a random position of `corpus`.

    Lengths, special tokens and `prompts` are preserved, so the two texts of a pair become adjacent passages of one
    document. A row that then overlaps `held_out_text` is dropped.
    """
    special_token_ids = held_out_text.special_token_ids
    block_probabilities = corpus.block_row_counts / len(corpus)
    block = corpus.read_block(rng.choice(len(corpus.blocks), p=block_probabilities))
    corpus_tokens = block.tokens[~np.isin(block.tokens, special_token_ids)]
    tokens = rows.tokens.copy()
    if len(corpus_tokens):
        is_content = find_editable_tokens(rows, special_token_ids, prompts)
        content_lengths = np.add.reduceat(is_content, rows.start_offsets)
        starts = rng.integers(len(corpus_tokens), size=len(rows))
        tokens[is_content] = corpus_tokens.take(expand_spans(starts, content_lengths), mode="wrap")
    return held_out_text.remove_overlapping_rows(remove_labels(replace(rows, tokens=tokens)))
