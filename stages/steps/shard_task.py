"""Shards a task's splits, with its images or documents."""

from collections.abc import Iterator
from copy import copy
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from stages.core.cpu_quota import count_available_cores
from stages.core.errors import StillhouseError
from stages.core.specs import READER_VERSION, ShardSpec
from stages.data.images import ImageRef, split_image_and_texts
from stages.data.manifest import Manifest, ShardVariant
from stages.data.sequences import Array
from stages.data.shard_writer import iterate_chunks
from stages.data.shards import ShardSet
from stages.data.tokenizer import TextTokenizer
from stages.data.vector_search import attach_index_vectors
from stages.model_config import ModelConfig
from stages.steps.shard_blocks import (
    TaskChunk,
    encode_document_block,
    encode_image_block,
    encode_task_block,
)
from stages.steps.shard_splits import ShardingResult, WrittenSplit, write_split
from stages.tasks import Example, Kind
from stages.tasks.search_splits import AnyTaskSplits, SearchSplits, open_task_splits
from stages.tasks.soft_label_reader import SoftLabelReader
from stages.tasks.splits import TaskSplits
from stages.tasks.unknown_characters import check_target_characters

if TYPE_CHECKING:
    from stages.distributed.context import DistributedContext

MAX_BLOCK_ROWS = 1024
MAX_BLOCK_IMAGES = 64
# The splits that can raise `max_length`. Test is excluded, because the keys of training steps do not depend on it.
MAX_LENGTH_SPLITS = ("train", "dev")


def _iterate_distinct_images(task_splits: AnyTaskSplits) -> Iterator[ImageRef]:
    seen_hashes: set[int] = set()
    for split_name in task_splits.split_names:
        for _, examples in task_splits.iterate_subtask_examples(split_name):
            for example in examples:
                image, _ = split_image_and_texts(example.texts)
                if image is not None and image.content_hash not in seen_hashes:
                    seen_hashes.add(image.content_hash)
                    yield image


def _iterate_held_out_examples(corpus: ShardSet, kind: Kind) -> Iterator[Example]:
    """Yield the texts of the `corpus_dev` split as unlabelled examples."""
    # The corpus's tokens include any default prompt, which the kind prepends again when it encodes the example.
    prompt_tokens, _ = corpus.tokenizer.encode_without_special_tokens([kind.metadata.get("prompt", "")])
    decoded_prompt = corpus.tokenizer.backend.decode(prompt_tokens.tolist(), skip_special_tokens=False).strip()
    for line in corpus.iterate_lines("corpus_dev"):
        text = line.removeprefix(decoded_prompt).lstrip()
        yield Example(kind.parse_text_line((text,)))


def _open_task_splits(spec: ShardSpec, max_length: int) -> AnyTaskSplits:
    assert spec.task
    teacher_config = ModelConfig.from_directory(spec.tokenizer.path)
    if spec.soft_labels:
        return TaskSplits(spec.task, teacher_config.head, max_length, partial(SoftLabelReader, spec.soft_labels))
    return open_task_splits(spec.task, teacher_config.head, max_length, spec.mined_candidates)


def _count_characters(example: Example) -> int:
    return sum(map(len, example.texts))


def _iterate_task_chunks(spec: ShardSpec, task_splits: AnyTaskSplits, split_name: str) -> Iterator[TaskChunk]:
    """Yield a split's examples one block at a time. No block mixes tasks, so a mixture can sample each separately."""
    kind = task_splits.kind
    subtasks = task_splits.iterate_subtask_examples(split_name)
    if spec.held_out and split_name == "dev":
        if len(kind.task.text) > 1 and not kind.is_bi_encoder:
            raise StillhouseError(
                "A corpus has single texts, and this task reads pairs. Set `task.train` or `task.dev`."
            )
        corpus = ShardSet(spec.held_out.path, chunk_length=spec.max_length_limit or spec.max_length)
        subtasks = iter([(0, _iterate_held_out_examples(corpus, kind))])
    for task_index, examples in subtasks:
        for chunk in iterate_chunks(examples, MAX_BLOCK_ROWS, _count_characters):
            yield task_index, chunk


