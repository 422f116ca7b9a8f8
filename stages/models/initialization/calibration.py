"""A calibration set of training rows, and ridge regression over it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stages.config import ModelShape
from stages.data.sequences import PackedSequences
from stages.models.architectures.bert import ElasticEncoder
from stages.models.batch import Batch
from stages.models.layers.elastic import ElasticNorm
from stages.models.layers.kernels import compute_transposed_product

RIDGE_PENALTY = 0.003  # Relative to the mean variance of the inputs.
FIRST_TOKEN_WEIGHT = 4.0  # The regression weight of a row's first token, relative to its other tokens.
CALIBRATION_BATCH_TOKENS = 2048
REGRESSION_CHUNK_ROWS = 1024  # Matrix products over this many rows stay in the CPU cache, and are 1.5 times as fast.


class CalibrationSet:
    """The rows that weights are fitted on, in batches of decreasing length.

    A state is [tokens, channels]: the tokens of all batches in order, without padding.

    Args:
        rows: The tokenized calibration rows.
        device: The device of the batches.
        dtype: The dtype of matrix multiplications.
        uses_first_token_only: Whether the head reads only each row's first token, which then has `FIRST_TOKEN_WEIGHT`.

    Attributes:
        first_token_indices: [rows], the index of each row's first token in a state.
        token_weights: [tokens, 1], each token's weight in a regression. They sum to 1.
    """

    def __init__(
        self, rows: PackedSequences, device: torch.device, dtype: torch.dtype, uses_first_token_only: bool
    ) -> None:
        rows_by_batch = [rows.take(indices) for indices in rows.batch_by_length(CALIBRATION_BATCH_TOKENS)]
        self.batches = [Batch.from_sequences(batch_rows, device, dtype).to(device) for batch_rows in rows_by_batch]
        self.batch_token_counts = [len(batch_rows.tokens) for batch_rows in rows_by_batch]
        start_offsets = PackedSequences.concatenate(rows_by_batch).start_offsets
        self.first_token_indices = torch.from_numpy(start_offsets).to(device)
        self.dtype = dtype
        self.token_weights = torch.ones(len(rows.tokens), 1, device=device)
        if uses_first_token_only:  # The head reads only that token, so errors there matter more.
            self.token_weights[self.first_token_indices] = FIRST_TOKEN_WEIGHT
        self.token_weights /= self.token_weights.sum()

    def get_token_field(self, name: str) -> Tensor:
        """Return the per-token `Batch` field `name`, such as `tokens` or `positions`, as [tokens]."""
        return torch.cat([batch.remove_padding(getattr(batch, name)) for batch in self.batches])

    def embed_inputs(self, model: ElasticEncoder) -> Tensor:
        """Return the sum of the model's input embeddings, before their LayerNorm, as [tokens, hidden]."""
        return torch.cat([batch.remove_padding(model.embed_inputs(batch)) for batch in self.batches])

    def compute_states(self, model: ElasticEncoder) -> dict[ModelShape, Tensor]:
        """Return each subnet's final hidden state, as [tokens, the subnet's hidden size]."""
        batch_states = [(batch, model(batch, logits=False, states=True).states) for batch in self.batches]
        states_by_shape = {}
        for shape in model.shapes:
            states_by_shape[shape] = torch.cat([batch.remove_padding(states[shape]) for batch, states in batch_states])
        return states_by_shape

    def split_by_batch(self, state: Tensor) -> list[tuple[Tensor, Batch]]:
        """Split `state` into each batch's [positions, channels], with zeros at any padding, paired with the batch."""
        pairs = []
        for batch, batch_state in zip(self.batches, state.split(self.batch_token_counts), strict=True):
            if batch.attention_mask is not None:
                padded_state = batch_state.new_zeros(len(batch.tokens), state.shape[1])
                batch_state = padded_state.index_put_((batch.attention_mask.flatten(),), batch_state)
            pairs.append((batch_state, batch))
        return pairs

    def compute_self_attention(self, qkv: Tensor, head_size: int) -> Tensor:
        """Return the attention context [tokens, heads * head_size] for `qkv` [tokens, 3 * heads * head_size]."""
        contexts = []
        for batch_qkv, batch in self.split_by_batch(qkv):
            context = batch.compute_self_attention(batch_qkv, head_size)
            contexts.append(batch.remove_padding(context))
        return torch.cat(contexts)

    def compute_weighted_mean(self, state: Tensor) -> Tensor:
        """Return the mean [channels] of `state` under `token_weights`."""
        return (self.token_weights.T @ state)[0]


def compute_feature_std(features: Tensor) -> Tensor:
    """Return the root of the mean variance of the channels of `features` [items, channels], as a scalar."""
    return features.var(0, correction=0).mean().sqrt()


