"""Packed attention at head sizes that flash attention does and does not support."""

import pytest
import torch
import torch.nn.attention.varlen

from stages.models.layers.flash_attention import get_flash_head_size
from tests.helpers.model_checks import (
    assert_packed_attention_equals_plain_attention,
    compute_reference_attention,
)


@pytest.mark.parametrize(
    ("head_size", "expected"), [(1, 8), (26, 32), (64, 64), (190, 192), (192, 192), (200, None), (264, None)]
)
def test_flash_head_size_is_a_supported_multiple_of_eight(head_size, expected):
    assert get_flash_head_size(head_size) == expected


@pytest.mark.parametrize("head_size", [26, 64, 260])
def test_packed_attention_calls_flash_attention_only_with_supported_head_sizes(monkeypatch, head_size):
    def emulate_varlen_attn(query, key, value, query_offsets, key_offsets, max_query_length, max_key_length, *, scale):
        assert query.shape[-1] % 8 == 0
        assert query.shape[-1] <= 256
        return compute_reference_attention(query, key, value, query_offsets.diff().tolist(), scale)

    monkeypatch.setattr(torch.nn.attention.varlen, "varlen_attn", emulate_varlen_attn)
    assert_packed_attention_equals_plain_attention(torch.device("cpu"), torch.float32, head_size, tolerance=1e-5)
