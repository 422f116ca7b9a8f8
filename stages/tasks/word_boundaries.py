"""Word boundaries in raw text. SentencePiece splits on whitespace alone, while tagging data also splits punctuation."""

import re
import string
import unicodedata
from itertools import groupby, pairwise

import numpy as np
import regex

from stages.data.sequences import Array

WORD_PREFIXES = "@#"  # Mentions and hashtags are single words.
# An emoji with its modifiers, or a sequence of them that is displayed as one.
_EMOJI_PATTERN = regex.compile(r"(?=[\p{Extended_Pictographic}\p{Regional_Indicator}])\X")
_EXTENDING_CHARACTERS_PATTERN = regex.compile(r"[\p{M}\u200d]*")  # Combining marks and the zero-width joiner.


def _is_punctuation(character: str) -> bool:
    """Return whether `character` is punctuation by the definition of BERT's tokenizer."""
    return character in string.punctuation or unicodedata.category(character).startswith("P")


def _is_ideograph(character: str) -> bool:
    return unicodedata.name(character, "").startswith("CJK")


def is_pretokenizer_boundary(text: str, index: int) -> bool:
    """Return True if punctuation or a CJK ideograph is on either side of `index`, where BERT's tokenizer splits."""
    neighbours = text[max(0, index - 1) : index + 1]
    return any(_is_punctuation(character) or _is_ideograph(character) for character in neighbours)


def skip_combining_marks(text: str, index: int) -> int:
    """Return the index after any combining marks at `index`. A tokenizer that strips accents gives them no offsets."""
    match = _EXTENDING_CHARACTERS_PATTERN.match(text, index)
    assert match  # The pattern also matches the empty string.
    return int(match.end())


def is_word_edge(text: str, index: int) -> bool:
    """Return whether a word of `text` can start or end at `index`, whatever the tokenizer."""
    if index in (0, len(text)):
        return True
    if skip_combining_marks(text, index) > index:
        return False
    neighbours = text[index - 1 : index + 1]
    return (
        any(map(str.isspace, neighbours))
        or is_pretokenizer_boundary(text, index)
        or bool(_EMOJI_PATTERN.search(neighbours))
    )


def _split_emoji(word: str) -> list[str]:
    """Split `word` before and after each emoji."""
    if word.isascii():
        return [word]
    offsets = {0, len(word)}
    for match in _EMOJI_PATTERN.finditer(word):
        offsets.update(match.span())
    return [word[start:end] for start, end in pairwise(sorted(offsets))]


def _split_outer_punctuation(word: str) -> list[str]:
    """Split `(U.S...)` into `(`, `U.S`, `...` and `)`."""
    start = 0
    end = len(word)
    while start < end and _is_punctuation(word[start]) and word[start] not in WORD_PREFIXES:
        start += 1
    while start < end and _is_punctuation(word[end - 1]):
        end -= 1
    leading = ["".join(run) for _, run in groupby(word[:start])]
    trailing = ["".join(run) for _, run in groupby(word[end:])]
    return [piece for piece in (*leading, word[start:end], *trailing) if piece]


def separate_punctuation(text: str) -> tuple[str, Array]:
    """Insert a space between each word and the punctuation or emoji around it, as in a training file of words.

    Returns:
        The new text, and an array [new length + 1] that maps each of its offsets to an offset in `text`.
    """
    insertion_offsets: list[int] = []
    for word in re.finditer(r"\S+", text):
        if word[0].isascii() and word[0].isalnum():  # Most words, which have no punctuation or emoji to search for.
            continue
        offset = word.start()
        pieces = [piece for part in _split_emoji(word[0]) for piece in _split_outer_punctuation(part)]
        for piece in pieces[:-1]:
            offset += len(piece)
            insertion_offsets.append(offset)
    spans = zip([0, *insertion_offsets], [*insertion_offsets, len(text)], strict=True)
    separated = " ".join(text[start:end] for start, end in spans)
    # Each inserted space maps to the offset of the character that follows it.
    offset_map = np.insert(np.arange(len(text) + 1), insertion_offsets, insertion_offsets)
    return separated, offset_map
