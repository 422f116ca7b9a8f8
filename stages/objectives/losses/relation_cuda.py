"""The relation loss as two Triton kernels, which keep every relation map in registers.

Let X be one of the student's relation heads, and D the student's probabilities minus the teacher's. The gradient for X
is proportional to (D + Dᵀ) X. X Xᵀ is symmetric, so once each token's log-normalizer (its log-sum-exp) is known, one
tile of scores gives both D and Dᵀ. A block of tokens can then compute its complete gradient without atomic adds.

Inputs are [tokens, MAP_COUNT, head size]. Per-token values are stored by row, then map, then token. Each Triton
program handles one block of queries in one map of one row. Logarithms and exponentials are in base 2.
"""

# Triton's convention is upper case for `tl.constexpr` parameters.
# ruff: noqa: N803

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stages.models.batch import Batch
from stages.objectives.losses.relation_tiling import get_tile_width, select_block_size

LN_2 = 0.6931471805599453


@triton.jit
def _load_tile(  # type: ignore[no-untyped-def]
    input_ptr,
    row_start,
    positions,
    length,
    map_index,
    MAP_COUNT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
):
    """Load [positions, TILE_WIDTH] of one relation head, with zeros beyond the row's length and the head size."""
    channels = tl.arange(0, TILE_WIDTH)[None, :]
    offsets = ((row_start + positions[:, None]) * MAP_COUNT + map_index) * HEAD_SIZE + channels
    return tl.load(input_ptr + offsets, (positions[:, None] < length) & (channels < HEAD_SIZE), 0.0)


