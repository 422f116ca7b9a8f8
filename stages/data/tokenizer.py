"""Text encoding. Only `save_tokenizer` needs transformers; everything else uses the `tokenizers` library."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from stages.core.errors import StillhouseError
from stages.core.timing import loading_timer
from stages.data.sequences import Array, PackedSequences, expand_spans, flatten_sequences
from stages.data.tokenizer_files import make_config_portable, remove_special_tokens
from stages.data.word_tokenizer import encode_distinct_words, has_independent_words
from stages.model_config import ModelConfig

VOCAB_COMPARISON_SIZE = 5000
MIN_ORDINARY_TOKENS = 8  # Without tokenizer files, transformers silently builds a vocabulary of a few tokens.
# Texts are sliced to this length before truncation to `max_length`, because tokenizing more can take gigabytes.
MAX_INPUT_CHARACTERS = 2**19
TextBatch = Sequence[Sequence[str]]  # One text or one pair of texts per example.


@dataclass(frozen=True)
class EncodedExamples:
    """Tokenized examples, each with one or more consecutive rows.

    Attributes:
        rows: The token sequences.
        example_indices: [rows] index of each row's example, in ascending order.
        truncated_indices: The index of each example that lost tokens, in ascending order.
        offsets: [tokens, 2] character spans, if requested. For windows they refer to the example's last text, and are
            IGNORE_INDEX outside it.
        word_ids: [tokens] word indices in the example's last text, or IGNORE_INDEX. Only for windows.
    """

    rows: PackedSequences
    example_indices: Array
    truncated_indices: Array = field(default_factory=lambda: np.empty(0, int))
    offsets: Array = field(default_factory=lambda: np.empty((0, 2), int))
    word_ids: Array = field(default_factory=lambda: np.empty(0, int))

    @property
    def truncated_count(self) -> int:
        """The number of examples that lost tokens."""
        return len(self.truncated_indices)

    def group_by_example(self, per_row: Sequence[Any]) -> list[Sequence[Any]]:
        """Split a sequence with one item per row into one slice per example."""
        ends = np.cumsum(np.bincount(self.example_indices)).tolist()
        return [per_row[start:end] for start, end in pairwise([0, *ends])]


def _remove_surplus_tokens(tokenizer: Any, model_directory: Path, vocab_size: int) -> Any:
    """Return the tokenizer without the optional special tokens that have no embedding, such as BART-CNN's mask."""
    surplus_ids = set(range(vocab_size, len(tokenizer)))
    special_ids = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    required_ids = {tokenizer.pad_token_id, tokenizer.unk_token_id}
    required_ids.update(tokenizer("", "").input_ids)  # The special tokens around a pair of texts.
    required_ids.update(tokenizer("").input_ids)  # The special tokens around a single text.
    removable_ids = special_ids - required_ids
    if not surplus_ids.issubset(removable_ids):
        raise StillhouseError(
            f"The tokenizer in {model_directory} has more tokens than the model. Save the matching tokenizer there."
        )
    surplus_tokens = tokenizer.convert_ids_to_tokens(sorted(surplus_ids))
    with tempfile.TemporaryDirectory() as temporary_directory:
        tokenizer.save_pretrained(temporary_directory)
        remove_special_tokens(Path(temporary_directory), surplus_tokens)
        return type(tokenizer).from_pretrained(temporary_directory)


@loading_timer()
def save_tokenizer(
    model_directory: Path, max_length: int, output_directory: Path, added_tokens: Sequence[str] = ()
) -> None:
    """Validate a model's tokenizer, and save it in the form that TextTokenizer reads.

    Students inherit these files, so `truncation=True` truncates their input as training did.

    Args:
        model_directory: A Hugging Face model directory.
        max_length: Saved as `model_max_length`.
        output_directory: Receives the tokenizer files.
        added_tokens: Tokens to append to the vocabulary.
    """
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(model_directory, trust_remote_code=False)
        tokenizer.backend_tokenizer.no_padding()
        tokenizer.backend_tokenizer.no_truncation()
    except Exception as error:
        raise StillhouseError(
            f"The tokenizer in {model_directory} does not load ({error}). Save it there again."
        ) from error
    if len(tokenizer) < len(tokenizer.all_special_ids) + MIN_ORDINARY_TOKENS:
        raise StillhouseError(f"{model_directory} has no vocabulary. Save the model's tokenizer in that directory.")

    config = ModelConfig.from_directory(model_directory)
    if len(tokenizer) > config.vocab_size:
        tokenizer = _remove_surplus_tokens(tokenizer, model_directory, config.vocab_size)
    if config.type_vocab_size < 2:
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
    expected_boundary_tokens = 1 if config.family == "t5" else 2
    if len(tokenizer.backend_tokenizer.encode("").ids) != expected_boundary_tokens:
        raise StillhouseError(f"The tokenizer in {model_directory} must put one special token at each end of a text.")

    tokenizer.add_tokens(list(added_tokens))
    tokenizer.model_max_length = max_length
    tokenizer.padding_side = "right"
    tokenizer.truncation_side = "right"
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names  # `save_pretrained` writes these kwargs.
    tokenizer.save_pretrained(output_directory)
    make_config_portable(output_directory)


