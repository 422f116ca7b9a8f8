"""Tokenizing each distinct word once gives the tokens that the `tokenizers` library gives for whole texts."""

from pathlib import Path

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, pre_tokenizers, processors

from stages.data.tokenizer import TextTokenizer
from stages.data.word_tokenizer import WORDS_PER_INPUT, encode_distinct_words, has_independent_words
from tests.helpers import tiny

MAX_LENGTH = 8
# Whitespace, characters that the normalizer deletes, expands or pads, special tokens, and an overlong word.
FRAGMENTS = [*" \t\n\x1c\xa0\u200b\u0301\u0130\u03a3\ud55c\u5317\U0001f989.@", "owl", "Fig", "[MASK]", "[", "a" * 101]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.just(" ")).map("".join)


def create_tokenizer(directory: Path, is_uncased: bool = True) -> TextTokenizer:
    token_to_id = {token: token_id for token_id, token in enumerate(tiny.VOCABULARY)}
    tokenizer = transformers.BertTokenizer(vocab=token_to_id, do_lower_case=is_uncased, model_max_length=MAX_LENGTH)
    tokenizer.save_pretrained(directory)
    return TextTokenizer(directory)


@pytest.fixture(scope="module", params=[True, False], ids=["uncased", "cased"])
def tokenizer(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> TextTokenizer:
    return create_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param)


def assert_equals_library_encoding(tokenizer: TextTokenizer, texts: list[str]) -> None:
    examples = [[text] for text in texts]
    actual = tokenizer.encode_truncated(examples)
    expected = tokenizer.encode_truncated(examples, return_offsets=True)  # The library truncates and adds tokens.
    np.testing.assert_equal(vars(actual.rows), vars(expected.rows))
    np.testing.assert_equal(actual.truncated_indices, expected.truncated_indices)


@settings(max_examples=50, deadline=None)
@given(st.lists(TEXTS, max_size=6))
def test_distinct_words_give_the_tokens_of_whole_texts(tokenizer: TextTokenizer, random_texts: list[str]) -> None:
    long_text = " ".join(f"owl@{index}" for index in range(WORDS_PER_INPUT - 2))
    texts = 3 * [long_text, *random_texts, "a b c d e f", "a b c d e f g"]  # The last exceeds MAX_LENGTH by 1.
    assert has_independent_words(tokenizer.backend)
    tokens, lengths = encode_distinct_words(tokenizer.backend, texts, tokenizer.dtype)
    expected = [encoding.ids for encoding in tokenizer.backend.encode_batch(texts, add_special_tokens=False)]
    assert tokens.tolist() == sum(expected, [])
    assert lengths.tolist() == list(map(len, expected))
    assert_equals_library_encoding(tokenizer, texts)


@pytest.mark.parametrize("texts", [[], [""], ["the old owl"]])
def test_texts_without_repeated_words_are_encoded_whole(tokenizer: TextTokenizer, texts: list[str]) -> None:
    assert encode_distinct_words(tokenizer.backend, texts, tokenizer.dtype) is None
    assert_equals_library_encoding(tokenizer, texts)


@pytest.mark.parametrize("token", ["old owl", "old\towl", AddedToken("<owl>", lstrip=True)])
def test_an_added_token_that_spans_words_is_detected(tmp_path: Path, token: str | AddedToken) -> None:
    tokenizer = create_tokenizer(tmp_path)
    tokenizer.backend.add_tokens([token])
    assert not has_independent_words(tokenizer.backend)
    assert_equals_library_encoding(tokenizer, 5 * ["my old owl\t <owl>"])


def test_another_pretokenizer_is_detected(tmp_path: Path) -> None:
    tokenizer = create_tokenizer(tmp_path)
    tokenizer.backend.pre_tokenizer = pre_tokenizers.Metaspace()
    assert not has_independent_words(tokenizer.backend)


@pytest.mark.parametrize("template", ["[CLS] $A:1 [SEP]", "$A [SEP] [CLS]"])
def test_another_template_is_applied(tmp_path: Path, template: str) -> None:
    tokenizer = create_tokenizer(tmp_path)
    special_tokens = [("[CLS]", 2), ("[SEP]", 3)]
    tokenizer.backend.post_processor = processors.TemplateProcessing(template, special_tokens=special_tokens)
    assert_equals_library_encoding(tokenizer, 5 * ["my old owl"])
