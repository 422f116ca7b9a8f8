"""Chooses the data augmentation of a distillation round, from its task's kind and its data."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from stages.config import PromptsConfig
from stages.core.errors import StillhouseError
from stages.data.augmentation import augment_sequences, find_nearest_tokens
from stages.data.decontamination import HeldOutText
from stages.data.loader import Augmenter, BatchLoader
from stages.data.sequences import Array, PackedSequences
from stages.data.span_augmentation import EntitySwapper, fill_with_general_text, swap_second_texts
from stages.distributed.context import DistributedContext
from stages.models.architectures.registry import get_architecture
from stages.models.base import Model
from stages.models.batch import Batch
from stages.training.training_data import TrainingData

ENTITY_SAMPLE_ROWS = 20_000
LABELLED_ENTITY_SAMPLE_TOKENS = 1_000_000
UNLABELLED_ENTITY_SAMPLE_TOKENS = 30_000  # The teacher has to tag these.
TAGGING_BATCH_TOKENS = 2048


def _encode_prompts(data: TrainingData) -> list[Array]:
    """Return the token IDs with which each of an embedder's prompts begins a row."""
    if data.kind is None:
        return []
    role_prompts = data.kind.task.prompts or PromptsConfig()
    texts = [role_prompts.query, role_prompts.document, data.kind.metadata.get("prompt")]
    backend = data.shard_sets[0].tokenizer.backend
    # A trailing space belongs to the next word's token, and the last ID is the end token.
    return [np.array(backend.encode(text.rstrip()).ids[:-1]) for text in texts if text and text.strip()]


def create_token_augmenter(data: TrainingData, teacher: Model, distributed: DistributedContext) -> Augmenter:
    """Bind `augment_sequences` to the nearest neighbors of tokens in the teacher's embeddings. It is a collective."""
    embeddings = get_architecture(teacher.config).get_augmentation_embeddings(teacher)
    if embeddings is None or (data.kind and data.kind.has_dynamic_masking):
        raise StillhouseError("`augment` is for encoders that label their input. Remove it, or see `generations`.")
    tokenizer = data.shard_sets[0].tokenizer
    special_token_ids = tokenizer.special_token_ids
    vocabulary_embeddings = embeddings[: tokenizer.vocab_size]
    # Different hardware would break ties differently, and every rank must build the same batch.
    neighbor_ids = distributed.run_on_rank_zero(
        lambda: find_nearest_tokens(vocabulary_embeddings.to(distributed.device), data.token_ids, special_token_ids),
        "finding similar tokens",
    )
    return partial(
        augment_sequences,
        special_token_ids=special_token_ids,
        neighbor_ids=neighbor_ids,
        use_random_tokens=data.has_open_vocabulary,
        prompts=_encode_prompts(data),
    )


@torch.no_grad()
def _tag_with_teacher(rows: PackedSequences, teacher: Model) -> PackedSequences:
    """Return `rows`, reordered, with the teacher's most likely tag for each token."""
    tagged_batches = []
    for row_indices in rows.batch_by_length(TAGGING_BATCH_TOKENS):
        batch_rows = rows.take(row_indices)
        batch = Batch.from_sequences(batch_rows, teacher.device, torch.float32).to(teacher.device)
        logits = teacher.apply_crf(teacher(batch).logits[teacher.shapes[0]], batch)
        tags = batch.remove_padding(logits).argmax(1)
        tagged_batches.append(replace(batch_rows, tags=tags.cpu().numpy()))
    return PackedSequences.concatenate(tagged_batches)


def _create_entity_swapper(
    data: TrainingData, background_tag: int, teacher: Model, distributed: DistributedContext
) -> EntitySwapper:
    """Find the entities in a sample of the training rows, by their labels or else with the teacher."""
    assert data.task_shards
    if data.has_labels:
        loader = BatchLoader(data.task_shards.get_split("train"), ENTITY_SAMPLE_ROWS, seed=0)
        rows = loader.sample_rows(ENTITY_SAMPLE_ROWS, LABELLED_ENTITY_SAMPLE_TOKENS)
    else:
        loader = data.create_loader(ENTITY_SAMPLE_ROWS, seed=0)
        untagged_rows = loader.sample_rows(ENTITY_SAMPLE_ROWS, UNLABELLED_ENTITY_SAMPLE_TOKENS)
        rows = distributed.run_on_rank_zero(partial(_tag_with_teacher, untagged_rows, teacher), "finding entities")
    tokenizer = data.task_shards.tokenizer
    return EntitySwapper(rows, background_tag, tokenizer.special_token_ids, tokenizer.vocab_size)


def create_transfer_augmenters(data: TrainingData, teacher: Model, distributed: DistributedContext) -> list[Augmenter]:
    """Return the augmenters that take turns to generate a transfer set's synthetic batches. It is a collective."""
    kind = data.kind
    assert kind and data.task_shards
    tokenizer = data.task_shards.tokenizer
    token_augmenter = create_token_augmenter(data, teacher, distributed)
    augmenters = [token_augmenter]
    if kind.background_label_id is not None:
        entity_swapper = _create_entity_swapper(data, kind.background_label_id, teacher, distributed)
        if len(entity_swapper.rows):
            augmenters.append(entity_swapper)
    else:
        augmenters.append(token_augmenter)

    if len(kind.task.text) > 1 and not kind.is_bi_encoder:
        separator_id = int(tokenizer.boundary_token_ids[-1])
        augmenters.append(partial(swap_second_texts, separator_id=separator_id, max_length=tokenizer.max_length))
    if data.general_corpus is not None:
        held_out_rows = data.task_shards.get_held_out_splits().rows
        held_out_text = HeldOutText(held_out_rows, tokenizer.special_token_ids)
        prompts = _encode_prompts(data)
        augmenters.append(
            partial(fill_with_general_text, corpus=data.general_corpus, held_out_text=held_out_text, prompts=prompts)
        )
    return augmenters