def to_backend_input(example_texts: Sequence[str]) -> Any:
    """Return a single text as a string and a pair as a tuple, as `encode_batch` expects."""
    if len(example_texts) == 1:
        return example_texts[0]
    return tuple(example_texts)


class TextTokenizer:
    """A saved tokenizer that truncates texts as training did. It is not thread-safe: encoding toggles truncation.

    Attributes:
        config: The content of tokenizer_config.json.
        max_length: The maximum length of a row, including special tokens.
        uses_token_type_ids: Whether the model takes segment IDs.
        backend: The `tokenizers.Tokenizer`, with padding and truncation disabled.
        boundary_token_ids: The special tokens around a single text.
        vocab_size: The number of tokens, including added ones.
        dtype: The dtype in which shards store token IDs.
    """

    def __init__(self, directory: Path) -> None:
        tokenizer_path = directory / "tokenizer.json"
        config_path = directory / "tokenizer_config.json"
        if not tokenizer_path.exists() or not config_path.exists():
            raise StillhouseError(
                f"{directory} has no tokenizer.json and tokenizer_config.json. Copy the whole export directory."
            )
        self.config = json.loads(config_path.read_bytes())
        self.max_length = int(self.config.get("model_max_length", 2**31))
        self.uses_token_type_ids = accepts_token_type_ids(directory)
        if (directory / "config.json").exists():
            self.max_length = min(self.max_length, ModelConfig.from_directory(directory).max_position_embeddings)
        self.backend = Tokenizer.from_file(str(tokenizer_path))
        self.backend.no_padding()
        self.backend.no_truncation()
        self.boundary_token_ids: list[int] = self.backend.encode("").ids
        self.vocab_size: int = self.backend.get_vocab_size()
        self.dtype = np.uint16 if self.vocab_size <= 2**16 else np.uint32

    def get_special_token(self, role: str) -> str | None:
        """Return the token for a `role` such as "mask" or "unk", or None if the tokenizer has none."""
        token = self.config.get(f"{role}_token")
        if isinstance(token, dict):
            return token["content"]
        return token

    @cached_property
    def special_token_ids(self) -> Array:
        """The sorted IDs of the special tokens, except the unknown token, which represents text."""
        unknown_token = self.get_special_token("unk")
        token_ids = set(self.boundary_token_ids)
        for token_id, token in self.backend.get_added_tokens_decoder().items():
            if token.special and token.content != unknown_token:
                token_ids.add(token_id)
        return np.array(sorted(token_ids))

    @cached_property
    def _has_independent_words(self) -> bool:
        return has_independent_words(self.backend)

    @cached_property
    def _has_standard_template(self) -> bool:
        """Whether a single text gets one special token at each end, and only the token type 0."""
        encoding = self.backend.encode("a")
        special_positions = np.flatnonzero(encoding.special_tokens_mask).tolist()
        return special_positions == [0, len(encoding) - 1] and not any(encoding.type_ids)

    def save_with_truncation(self, directory: Path) -> None:
        """Overwrite tokenizer.json with truncation enabled, for callers that use `tokenizers` directly."""
        self.backend.enable_truncation(self.max_length)
        self.backend.save(str(directory / "tokenizer.json"))
        self.backend.no_truncation()
        make_config_portable(directory)  # The files may come from shards that an earlier release wrote.

    def get_unknown_token_id(self) -> int | None:
        """Return the ID that represents characters outside the vocabulary, if there is one."""
        return self.backend.token_to_id(self.get_special_token("unk") or "")

    def find_unknown_characters(self, texts: Sequence[str]) -> list[list[str]]:
        """Return, for each text, the characters that are encoded as the unknown token."""
        unknown_id = self.get_unknown_token_id()
        unknown_token = self.get_special_token("unk")
        texts = [text[:MAX_INPUT_CHARACTERS] for text in texts]
        encodings = self.backend.encode_batch(texts, add_special_tokens=False)
        characters_by_text = []
        for text, encoding in zip(texts, encodings, strict=True):
            characters: list[str] = []
            for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
                if token_id != unknown_id:
                    continue
                substring = text[start:end].strip()
                if substring != unknown_token:
                    characters.extend(substring)
            characters_by_text.append(characters)
        return characters_by_text

    def encode_without_special_tokens(self, texts: Sequence[str | Array]) -> tuple[Array, Array]:
        """Encode texts without special tokens or truncation. An array of token IDs is passed through.

        Returns:
            The concatenated token IDs in `self.dtype`, and the length of each text.
        """
        strings = [text for text in texts if isinstance(text, str)]
        if self._has_independent_words and len(strings) == len(texts):
            tokens_and_lengths = encode_distinct_words(self.backend, strings, self.dtype)
            if tokens_and_lengths is not None:
                return tokens_and_lengths
        encodings = iter(self.backend.encode_batch_fast(strings, add_special_tokens=False))
        sequences = []
        for text in texts:
            if isinstance(text, str):
                sequences.append(next(encodings).ids)
            else:
                sequences.append(text.tolist())
        return flatten_sequences(sequences, self.dtype)

    def encode_truncated(self, texts: TextBatch, return_offsets: bool = False) -> EncodedExamples:
        """Encode each text or pair as one row of at most `max_length` tokens, optionally with character offsets."""
        inputs = []
        for example_texts in texts:
            prefixes = [text[:MAX_INPUT_CHARACTERS] for text in example_texts]
            inputs.append(to_backend_input(prefixes))
        is_single_texts = set(map(len, texts)) == {1}
        if is_single_texts and not return_offsets and self._has_independent_words and self._has_standard_template:
            tokens_and_lengths = encode_distinct_words(self.backend, inputs, self.dtype)
            if tokens_and_lengths is not None:
                return self._build_truncated_rows(*tokens_and_lengths)
        encode_batch = self.backend.encode_batch if return_offsets else self.backend.encode_batch_fast

        # The first pass does not truncate, so that the examples that exceed `max_length` can be counted.
        encodings = encode_batch(inputs)
        truncated_indices = [index for index, encoding in enumerate(encodings) if len(encoding) > self.max_length]
        self.backend.enable_truncation(self.max_length)
        truncated_encodings = encode_batch([inputs[index] for index in truncated_indices])
        self.backend.no_truncation()
        for index, encoding in zip(truncated_indices, truncated_encodings, strict=True):
            encodings[index] = encoding

        offsets = []
        if return_offsets:
            for encoding in encodings:
                offsets.extend(encoding.offsets)
        return EncodedExamples(
            rows=self._pack_encodings(encodings),
            example_indices=np.arange(len(texts)),
            truncated_indices=np.array(truncated_indices, int),
            offsets=np.array(offsets, int).reshape(-1, 2),
        )

    def _build_truncated_rows(self, tokens: Array, lengths: Array) -> EncodedExamples:
        """Truncate texts of `lengths` [texts] with concatenated `tokens`, and add the standard template's tokens."""
        kept_lengths = np.minimum(lengths, self.max_length - len(self.boundary_token_ids))
        kept_tokens = tokens[expand_spans(np.cumsum(lengths) - lengths, kept_lengths)]

        row_lengths = kept_lengths + len(self.boundary_token_ids)
        row_ends = np.cumsum(row_lengths)
        row_starts = row_ends - row_lengths
        row_tokens = np.empty(row_ends[-1], np.int32)
        row_tokens[row_starts] = self.boundary_token_ids[0]
        row_tokens[expand_spans(row_starts + 1, kept_lengths)] = kept_tokens
        row_tokens[row_ends - 1] = self.boundary_token_ids[1]
        return EncodedExamples(
            rows=PackedSequences.from_arrays(row_tokens, row_lengths),
            example_indices=np.arange(len(lengths)),
            truncated_indices=np.flatnonzero(kept_lengths < lengths),
        )

    def encode_row_groups(self, row_groups: Sequence[TextBatch]) -> EncodedExamples:
        """Encode examples that each have several rows, given as the text or the pair of each row."""
        encoded = self.encode_truncated([row_texts for group in row_groups for row_texts in group])
        example_indices = np.repeat(np.arange(len(row_groups)), [len(group) for group in row_groups])
        truncated_indices = np.unique(example_indices[encoded.truncated_indices])
        return EncodedExamples(encoded.rows, example_indices, truncated_indices)

    def _pack_encodings(self, encodings: Sequence[Encoding]) -> PackedSequences:
        tokens, lengths = flatten_sequences([encoding.ids for encoding in encodings], np.int32)
        token_type_ids = None
        if self.uses_token_type_ids:
            token_type_ids, _ = flatten_sequences([encoding.type_ids for encoding in encodings], np.uint8)
        return PackedSequences.from_arrays(tokens, lengths, token_type_ids=token_type_ids)


def accepts_token_type_ids(directory: Path) -> bool:
    """Return whether the tokenizer in `directory` produces segment IDs, and the model, if present, embeds them."""
    tokenizer_config = json.loads((directory / "tokenizer_config.json").read_bytes())
    if "token_type_ids" not in tokenizer_config.get("model_input_names", ["token_type_ids"]):
        return False
    if not (directory / "config.json").exists():
        return True
    return ModelConfig.from_directory(directory).type_vocab_size > 1


def read_vocabulary_prefix(directory: Path) -> tuple[str, ...] | None:
    """Return the first VOCAB_COMPARISON_SIZE tokens, or None if `directory` has no vocabulary file.

    These identify a vocabulary. Later tokens may have been added or may be padding.
    """
    if (directory / "tokenizer.json").exists():
        tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        tokens = [tokenizer.id_to_token(token_id) for token_id in range(VOCAB_COMPARISON_SIZE)]
        return tuple(token for token in tokens if token)
    if (directory / "vocab.txt").exists():
        vocabulary = (directory / "vocab.txt").read_text(encoding="utf-8").split()
        return tuple(vocabulary[:VOCAB_COMPARISON_SIZE])
    return None
