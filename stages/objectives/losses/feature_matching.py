"""The intermediate-layer losses of the `matches` setting, with their linear projections."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stages.config import FeatureLossConfig, ModelShape
from stages.data.sequences import PackedSequences
from stages.models.base import Model
from stages.models.batch import Batch
from stages.models.features import LayerFeatures
from stages.models.initialization.calibration import fit_ridge_regression
from stages.models.layers.elastic import ElasticLinear
from stages.objectives.losses import intermediate
from stages.objectives.losses.relation import compute_relation_loss

FeaturesBySide = dict[str, LayerFeatures]  # The keys are "encoder" and "decoder".
FeaturesByShape = dict[ModelShape, FeaturesBySide]
LayerPair = tuple[int, int]  # A student layer and a teacher layer.


class FeatureLosses(nn.Module):
    """Compares the student's intermediate features with the teacher's.

    Each loss is the mean over its layer pairs, so that its weight has the same meaning at every depth. A "state" is any
    per-token feature, such as hidden states or `qkv`, as opposed to attention scores, which are per token pair.

    Args:
        configs: Each loss's configuration, by the loss's name.
        student: The student, which may have several subnets.
        teacher: The teacher.
        relation_heads: The number of heads into which a `relation` loss (MiniLMv2) splits the channels. It is reduced
            to a divisor of both models' widths.
        is_basis_rotated: Whether the student's channels differ from the teacher's even at equal width, so that
            comparing them needs a projection.
    """

    def __init__(
        self,
        configs: dict[str, FeatureLossConfig],
        student: Model,
        teacher: Model,
        relation_heads: int,
        is_basis_rotated: bool,
    ) -> None:
        super().__init__()
        self.configs = configs
        self.relation_heads = relation_heads
        self.is_seq2seq = bool(student.config.decoder)
        self.image_token_count = student.image_token_count
        self.layer_pairs: dict[tuple[str, ModelShape], list[LayerPair]] = {}
        self.projections = nn.ModuleDict()

        for loss_name, config in configs.items():
            teacher_depth = _get_depth(teacher.shapes[0], config)
            teacher_width = teacher.config.get_feature_size(config.feature)
            for shape in student.shapes:
                self.layer_pairs[loss_name, shape] = config.get_layer_pairs(_get_depth(shape, config), teacher_depth)
                student_width = student.config.get_feature_size(config.feature, shape.hidden_size)
                channels_differ = is_basis_rotated or student_width != teacher_width
                if not _needs_projection(config, channels_differ):
                    continue
                for layer_pair in self.layer_pairs[loss_name, shape]:
                    key = _format_projection_key(loss_name, shape, layer_pair)
                    self.projections[key] = ElasticLinear(student_width, teacher_width)

    def count_loss_items(self, rows: PackedSequences) -> dict[str, int]:
        """Return the number of rows, tokens or token pairs that each loss sums over."""
        source_lengths = rows.lengths
        target_lengths = rows.lengths
        if self.is_seq2seq:
            source_rows, target_rows = rows.split_source_target()
            source_lengths = source_rows.lengths
            target_lengths = target_rows.lengths
        source_lengths = source_lengths + self.image_token_count * rows.has_image

        item_counts = {}
        for loss_name, config in self.configs.items():
            query_counts = target_lengths if config.side == "decoder" else source_lengths
            keys_per_query = query_counts
            if config.feature == "cross_attention":
                keys_per_query = source_lengths
            elif config.feature == "attention" and config.side == "decoder":
                # Under a causal mask, the n queries of a row attend to 1, 2, ..., n keys.
                keys_per_query = (query_counts + 1) / 2
            counts_by_unit = {
                "rows": len(rows),
                "tokens": query_counts.sum(),
                "pairs": np.dot(query_counts, keys_per_query),
            }
            unit = intermediate.LOSS_REDUCTION_UNITS.get((config.is_attention_feature, config.loss), "tokens")
            item_counts[loss_name] = int(counts_by_unit[unit])
        return item_counts

    def forward(self, student_features: FeaturesByShape, teacher_features: FeaturesBySide) -> dict[str, Tensor]:
        """Return each loss as a scalar, summed over the subnets and the items of the batch."""
        loss_sums = {}
        for loss_name, config in self.configs.items():
            subnet_losses = []
            for shape, subnet_features in student_features.items():
                student = subnet_features[config.side]
                teacher = teacher_features[config.side]
                if config.is_attention_feature:
                    layer_losses = self._compute_attention_losses(loss_name, shape, student, teacher)
                else:
                    layer_losses = self._compute_state_losses(loss_name, shape, student, teacher)
                subnet_losses.append(torch.stack(layer_losses).mean())
            loss_sums[loss_name] = torch.stack(subnet_losses).sum()
        return loss_sums

    @torch.no_grad()
    def fit_projections(self, student: Model, teacher: Model, batches: Sequence[Batch]) -> None:
        """Initialize the projections by ridge regression on `batches`.

        With random projections, the first steps would undo the student's initialization.
        """
        if not self.projections:
            return
        student_features = [student(batch, logits=False, features=True).features for batch in batches]
        teacher_features = [teacher(batch, logits=False, features=True).features for batch in batches]
        for (loss_name, shape), layer_pairs in self.layer_pairs.items():
            config = self.configs[loss_name]
            for layer_pair in layer_pairs:
                key = _format_projection_key(loss_name, shape, layer_pair)
                if key not in self.projections:
                    continue
                student_layer, teacher_layer = layer_pair
                inputs = _concatenate_states(student_features, shape, config, student_layer)
                targets = _concatenate_states(teacher_features, teacher.shapes[0], config, teacher_layer)
                targets = targets[:, None]  # [tokens, 1 part, teacher width]
                fit_ridge_regression(self.projections[key], inputs, targets)

    def _compute_attention_losses(
        self, loss_name: str, shape: ModelShape, student: LayerFeatures, teacher: LayerFeatures
    ) -> list[Tensor]:
        config = self.configs[loss_name]
        loss_function = intermediate.ATTENTION_LOSSES[config.loss]
        pair_mask = student.get_pair_mask(config.feature)
        losses = []
        for student_layer, teacher_layer in self.layer_pairs[loss_name, shape]:
            student_scores = _compute_attention_scores(student, config, student_layer)
            teacher_scores = _compute_attention_scores(teacher, config, teacher_layer)
            losses.append(loss_function(student_scores, teacher_scores, pair_mask))
        return losses

    def _compute_state_losses(
        self, loss_name: str, shape: ModelShape, student: LayerFeatures, teacher: LayerFeatures
    ) -> list[Tensor]:
        config = self.configs[loss_name]
        batch = student.batch
        state_pairs = self._get_state_pairs(loss_name, shape, student, teacher)

        if config.loss == "relation":
            part_count = 3 if config.feature == "qkv" else 1  # `qkv` concatenates queries, keys and values.
            part_widths = [state.shape[1] // part_count for state in state_pairs[0]]  # The student's and the teacher's.
            head_count = math.gcd(self.relation_heads, *part_widths)
            return [
                compute_relation_loss(teacher_state, [student_state], batch, head_count, part_count)
                for student_state, teacher_state in state_pairs
            ]

        student_states = [batch.to_padded(state).float() for state, _ in state_pairs]
        teacher_states = [batch.to_padded(state).float() for _, state in state_pairs]
        token_mask = batch.get_attention_mask()
        if config.loss == "fsp":  # It takes the states of two consecutive layer pairs.
            return [
                intermediate.compute_fsp_loss(student_layers, teacher_layers, token_mask)
                for student_layers, teacher_layers in zip(
                    pairwise(student_states), pairwise(teacher_states), strict=True
                )
            ]
        loss_function = intermediate.STATE_LOSSES[config.loss]
        return [
            loss_function(student_state, teacher_state, token_mask)
            for student_state, teacher_state in zip(student_states, teacher_states, strict=True)
        ]

    def _get_state_pairs(
        self, loss_name: str, shape: ModelShape, student: LayerFeatures, teacher: LayerFeatures
    ) -> list[tuple[Tensor, Tensor]]:
        """Return the projected student state and the teacher state of each layer pair, as [positions, width]."""
        feature = self.configs[loss_name].feature
        state_pairs = []
        for layer_pair in self.layer_pairs[loss_name, shape]:
            student_layer, teacher_layer = layer_pair
            student_state = student.get_state(feature, student_layer)
            key = _format_projection_key(loss_name, shape, layer_pair)
            if key in self.projections:
                student_state = self.projections[key](student_state.to(student.batch.dtype))
            state_pairs.append((student_state, teacher.get_state(feature, teacher_layer)))
        return state_pairs


def _get_depth(shape: ModelShape, config: FeatureLossConfig) -> int:
    if config.side == "decoder":
        return shape.num_decoder_layers
    return shape.num_layers


def _needs_projection(config: FeatureLossConfig, channels_differ: bool) -> bool:
    if not config.compares_channels:
        return False
    if config.project is None:
        return channels_differ
    return config.project == "linear"


def _format_projection_key(loss_name: str, shape: ModelShape, layer_pair: LayerPair) -> str:
    """Return a projection's submodule name, which checkpoints store."""
    return f"{loss_name} {shape} {layer_pair}"


