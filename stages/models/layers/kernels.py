"""Faster implementations of matrix products, sliced linear layers and dropout."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import override

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
# torch sends fp32 products to MKL, which runs at under half of oneDNN's rate on AMD processors with AVX-512. With only
# AVX2, MKL is the faster one, and it compiles no kernel for each new batch length.
USES_ONEDNN = HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"
HALF_DTYPES = (torch.bfloat16, torch.float16)

_IS_FUSION_ENABLED = ContextVar("is_fusion_enabled", default=False)


@contextmanager
def enable_fusion(is_enabled: bool = True) -> Iterator[None]:
    """Use fewer and concurrent CUDA kernels in the block, if `is_enabled`.

    Their Python code costs more time than they save, unless a CUDA graph replays them.
    """
    token = _IS_FUSION_ENABLED.set(is_enabled)
    try:
        yield
    finally:
        _IS_FUSION_ENABLED.reset(token)


def is_fusion_enabled() -> bool:
    """Return whether this thread is inside `enable_fusion`. `torch.compile` cannot trace a context variable."""
    return not torch.compiler.is_compiling() and _IS_FUSION_ENABLED.get()


def _has_half_precision_kernels(dtype: torch.dtype) -> bool:
    """Return whether oneDNN multiplies matrices of `dtype`, which is bf16 or fp16, on this CPU."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_fp16_supported()


EMULATED_CPU_DTYPES = frozenset(dtype for dtype in HALF_DTYPES if not _has_half_precision_kernels(dtype))


