"""Metrics for generated text. A target is a `GenerationTarget`, or the teacher's output as a string."""

import unicodedata
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import regex

from stages.data.sequences import Array
from stages.tasks.examples import GenerationTarget
from stages.tasks.metrics import Metric
from stages.tasks.word_overlap import compute_ngram_f1, compute_subsequence_f1

# For the `regex` module. A word continues through combining marks, such as Devanagari's vowels, and through
# zero-width joiners. `\w` in `re` matches neither.
WORD_PATTERN = r"[\p{L}\p{N}][\p{L}\p{N}\p{M}\p{Join_Control}]*"
WORD_WITH_UNDERSCORES_PATTERN = rf"(?:{WORD_PATTERN}|_)+"
_WORD = regex.compile(WORD_PATTERN)
_BLEU_MAX_ORDER = 4


def normalize_unicode(text: str) -> str:
    """Return `text` in NFC, so that precomposed and decomposed accents compare equal."""
    return unicodedata.normalize("NFC", text)


def _split_rouge_words(text: str) -> list[str]:
    """Return the lower-case words of `text`. Unlike the original ROUGE, this keeps non-ASCII letters."""
    return _WORD.findall(normalize_unicode(text.lower()))


def get_references(target: GenerationTarget | str) -> tuple[str, ...]:
    """Return the references of a target. A string is a single reference."""
    if isinstance(target, str):
        return (target,)
    return tuple(target["references"])


def _compute_bleu_statistics(predictions: Sequence[str], targets: Sequence[GenerationTarget | str]) -> Array:
    """Return [examples, 10]: matching and total n-grams for each order, then the prediction and reference lengths."""
    from sacrebleu import BLEU

    scorer = BLEU(effective_order=True)
    statistics = []
    for prediction, target in zip(predictions, targets, strict=True):
        result = scorer.sentence_score(prediction, get_references(target))
        statistics.append([*result.counts, *result.totals, result.sys_len, result.ref_len])
    return np.array(statistics)


def _compute_corpus_bleu(statistics: Array) -> float:
    """Return BLEU in [0, 1] from the `statistics` [examples, 10] of `_compute_bleu_statistics`."""
    from sacrebleu import BLEU

    *ngram_counts, prediction_length, reference_length = statistics.sum(0).tolist()
    match_counts = ngram_counts[:_BLEU_MAX_ORDER]
    total_counts = ngram_counts[_BLEU_MAX_ORDER:]
    result = BLEU.compute_bleu(match_counts, total_counts, prediction_length, reference_length, smooth_method="exp")
    return result.score / 100


def _create_rouge_metric(compute_f1: Callable[[Sequence[str], Sequence[str]], float]) -> Metric:
    """Return the ROUGE variant that maximizes `compute_f1` over an example's references."""

    def score_example(prediction: str, target: GenerationTarget | str) -> float:
        predicted_words = _split_rouge_words(prediction)
        return max(compute_f1(predicted_words, _split_rouge_words(reference)) for reference in get_references(target))

    return Metric.from_example_scorer(score_example)


def _split_normalized_words(text: str) -> list[str]:
    return normalize_unicode(text.casefold()).split()


def _is_exact_match(prediction: str, target: GenerationTarget | str) -> bool:
    predicted_words = _split_normalized_words(prediction)
    return any(predicted_words == _split_normalized_words(reference) for reference in get_references(target))


EXACT_MATCH = Metric.from_example_scorer(_is_exact_match)
GENERATION_METRICS = {
    "bleu": Metric(_compute_bleu_statistics, _compute_corpus_bleu),
    "rouge1": _create_rouge_metric(compute_ngram_f1),
    "rouge2": _create_rouge_metric(partial(compute_ngram_f1, order=2)),
    "rougel": _create_rouge_metric(compute_subsequence_f1),
    "exact_match": EXACT_MATCH,
}
