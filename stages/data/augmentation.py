"""Data augmentation: unlabelled examples derived from a batch, for the teacher to label."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from stages.data.sequences import IGNORE_INDEX, Array, PackedSequences

SPLICE_PROBABILITY = 0.5
BATCH_TOKEN_PROBABILITY = 0.05
NEIGHBOR_TOKEN_PROBABILITY = 0.3
RANDOM_TOKEN_PROBABILITY = 0.15
TOKEN_NEIGHBOR_COUNT = 16
SIMILARITY_BATCH_TOKENS = 512  # Rows of the [tokens, vocab_size] similarity matrix that are computed at once.


def find_editable_tokens(rows: PackedSequences, special_token_ids: Array, prompts: Sequence[Array]) -> Array:
    """Return a mask [tokens] that is False at special tokens, and where a row begins with one of `prompts`."""
    is_editable = ~np.isin(rows.tokens, special_token_ids)
    for prompt in prompts:
        row_starts = rows.start_offsets[rows.lengths >= len(prompt)]
        prefix_indices = row_starts[:, None] + np.arange(len(prompt))  # [rows, prompt length]
        has_prompt = (rows.tokens[prefix_indices] == prompt).all(axis=1)
        is_editable[prefix_indices[has_prompt]] = False
    return is_editable


def augment_sequences(
    rows: PackedSequences,
    rng: np.random.Generator,
    special_token_ids: Array,
    neighbor_ids: Array,
    use_random_tokens: bool = False,
    prompts: Sequence[Array] = (),
) -> PackedSequences:
    """Splice spans between sequences, and replace tokens with their neighbors or with other tokens of the batch.

    Lengths and special tokens are preserved, so a length-grouped batch stays grouped and a pair stays a pair.

    Args:
        rows: The batch to augment.
        rng: The source of all random draws.
        special_token_ids: Tokens that are neither replaced nor inserted.
        neighbor_ids: [vocab_size, neighbor_count], from `find_nearest_tokens`.
        use_random_tokens: Also replace some tokens with tokens drawn uniformly from the vocabulary.
        prompts: The token IDs of an embedder's prompts, each with any start token. They are preserved.

    Returns:
        Sequences of the same lengths, without labels, tags or dataset indices.
    """
    attention_mask = rows.build_attention_mask()
    tokens = rows.pad_values(rows.tokens)  # [rows, padded_length], like every mask below.
    is_editable = np.zeros_like(attention_mask)
    is_editable[attention_mask] = find_editable_tokens(rows, special_token_ids, prompts)
    if is_editable.any():
        # Row i copies its span from the same positions of row `partner_indices[i]`.
        partner_indices = rng.permutation(len(rows))
        in_span = _sample_span_mask(rows.lengths, tokens.shape[1], rng)
        batch_tokens = rng.choice(tokens[is_editable], tokens.shape)
        is_spliced = in_span & is_editable & is_editable[partner_indices]
        tokens = np.where(is_spliced, tokens[partner_indices], tokens)
        tokens = _replace_tokens(tokens, batch_tokens, is_editable, BATCH_TOKEN_PROBABILITY, rng)

        neighbor_ranks = rng.integers(neighbor_ids.shape[1], size=tokens.shape)
        neighbor_tokens = neighbor_ids[tokens, neighbor_ranks]
        tokens = _replace_tokens(tokens, neighbor_tokens, is_editable, NEIGHBOR_TOKEN_PROBABILITY, rng)

        if use_random_tokens:
            random_tokens = rng.integers(len(neighbor_ids), size=tokens.shape)
            is_eligible = is_editable & ~np.isin(random_tokens, special_token_ids)
            tokens = _replace_tokens(tokens, random_tokens, is_eligible, RANDOM_TOKEN_PROBABILITY, rng)

    return remove_labels(replace(rows, tokens=tokens[attention_mask].astype(np.int32)))


def remove_labels(rows: PackedSequences) -> PackedSequences:
    """Mark `rows` as synthetic: they have no labels, no tags and no indices in the dataset."""
    ignored = np.full(len(rows), IGNORE_INDEX)
    return replace(
        rows,
        tags=np.full(len(rows.tokens), IGNORE_INDEX, np.int32),
        values=np.full_like(rows.values, IGNORE_INDEX),
        labels=ignored,
        dataset_indices=ignored,
        dataset_token_offsets=ignored,
    )


def _sample_span_mask(lengths: Array, padded_length: int, rng: np.random.Generator) -> Array:
    """Return a [rows, padded_length] mask in which each row has one random span with SPLICE_PROBABILITY."""
    relative_bounds = np.sort(rng.random((len(lengths), 2)), axis=1)  # [rows, 2], in [0, 1).
    bounds = relative_bounds * lengths[:, None]
    span_starts = bounds[:, :1]
    span_ends = bounds[:, 1:]
    has_span = rng.random((len(lengths), 1)) < SPLICE_PROBABILITY
    positions = np.arange(padded_length)
    return (positions >= span_starts) & (positions <= span_ends) & has_span


def _replace_tokens(
    tokens: Array, replacements: Array, is_eligible: Array, probability: float, rng: np.random.Generator
) -> Array:
    """Replace each eligible token with `probability`. All arrays are [rows, padded_length]."""
    is_selected = rng.random(tokens.shape) < probability
    return np.where(is_eligible & is_selected, replacements, tokens)


def find_nearest_tokens(embeddings: torch.Tensor, token_ids: Array, special_token_ids: Array) -> Array:
    """Find the nearest neighbors of tokens by the cosine similarity of their centered embeddings.

    Args:
        embeddings: [vocab_size, hidden_size].
        token_ids: The tokens whose neighbors are needed.
        special_token_ids: Tokens to exclude as neighbors.

    Returns:
        [vocab_size, neighbor_count] token IDs. Rows of tokens outside `token_ids` are zero.
    """
    normalized = F.normalize(embeddings - embeddings.mean(0))
    normalized[special_token_ids] = 0
    neighbor_count = min(TOKEN_NEIGHBOR_COUNT, len(normalized) - len(special_token_ids) - 1)
    neighbor_ids = np.zeros((len(normalized), neighbor_count), np.int32)
    batch_starts = range(SIMILARITY_BATCH_TOKENS, len(token_ids), SIMILARITY_BATCH_TOKENS)
    for batch_ids in np.split(token_ids, batch_starts):
        similarities = normalized[batch_ids] @ normalized.T  # [batch_tokens, vocab_size]
        nearest_ids = similarities.topk(neighbor_count + 1).indices
        neighbor_ids[batch_ids] = nearest_ids[:, 1:].cpu().numpy()  # Column 0 is the token itself.
    return neighbor_ids
