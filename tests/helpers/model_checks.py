"""Model inputs and assertions that the CPU and GPU tests share."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.attention.varlen
from safetensors.torch import load_file, save_file

from stages.models import serialization
from stages.models.batch import Batch
from tests.helpers import tiny

ROW_LENGTHS = [3, 140, 1, 17]
HEAD_COUNT = 3
# Token type 0 marks a row's source, and 1 its target.
SEQ2SEQ_SEQUENCES = replace(
    tiny.generate_random_sequences([9, 30, 14]),
    token_type_ids=np.repeat([0, 1, 0, 1, 0, 1], [7, 2, 21, 9, 3, 11]).astype(np.uint8),
)
FP16_MAX = torch.finfo(torch.float16).max


def compute_reference_attention(query, key, value, row_lengths, scale):
    """Attend within one row at a time. The inputs are [positions, heads, head size]."""
    outputs = []
    for row in torch.stack([query, key, value], 1).split(row_lengths):
        row_query, row_key, row_value = row.permute(1, 2, 0, 3)
        probabilities = (row_query @ row_key.mT * scale).softmax(-1)
        outputs.append((probabilities @ row_value).transpose(0, 1))
    return torch.cat(outputs)


def assert_packed_attention_equals_plain_attention(device, dtype, head_size, tolerance):
    """Compare outputs and gradients. `tolerance` is relative to the largest expected value."""
    batch = Batch.from_sequences(tiny.generate_random_sequences(ROW_LENGTHS), device, dtype, packed=True).to(device)
    torch.manual_seed(0)
    qkv = torch.randn(sum(ROW_LENGTHS), 3 * HEAD_COUNT * head_size, device=device).to(dtype).requires_grad_()
    query, key, value = qkv.float().unflatten(1, (3, HEAD_COUNT, head_size)).unbind(1)
    expected = compute_reference_attention(query, key, value, ROW_LENGTHS, head_size**-0.5).flatten(1)
    actual = batch.compute_self_attention(qkv, head_size)
    assert actual.dtype == dtype
    output_gradient = torch.randn_like(actual)
    (expected_gradient,) = torch.autograd.grad(expected, qkv, output_gradient.float())
    (actual_gradient,) = torch.autograd.grad(actual, qkv, output_gradient)
    first_positions = batch.compute_self_attention(qkv, head_size, first_token_only=True)
    pairs = [
        (actual, expected),
        (actual_gradient, expected_gradient),
        (first_positions, batch.select_first_tokens(expected)),
    ]
    for actual_values, expected_values in pairs:
        max_error = tolerance * expected_values.abs().max().item()
        torch.testing.assert_close(actual_values.float(), expected_values.float(), rtol=0, atol=max_error)


def save_overflowing_t5(directory):
    """Scale the feed-forward outputs beyond fp16's range, as they are in pretrained T5 models."""
    tiny.save_seq2seq_model(directory, "untied t5")
    weights = load_file(directory / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith("DenseReluDense.wo.weight"):
            weight *= FP16_MAX
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    return directory


def compute_outputs(model, dtype):
    """Return an encoder-decoder's logits, or an encoder's last hidden states."""
    batch = model.build_batch(SEQ2SEQ_SEQUENCES, model.device, dtype).to(model.device)
    if model.config.decoder:
        return model(batch).logits[model.shapes[0]]
    _, last_states = model.trace_layers(batch)
    return batch.remove_padding(last_states)


def assert_relative_error_below(actual, expected, limit):
    assert (actual - expected).norm() / expected.norm() < limit


def assert_t5_fp16_matches_fp32(directory, device, encoder_only, frozen):
    head = None if encoder_only else "own"
    model = serialization.load_model(save_overflowing_t5(directory), head).to(device).eval()
    expected = compute_outputs(model, torch.float32).detach()
    if frozen:
        model.freeze(torch.float16)
    actual = compute_outputs(model, torch.float16)
    assert_relative_error_below(actual, expected, 0.02)
    if not frozen:
        actual.square().mean().backward()
        gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        assert gradients
        assert all(gradient.isfinite().all() for gradient in gradients)
