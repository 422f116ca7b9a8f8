"""MiniLM v2's self-attention relation loss (Wang et al. 2021, arXiv 2012.15828), with a hand-written gradient.

A relation map is the [length, length] matrix `softmax(X Xᵀ / sqrt(head_size))` of one row, where X is one relation head
of the queries, the keys or the values. `map_count` is the number of relation maps per row: parts times relation heads.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from stages.models.batch import Batch
from stages.models.layers.triton_guard import TritonGuard

# The number of relation map elements to process at once: what fits in a CPU's cache, or what saturates a GPU.
CHUNK_ELEMENTS = {"cpu": 2**18, "cuda": 2**26}
RELATION_KERNELS = TritonGuard("The relation loss")

LossAndGradients = tuple[Tensor, list[Tensor]]  # The loss summed over maps, and its gradient for each student.


def compute_relation_loss(
    teacher: Tensor, students: Sequence[Tensor], batch: Batch, head_count: int, part_count: int = 3
) -> Tensor:
    """Return KL(teacher || student), averaged over the relation maps and summed over students and tokens.

    Padding neither attends nor is attended to.

    Args:
        teacher: [positions, part_count x teacher width].
        students: Each is [positions, part_count x its width]. The widths may differ.
        batch: Describes the layout of the positions, which may be packed or padded.
        head_count: The number of relation heads in each part.
        part_count: The number of concatenated features: 3 for queries, keys and values.
    """
    return _RelationLoss.apply(teacher, batch, part_count * head_count, *students)


class _RelationLoss(torch.autograd.Function):
    """Computes the gradient in the forward pass, so that no relation map outlives its chunk.

    With s the scale, and D the student's probabilities minus the teacher's, the gradient for X is s (D + Dᵀ) X.
    """

    @staticmethod
    @override
    def forward(ctx: Any, teacher: Tensor, batch: Batch, map_count: int, *students: Tensor) -> Tensor:
        loss, gradients = _compute_relations(teacher, students, batch, map_count)
        ctx.gradients = gradients
        ctx.map_count = map_count
        return loss / map_count

    @staticmethod
    @override
    def backward(ctx: Any, *output_gradients: Tensor) -> Any:
        gradients = ctx.gradients
        ctx.gradients = None
        # The chain rule, in place: `forward` stored the gradients of the loss before its division by `map_count`.
        factor = output_gradients[0] / ctx.map_count
        torch._foreach_mul_(gradients, factor.to(gradients[0].dtype))  # Mixed dtypes select a slower CUDA kernel.
        return None, None, None, *gradients


def _compute_relations(teacher: Tensor, students: Sequence[Tensor], batch: Batch, map_count: int) -> LossAndGradients:
    """Use the Triton kernels where they can run, and otherwise PyTorch operations on padded rows."""

    def run_kernels() -> LossAndGradients | None:
        from stages.objectives.losses.relation_cuda import run_relation_kernels

        return run_relation_kernels(teacher, students, batch, map_count)

    result = RELATION_KERNELS.run_kernels(run_kernels, [teacher, *students])
    if result is not None:
        return result
    if not batch.is_packed:
        return _compute_padded_relations(teacher, students, batch, map_count)
    padded_teacher = batch.to_padded(teacher).flatten(0, 1)
    padded_students = [batch.to_padded(student).flatten(0, 1) for student in students]
    loss, gradients = _compute_padded_relations(padded_teacher, padded_students, batch.to_padded_layout(), map_count)
    padded_shape = (len(batch), batch.max_sequence_length)
    return loss, [batch.to_flat(gradient.unflatten(0, padded_shape)) for gradient in gradients]


def _compute_padded_relations(
    teacher: Tensor, students: Sequence[Tensor], batch: Batch, map_count: int
) -> LossAndGradients:
    """Compute the loss and the gradients with PyTorch operations, in chunks of rows and maps."""
    row_count = len(batch)
    length = batch.max_sequence_length
    max_maps_per_chunk = max(1, CHUNK_ELEMENTS[teacher.device.type] // length**2)
    rows_per_chunk = max(1, max_maps_per_chunk // map_count)
    maps_per_chunk = min(max_maps_per_chunk, map_count)
    attention_bias = batch.get_attention_bias(torch.float32)

    def split_heads(tensor: Tensor) -> Tensor:
        """Return a view of [rows, maps, length, head_size]."""
        return tensor.view(row_count, length, map_count, -1).transpose(1, 2)

    def compute_scores(heads: Tensor, row_slice: slice, map_slice: slice) -> tuple[Tensor, Tensor, float]:
        """Compute the attention scores of a chunk of `heads`.

        Returns:
            The chunk times `sqrt_scale` [rows, maps, length, head_size], its masked scores
            [rows, maps, length, length], and `sqrt_scale`, the square root of the attention scale.
        """
        sqrt_scale = heads.shape[-1] ** -0.25
        scaled_heads = heads[row_slice, map_slice].to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if batch.attention_mask is None:
            scaled_heads.mul_(sqrt_scale)
        else:
            # Zeroed padding attends uniformly to the tokens in both models, so it adds no loss and no gradient.
            scaled_heads.mul_(batch.attention_mask[row_slice, None, :, None] * sqrt_scale)
        scores = scaled_heads @ scaled_heads.mT
        if attention_bias is not None:
            scores.add_(attention_bias[row_slice])
        return scaled_heads, scores, sqrt_scale

    loss = teacher.new_zeros((), dtype=torch.float32)
    gradients = [torch.empty_like(student) for student in students]
    teacher_heads = split_heads(teacher)
    heads_by_student = [split_heads(student) for student in students]
    gradient_views = [split_heads(gradient) for gradient in gradients]

    for first_row in range(0, row_count, rows_per_chunk):
        row_slice = slice(first_row, first_row + rows_per_chunk)
        for first_map in range(0, map_count, maps_per_chunk):
            map_slice = slice(first_map, first_map + maps_per_chunk)
            _, teacher_scores, _ = compute_scores(teacher_heads, row_slice, map_slice)
            teacher_probabilities, teacher_log_normalizers = _compute_softmax(teacher_scores)

            for student_heads, gradient_view in zip(heads_by_student, gradient_views, strict=True):
                scaled_heads, scores, sqrt_scale = compute_scores(student_heads, row_slice, map_slice)
                probabilities, log_normalizers = _compute_softmax(scores)
                # KL = log Z_student - log Z_teacher - sum(p_teacher * (student scores - teacher scores)).
                loss += log_normalizers.sub_(teacher_log_normalizers).sum()
                loss -= torch.dot(teacher_probabilities.flatten(), scores.sub_(teacher_scores).flatten())

                # s (D + Dᵀ) X. `flat_heads` already includes one factor of `sqrt_scale`.
                difference = probabilities.sub_(teacher_probabilities).flatten(0, 1)
                flat_heads = scaled_heads.flatten(0, 1)
                chunk_gradient = torch.bmm(difference, flat_heads)
                chunk_gradient.baddbmm_(difference.mT, flat_heads, beta=sqrt_scale, alpha=sqrt_scale)
                destination = gradient_view[row_slice, map_slice]
                destination.copy_(chunk_gradient.view_as(destination))
    return loss, gradients


def _compute_softmax(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the probabilities and the log-normalizers over the last dimension.

    A log-normalizer is the maximum score minus the log of the maximum probability, which saves a pass of exponentials.
    """
    probabilities = scores.softmax(-1)
    log_normalizers = scores.amax(-1).sub_(probabilities.amax(-1).log_())
    return probabilities, log_normalizers
