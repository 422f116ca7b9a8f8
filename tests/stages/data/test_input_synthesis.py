"""Splicing and word replacement for an encoder-decoder's synthetic inputs."""

import re

import numpy as np
import regex

from stages.data.input_synthesis import InputSynthesizer, splice_texts
from stages.tasks.text_metrics import WORD_WITH_UNDERSCORES_PATTERN

WORD_PATTERN = regex.compile(WORD_WITH_UNDERSCORES_PATTERN)


def test_texts_are_spliced_at_a_shared_word():
    rng = np.random.default_rng(0)
    assert splice_texts("Rome, near[sea]", "Oslo is near[hills].", WORD_PATTERN, rng) == "Rome, near[hills]."
    assert splice_texts("no shared word", "other text", WORD_PATTERN, rng) == "no shared word"


def test_replacement_preserves_template_words_capitalization_and_repetition():
    texts = ["say: Rome or Rome in red", "say: Oslo or Oslo in blue"]
    synthesizer = InputSynthesizer(texts, ["zebra"], WORD_PATTERN)
    rng = np.random.default_rng(0)
    samples = {synthesizer.sample_text(rng) for _ in range(300)}
    pattern = re.compile(r"say: (Rome|Oslo|Zebra)( or (Rome|Oslo|Zebra))? in (red|blue|zebra)")
    assert all(pattern.fullmatch(text) for text in samples)
    assert {"say: Rome or Rome in blue", "say: Zebra or Zebra in red", "say: Oslo or Oslo in zebra"} <= samples


def test_word_with_combining_marks_is_replaced_as_a_whole():
    synthesizer = InputSynthesizer(["दिल्ली", "मुंबई"], ["शहर"], WORD_PATTERN)
    rng = np.random.default_rng(0)
    assert {synthesizer.sample_text(rng) for _ in range(100)} == {"दिल्ली", "मुंबई", "शहर"}


def test_no_word_is_replaced_without_replacement_words():
    synthesizer = InputSynthesizer(["one", "two"], [], WORD_PATTERN)
    rng = np.random.default_rng(0)
    assert {synthesizer.sample_text(rng) for _ in range(100)} == {"one", "two"}
