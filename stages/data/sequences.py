"""Tokenized sequences in memory, concatenated without padding."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
IGNORE_INDEX = -1


def compute_text_hash(texts: Iterable[str], seed: int = 0) -> int:
    """Return an unsigned 64-bit hash of an example's texts that ignores case and repeated whitespace."""
    normalized = "\0".join(" ".join(text.casefold().split()) for text in texts)
    digest = hashlib.blake2b(f"{seed}\0{normalized}".encode(), digest_size=8).digest()
    return int.from_bytes(digest)


def expand_spans(starts: Array, lengths: Array) -> Array:
    """Return the concatenation of `arange(start, start + length)` over all spans."""
    output_starts = np.cumsum(lengths) - lengths
    return np.repeat(starts - output_starts, lengths) + np.arange(lengths.sum())


def flatten_sequences(sequences: Sequence[Sequence[int]], dtype: DTypeLike) -> tuple[Array, Array]:
    """Return the concatenation of `sequences`, and their lengths."""
    lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
    values = np.fromiter(chain.from_iterable(sequences), dtype, lengths.sum())
    return values, lengths


@dataclass(frozen=True)
class PackedSequences:
    """Variable-length sequences, one per row, with their targets.

    Attributes:
        tokens: [tokens] token IDs of all rows, concatenated.
        token_type_ids: [tokens] segment IDs.
        tags: [tokens] token-level targets, or IGNORE_INDEX.
        lengths: [rows] token counts.
        labels: [rows] class IDs. 0 if the target is in `tags` or `values`, and IGNORE_INDEX for an unlabelled row.
        values: [rows, width] other targets, padded with IGNORE_INDEX.
        dataset_indices: [rows] index of each row in its dataset, or IGNORE_INDEX for an augmented row.
        dataset_token_offsets: [rows] index of each row's first token in its dataset, or IGNORE_INDEX if augmented.
        images: [rows] objects, each an ImageRef or None.
    """

    tokens: Array
    token_type_ids: Array
    tags: Array
    lengths: Array
    labels: Array
    values: Array
    dataset_indices: Array
    dataset_token_offsets: Array
    images: Array

    @classmethod
    def from_arrays(
        cls,
        tokens: Array,
        lengths: Array,
        labels: Array | None = None,
        token_type_ids: Array | None = None,
        first_row: int = 0,
        first_token: int = 0,
        tags: Array | None = None,
        values: Array | None = None,
        images: Iterable[Any] | None = None,
    ) -> "PackedSequences":
        """Create sequences with the canonical dtypes, and defaults for the arrays that are omitted.

        `first_row` and `first_token` are the indices at which these rows start in their dataset.
        """
        token_count = len(tokens)
        row_count = len(lengths)
        lengths = lengths.astype(np.int64)
        if token_type_ids is None:
            token_type_ids = np.zeros(token_count, np.uint8)
        if tags is None:
            tags = np.full(token_count, IGNORE_INDEX, np.int32)
        if labels is None:
            labels = np.full(row_count, IGNORE_INDEX)
        if values is None:
            values = np.empty((row_count, 0))
        image_array = np.full(row_count, None)
        if images is not None:
            image_array = np.fromiter(images, object)
        return cls(
            tokens=tokens.astype(np.int32),
            token_type_ids=token_type_ids,
            tags=tags.astype(np.int32),
            lengths=lengths,
            labels=labels.astype(np.int64),
            values=values.astype(np.float32),
            dataset_indices=first_row + np.arange(row_count),
            dataset_token_offsets=first_token + np.cumsum(lengths) - lengths,
            images=image_array,
        )

    @classmethod
    def concatenate(cls, parts: Sequence["PackedSequences"]) -> "PackedSequences":
        """Concatenate the rows of `parts`, padding `values` to the greatest width."""
        width = max(part.values.shape[1] for part in parts)
        padded_parts = [part._pad_value_columns(width) for part in parts]
        arrays = {}
        for name in cls.__dataclass_fields__:
            arrays[name] = np.concatenate([getattr(part, name) for part in padded_parts])
        return cls(**arrays)

    def _pad_value_columns(self, width: int) -> "PackedSequences":
        padding = width - self.values.shape[1]
        if padding == 0:
            return self
        values = np.pad(self.values, [(0, 0), (0, padding)], constant_values=IGNORE_INDEX)
        return replace(self, values=values)

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def start_offsets(self) -> Array:
        """[rows] index of each row's first token in `tokens`."""
        return np.cumsum(self.lengths) - self.lengths

    def take(self, index: Array | slice) -> "PackedSequences":
        """Return the rows selected by an index array, a boolean mask or a slice."""
        lengths = self.lengths[index]
        token_indices = expand_spans(self.start_offsets[index], lengths)
        return PackedSequences(
            tokens=self.tokens[token_indices],
            token_type_ids=self.token_type_ids[token_indices],
            tags=self.tags[token_indices],
            lengths=lengths,
            labels=self.labels[index],
            values=self.values[index],
            dataset_indices=self.dataset_indices[index],
            dataset_token_offsets=self.dataset_token_offsets[index],
            images=self.images[index],
        )

    def split_source_target(self) -> "tuple[PackedSequences, PackedSequences]":
        """Split encoder-decoder rows into their sources (segment 0) and their possibly empty targets (segment 1)."""
        return self._select_segment(0), self._select_segment(1)

    def _select_segment(self, segment_id: int) -> "PackedSequences":
        in_segment = self.token_type_ids == segment_id
        lengths = self.lengths
        if len(self) > 0:
            lengths = np.add.reduceat(in_segment, self.start_offsets)  # [rows] token counts of the segment.
        return replace(
            self,
            tokens=self.tokens[in_segment],
            token_type_ids=np.zeros_like(self.token_type_ids[in_segment]),
            tags=self.tags[in_segment],
            lengths=lengths,
        )

    def append_targets(self, tokens: Array, lengths: Array) -> "PackedSequences":
        """Append one target to each row as segment 1. This is the inverse of `split_source_target`.

        Args:
            tokens: [target_tokens] token IDs of all targets, concatenated.
            lengths: [rows] token count of each target.
        """
        total_lengths = self.lengths + lengths
        token_count = total_lengths.sum()
        target_starts = np.cumsum(total_lengths) - lengths
        token_type_ids = np.zeros(token_count, np.uint8)
        token_type_ids[expand_spans(target_starts, lengths)] = 1
        merged_tokens = np.empty(token_count, np.int32)
        merged_tokens[token_type_ids == 0] = self.tokens
        merged_tokens[token_type_ids == 1] = tokens
        return replace(
            self,
            tokens=merged_tokens,
            token_type_ids=token_type_ids,
            tags=np.full(token_count, IGNORE_INDEX, np.int32),
            lengths=total_lengths,
        )

    def prepend_image_slots(self, slot_counts: Array) -> "PackedSequences":
        """Prepend `slot_counts[i]` positions for image embeddings to row i, filled with the row's first token."""
        lengths = self.lengths + slot_counts
        # Extend each row's span to the left, then clamp the added indices to the row's first token.
        token_indices = expand_spans(self.start_offsets - slot_counts, lengths)
        token_indices = np.maximum(token_indices, self.start_offsets.repeat(lengths))
        return replace(
            self,
            tokens=self.tokens[token_indices],
            token_type_ids=self.token_type_ids[token_indices],
            tags=self.tags[token_indices],
            lengths=lengths,
        )

    @cached_property
    def has_image(self) -> Array:
        """[rows] mask of the rows that have an image."""
        return self.images.astype(bool)

    def get_image_hashes(self) -> Array:
        """Return [rows] uint64 content hashes of the images, with 0 for a row without one."""
        hashes = np.zeros(len(self), np.uint64)
        hashes[self.has_image] = [image.content_hash for image in self.images[self.has_image]]
        return hashes

    def split_by_sequence(self, per_token: Array) -> list[Array]:
        """Split a [tokens, ...] array into one [length, ...] array per row."""
        return np.split(per_token, self.start_offsets[1:])

    def build_attention_mask(self) -> Array:
        """Return a [rows, max_length] mask that is false at padding."""
        return np.arange(self.lengths.max(initial=0)) < self.lengths[:, None]

    def pad_values(self, values: Array, fill: int = 0) -> Array:
        """Convert [tokens] integers to an int64 array of shape [rows, max_length], right-padded with `fill`."""
        attention_mask = self.build_attention_mask()
        padded = np.full(attention_mask.shape, fill, np.int64)
        padded[attention_mask] = values
        return padded

    def compute_fingerprints(self) -> Array:
        """Return [rows] uint64 hashes of each row's tokens and image, to detect duplicates across splits."""
        positions = expand_spans(np.zeros_like(self.lengths), self.lengths)
        # Each (token ID, position) pair is packed into 64 bits and mixed by two multiply-xorshift rounds.
        # A row's hash is the sum of its tokens' hashes, modulo 2**64.
        token_hashes = (self.tokens.astype(np.uint64) << np.uint64(20)) + positions.astype(np.uint64)
        for _ in range(2):
            token_hashes *= np.uint64(0x9E3779B97F4A7C15)
            token_hashes ^= token_hashes >> np.uint64(31)
        return np.add.reduceat(token_hashes, self.start_offsets) + self.get_image_hashes()

    def batch_by_length(self, max_tokens: int, image_tokens: int = 0) -> list[Array]:
        """Group rows of similar length into batches, longest first.

        Args:
            max_tokens: The maximum size of a batch including padding. A longer row is a batch by itself.
            image_tokens: The positions that an image adds to its row.

        Returns:
            The row indices of each batch.
        """
        lengths = self.lengths + image_tokens * self.has_image
        order = np.argsort(-lengths, kind="stable")
        batches = []
        start = 0
        while start < len(order):
            batch_size = max(1, max_tokens // int(lengths[order[start]]))
            batches.append(order[start : start + batch_size])
            start += batch_size
        return batches


def count_chunks(lengths: Array, capacity: int) -> Array:
    """Return `ceil(lengths / capacity)` as integers. `lengths` must have a signed dtype."""
    return -(-lengths // capacity)


def chunk_with_special_tokens(
    content: Array, lengths: Array, boundary_token_ids: Sequence[int], capacity: int
) -> tuple[Array, Array]:
    """Split texts into chunks, and add the special tokens to each chunk.

    Args:
        content: [tokens] token IDs of all texts, concatenated, without special tokens.
        lengths: [texts] token counts, all positive.
        boundary_token_ids: The start and the end token, or only the end token, as in T5.
        capacity: The maximum number of content tokens in a chunk.

    Returns:
        The concatenated tokens of all chunks, and the length of each chunk.
    """
    boundary_token_count = len(boundary_token_ids)
    chunk_counts = count_chunks(lengths, capacity)
    chunk_lengths = np.full(chunk_counts.sum(), capacity + boundary_token_count)
    last_chunk_indices = np.cumsum(chunk_counts) - 1
    last_content_lengths = (lengths - 1) % capacity + 1  # [texts], from 1 to `capacity`.
    chunk_lengths[last_chunk_indices] = last_content_lengths + boundary_token_count

    chunk_ends = np.cumsum(chunk_lengths)
    # The first and the last position of each chunk, or only the last if there is no start token.
    boundary_positions = [chunk_ends - chunk_lengths, chunk_ends - 1][-boundary_token_count:]
    tokens = np.empty(chunk_lengths.sum(), content.dtype)
    is_content = np.ones(len(tokens), bool)
    for token_id, positions in zip(boundary_token_ids, boundary_positions, strict=True):
        tokens[positions] = token_id
        is_content[positions] = False
    tokens[is_content] = content
    return tokens, chunk_lengths
