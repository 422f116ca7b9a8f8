"""Finds the units of a text, and the token that represents each.

A *unit* is what a data file assigns one tag to: a word, or a character. In the text of a pre-tokenized example, each
word ends with a tab, so that evaluation tags the same units as the file does. A file of character spans gives raw
texts, whose units are found as they are in `predict`.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stages.data.sequences import IGNORE_INDEX, Array
from stages.data.tokenizer import EncodedExamples
from stages.tasks.word_boundaries import (
    is_pretokenizer_boundary,
    skip_combining_marks,
)


class Unit(NamedTuple):
    """The character span of a unit, and the index of its first token, whose tag it takes."""

    start: int
    end: int
    token_index: int


def _is_character_level(units: Sequence[str]) -> bool:
    """Return whether `units` are the characters of a text, rather than one-letter words."""
    if max(map(len, units)) > 1:
        return False
    has_whitespace_unit = not all(unit.strip() for unit in units)
    return has_whitespace_unit or not "".join(units).isascii()


def join_units(units: Sequence[str]) -> tuple[str, list[tuple[int, int]]]:
    """Return the text of `units`, and each unit's character span. In a character-level file, spaces are units too."""
    if _is_character_level(units):
        pieces = [unit or " " for unit in units]
        terminator = ""
    else:
        pieces = [" ".join(unit.split()) for unit in units]
        terminator = "\t"
    spans = []
    start = 0
    for piece in pieces:
        end = start + len(piece)
        spans.append((start, end))
        start = end + len(terminator)
    return terminator.join(pieces) + terminator, spans


def find_pretokenized_units(text: str, offsets: Array) -> list[Unit]:
    """Return the tab-terminated words of `text` that have a token. `offsets` is [tokens, 2]."""
    word_spans = [match.span() for match in re.finditer("[^\t]+", text)]
    word_starts = np.array([start for start, _ in word_spans], int)
    # For each word, the first token that ends after the word's start.
    first_token_indices = np.searchsorted(offsets[:, 1], word_starts, side="right").tolist()
    units = []
    for (start, end), token_index in zip(word_spans, first_token_indices, strict=True):
        if token_index < len(offsets) and offsets[token_index, 0] < end:
            units.append(Unit(start, end, token_index))
    return units


def find_raw_text_units(text: str, offsets: Array, word_ids: Array, is_character_level: bool) -> list[Unit]:
    """Group the tokens of raw text into units, from their `offsets` [tokens, 2] and `word_ids` [tokens]."""
    units: list[Unit] = []
    for token_index, (start, end) in enumerate(offsets.tolist()):
        token_text = text[start:end]
        start += len(token_text) - len(token_text.lstrip())  # A token's span may include leading whitespace.
        if start < end:
            end = skip_combining_marks(text, end)
        if units:
            previous = units[-1]
            is_same_word = not is_character_level and word_ids[token_index] == word_ids[previous.token_index]
            overlaps_previous = start < previous.end
            if overlaps_previous or (is_same_word and not is_pretokenizer_boundary(text, start)):
                units[-1] = Unit(previous.start, max(end, previous.end), previous.token_index)
                continue
        if start < end:
            units.append(Unit(start, end, token_index))
    return units


def iterate_text_tokens(encoded: EncodedExamples) -> Iterator[tuple[Array, Array, Array]]:
    """Yield each example's mask of non-special tokens over its concatenated windows, and their offsets and word IDs."""
    offsets_by_example = encoded.group_by_example(encoded.rows.split_by_sequence(encoded.offsets))
    word_ids_by_example = encoded.group_by_example(encoded.rows.split_by_sequence(encoded.word_ids))
    for window_offsets, window_word_ids in zip(offsets_by_example, word_ids_by_example, strict=True):
        word_ids = np.concatenate(window_word_ids)
        is_text = word_ids != IGNORE_INDEX
        yield is_text, np.concatenate(window_offsets)[is_text], word_ids[is_text]
