"""Encodes texts of any length as sliding windows, with each token's character offsets and word index."""

from collections.abc import Iterable, Sequence

import numpy as np
from tokenizers import Encoding

from stages.data.sequences import IGNORE_INDEX, Array, PackedSequences, flatten_sequences
from stages.data.tokenizer import EncodedExamples, TextBatch, TextTokenizer, to_backend_input

# The columns of the per-token table that `encode_windows` slices.
_TOKEN_COLUMN = 0
_TOKEN_TYPE_COLUMN = 1
_OFFSET_COLUMNS = slice(2, 4)
_WORD_COLUMN = 4
_TEXT_COLUMN = 5  # 0 in the first text, 1 in the second, and IGNORE_INDEX at special tokens.


def _concatenate_indices(index_lists: Iterable[Sequence[int | None]]) -> Array:
    """Return the concatenation of `index_lists`, with IGNORE_INDEX for None."""
    return np.array([IGNORE_INDEX if index is None else index for indices in index_lists for index in indices], int)


def _build_token_tables(encodings: Sequence[Encoding], texts: TextBatch) -> list[Array]:
    """Return a [tokens, 6] table for each of the `encodings` of `texts`.

    A token's row has its ID, token type, start and end character offsets, word index and text index. The offsets and
    the word index are IGNORE_INDEX outside the example's last text.
    """
    token_ids, lengths = flatten_sequences([encoding.ids for encoding in encodings], int)
    token_type_ids, _ = flatten_sequences([encoding.type_ids for encoding in encodings], int)
    offsets, _ = flatten_sequences([span for encoding in encodings for span in encoding.offsets], int)
    word_ids = _concatenate_indices(encoding.word_ids for encoding in encodings)
    text_indices = _concatenate_indices(encoding.sequence_ids for encoding in encodings)
    table = np.column_stack([token_ids, token_type_ids, offsets.reshape(-1, 2), word_ids, text_indices])

    last_text_indices = np.repeat([len(example_texts) - 1 for example_texts in texts], lengths)
    is_outside_last_text = text_indices != last_text_indices
    table[is_outside_last_text, _OFFSET_COLUMNS] = IGNORE_INDEX
    table[is_outside_last_text, _WORD_COLUMN] = IGNORE_INDEX
    return np.split(table, np.cumsum(lengths)[:-1])


def _split_into_windows(table: Array, text_count: int, max_length: int, overlap: int) -> tuple[list[Array], bool]:
    """Return the rows of `table` for each window, and whether the first text of a pair was truncated.

    Args:
        table: The result of `_build_token_tables` for an example that exceeds `max_length`.
        text_count: 1 for a single text, or 2 for a pair.
        max_length: The maximum length of a window, including special tokens.
        overlap: See `encode_windows`.
    """
    text_indices = table[:, _TEXT_COLUMN]
    in_last_text = text_indices == text_count - 1
    is_kept = np.ones(len(table), bool)
    if text_count == 2:
        first_text_positions = np.flatnonzero(text_indices == 0)
        max_first_text_tokens = max_length // 2 - 2
        is_kept[first_text_positions[max_first_text_tokens:]] = False

    sliding_positions = np.flatnonzero(in_last_text)
    repeated_positions = np.flatnonzero(is_kept & ~in_last_text)
    window_capacity = max(1, max_length - len(repeated_positions))
    stride = window_capacity - min(overlap, window_capacity // 2)
    windows = []
    # The last window is the first that reaches the end of the text. An empty text has one window.
    start_limit = max(1, len(sliding_positions) - window_capacity + stride)
    for start in range(0, start_limit, stride):
        positions = np.concatenate([repeated_positions, sliding_positions[start : start + window_capacity]])
        windows.append(table[np.sort(positions)])
    return windows, not is_kept.all()


def encode_windows(tokenizer: TextTokenizer, texts: TextBatch, overlap: int = 0) -> EncodedExamples:
    """Encode each example as sliding windows that cover its last text.

    Args:
        tokenizer: Its `max_length` is the maximum length of a window.
        texts: Single texts or pairs. The first text of a pair is repeated in every window. If the pair exceeds
            `max_length`, that text is truncated to half of `max_length`.
        overlap: The number of tokens that consecutive windows have in common, up to half of a window.
    """
    encodings = tokenizer.backend.encode_batch([to_backend_input(example_texts) for example_texts in texts])
    windows = []
    example_indices = []
    truncated_indices = []
    for example_index, example_table in enumerate(_build_token_tables(encodings, texts)):
        example_windows = [example_table]
        if len(example_table) > tokenizer.max_length:
            example_windows, is_truncated = _split_into_windows(
                example_table, len(texts[example_index]), tokenizer.max_length, overlap
            )
            if is_truncated:
                truncated_indices.append(example_index)
        windows += example_windows
        example_indices += [example_index] * len(example_windows)

    table = np.concatenate(windows)
    lengths = np.array([len(window) for window in windows])
    token_type_ids = None
    if tokenizer.uses_token_type_ids:
        token_type_ids = table[:, _TOKEN_TYPE_COLUMN].astype(np.uint8)
    return EncodedExamples(
        rows=PackedSequences.from_arrays(table[:, _TOKEN_COLUMN], lengths, token_type_ids=token_type_ids),
        example_indices=np.array(example_indices),
        truncated_indices=np.array(truncated_indices, int),
        offsets=table[:, _OFFSET_COLUMNS],
        word_ids=table[:, _WORD_COLUMN],
    )
