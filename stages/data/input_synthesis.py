"""Synthetic inputs for a generative teacher: spliced training inputs, with random words in place of some words.

The edits apply to words, not tokens, because the teacher generates from a text, and a token's span may split a word.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import regex

from stages.data.tokenizer import TextTokenizer

WORD_REPLACEMENT_PROBABILITY = 0.2
MIN_REPLACEMENT_LENGTH = 3  # In characters.


def list_vocabulary_words(tokenizer: TextTokenizer) -> list[str]:
    """Return the sorted, lowercase texts of the alphabetic tokens of at least `MIN_REPLACEMENT_LENGTH` characters."""
    token_texts = tokenizer.backend.decode_batch([[token_id] for token_id in range(tokenizer.vocab_size)])
    words = {text.strip().lower() for text in token_texts}
    return sorted(word for word in words if word.isalpha() and len(word) >= MIN_REPLACEMENT_LENGTH)


def splice_texts(first_text: str, second_text: str, word_pattern: regex.Pattern[str], rng: np.random.Generator) -> str:
    """Join the start of `first_text` to the end of `second_text` at a shared word, or else return `first_text`."""
    second_offsets = {match[0]: match.start() for match in word_pattern.finditer(second_text)}
    shared_matches = [match for match in word_pattern.finditer(first_text) if match[0] in second_offsets]
    if not shared_matches:
        return first_text
    match = shared_matches[rng.integers(len(shared_matches))]
    second_offset = second_offsets[match[0]]
    return first_text[: match.start()] + second_text[second_offset:]


class InputSynthesizer:
    """Splices two of `texts`, and replaces words, so that a student learns to copy words that `texts` lack.

    A word is replaced with `WORD_REPLACEMENT_PROBABILITY` times the fraction of `texts` that do not contain it. So a
    word of a template is never replaced if every text contains it.

    Args:
        texts: The distinct training inputs. There must be at least one.
        replacement_words: Lowercase words, from which replacements are drawn uniformly.
        word_pattern: Matches one word, and has no capturing group.
    """

    def __init__(
        self, texts: Sequence[str], replacement_words: Sequence[str], word_pattern: regex.Pattern[str]
    ) -> None:
        self.texts = texts
        self.replacement_words = replacement_words
        self.word_pattern = word_pattern
        self.text_counts_by_word: Counter[str] = Counter()
        for text in texts:
            self.text_counts_by_word.update(set(word_pattern.findall(text)))

    def _sample_replacement(self, word: str, rng: np.random.Generator) -> str:
        """Return `word`, or a random word with the same capitalization."""
        document_frequency = self.text_counts_by_word[word] / len(self.texts)
        probability = WORD_REPLACEMENT_PROBABILITY * (1 - document_frequency)
        if not self.replacement_words or rng.random() >= probability:
            return word
        replacement_index = int(rng.integers(len(self.replacement_words)))
        replacement = self.replacement_words[replacement_index]
        if word[0].isupper():
            return replacement.capitalize()
        return replacement

    def sample_text(self, rng: np.random.Generator) -> str:
        """Return one synthetic input. All occurrences of a word in it have the same replacement."""
        first_index, second_index = rng.integers(len(self.texts), size=2).tolist()
        text = splice_texts(self.texts[first_index], self.texts[second_index], self.word_pattern, rng)
        distinct_words = dict.fromkeys(self.word_pattern.findall(text))
        replacements = {word: self._sample_replacement(word, rng) for word in distinct_words}
        return self.word_pattern.sub(lambda match: replacements[match[0]], text)
