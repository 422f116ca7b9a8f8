"""Detection of near-duplicates: texts that differ only in case, spacing, punctuation or Unicode form."""

import unicodedata
from collections.abc import Iterable

from stages.data.sequences import compute_text_hash


class _PunctuationTable(dict[int, int | None]):
    """A `str.translate` table that deletes punctuation. It is filled on demand: a full one takes 0.2 s to build."""

    def __missing__(self, code_point: int) -> int | None:
        is_punctuation = unicodedata.category(chr(code_point)).startswith("P")
        self[code_point] = None if is_punctuation else code_point
        return self[code_point]


_PUNCTUATION_TABLE = _PunctuationTable()


def _normalize_text(text: str) -> str:
    normalized = unicodedata.normalize("NFKC", text)
    without_whitespace = "".join(normalized.split())
    without_punctuation = without_whitespace.translate(_PUNCTUATION_TABLE)
    # A text of punctuation alone, such as an emoticon, would otherwise equal every other such text.
    return without_punctuation or without_whitespace


def compute_near_duplicate_fingerprint(texts: Iterable[str]) -> int:
    """Return an unsigned 64-bit hash of an example's texts that is equal for all of its near-duplicates."""
    # `compute_text_hash` folds case.
    return compute_text_hash(map(_normalize_text, texts))
