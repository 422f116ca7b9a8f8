"""Tokenizes a batch of texts by tokenizing each of its distinct words once.

In natural language most words of a batch are repetitions, and looking one up is much faster than tokenizing it. No
state is kept between batches, so memory does not grow with the input, and several threads can encode at once.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count

import numpy as np
from numpy.typing import DTypeLike
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from stages.data.sequences import Array, expand_spans, flatten_sequences

WORD_SEPARATOR = " "  # Not all whitespace: BERT's normalizer deletes some, such as U+001C, which joins two words.
WORDS_PER_INPUT = 64  # The tokenizer's overhead for each input exceeds its time for one word.
MAX_DISTINCT_FRACTION = 0.6  # If distinct words are more of a batch's characters, encoding its texts is faster.


def has_independent_words(backend: Tokenizer) -> bool:
    """Return whether a text's tokens are always the concatenation of its words' tokens, as they are for BERT."""
    is_bert_tokenizer = (
        isinstance(backend.normalizer, normalizers.BertNormalizer)
        and isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        and isinstance(backend.model, models.WordPiece)
    )
    if not is_bert_tokenizer:
        return False
    for token in backend.get_added_tokens_decoder().values():
        normalized_content = backend.normalizer.normalize_str(token.content)
        can_span_words = token.lstrip or token.rstrip or WORD_SEPARATOR in normalized_content
        if can_span_words:
            return False
    return True


def _encode_words(backend: Tokenizer, words: list[str], dtype: DTypeLike) -> tuple[Array, Array]:
    """Return the concatenated token IDs of `words`, and each word's token count."""
    inputs = []
    for start in range(0, len(words), WORDS_PER_INPUT):
        inputs.append(WORD_SEPARATOR.join(words[start : start + WORDS_PER_INPUT]))
    encodings = backend.encode_batch(inputs, add_special_tokens=False)
    tokens, input_lengths = flatten_sequences([encoding.ids for encoding in encodings], dtype)

    # The character offsets of words and of tokens, in the concatenation of all inputs.
    word_sizes = np.fromiter(map(len, words), np.int64) + len(WORD_SEPARATOR)
    word_offsets = np.cumsum(word_sizes) - word_sizes
    token_offsets = np.fromiter((start for encoding in encodings for start, _ in encoding.offsets), np.int64)
    token_offsets += np.repeat(word_offsets[::WORDS_PER_INPUT], input_lengths)
    word_indices = np.searchsorted(word_offsets, token_offsets, side="right") - 1
    return tokens, np.bincount(word_indices, minlength=len(words))


def encode_distinct_words(backend: Tokenizer, texts: Sequence[str], dtype: DTypeLike) -> tuple[Array, Array] | None:
    """Encode `texts` without special tokens. `backend` must satisfy `has_independent_words`.

    Returns:
        The concatenated token IDs in `dtype` and the length of each text, or None if too few words are repeated.
    """
    joined_text = WORD_SEPARATOR.join(texts)
    words = joined_text.split(WORD_SEPARATOR)
    indices_by_word: dict[str, int] = defaultdict(count().__next__)  # A new word gets the next index.
    word_indices = np.fromiter(map(indices_by_word.__getitem__, words), np.int64, len(words))
    distinct_words = list(indices_by_word)
    distinct_character_count = sum(map(len, distinct_words)) + len(distinct_words)
    if distinct_character_count > MAX_DISTINCT_FRACTION * len(joined_text):
        return None

    distinct_tokens, distinct_lengths = _encode_words(backend, distinct_words, dtype)
    distinct_starts = np.cumsum(distinct_lengths) - distinct_lengths
    word_lengths = distinct_lengths[word_indices]  # [words] token counts.
    token_indices = expand_spans(distinct_starts[word_indices], word_lengths)

    word_counts = np.array([text.count(WORD_SEPARATOR) + 1 for text in texts])
    first_word_indices = np.cumsum(word_counts) - word_counts
    return distinct_tokens[token_indices], np.add.reduceat(word_lengths, first_word_indices)
