"""A residual addition, LayerNorm and the cast for the next matrix product, as one Triton kernel in each direction.

Separate operations cause about twice the memory traffic. Each Triton program handles tiles of whole rows, and a row
is one position.
"""

# Triton's convention is upper case for `tl.constexpr` parameters.
# ruff: noqa: N803

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from typing_extensions import override

TILE_ELEMENTS = 2048
MAX_BACKWARD_PROGRAMS = 1024  # Each writes its own partial sums of the parameters' gradients.


@triton.jit(do_not_specialize=["row_count"])
def _normalize_rows(  # type: ignore[no-untyped-def]
    residual_ptr,
    branch_ptr,
    gain_ptr,
    bias_ptr,
    output_ptr,
    cast_output_ptr,
    normalized_ptr,
    inverse_std_ptr,
    row_count,
    width,
    eps,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
):
    """Store the outputs and, unless their pointers are None, what the backward pass needs."""
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    channels = tl.arange(0, TILE_WIDTH)[None, :]
    mask = (rows < row_count) & (channels < width)
    offsets = rows * width + channels
    values = tl.load(residual_ptr + offsets, mask, 0.0).to(tl.float32)
    values += tl.load(branch_ptr + offsets, mask, 0.0).to(tl.float32)
    centered = tl.where(mask, values - tl.sum(values, 1, keep_dims=True) / width, 0.0)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, 1, keep_dims=True) / width + eps)
    normalized = centered * inverse_std
    gain = tl.load(gain_ptr + channels, channels < width, 0.0)
    bias = tl.load(bias_ptr + channels, channels < width, 0.0)
    output = normalized * gain + bias
    tl.store(output_ptr + offsets, output, mask)
    tl.store(cast_output_ptr + offsets, output, mask)
    if normalized_ptr is not None:
        tl.store(normalized_ptr + offsets, normalized, mask)
        tl.store(inverse_std_ptr + rows, inverse_std, rows < row_count)


@triton.jit(do_not_specialize=["row_count"])
def _compute_gradients(  # type: ignore[no-untyped-def]
    output_gradient_ptr,
    cast_output_gradient_ptr,
    normalized_ptr,
    inverse_std_ptr,
    gain_ptr,
    residual_gradient_ptr,
    branch_gradient_ptr,
    partial_sums_ptr,
    row_count,
    width,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
):
    """Store the inputs' gradients, and this program's [2, width] sums of the gain's and the bias's gradients."""
    channels = tl.arange(0, TILE_WIDTH)[None, :]
    gain = tl.load(gain_ptr + channels, channels < width, 0.0)
    gain_gradient = tl.zeros([TILE_ROWS, TILE_WIDTH], tl.float32)
    bias_gradient = tl.zeros([TILE_ROWS, TILE_WIDTH], tl.float32)
    for first_row in range(tl.program_id(0) * TILE_ROWS, row_count, tl.num_programs(0) * TILE_ROWS):
        rows = (first_row + tl.arange(0, TILE_ROWS)[:, None]).to(tl.int64)
        mask = (rows < row_count) & (channels < width)
        offsets = rows * width + channels
        gradient = tl.load(output_gradient_ptr + offsets, mask, 0.0).to(tl.float32)
        gradient += tl.load(cast_output_gradient_ptr + offsets, mask, 0.0).to(tl.float32)
        normalized = tl.load(normalized_ptr + offsets, mask, 0.0).to(tl.float32)
        gain_gradient += gradient * normalized
        bias_gradient += gradient

        gradient *= gain
        mean_gradient = tl.sum(gradient, 1, keep_dims=True) / width
        mean_product = tl.sum(gradient * normalized, 1, keep_dims=True) / width
        inverse_std = tl.load(inverse_std_ptr + rows, rows < row_count, 0.0)
        input_gradient = (gradient - mean_gradient - normalized * mean_product) * inverse_std
        tl.store(residual_gradient_ptr + offsets, input_gradient, mask)
        tl.store(branch_gradient_ptr + offsets, input_gradient, mask)
    sums_ptr = partial_sums_ptr + tl.program_id(0) * 2 * width + channels
    tl.store(sums_ptr, tl.sum(gain_gradient, 0, keep_dims=True), channels < width)
    tl.store(sums_ptr + width, tl.sum(bias_gradient, 0, keep_dims=True), channels < width)


def _get_tile_shape(width: int) -> tuple[int, int]:
    tile_width = triton.next_power_of_2(width)
    return max(1, TILE_ELEMENTS // tile_width), tile_width


class _ResidualNormFunction(torch.autograd.Function):
    """Saves the normalized values in half precision, like the other activations."""

    @staticmethod
    @override
    def forward(
        ctx: Any, residual: Tensor, branch: Tensor, gain: Tensor, bias: Tensor, eps: float, needs_gradient: bool
    ) -> tuple[Tensor, Tensor]:
        row_count, width = residual.shape
        tile_rows, tile_width = _get_tile_shape(width)
        output = torch.empty_like(residual)
        cast_output = torch.empty_like(branch)
        normalized = None
        inverse_std = None
        if needs_gradient:
            normalized = torch.empty_like(branch)
            inverse_std = residual.new_empty(row_count, dtype=torch.float32)
            ctx.save_for_backward(normalized, inverse_std, gain)
        grid = (triton.cdiv(row_count, tile_rows),)
        outputs = (output, cast_output, normalized, inverse_std)
        _normalize_rows[grid](residual, branch, gain, bias, *outputs, row_count, width, eps, tile_rows, tile_width)
        return output, cast_output

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        normalized, inverse_std, gain = ctx.saved_tensors
        output_gradient, cast_output_gradient = (gradient.contiguous() for gradient in gradients)
        row_count, width = normalized.shape
        tile_rows, tile_width = _get_tile_shape(width)
        program_count = min(MAX_BACKWARD_PROGRAMS, triton.cdiv(row_count, tile_rows))
        residual_gradient = torch.empty_like(output_gradient)
        branch_gradient = torch.empty_like(cast_output_gradient)
        partial_sums = inverse_std.new_empty(program_count, 2, width)
        inputs = (output_gradient, cast_output_gradient, normalized, inverse_std, gain)
        outputs = (residual_gradient, branch_gradient, partial_sums)
        _compute_gradients[(program_count,)](*inputs, *outputs, row_count, width, tile_rows, tile_width)
        gain_gradient, bias_gradient = partial_sums.sum(0)
        return residual_gradient, branch_gradient, gain_gradient, bias_gradient, None, None


def run_residual_norm(
    residual: Tensor, branch: Tensor, gain: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Return LayerNorm of `residual + branch`, both [positions, width], in the dtype of each of the two."""
    needs_gradient = torch.is_grad_enabled()
    return _ResidualNormFunction.apply(residual.contiguous(), branch.contiguous(), gain, bias, eps, needs_gradient)