@triton.jit
def _compute_log_normalizers(  # type: ignore[no-untyped-def]
    input_ptr,
    output_ptr,
    cu_seqlens_ptr,
    lengths_ptr,
    scale,
    MAP_COUNT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    """Store each query's log-sum-exp over its row, by the online softmax algorithm."""
    row = tl.program_id(0) // MAP_COUNT
    map_index = tl.program_id(0) % MAP_COUNT
    first_query = tl.program_id(1) * BLOCK_SIZE
    row_start = tl.load(cu_seqlens_ptr + row).to(tl.int64)
    length = tl.load(lengths_ptr + row).to(tl.int32)
    if first_query < length:
        queries = first_query + tl.arange(0, BLOCK_SIZE)
        query_tile = _load_tile(input_ptr, row_start, queries, length, map_index, MAP_COUNT, HEAD_SIZE, TILE_WIDTH)
        running_max = tl.full([BLOCK_SIZE], -float("inf"), tl.float32)
        running_sum = tl.zeros([BLOCK_SIZE], tl.float32)
        for first_key in range(0, length, BLOCK_SIZE):
            keys = first_key + tl.arange(0, BLOCK_SIZE)
            key_tile = _load_tile(input_ptr, row_start, keys, length, map_index, MAP_COUNT, HEAD_SIZE, TILE_WIDTH)
            scores = tl.dot(query_tile, tl.trans(key_tile)) * scale
            scores = tl.where(keys[None, :] < length, scores, -float("inf"))
            new_max = tl.maximum(running_max, tl.max(scores, 1))
            running_sum = running_sum * tl.exp2(running_max - new_max) + tl.sum(tl.exp2(scores - new_max[:, None]), 1)
            running_max = new_max
        tl.store(
            output_ptr + row_start * MAP_COUNT + map_index * length + queries,
            running_max + tl.log2(running_sum),
            queries < length,
        )


@triton.jit
def _compute_loss_and_gradient(  # type: ignore[no-untyped-def]
    teacher_ptr,
    teacher_normalizers_ptr,
    student_ptr,
    student_normalizers_ptr,
    losses_ptr,
    gradient_ptr,
    cu_seqlens_ptr,
    lengths_ptr,
    teacher_scale,
    student_scale,
    MAP_COUNT: tl.constexpr,
    TEACHER_HEAD_SIZE: tl.constexpr,
    TEACHER_TILE_WIDTH: tl.constexpr,
    STUDENT_HEAD_SIZE: tl.constexpr,
    STUDENT_TILE_WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    """Store each query's KL divergence in bits, and the student's gradient."""
    row = tl.program_id(0) // MAP_COUNT
    map_index = tl.program_id(0) % MAP_COUNT
    first_query = tl.program_id(1) * BLOCK_SIZE
    row_start = tl.load(cu_seqlens_ptr + row).to(tl.int64)
    length = tl.load(lengths_ptr + row).to(tl.int32)
    if first_query < length:
        queries = first_query + tl.arange(0, BLOCK_SIZE)
        map_offset = row_start * MAP_COUNT + map_index * length
        teacher_queries = _load_tile(
            teacher_ptr, row_start, queries, length, map_index, MAP_COUNT, TEACHER_HEAD_SIZE, TEACHER_TILE_WIDTH
        )
        student_queries = _load_tile(
            student_ptr, row_start, queries, length, map_index, MAP_COUNT, STUDENT_HEAD_SIZE, STUDENT_TILE_WIDTH
        )
        teacher_normalizers = tl.load(teacher_normalizers_ptr + map_offset + queries, queries < length, 0.0)[:, None]
        student_normalizers = tl.load(student_normalizers_ptr + map_offset + queries, queries < length, 0.0)[:, None]
        loss = tl.zeros([BLOCK_SIZE], tl.float32)
        gradient = tl.zeros([BLOCK_SIZE, STUDENT_TILE_WIDTH], tl.float32)
        for first_key in range(0, length, BLOCK_SIZE):
            keys = first_key + tl.arange(0, BLOCK_SIZE)
            key_mask = keys < length
            student_keys = _load_tile(
                student_ptr, row_start, keys, length, map_index, MAP_COUNT, STUDENT_HEAD_SIZE, STUDENT_TILE_WIDTH
            )
            teacher_keys = _load_tile(
                teacher_ptr, row_start, keys, length, map_index, MAP_COUNT, TEACHER_HEAD_SIZE, TEACHER_TILE_WIDTH
            )
            teacher_scores = tl.dot(teacher_queries, tl.trans(teacher_keys)) * teacher_scale
            student_scores = tl.dot(student_queries, tl.trans(student_keys)) * student_scale
            teacher_probabilities = tl.exp2(teacher_scores - teacher_normalizers)
            log_ratios = teacher_scores - teacher_normalizers - student_scores + student_normalizers
            loss += tl.sum(tl.where(key_mask[None, :], teacher_probabilities * log_ratios, 0.0), 1)

            # Accumulate D + Dᵀ. Dᵀ uses the same scores as D, with the keys' normalizers instead of the queries'.
            difference = tl.exp2(student_scores - student_normalizers) - teacher_probabilities
            student_key_normalizers = tl.load(student_normalizers_ptr + map_offset + keys, key_mask, 0.0)[None, :]
            difference += tl.exp2(student_scores - student_key_normalizers)
            teacher_key_normalizers = tl.load(teacher_normalizers_ptr + map_offset + keys, key_mask, 0.0)[None, :]
            difference -= tl.exp2(teacher_scores - teacher_key_normalizers)
            gradient = tl.dot(difference.to(student_keys.dtype), student_keys, gradient)
        tl.store(losses_ptr + map_offset + queries, loss, queries < length)
        channels = tl.arange(0, STUDENT_TILE_WIDTH)[None, :]
        offsets = ((row_start + queries[:, None]) * MAP_COUNT + map_index) * STUDENT_HEAD_SIZE + channels
        gradient *= student_scale * 0.6931471805599453  # LN_2. A kernel cannot read a plain global.
        store_mask = (queries[:, None] < length) & (channels < STUDENT_HEAD_SIZE)
        tl.store(gradient_ptr + offsets, gradient.to(student_queries.dtype), store_mask)


class _KernelInputs(NamedTuple):
    """What the gradient kernel needs for one model, besides its queries, keys and values.

    Attributes:
        log_normalizers: [tokens * map_count], each query's base-2 log-sum-exp.
        scale: `1 / sqrt(head_size)`, divided by ln 2 so that `exp2` of a scaled score is its natural exponential.
        head_size: The number of channels in one relation head.
        tile_width: `head_size`, padded by `get_tile_width`.
    """

    log_normalizers: Tensor
    scale: float
    head_size: int
    tile_width: int


@cache
def get_shared_memory_bytes(device_index: int) -> int:
    """Return the device's shared memory limit per thread block, as Triton reads it."""
    return triton.runtime.driver.active.utils.get_device_properties(device_index)["max_shared_mem"]


def run_relation_kernels(
    teacher: Tensor, students: Sequence[Tensor], batch: Batch, map_count: int
) -> tuple[Tensor, list[Tensor]] | None:
    """Compute the relation loss of a packed or padded batch.

    Args:
        teacher: [positions, map_count x teacher head size], in bf16 or fp16.
        students: Each is [positions, map_count x its head size].
        batch: Provides the row boundaries.
        map_count: The number of relation maps per row.

    Returns:
        The summed loss and its gradient for each student, or None if the heads are too large for shared memory.
    """
    teacher_head_size = teacher.shape[1] // map_count
    student_head_size = max(student.shape[1] for student in students) // map_count
    shared_memory_bytes = get_shared_memory_bytes(teacher.device.index)
    block_size = select_block_size(batch.max_sequence_length, teacher_head_size, student_head_size, shared_memory_bytes)
    if block_size is None:
        return None
    grid = (len(batch) * map_count, triton.cdiv(batch.max_sequence_length, block_size))
    if batch.attention_mask is None:
        lengths = batch.cu_seqlens.diff()
        create_output: Callable[..., Tensor] = torch.empty
    else:
        lengths = batch.attention_mask.sum(1, dtype=torch.int32)
        create_output = torch.zeros  # The kernels write nothing at padding.

    def prepare_inputs(features: Tensor) -> _KernelInputs:
        head_size = features.shape[1] // map_count
        scale = head_size**-0.5 / LN_2
        tile_width = get_tile_width(head_size)
        log_normalizers = features.new_empty(len(features) * map_count, dtype=torch.float32)
        _compute_log_normalizers[grid](
            features, log_normalizers, batch.cu_seqlens, lengths, scale, map_count, head_size, tile_width, block_size
        )
        return _KernelInputs(log_normalizers, scale, head_size, tile_width)

    teacher_inputs = prepare_inputs(teacher)
    # [students, positions * map_count]
    losses = create_output((len(students), len(teacher_inputs.log_normalizers)), device=teacher.device)
    gradients = [create_output(student.shape, dtype=student.dtype, device=student.device) for student in students]
    for student, student_losses, gradient in zip(students, losses, gradients, strict=True):
        student_inputs = prepare_inputs(student)
        _compute_loss_and_gradient[grid](
            teacher,
            teacher_inputs.log_normalizers,
            student,
            student_inputs.log_normalizers,
            student_losses,
            gradient,
            batch.cu_seqlens,
            lengths,
            teacher_inputs.scale,
            student_inputs.scale,
            map_count,
            teacher_inputs.head_size,
            teacher_inputs.tile_width,
            student_inputs.head_size,
            student_inputs.tile_width,
            block_size,
            num_stages=1,  # On an H200, pipelining the loop makes rows of 128 tokens 30% slower.
        )
    return losses.sum() * LN_2, gradients