def _compute_attention_scores(features: LayerFeatures, config: FeatureLossConfig, layer: int) -> Tensor:
    """Return [rows, heads, queries, keys], with one head if `config.pool` reduces them."""
    scores = features.compute_attention_scores(config.feature, layer)
    if config.pool:
        reduce_heads = torch.mean if config.pool == "mean" else torch.sum
        return reduce_heads(scores, dim=1, keepdim=True)
    return scores


def _concatenate_states(
    features_by_batch: Sequence[FeaturesByShape], shape: ModelShape, config: FeatureLossConfig, layer: int
) -> Tensor:
    """Return one layer's states in all batches, without padding, as [tokens, width]."""
    states = []
    for batch_features in features_by_batch:
        features = batch_features[shape][config.side]
        states.append(features.batch.remove_padding(features.get_state(config.feature, layer)))
    return torch.cat(states)


def create_seq2seq_relation_losses(weight: float) -> dict[str, FeatureLossConfig]:
    """Express an encoder-decoder's relation loss as two feature losses, on the last layer of each stack."""
    configs = {}
    for side in ("encoder", "decoder"):
        # `only` is the number of layer pairs to compare.
        fields: Any = {"feature": "qkv", "side": side, "layers": "last", "only": 1, "weight": weight / 2}
        configs[f"{side} relation"] = FeatureLossConfig(**fields)
    return configs
