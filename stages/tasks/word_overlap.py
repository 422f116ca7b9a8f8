"""F1 scores from the words that a prediction shares with a reference, for SQuAD's metrics and ROUGE.

torchmetrics has the same scores, and the tests compare them. Importing it would add about 3 seconds to every step.
"""

import re
import string
from collections import Counter
from collections.abc import Sequence

_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
_PUNCTUATION_DELETIONS = str.maketrans("", "", string.punctuation)


def split_squad_words(text: str) -> list[str]:
    """Return the lower-case words of an answer, without ASCII punctuation and English articles."""
    unpunctuated = text.lower().translate(_PUNCTUATION_DELETIONS)
    return _ARTICLE.sub(" ", unpunctuated).split()


def _count_ngrams(words: Sequence[str], order: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(words[start : start + order]) for start in range(len(words) - order + 1))


def compute_ngram_f1(predicted_words: Sequence[str], reference_words: Sequence[str], order: int = 1) -> float:
    """Return the F1 of the n-grams of length `order`, or 0 if either side has none."""
    predicted = _count_ngrams(predicted_words, order)
    reference = _count_ngrams(reference_words, order)
    shared_count = (predicted & reference).total()
    return 2 * shared_count / max(1, predicted.total() + reference.total())


def compute_subsequence_f1(predicted_words: Sequence[str], reference_words: Sequence[str]) -> float:
    """Return the F1 of the longest common subsequence, or 0 if either side is empty."""
    # Entry i is its length for the predicted words so far and the first i reference words.
    lengths = [0] * (len(reference_words) + 1)
    for predicted_word in predicted_words:
        previous_lengths = lengths
        lengths = [0]
        for index, reference_word in enumerate(reference_words):
            if predicted_word == reference_word:
                lengths.append(previous_lengths[index] + 1)
            else:
                lengths.append(max(previous_lengths[index + 1], lengths[index]))
    return 2 * lengths[-1] / max(1, len(predicted_words) + len(reference_words))
