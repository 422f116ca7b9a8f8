"""Sequence-level distillation (Kim and Rush 2016): a teacher's generations as additional training examples."""

import logging
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import regex
import torch

from stages.config import DistillationConfig
from stages.core.io import write_record
from stages.core.phases import report_phase
from stages.core.specs import DistillSpec
from stages.data.input_synthesis import InputSynthesizer, list_vocabulary_words
from stages.data.loader import BatchLoader
from stages.data.manifest import Manifest
from stages.data.shard_writer import iterate_chunks
from stages.data.shards import ShardSet
from stages.data.tokenizer import TextTokenizer
from stages.distributed.context import DistributedContext
from stages.distributed.parallelize import parallelize_models
from stages.evaluation.inference import compute_row_outputs
from stages.model_config import ModelConfig
from stages.models.base import Model
from stages.steps.shard_blocks import TaskChunk, encode_task_block
from stages.steps.shard_splits import write_split
from stages.steps.shard_task import MAX_BLOCK_ROWS
from stages.tasks import Example
from stages.tasks.evaluation_set import EvaluationSet
from stages.tasks.text_metrics import WORD_WITH_UNDERSCORES_PATTERN
from stages.training.recipes import count_synthetic_inputs
from stages.training.training_data import TrainingData

logger = logging.getLogger(__name__)

GENERATED_DIRECTORY = "cache/generated"
SYNTHETIC_DIRECTORY = "cache/synthetic"
MAX_SYNTHESIS_SOURCE_ROWS = 200_000  # Synthetic inputs are derived from at most this many training rows.

# A task index, and the texts of each of its inputs.
TaskInputs = tuple[int, Iterator[tuple[str, ...]]]


def iterate_training_inputs(data: TrainingData) -> Iterator[TaskInputs]:
    """Yield each task index with its training inputs, and then the corpus's texts as inputs of task 0."""
    assert data.task_shards and data.kind
    for task_index, dataset in data.task_shards.get_split("train").group_by_task().items():
        yield task_index, map(tuple, dataset.iterate_texts())
    if data.corpus_shards:
        for split_name in data.corpus_splits:
            lines = data.corpus_shards.iterate_lines(split_name)
            yield 0, (data.kind.parse_text_line((line,)) for line in lines)


def iterate_synthetic_inputs(data: TrainingData, input_count: int, seed: int) -> Iterator[TaskInputs]:
    """Yield `input_count` inputs of task 0, derived from those of `data.dataset`. Every rank gets the same ones."""
    assert data.task_shards
    source_rows = islice(data.dataset.iterate_texts(), MAX_SYNTHESIS_SOURCE_ROWS)
    distinct_texts = dict.fromkeys(texts[0] for texts in source_rows)
    replacement_words = list_vocabulary_words(data.task_shards.tokenizer)
    word_pattern = regex.compile(WORD_WITH_UNDERSCORES_PATTERN)
    synthesizer = InputSynthesizer(list(distinct_texts), replacement_words, word_pattern)
    rng = np.random.default_rng(seed)
    yield 0, ((synthesizer.sample_text(rng),) for _ in range(input_count))


def _compute_held_out_source_fingerprints(task_shards: ShardSet) -> set[int]:
    """Return the hashes of the encoder inputs of the dev and test rows."""
    fingerprints = set()
    for rows in task_shards.get_held_out_splits():
        sources, _ = rows.split_source_target()
        fingerprints.update(sources.compute_fingerprints().tolist())
    return fingerprints


def _generate_chunks(
    data: TrainingData, task_inputs: Iterable[TaskInputs], generate_targets: Callable[[EvaluationSet], list[Any]]
) -> Iterator[TaskChunk]:
    """Yield one example for each distinct tokenized input that is not also a dev or test input."""
    assert data.task_shards and data.kind
    tokenizer = data.task_shards.tokenizer
    seen_fingerprints = _compute_held_out_source_fingerprints(data.task_shards)
    for task_index, inputs in task_inputs:
        for chunk in iterate_chunks(inputs, MAX_BLOCK_ROWS, count_characters=lambda texts: sum(map(len, texts))):
            fingerprints = data.kind.encode_sources(tokenizer, chunk).compute_fingerprints().tolist()
            distinct_inputs = dict(zip(fingerprints, chunk, strict=True))
            new_inputs = [
                texts for fingerprint, texts in distinct_inputs.items() if fingerprint not in seen_fingerprints
            ]
            seen_fingerprints.update(fingerprints)
            if not new_inputs:
                continue
            predictions = generate_targets(EvaluationSet(data.kind, tokenizer, new_inputs, None))
            examples = []
            for texts, prediction in zip(new_inputs, predictions, strict=True):
                examples.append(Example(texts, {"references": [prediction], "task": task_index}))
            yield task_index, examples


