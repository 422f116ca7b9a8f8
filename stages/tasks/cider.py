"""CIDEr-D (Vedantam et al. 2015, arXiv 1411.5726), on lower-cased words without punctuation."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import regex

from stages.data.sequences import Array
from stages.tasks.examples import GenerationTarget
from stages.tasks.metrics import Metric
from stages.tasks.text_metrics import WORD_WITH_UNDERSCORES_PATTERN, get_references, normalize_unicode

NGRAM_ORDERS = (1, 2, 3, 4)
LENGTH_SIGMA = 6.0  # The standard deviation of the Gaussian penalty on a difference in length.
CIDER_SCALE = 10.0
NGram = tuple[str, ...]
_COMPOUND_WORD = regex.compile(rf"{WORD_WITH_UNDERSCORES_PATTERN}(?:['-]{WORD_WITH_UNDERSCORES_PATTERN})*")


def tokenize_caption(text: str) -> list[str]:
    """Return the lower-cased words of `text`, keeping apostrophes and hyphens inside a word."""
    return _COMPOUND_WORD.findall(normalize_unicode(text.lower()))


def _count_ngrams(text: str) -> list[Counter[NGram]]:
    """Return the n-gram counts of `text` for each of `NGRAM_ORDERS`."""
    words = tokenize_caption(text)
    counts_by_order = []
    for order in NGRAM_ORDERS:
        shifted_words = [words[offset:] for offset in range(order)]
        counts_by_order.append(Counter(zip(*shifted_words, strict=False)))
    return counts_by_order


class CiderD:
    """Scores a caption by its TF-IDF n-gram similarity to references.

    Args:
        references_by_image: The references of each image, from which document frequencies are counted.
    """

    def __init__(self, references_by_image: Iterable[Sequence[str]]) -> None:
        self.document_frequencies: Counter[NGram] = Counter()
        self.image_count = 0
        for references in references_by_image:
            self.image_count += 1
            image_ngrams: set[NGram] = set()
            for reference in references:
                image_ngrams.update(*_count_ngrams(reference))
            self.document_frequencies.update(image_ngrams)

    def _compute_tf_idf(self, counts: Counter[NGram]) -> dict[NGram, float]:
        return {
            ngram: count * math.log(self.image_count / max(1, self.document_frequencies[ngram]))
            for ngram, count in counts.items()
        }

    def __call__(self, prediction: str, references: Sequence[str]) -> float:
        """Return the CIDEr-D score of one caption, from 0 to `CIDER_SCALE`."""
        prediction_counts = _count_ngrams(prediction)
        prediction_vectors = [self._compute_tf_idf(counts) for counts in prediction_counts]
        total = 0.0
        for reference in references:
            reference_counts = _count_ngrams(reference)
            # The authors' implementation measures length in bigrams.
            length_difference = prediction_counts[1].total() - reference_counts[1].total()
            length_penalty = math.exp(-(length_difference**2) / (2 * LENGTH_SIGMA**2))
            for prediction_vector, counts in zip(prediction_vectors, reference_counts, strict=True):
                reference_vector = self._compute_tf_idf(counts)
                clipped_dot_product = sum(
                    min(weight, reference_vector[ngram]) * reference_vector[ngram]
                    for ngram, weight in prediction_vector.items()
                    if ngram in reference_vector
                )
                if clipped_dot_product:
                    norm_product = math.hypot(*prediction_vector.values()) * math.hypot(*reference_vector.values())
                    total += length_penalty * clipped_dot_product / norm_product
        return CIDER_SCALE * total / len(NGRAM_ORDERS) / len(references)


def _score_captions(predictions: Sequence[str], targets: Sequence[GenerationTarget | str]) -> Array:
    """Return the scores [examples], with document frequencies from the references in `targets`."""
    references_by_image = [get_references(target) for target in targets]
    scorer = CiderD(references_by_image)
    return np.fromiter(map(scorer, predictions, references_by_image), float)


CIDER_D = Metric(_score_captions)
