"""Visual question answering."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import regex
from typing_extensions import override

from stages.core.io import JsonDict
from stages.data.images import ImageRef
from stages.data.readers.records import parse_nested_value
from stages.data.tokenizer import EncodedExamples, TextBatch, TextTokenizer
from stages.model_config import HeadConfig
from stages.tasks.errors import InvalidRowError
from stages.tasks.examples import Example, VqaTarget, parse_text_cell
from stages.tasks.metrics import Metric
from stages.tasks.text_metrics import WORD_WITH_UNDERSCORES_PATTERN, normalize_unicode
from stages.tasks.vision_language import VisionLanguageTask

FULL_SCORE_ANNOTATOR_COUNT = 3  # An answer scores 1 if this many annotators gave it.
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_WORD_TO_DIGITS = {word: str(value) for value, word in enumerate(_NUMBER_WORDS)}
_WORD_TO_DIGITS["none"] = "0"  # As in the VQA authors' evaluation script.
_ARTICLES = ("a", "an", "the")
_DECIMAL_OR_WORD = regex.compile(rf"\d+\.\d+|{WORD_WITH_UNDERSCORES_PATTERN}")
_SCORE_SEPARATOR = "|!+"


def normalize_vqa_answer(answer: str) -> str:
    """Return `answer` without case, punctuation and articles, and with number words up to ten as digits."""
    text = normalize_unicode(answer.casefold())
    text = re.sub(r"'|(?<=\d),(?=\d)", "", text)  # Remove apostrophes and thousands separators.
    words = _DECIMAL_OR_WORD.findall(text)
    if not words:
        return answer
    content_words = [word for word in words if word not in _ARTICLES]
    return " ".join(_WORD_TO_DIGITS.get(word, word) for word in content_words or words)


def compute_soft_scores(answers: Sequence[str]) -> dict[str, float]:
    """Return the soft accuracy of each normalized answer, from one answer per annotator.

    It is min(1, matches / 3), averaged over the leave-one-out subsets of annotators (Antol et al. 2015). With three
    annotators or fewer, every answer scores 1.
    """
    answer_counts = Counter(map(normalize_vqa_answer, answers))
    annotator_count = len(answers)
    if annotator_count <= FULL_SCORE_ANNOTATOR_COUNT:
        return dict.fromkeys(answer_counts, 1.0)
    scores = {}
    for answer, count in answer_counts.items():
        score_omitting_match = min(1, (count - 1) / FULL_SCORE_ANNOTATOR_COUNT)
        score_omitting_other = min(1, count / FULL_SCORE_ANNOTATOR_COUNT)
        total = count * score_omitting_match + (annotator_count - count) * score_omitting_other
        scores[answer] = total / annotator_count
    return scores


def _score_answer(prediction: str, target: VqaTarget | str) -> float:
    """Return the soft accuracy of `prediction`. A string `target` is the teacher's output, and scores 0 or 1."""
    answer = normalize_vqa_answer(prediction)
    if isinstance(target, str):
        return float(answer == normalize_vqa_answer(target))
    # The keys of `scores` were normalized when the shard was written. Shards of version 0.4.0 have "none" for "0",
    # and keys without combining marks. The reference is the best answer, stored verbatim.
    scores = target["scores"]
    if answer == normalize_vqa_answer(target["references"][0]):
        return max(scores.values())
    return max((score for key, score in scores.items() if normalize_vqa_answer(key) == answer), default=0.0)


def _parse_scored_answers(value: str) -> VqaTarget:
    """Parse One For All's format, `0.6|!+red&&0.3|!+pink`, or raise `ValueError`."""
    scores = {}
    for entry in value.split("&&"):
        score, answer = entry.split(_SCORE_SEPARATOR)
        scores[answer.strip()] = float(score)
    best_answer = max(scores, key=scores.__getitem__)
    # In ascending order, so that the highest score is kept if two answers have the same normalized form.
    sorted_answers = sorted(scores, key=scores.__getitem__)
    normalized_scores = {normalize_vqa_answer(answer): scores[answer] for answer in sorted_answers}
    return {"references": [best_answer], "scores": normalized_scores}


class VisualQuestionAnswering(VisionLanguageTask):
    """Generates the answer to a question about an image. A target is a `VqaTarget`."""

    agreement = Metric.from_example_scorer(_score_answer)
    task_metrics = {"accuracy": agreement}
    default_max_answer_tokens = 16

    @override
    def build_instruction(self, texts: Sequence[str]) -> tuple[str, ...]:
        return (" ".join(texts),)

    @override
    def parse_image_target(self, value: Any, image: ImageRef) -> VqaTarget:
        """Parse one answer, a list of answers or of VQAv2 objects, or One For All's scored answers."""
        if isinstance(value, str) and _SCORE_SEPARATOR in value:
            with suppress(ValueError):
                return _parse_scored_answers(value)
        annotations = parse_nested_value(value)
        if not isinstance(annotations, list):
            annotations = [value]
        else:
            annotations = [item.get("answer") if isinstance(item, dict) else item for item in annotations]
        answers = [parse_text_cell(annotation, self.label_columns[0]) for annotation in annotations]
        if not answers:
            raise InvalidRowError("there is no answer. Write one or delete the row.")
        scores = compute_soft_scores(answers)
        best_answer = max(answers, key=lambda answer: scores[normalize_vqa_answer(answer)])
        return {"references": [best_answer], "scores": scores}

    @override
    def infer_metadata(
        self, examples: Iterable[Example], teacher_head: HeadConfig | None, head_is_fixed: bool
    ) -> JsonDict:
        """Return the training answers as `classes`, if `task.answers` is `train`."""
        if self.task.answers != ("train",):
            return {}
        training_answers = sorted({example.target["references"][0] for example in examples})
        if not training_answers and not head_is_fixed:
            raise InvalidRowError("`answers: train` needs training rows with answers. Give the list itself.")
        return {"classes": training_answers}

    @override
    def encode(self, tokenizer: TextTokenizer, texts: TextBatch) -> EncodedExamples:
        """Encode `texts`, and constrain generation to `task.answers` if that is set."""
        allowed_answers = self.metadata.get("classes", self.task.answers)
        if allowed_answers and not self.allowed_tokens_function:
            self._constrain_generation(tokenizer, allowed_answers)
        return super().encode(tokenizer, texts)

    def _constrain_generation(self, tokenizer: TextTokenizer, allowed_answers: Sequence[str]) -> None:
        """Restrict decoding to a prefix tree of `allowed_answers`, and set `generation.max_length` to its depth."""
        rows = tokenizer.encode_truncated([[answer] for answer in allowed_answers]).rows
        self.generation = self.generation.model_copy(update={"max_length": int(rows.lengths.max())})
        next_ids_by_prefix: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for tokens in rows.split_by_sequence(rows.tokens):
            token_ids = tokens.tolist()
            for position, token_id in enumerate(token_ids):
                next_ids_by_prefix[tuple(token_ids[:position])].add(token_id)
        self.allowed_tokens_function = next_ids_by_prefix.__getitem__


KIND = VisualQuestionAnswering