def _write_generations(data: TrainingData, chunks: Iterator[TaskChunk], output_directory: Path) -> None:
    """Write `chunks` as a train split. The manifest is written last, and marks the cache as complete."""
    assert data.task_shards and data.kind
    output_directory.mkdir(parents=True, exist_ok=True)
    # Blocks are encoded in another thread, and a TextTokenizer is not thread-safe, so that thread gets a new one.
    tokenizer = TextTokenizer(data.task_shards.directory / "tokenizer")
    encode_block = partial(encode_task_block, data.kind, tokenizer, "train")
    split = write_split(output_directory, "train", chunks, encode_block, thread_count=1)
    np.save(output_directory / "token_ids.npy", split.token_ids)
    manifest = Manifest(splits={"train": split.entry})
    write_record(output_directory / "manifest.json", dict(manifest))
    logger.info(f"The teacher generated {split.entry.get('sequences', 0):,} training rows.")


def load_or_generate_shards(
    data: TrainingData,
    task_inputs: Iterable[TaskInputs],
    teacher: Model,
    output_directory: Path,
    distributed: DistributedContext,
    dtype: torch.dtype,
) -> ShardSet:
    """Return shards of the teacher's generations for `task_inputs`. Every rank must call this.

    Args:
        data: The task, whose dev and test inputs are excluded.
        task_inputs: The inputs, which are not read if the shards are cached.
        teacher: The model that generates the targets.
        output_directory: The shards are cached in it, so a resumed step does not generate them again.
        distributed: All ranks take part in generation, and rank 0 writes.
        dtype: The precision of the teacher's forward passes.
    """
    collective_description = "writing the teacher's generations"
    is_cached = distributed.run_on_rank_zero((output_directory / "manifest.json").exists, collective_description)
    if is_cached:
        return ShardSet(output_directory, data.task_shards)

    with report_phase("Generating targets with the teacher", unit="rows") as phase:

        def generate_targets(eval_set: EvaluationSet) -> list[Any]:
            (outputs,) = compute_row_outputs(teacher, eval_set, distributed, dtype)
            phase.advance(len(eval_set))
            return eval_set.decode_predictions(outputs)

        chunks = _generate_chunks(data, task_inputs, generate_targets)
        if distributed.is_rank_zero:
            _write_generations(data, chunks, output_directory)
        else:
            for _ in chunks:  # Generation is collective, so the other ranks must consume the iterator too.
                pass
        distributed.barrier(collective_description)
    return ShardSet(output_directory, data.task_shards)


def needs_generated_targets(spec: DistillSpec, teacher_config: ModelConfig, data: TrainingData) -> bool:
    """Return whether the teacher generates targets. By default a decoder does, given a corpus or no labels."""
    if not teacher_config.decoder:
        return False
    if spec.round.generations is not None:
        return bool(spec.round.generations)
    return bool(spec.corpus) or not data.has_labels


def _generate_targets(
    data: TrainingData,
    inputs: Iterable[TaskInputs],
    teacher: Model,
    output_directory: Path,
    distributed: DistributedContext,
    dtype: torch.dtype,
) -> ShardSet:
    """Return the result of `load_or_generate_shards`, with `teacher` parallelized as in training."""
    generator = teacher
    if distributed.is_model_parallel:
        # Shard a copy, because initialization needs the unsharded teacher. The copy shares `teacher.vision`.
        generator = deepcopy(teacher, memo={id(teacher.vision): teacher.vision})
    generator = generator.to(distributed.staging_device).freeze(dtype)
    with parallelize_models([generator], distributed, dtype):
        return load_or_generate_shards(data, inputs, generator, output_directory, distributed, dtype)


def add_generated_targets(
    data: TrainingData, teacher: Model, directory: Path, distributed: DistributedContext, dtype: torch.dtype
) -> None:
    """Add the teacher's outputs for the training inputs to `data`."""
    inputs = iterate_training_inputs(data)
    shards = _generate_targets(data, inputs, teacher, directory / GENERATED_DIRECTORY, distributed, dtype)
    data.add_shards(shards)
    if distributed.is_rank_zero:
        np.save(directory / "token_ids.npy", shards.token_ids)  # Export must not trim these from the vocabulary.


def create_generated_transfer_loader(
    spec: DistillSpec,
    settings: DistillationConfig,
    data: TrainingData,
    teacher: Model,
    directory: Path,
    distributed: DistributedContext,
) -> BatchLoader:
    """Create the loader of an encoder-decoder's transfer set, whose targets `teacher` generates. It is a collective."""
    input_count = count_synthetic_inputs(settings, data.rows_per_epoch)
    inputs = iterate_synthetic_inputs(data, input_count, spec.seed)
    dtype = distributed.resolve_dtype(settings.precision)
    shards = _generate_targets(data, inputs, teacher, directory / SYNTHETIC_DIRECTORY, distributed, dtype)
    synthetic_dataset = shards.get_split("train")
    if not len(synthetic_dataset):
        return data.create_loader(settings.batch_size, spec.seed)
    data.add_token_ids(shards.token_ids)
    assert settings.augment
    return data.create_generated_transfer_loader(settings.batch_size, spec.seed, synthetic_dataset, settings.augment)
