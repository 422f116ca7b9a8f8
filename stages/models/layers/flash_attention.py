"""Flash attention over packed rows on CUDA, and the head sizes that it supports."""

import math

import torch.nn.functional as F
from torch import Tensor

HEAD_SIZE_MULTIPLE = 8
# The forward kernel accepts up to 256, but above 192 the backward kernel needs an A100's or H100's shared memory.
MAX_FLASH_HEAD_SIZE = 192


def get_flash_head_size(head_size: int) -> int | None:
    """Return the smallest supported head size that is at least `head_size`, or None if there is none."""
    if head_size > MAX_FLASH_HEAD_SIZE:
        return None
    return math.ceil(head_size / HEAD_SIZE_MULTIPLE) * HEAD_SIZE_MULTIPLE


def run_flash_attention(qkv: Tensor, row_offsets: Tensor, max_length: int, flash_head_size: int) -> Tensor:
    """Return the self-attention output, [positions, heads * head size].

    Args:
        qkv: [positions, 3, heads, head size], the packed rows.
        row_offsets: [rows + 1], the cumulative row lengths in int32 (flash attention's `cu_seqlens`).
        max_length: The length of the longest row.
        flash_head_size: The size that heads are zero-padded to, which changes no attention score.
    """
    from torch.nn.attention.varlen import varlen_attn

    head_size = qkv.shape[-1]
    if flash_head_size > head_size:
        qkv = F.pad(qkv, (0, flash_head_size - head_size))
    query, key, value = qkv.unbind(1)
    output = varlen_attn(query, key, value, row_offsets, row_offsets, max_length, max_length, scale=head_size**-0.5)
    assert isinstance(output, Tensor)
    if flash_head_size > head_size:
        output = output[..., :head_size]
    return output.flatten(1)