def measure_max_length(spec: ShardSpec, tokenizer: TextTokenizer) -> int:
    """Double `tokenizer.max_length` until no train or dev row is truncated, or up to `spec.max_length_limit`."""
    assert spec.max_length_limit
    task_splits = _open_task_splits(spec, tokenizer.max_length)
    trial_tokenizer = copy(tokenizer)
    for split_name in MAX_LENGTH_SPLITS:
        for _, examples in _iterate_task_chunks(spec, task_splits, split_name):
            while task_splits.kind.encode_training_examples(trial_tokenizer, examples).truncated_count:
                trial_tokenizer.max_length *= 2
                if trial_tokenizer.max_length >= spec.max_length_limit:
                    return spec.max_length_limit
    return trial_tokenizer.max_length


def _create_shard_variant(spec: ShardSpec, tokenizer: TextTokenizer, task_splits: AnyTaskSplits) -> ShardVariant:
    """Return the settings that affect the shards but not the step's key, and so can differ between attempts."""
    variant = ShardVariant(reader_version=READER_VERSION)
    if tokenizer.max_length != spec.max_length:
        variant["max_length"] = tokenizer.max_length
    moved_count = sum(reader.dev_split.moved_count for reader in task_splits.split_readers if reader.dev_split)
    if moved_count:
        variant["moved_examples"] = moved_count
    return variant


def shard_task(
    spec: ShardSpec, tokenizer: TextTokenizer, directory: Path, distributed: "DistributedContext | None"
) -> ShardingResult:
    """Write the shards of a task's splits, and of its images if it has any. Every rank must call this."""
    task_splits = _open_task_splits(spec, tokenizer.max_length)
    kind = task_splits.kind
    variant = _create_shard_variant(spec, tokenizer, task_splits)
    write_task_split = partial(write_split, directory, distributed=distributed, verify_inputs=task_splits.verify_files)
    splits: dict[str, WrittenSplit] = {}
    if spec.image_size:
        image_variant = variant.copy()
        image_variant.pop("max_length", None)  # Image shards are reused when `max_length` is raised.
        splits["images"] = write_task_split(
            "images",
            iterate_chunks(_iterate_distinct_images(task_splits), MAX_BLOCK_IMAGES, len),
            partial(encode_image_block, spec.image_size),
            thread_count=count_available_cores(),
            variant=image_variant,
        )

    if spec.index:
        assert isinstance(task_splits, SearchSplits)
        document_chunks = attach_index_vectors(task_splits.collection.iterate_documents(), spec.index.path)
        splits["documents"] = write_task_split("documents", document_chunks, encode_document_block, thread_count=1)

    split_names = list(task_splits.split_names)
    if spec.held_out:
        split_names.insert(0, "dev")
    for split_name in split_names:
        chunks = _iterate_task_chunks(spec, task_splits, split_name)
        encode_block = partial(encode_task_block, kind, tokenizer, split_name)
        splits[split_name] = write_task_split(split_name, chunks, encode_block, thread_count=1, variant=variant)
        if not splits[split_name].entry["shards"]:
            raise StillhouseError("The corpus is too small. Add more text.")

    training_token_ids: Array = np.empty(0, np.int64)
    if "train" in splits:
        training_token_ids = splits["train"].token_ids
    if tokenizer.get_unknown_token_id() in training_token_ids:
        for split_reader in task_splits.split_readers:
            check_target_characters(split_reader, tokenizer)
    manifest = Manifest(
        max_length=tokenizer.max_length,
        frame_size=len(tokenizer.boundary_token_ids),
        kind=kind.task.kind,
        labels=kind.labels,
        text=list(kind.task.text),
        task=kind.serialized_config,
        dev_is_held_out_text=bool(spec.held_out),
        reader_version=READER_VERSION,
        splits={split_name: split.entry for split_name, split in splits.items()},
    )
    notices = task_splits.list_notices(tokenizer)
    if notices:
        manifest["notices"] = notices
    return ShardingResult(manifest, training_token_ids)
