"""Shards an unlabelled corpus, and holds out some of its texts."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from stages.core.errors import StillhouseError
from stages.core.specs import ShardSpec
from stages.data.input_guard import InputGuard
from stages.data.manifest import Manifest
from stages.data.readers.corpus import is_tfrecord, read_corpus, read_tfrecord
from stages.data.shard_writer import iterate_chunks
from stages.data.tokenizer import TextTokenizer
from stages.steps.shard_blocks import (
    CorpusText,
    encode_corpus_block,
)
from stages.steps.shard_splits import ShardingResult, WrittenSplit, write_split

if TYPE_CHECKING:
    from stages.distributed.context import DistributedContext

MAX_CORPUS_BLOCK_TEXTS = 8192
HELD_OUT_INTERVAL = 20  # One corpus text in this many goes to `corpus_dev`.
MAX_HELD_OUT_CHARACTERS = 2**17


def _iterate_corpus_texts(spec: ShardSpec, tokenizer: TextTokenizer, guard: InputGuard) -> Iterator[CorpusText]:
    for source in spec.corpus:
        guard.watch([source])
        if is_tfrecord(source.path):
            first_token_id = tokenizer.boundary_token_ids[0]
            yield from read_tfrecord(source.path, tokenizer.vocab_size, first_token_id, tokenizer.special_token_ids)
        else:
            yield from read_corpus(source.path, spec.text)
    guard.verify()


def _filter_training_texts(texts: Iterator[CorpusText], held_out_texts: list[CorpusText]) -> Iterator[CorpusText]:
    """Move one text in HELD_OUT_INTERVAL to `held_out_texts`, up to MAX_HELD_OUT_CHARACTERS, and yield the rest."""
    held_out_characters = 0
    for index, text in enumerate(texts):
        if held_out_characters < MAX_HELD_OUT_CHARACTERS and index % HELD_OUT_INTERVAL == 1:
            held_out_texts.append(text)
            held_out_characters += len(text)
        else:
            yield text


def shard_corpus(
    spec: ShardSpec, tokenizer: TextTokenizer, directory: Path, distributed: "DistributedContext | None"
) -> ShardingResult:
    """Write the shards of the `corpus` split and of the held-out `corpus_dev` split. Every rank must call this."""
    guard = InputGuard()
    held_out_texts: list[CorpusText] = []  # Filled while `training_texts` is consumed, so it must be written second.
    training_texts = _filter_training_texts(_iterate_corpus_texts(spec, tokenizer, guard), held_out_texts)
    splits: dict[str, WrittenSplit] = {}
    for split_name, texts in (("corpus", training_texts), ("corpus_dev", held_out_texts)):
        splits[split_name] = write_split(
            directory,
            split_name,
            iterate_chunks(texts, MAX_CORPUS_BLOCK_TEXTS, len),
            partial(encode_corpus_block, tokenizer, spec.prompt),
            thread_count=2,
            distributed=distributed,
            verify_inputs=guard.verify,
        )
        if not splits[split_name].entry["shards"]:
            raise StillhouseError(f"The corpus ({spec.corpus[0].path}) has fewer than two lines of text. Add more.")
    manifest = Manifest(
        max_length=tokenizer.max_length,
        frame_size=len(tokenizer.boundary_token_ids),
        splits={split_name: split.entry for split_name, split in splits.items()},
    )
    return ShardingResult(manifest, splits["corpus"].token_ids)
