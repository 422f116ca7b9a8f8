"""Batches for passes without gradients: sized to the free GPU memory, and halved if they still do not fit."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch

from stages.core.errors import StillhouseError
from stages.data.sequences import Array, PackedSequences
from stages.distributed.context import DistributedContext
from stages.model_config import ModelConfig
from stages.models.base import Model

MAX_INFERENCE_BATCH_TOKENS = {"cpu": 1024, "cuda": 32768}  # The maximum tokens in an encoder's batch, by device type.
DECODER_TOKEN_LIMIT_MULTIPLIER = 4  # Generation computes only one token of each row per forward pass.
# The fraction of free GPU memory that a batch is sized for. Reordering beams needs more, to copy the key-value cache.
FREE_MEMORY_FRACTION = 0.25
ACTIVATION_MEMORY_MULTIPLIER = 4  # The estimated number of live copies of one layer's activations.
Result = TypeVar("Result")


def compute_token_limit(config: ModelConfig, dtype: torch.dtype, free_bytes: float) -> int:
    """Return the token limit of a GPU batch, from one layer's activations and a decoder's key-value cache."""
    values_per_token = ACTIVATION_MEMORY_MULTIPLIER * (config.hidden_size + config.intermediate_size)
    max_tokens = MAX_INFERENCE_BATCH_TOKENS["cuda"]
    if config.decoder:
        values_per_token += 2 * config.shape.num_decoder_layers * config.get_feature_size("query")
        max_tokens *= DECODER_TOKEN_LIMIT_MULTIPLIER
    bytes_per_token = values_per_token * dtype.itemsize
    memory_token_limit = int(FREE_MEMORY_FRACTION * free_bytes / bytes_per_token)
    return max(1, min(max_tokens, memory_token_limit))


def split_into_batches(
    rows: PackedSequences,
    model: Model,
    distributed: DistributedContext,
    dtype: torch.dtype,
    beams: int = 1,
    generated_tokens: int = 0,
) -> list[Array]:
    """Return each batch's row indices, which are the same in every rank. Every rank must call this.

    Args:
        rows: The sequences to divide into batches of similar length.
        model: The model that will run on them.
        distributed: Gives the free GPU memory.
        dtype: The type of the activations.
        beams: The number of sequences that a decoder keeps for each row.
        generated_tokens: The maximum number of tokens that a decoder adds to each. They use cache memory too.
    """
    free_bytes = distributed.measure_free_gpu_memory()
    if free_bytes is None:
        max_tokens = MAX_INFERENCE_BATCH_TOKENS["cpu"]
        if model.config.decoder:
            max_tokens *= DECODER_TOKEN_LIMIT_MULTIPLIER
        return rows.batch_by_length(max_tokens // beams, model.image_token_count)
    max_tokens = compute_token_limit(model.config, dtype, free_bytes)
    if model.config.decoder:
        rows = replace(rows, lengths=rows.lengths + generated_tokens)
    return rows.batch_by_length(max_tokens // beams, model.image_token_count)


def compute_with_oom_retry(
    compute: Callable[[Array], Result], indices: Array, models: Sequence[Model], distributed: DistributedContext
) -> list[Result]:
    """Call `compute(indices)`. If GPU memory runs out, retry recursively on each half of `indices`.

    Args:
        compute: Runs `models` on the rows at the indices that it is given.
        indices: [rows] indices of one batch.
        models: The models that `compute` runs. Tensor parallelism in any of them prevents a retry.
        distributed: The process group. FSDP also prevents a retry.

    Returns:
        The result of each successful call, in the order of `indices`.
    """
    try:
        return [compute(indices)]
    except torch.OutOfMemoryError as error:
        uses_collectives = bool(distributed.fsdp_modules) or any(model.tensor_parallel_group for model in models)
        # A rank cannot retry a collective, because the other ranks would not repeat it.
        if len(indices) == 1 or uses_collectives:
            raise StillhouseError(
                f"Out of GPU memory in an inference pass with a batch size of {len(indices):,}. "
                "Lower `max_length` or `task.generation.beams`, or use `launch.fsdp` over more GPUs."
            ) from error
    # The retry is outside the `except` block, in which the traceback keeps the failed pass's tensors allocated.
    results = []
    for half in np.array_split(indices, 2):
        results += compute_with_oom_retry(compute, half, models, distributed)
    return results