def fit_norm(norm: ElasticNorm, inputs: Tensor, target: Tensor, calibration_set: CalibrationSet) -> None:
    """Fit the weight and bias of `norm` at one width. Both tensors are [tokens, width], and `target` has zero mean."""
    normalized = F.layer_norm(inputs, inputs.shape[1:], eps=norm.eps)
    mean = calibration_set.compute_weighted_mean(normalized)
    normalized -= mean
    covariance = calibration_set.compute_weighted_mean(normalized * target)
    variance = calibration_set.compute_weighted_mean(normalized.square())
    weight = covariance / (variance + 1e-12)  # [width], the slope of a separate regression for each channel.
    width_key = str(inputs.shape[1])
    norm.gains[width_key].copy_(weight)
    norm.biases[width_key].copy_(-weight * mean)


def _compute_covariances(x: Tensor, y: Tensor, weights: Tensor, x_mean: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weighted covariance of `x` [inputs, inputs], and of `x` with `y` [inputs, outputs], in float64.

    Args:
        x: [tokens, inputs].
        y: [tokens, outputs]. It needs no centering, because `x` is centered.
        weights: [tokens, 1], summing to 1.
        x_mean: [inputs], the weighted mean of `x`.
    """
    x_covariance = x.new_zeros(x.shape[1], x.shape[1])
    cross_covariance = x.new_zeros(x.shape[1], y.shape[1])
    for start in range(0, len(x), REGRESSION_CHUNK_ROWS):
        chunk = slice(start, start + REGRESSION_CHUNK_ROWS)
        centered = x[chunk] - x_mean
        weighted = centered * weights[chunk]
        x_covariance += compute_transposed_product(weighted, centered)
        cross_covariance += compute_transposed_product(weighted, y[chunk])
    return x_covariance.double(), cross_covariance.double()


def fit_ridge_regression(
    linear: Any,
    inputs: Tensor,
    target: Tensor,
    weights: Tensor | None = None,
    frozen_shape: tuple[int, int] = (0, 0),
    min_penalty: float = 1e-12,
) -> None:
    """Fit the leading rows and columns of `linear` in place, so that `linear(inputs)` approximates `target`.

    Args:
        linear: Has a `weight` [parts, outputs, inputs] and a `bias` [parts, outputs], of at least these sizes.
        inputs: [tokens, inputs].
        target: [tokens, parts, outputs].
        weights: [tokens, 1], summing to 1. The default is uniform.
        frozen_shape: The numbers of leading outputs and inputs whose weights a narrower subnet has already fixed.
        min_penalty: Added to the ridge penalty.
    """
    _, part_count, output_size = target.shape
    token_count, input_size = inputs.shape
    if weights is None:
        weights = torch.full((token_count, 1), 1 / token_count, device=inputs.device)
    x = inputs.float()
    y = target.flatten(1).float()
    x_mean = (weights.T @ x)[0].double()  # [inputs]
    y_mean = (weights.T @ y).view(part_count, output_size).double()
    x_covariance, cross_covariance = _compute_covariances(x, y, weights, x_mean.float())
    # [parts, outputs, inputs]
    cross_covariance = cross_covariance.view(input_size, part_count, output_size).permute(1, 2, 0)
    penalty = RIDGE_PENALTY * x_covariance.diagonal().mean() + min_penalty
    regularized_covariance = x_covariance + torch.eye(input_size, device=x.device) * penalty
    frozen_outputs, frozen_inputs = frozen_shape

    # The outputs that are not frozen are regressed on all inputs.
    solution = torch.linalg.solve(regularized_covariance, cross_covariance[:, frozen_outputs:].flatten(0, 1).T)
    new_rows = solution.T.view(part_count, -1, input_size)  # [parts, outputs that are not frozen, inputs]
    linear.weight[:, frozen_outputs:output_size, :input_size] = new_rows
    linear.bias[:, frozen_outputs:output_size] = y_mean[:, frozen_outputs:] - new_rows @ x_mean
    if frozen_outputs == 0 or input_size <= frozen_inputs:  # No weight connects a new input to a frozen output.
        return

    # The frozen outputs' residual is regressed on the new inputs. Their bias is frozen too, so moments are uncentered.
    frozen_weight = linear.weight[:, :frozen_outputs, :frozen_inputs].double()
    frozen_bias = linear.bias[:, :frozen_outputs]
    residual_mean = y_mean[:, :frozen_outputs] - frozen_bias - frozen_weight @ x_mean[:frozen_inputs]
    # The next two are [parts, frozen outputs, new inputs].
    frozen_covariance = frozen_weight @ x_covariance[:frozen_inputs, frozen_inputs:]
    residual_cross_moment = cross_covariance[:, :frozen_outputs, frozen_inputs:] - frozen_covariance
    residual_cross_moment += residual_mean[..., None] * x_mean[frozen_inputs:]
    second_moment = (regularized_covariance + torch.outer(x_mean, x_mean))[frozen_inputs:, frozen_inputs:]
    new_columns = torch.linalg.solve(second_moment, residual_cross_moment.flatten(0, 1).T).T
    linear.weight[:, :frozen_outputs, frozen_inputs:input_size] = new_columns.view(part_count, frozen_outputs, -1)