def is_emulated(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether `device` is a CPU without matrix kernels for `dtype`.

    torch's generic loops are then many times slower than converting to fp32 and rounding the result.
    """
    return device.type == "cpu" and dtype in EMULATED_CPU_DTYPES


def _make_dense(matrix: Tensor) -> Tensor:
    """Return `matrix` if it is row-major or column-major with no gaps, and otherwise a contiguous copy."""
    if matrix.T.is_contiguous():
        return matrix
    return matrix.contiguous()


def compute_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias` for tensors with any strides, outside autograd.

    Args:
        x: [positions, input_size].
        weight: [output_size, input_size].
        bias: [output_size].
    """
    if is_emulated(x.device, x.dtype):
        if bias is not None:
            bias = bias.float()
        return compute_linear(x.float(), weight.float(), bias).to(x.dtype)
    if not (USES_ONEDNN and x.is_cpu and x.dtype == torch.float32):
        return F.linear(x, weight, bias)
    # The operator makes only `x` contiguous. A strided `weight` selects oneDNN's scalar reference kernel, which is
    # hundreds of times slower, and the stride of `bias` is ignored.
    if bias is not None:
        bias = bias.contiguous()
    # The last three arguments select no fused activation: its name, its scalars and its algorithm.
    return torch.ops.mkldnn._linear_pointwise(x, _make_dense(weight), bias, "none", [], "")


def compute_transposed_product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left.T @ right`, [m, n], for `left`, [positions, m], and `right`, [positions, n], outside autograd."""
    if is_emulated(left.device, left.dtype):
        return compute_transposed_product(left.float(), right.float()).to(left.dtype)
    if not (USES_ONEDNN and left.is_cpu and left.dtype == torch.float32):
        return left.T @ right
    # oneDNN copies a transposed first argument, so that should be the smaller one.
    if left.shape[1] <= right.shape[1]:
        return compute_linear(left.T, right.T)
    return compute_linear(right.T, left.T).T


def _slice_parameters(weight: Tensor, bias: Tensor, output_size: int, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight, [parts * output_size, input_size], and the bias that apply to `x`, in the dtype of `x`."""
    input_size = x.shape[1]
    sliced_weight = weight[:, :output_size, :input_size].to(x.dtype).reshape(-1, input_size).contiguous()
    sliced_bias = bias[:, :output_size].to(x.dtype).flatten()
    return sliced_weight, sliced_bias


class _SlicedLinearFunction(torch.autograd.Function):
    """Accumulates directly into a slice of `.grad`. Autograd would allocate a full-size gradient for each width."""

    @staticmethod
    @override
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, output_size: int) -> Tensor:
        sliced_weight, sliced_bias = _slice_parameters(weight, bias, output_size, x)
        ctx.save_for_backward(x, sliced_weight)
        ctx.parameters = (weight, bias)
        return compute_linear(x, sliced_weight, sliced_bias)

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        x, sliced_weight = ctx.saved_tensors
        weight, bias = ctx.parameters
        output_gradient = gradients[0].contiguous()
        input_gradient = None
        if ctx.needs_input_grad[0]:
            input_gradient = compute_linear(output_gradient, sliced_weight.T)
        if not weight.requires_grad:
            return input_gradient, None, None, None
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        if bias.grad is None:
            bias.grad = torch.zeros_like(bias)
        part_count = len(weight)
        output_size = len(sliced_weight) // part_count
        weight_gradient = compute_transposed_product(output_gradient, x).unflatten(0, (part_count, output_size))
        weight.grad[:, :output_size, : x.shape[1]].add_(weight_gradient)
        if bias.requires_grad:
            bias.grad[:, :output_size].add_(output_gradient.sum(0).view(part_count, output_size))
        return input_gradient, None, None, None


def compute_sliced_linear(x: Tensor, weight: Tensor, bias: Tensor, output_size: int) -> Tensor:
    """Apply the leading rows and columns of fused linear layers.

    Args:
        x: [positions, input_size].
        weight: [parts, max_output_size, max_input_size].
        bias: [parts, max_output_size].
        output_size: The number of rows to use from each part. A part is one fused layer, such as Q, K or V.

    Returns:
        [positions, parts * output_size], in the dtype of `x`.
    """
    if not (x.is_cpu or is_fusion_enabled()):
        return F.linear(x, *_slice_parameters(weight, bias, output_size, x))
    if torch.is_grad_enabled():
        return _SlicedLinearFunction.apply(x, weight, bias, output_size)
    return compute_linear(x, *_slice_parameters(weight, bias, output_size, x))


class _LinearFunction(torch.autograd.Function):
    """`compute_linear` without a bias, made differentiable."""

    @staticmethod
    @override
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return compute_linear(x, weight)

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        output_gradient = gradients[0].contiguous()
        input_gradient = compute_linear(output_gradient, weight.T)
        if not ctx.needs_input_grad[1]:
            return input_gradient, None
        weight_gradient = compute_transposed_product(output_gradient, x)
        return input_gradient, weight_gradient


def compute_autograd_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T` in the dtype of `x`. `weight` may be tied, sharded or computed from other tensors.

    Autograd accumulates the gradient of `weight`, whereas `compute_sliced_linear` may write `.grad` directly.

    Args:
        x: [positions, input_size].
        weight: [output_size, input_size].
    """
    weight = weight.to(x.dtype).contiguous()
    if x.is_cpu and len(x) > 0:  # `x` is empty for a vocabulary head if the batch has no tagged position.
        return _LinearFunction.apply(x, weight)
    return F.linear(x, weight)


def apply_dropout(x: Tensor, rate: float) -> Tensor:
    """Apply dropout. On a CPU, one 64-bit random draw serves four elements, where torch draws once per element."""
    if rate == 0:
        return x
    if not x.is_cpu:
        return F.dropout(x, rate)
    draw_count = (x.numel() + 3) // 4
    random_int64 = torch.empty(draw_count, dtype=torch.int64).random_(-(2**63), None)  # The full range of int64.
    random_int16 = random_int64.view(torch.int16)[: x.numel()].view(x.shape)
    threshold = round(rate * 2**16) - 2**15  # The fraction `rate` of all int16 values is below it.
    # 1 where the random value is at least `threshold`, and 0 elsewhere.
    keep_mask = random_int16.float().sub_(threshold - 1).clamp_(0, 1)
    scaled_mask = keep_mask.mul_(1 / (1 - rate))
    return x * scaled_mask.to(x.dtype)
