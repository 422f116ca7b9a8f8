"""Least-squares initialization (`init: fitted`): a student's weights are solved from its teacher's activations.

The student's target at each point is the teacher's hidden state in one PCA basis. From the embeddings upwards, each
matrix is a ridge regression on the student's own activations, so that a layer corrects the errors of those below it.
A supernet is solved from its narrowest width to its widest, and each width keeps the weights of the narrower ones.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from stages.data.sequences import PackedSequences
from stages.models.architectures.bert import ElasticEncoder
from stages.models.base import EncoderModel
from stages.models.initialization.calibration import CalibrationSet, fit_norm, fit_ridge_regression
from stages.models.initialization.head_fitting import HeadSolver
from stages.models.initialization.teacher_trace import FisherSampler, TeacherTrace
from stages.models.layers.elastic import ElasticLinear, ElasticNorm
from stages.models.layers.kernels import compute_linear, compute_transposed_product

CALIBRATION_ROWS = 1000
CALIBRATION_TOKENS = 20_000
EMBEDDING_COVARIANCE_WEIGHT = 3  # The weight of the first layer's input in the PCA. Every other state has weight 1.
EMBEDDING_STD = 0.05  # The standard deviation of the student's embeddings, if the teacher is not an `ElasticEncoder`.
SINUSOID_SCALE = 0.3  # The amplitude of sinusoidal position embeddings, relative to `EMBEDDING_STD`.
SINUSOID_BASE = 1000  # The ratio of their highest frequency to their lowest.

TensorsByWidth = dict[int, Tensor]  # One activation [tokens, ...] for each hidden size of a supernet.


def _compute_pca_basis(states: Sequence[Tensor], widths: Sequence[int], calibration_set: CalibrationSet) -> Tensor:
    """Return a basis [teacher hidden, student hidden] of the principal components of `states`, largest first.

    LayerNorm subtracts the mean over channels. The channels between two consecutive `widths` are therefore rotated
    to sum to zero, so that it removes nothing at any width.
    """
    teacher_width = states[0].shape[1]
    covariance = torch.zeros(teacher_width, teacher_width, device=states[0].device)
    for layer_index, state in enumerate(states):
        centered = state - calibration_set.compute_weighted_mean(state)
        centered.mul_(calibration_set.token_weights.sqrt())
        layer_covariance = compute_transposed_product(centered, centered)
        layer_weight = EMBEDDING_COVARIANCE_WEIGHT if layer_index == 0 else 1
        covariance += layer_covariance / layer_covariance.trace() * layer_weight
    # [teacher hidden, components]. `eigh` sorts by increasing eigenvalue, so the columns are reversed.
    components = torch.linalg.eigh(covariance.double()).eigenvectors.flip(1).float()

    # A band is the channels between two consecutive widths. It sums to zero, so its rank is `band_size - 1`.
    bands = []
    first_component = 0
    for band_start, band_end in pairwise([0, *widths]):
        band_size = band_end - band_start
        random_matrix = torch.randn(band_size, band_size)
        random_matrix[:, 0] = 1  # The other columns of Q are then orthogonal to the vector of ones.
        zero_sum_basis = torch.linalg.qr(random_matrix).Q[:, 1:].to(components.device)  # [band_size, band_size - 1]
        end_component = first_component + band_size - 1
        bands.append(components[:, first_component:end_component] @ zero_sum_basis.T)
        first_component = end_component
    return torch.cat(bands, dim=1)


def _assign_teacher_blocks(student_depth: int, teacher_depth: int) -> list[tuple[int, int]]:
    """Return, for each student layer, the range [start, end) of the teacher layers that it replaces.

    The last layer is a block of its own, because that is where a classifier pools the text into its first token.
    """
    if student_depth == 1:
        return [(0, teacher_depth)]
    starts = [index * (teacher_depth - 1) // (student_depth - 1) for index in range(student_depth)]
    return list(pairwise([*starts, teacher_depth]))


def _interleave_tensors(tensors: list[Tensor], dim: int, size: int) -> Tensor:
    """Alternate the slices of `tensors` along `dim`, and keep the first `size`."""
    interleaved = torch.stack(tensors, dim + 1).flatten(dim, dim + 1)
    return interleaved.narrow(dim, 0, size)


def _repeat_to_length(indices: Tensor, length: int) -> Tensor:
    """Return the first `length` entries of `indices`, starting again from the first if there are too few."""
    return indices[torch.arange(length, device=indices.device) % len(indices)]


def _create_sinusoids(position_count: int, width: int, device: torch.device) -> Tensor:
    """Return sinusoidal position embeddings [position_count, width]."""
    frequencies = SINUSOID_BASE ** -torch.linspace(0, 1, width // 2, device=device)
    angles = torch.arange(position_count, device=device)[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)


class _LayerSolver:
    """Fits a student's embeddings and layers. Each `fit` method returns the fitted module's outputs.

    Attributes:
        widths: The student's hidden sizes, in increasing order.
        teacher_blocks: For each student layer, the range [start, end) of the teacher layers that it replaces.
        trace: The teacher's activations on `calibration_set`.
        basis: [teacher hidden, student hidden], the PCA basis that projects teacher states to targets.
        pooled_target: [rows, student hidden], the projected input of the teacher's head.
    """

    def __init__(
        self,
        student: ElasticEncoder,
        teacher: EncoderModel,
        rows: PackedSequences,
        dtype: torch.dtype,
        fisher_sampler: FisherSampler | None,
    ) -> None:
        head = student.config.head
        self.uses_first_token_only = head is not None and head.uses_first_token_only
        self.student = student
        self.teacher = teacher
        self.calibration_set = CalibrationSet(rows, student.device, dtype, self.uses_first_token_only)
        self.widths = sorted(student.widths)
        self.teacher_blocks = _assign_teacher_blocks(student.config.num_layers, teacher.config.num_layers)
        self.last_teacher_layer = teacher.config.num_layers - 1
        source_layers = [start for start, _ in self.teacher_blocks] + [self.last_teacher_layer]
        self.trace = TeacherTrace(teacher, self.calibration_set, source_layers, fisher_sampler)
        self.basis = _compute_pca_basis(self.trace.states, self.widths, self.calibration_set)
        self.pooled_target = self._compute_pooled_target()

    def _project_state(self, teacher_state: Tensor) -> Tensor:
        """Project [tokens, teacher hidden] to [tokens, student hidden], with zero mean and unit mean square."""
        centered = teacher_state - self.calibration_set.compute_weighted_mean(teacher_state)
        projected = compute_linear(centered, self.basis.T.contiguous())
        rms = self.calibration_set.compute_weighted_mean(projected.square()).mean().sqrt()
        return projected.div_(rms + 1e-12)

    def _compute_pooled_target(self) -> Tensor:
        """Return the input of the teacher's head as [rows, student hidden], which the first token should hold."""
        final_state = self._project_state(self.trace.states[-1])
        if self.uses_first_token_only and self.teacher.uses_mean_pooling():
            batch_states = self.calibration_set.split_by_batch(final_state)
            return torch.cat([batch.compute_row_means(state) for state, batch in batch_states])
        return final_state[self.calibration_set.first_token_indices]

    def _compute_target(self, teacher_state: Tensor, feeds_head: bool, is_last_layer: bool) -> Tensor:
        """Return the regression target [tokens, student hidden] for `teacher_state` [tokens, teacher hidden].

        Args:
            teacher_state: The activation that the student should reproduce.
            feeds_head: Whether a head reads this layer's first token. That token's target is then `pooled_target`,
                because in a teacher's lower layers it has little information about the text.
            is_last_layer: If False, `pooled_target` is shifted to the mean of the first-token targets that it replaces.
        """
        target = self._project_state(teacher_state)
        if not feeds_head:
            return target
        first_tokens = self.calibration_set.first_token_indices
        if is_last_layer:
            target[first_tokens] = self.pooled_target
        else:
            centered_pooled_target = self.pooled_target - self.pooled_target.mean(0)
            target[first_tokens] = centered_pooled_target + target[first_tokens].mean(0)
        return target

    def _fit_linear(self, linear: ElasticLinear, inputs: TensorsByWidth, targets: TensorsByWidth) -> TensorsByWidth:
        """Fit `linear` at each width in increasing order, with the weights of narrower widths frozen."""
        part_count = len(linear.weight)
        output_sizes = {}
        frozen_shape = (0, 0)
        for width in self.widths:
            target = targets[width].reshape(len(targets[width]), part_count, -1)
            fit_ridge_regression(linear, inputs[width], target, self.calibration_set.token_weights, frozen_shape)
            output_sizes[width] = target.shape[2]
            frozen_shape = (output_sizes[width], inputs[width].shape[1])
        dtype = self.calibration_set.dtype
        return {width: linear(inputs[width].to(dtype), output_sizes[width]) for width in self.widths}

    def _fit_norm(self, norm: ElasticNorm, inputs: TensorsByWidth, target: Tensor) -> TensorsByWidth:
        for width in self.widths:
            fit_norm(norm, inputs[width], target[:, :width], self.calibration_set)
        return {width: norm(inputs[width], str(width)) for width in self.widths}

    def _fit_residual_block(
        self,
        linear: ElasticLinear,
        norm: ElasticNorm,
        residuals: TensorsByWidth,
        inputs: TensorsByWidth,
        target: Tensor,
    ) -> TensorsByWidth:
        """Fit `norm(residuals + linear(inputs))` to `target`."""
        differences = {width: target[:, :width] - residuals[width] for width in self.widths}
        outputs = self._fit_linear(linear, inputs, differences)
        sums = {width: residuals[width] + outputs[width] for width in self.widths}
        return self._fit_norm(norm, sums, target)

    def _compute_embedding_projection(self, tables: dict[str, Tensor | None], target: Tensor) -> Tensor:
        """Return the map [teacher embedding size, student hidden] for the teacher's `tables`, keyed by batch field."""
        teacher = self.teacher
        if isinstance(teacher, ElasticEncoder):
            # Fold in the teacher's embedding LayerNorm: its weight, and its subtraction of the mean over channels.
            norm_weight = teacher.norm.gains[str(teacher.config.hidden_size)]
            projection = norm_weight[:, None] * self.basis
            return projection - projection.mean(0)

        # Other teachers may transform their embeddings in any way before the first layer, so the map is regressed.
        embeddings = []
        for field_name, table in tables.items():
            if table is not None:
                embeddings.append(table[self.calibration_set.get_token_field(field_name)])
        embedding_sum = torch.stack(embeddings).sum(0)
        embedding_size = embedding_sum.shape[1]
        linear = ElasticLinear(embedding_size, self.student.config.hidden_size).to(self.student.device)
        normalized = F.layer_norm(embedding_sum, (embedding_size,))
        fit_ridge_regression(linear, normalized, target[:, None], self.calibration_set.token_weights)
        projection = linear.weight[0].T - linear.weight[0].T.mean(0)
        projection *= EMBEDDING_STD / (embedding_sum @ projection).std()
        return projection

    def fit_embeddings(self) -> TensorsByWidth:
        """Project the teacher's embedding tables, and fit the LayerNorm that follows them."""
        student = self.student
        token_table, position_table, type_table = self.teacher.get_embedding_tables()
        tables = {"tokens": token_table, "positions": position_table, "token_type_ids": type_table}
        target = self._project_state(self.trace.states[0])
        projection = self._compute_embedding_projection(tables, target)

        student.words.set_weight(compute_linear(token_table, projection.T.contiguous()))
        position_count, hidden_size = student.positions.shape
        if position_table is None:  # The teacher has relative positions, so there is no table to project.
            sinusoids = _create_sinusoids(position_count, hidden_size, student.device)
            channel_order = torch.randperm(sinusoids.shape[1])
            student.positions.copy_(sinusoids[:, channel_order] * SINUSOID_SCALE * EMBEDDING_STD)
        else:
            student.positions.copy_(position_table[:position_count] @ projection)
        if type_table is None:  # `segments` is the student's token type embedding table.
            student.segments.mul_(0)
        else:
            student.segments.copy_(type_table @ projection)
        # Every token has a type embedding, so subtracting the mean there centers the sum.
        embedding_mean = self.calibration_set.compute_weighted_mean(self.calibration_set.embed_inputs(student))
        student.segments.sub_(embedding_mean)

        embeddings = self.calibration_set.embed_inputs(student)
        return self._fit_norm(student.norm, {width: embeddings[:, :width] for width in self.widths}, target)

    def _compute_teacher_qkv(self, layer_index: int, mean_pools_first_token: bool) -> Tensor:
        """Return a teacher layer's queries, keys and values [tokens, 3, student heads, head size].

        Heads are in decreasing order of importance. With `mean_pools_first_token`, each row's first query is zero.
        """
        state = self.trace.states[layer_index].to(self.calibration_set.dtype)
        weight, bias = self.teacher.get_layer_weights(layer_index)[0]  # The fused QKV projection.
        qkv = compute_linear(state, weight.to(state.dtype), bias.to(state.dtype))
        qkv = qkv.view(len(state), 3, -1, self.student.head_size)
        if not isinstance(self.teacher, ElasticEncoder):
            # Adam's step sizes suit weights of BERT's scale. Give queries and keys equal RMS, which preserves the
            # attention scores, and give values unit RMS.
            query_rms, key_rms, value_rms = qkv.float().square().mean((0, 2, 3)).sqrt()
            scales = torch.stack([(key_rms / query_rms).sqrt(), (query_rms / key_rms).sqrt(), 1 / value_rms])
            qkv *= scales.to(qkv.dtype)[:, None, None]
        if mean_pools_first_token:  # A zero query attends uniformly.
            qkv[self.calibration_set.first_token_indices, 0] = 0
        head_indices = _repeat_to_length(self.trace.head_order[layer_index], self.student.config.num_heads)
        return qkv[:, :, head_indices]

    def _compute_teacher_pre_activations(self, layer_index: int, neuron_count: int) -> Tensor:
        """Return [tokens, neuron_count] for a teacher layer's most important feed-forward neurons."""
        inputs = self.trace.feed_forward_inputs[layer_index].to(self.calibration_set.dtype)
        neuron_indices = _repeat_to_length(self.trace.neuron_order[layer_index], neuron_count)
        weight, bias = self.teacher.get_layer_weights(layer_index)[2]  # The feed-forward input projection.
        weight = weight[neuron_indices].to(inputs.dtype)
        bias = bias[neuron_indices].to(inputs.dtype)
        pre_activations = compute_linear(inputs, weight, bias)
        if self.student.config.activation == "relu":  # ReLU commutes with scaling, which the next regression absorbs.
            return pre_activations / pre_activations.std()
        return pre_activations

    def _compute_qkv_targets(self, source_layers: list[int], feeds_head: bool) -> TensorsByWidth:
        """Return [tokens, 3, heads, head size] by width, with heads taken alternately from `source_layers`."""
        qkv_by_layer = []
        for layer_index in source_layers:
            # Only the last layer of a teacher with first-token pooling has learned to pool the text into that token.
            lacks_learned_pooling = layer_index < self.last_teacher_layer or self.teacher.uses_mean_pooling()
            qkv_by_layer.append(self._compute_teacher_qkv(layer_index, feeds_head and lacks_learned_pooling))
        qkv = _interleave_tensors(qkv_by_layer, dim=2, size=self.student.config.num_heads)
        return {width: qkv[:, :, : width // self.student.head_size] for width in self.widths}

    def _compute_pre_activation_targets(self, source_layers: list[int]) -> TensorsByWidth:
        """Return [tokens, intermediate size] by width, with neurons taken alternately from `source_layers`."""
        config = self.student.config
        neurons_per_layer = math.ceil(config.intermediate_size / len(source_layers))
        layer_targets = [self._compute_teacher_pre_activations(index, neurons_per_layer) for index in source_layers]
        pre_activations = _interleave_tensors(layer_targets, dim=1, size=config.intermediate_size)
        return {width: pre_activations[:, : config.get_intermediate_size(width)] for width in self.widths}

    def fit_layer(self, depth: int, states: TensorsByWidth) -> TensorsByWidth:
        """Fit the student's layer number `depth`, counted from 1, on its inputs `states`."""
        layer = self.student.layers[depth - 1]
        block_start, block_end = self.teacher_blocks[depth - 1]
        is_last_layer = depth == len(self.teacher_blocks)
        ends_subnet = any(shape.num_layers == depth for shape in self.student.shapes)
        feeds_head = self.uses_first_token_only and ends_subnet
        source_layers = [block_start]
        if feeds_head and block_start < self.last_teacher_layer:
            # The layer must also act as a last layer, so every second head and neuron comes from the teacher's last.
            source_layers = [self.last_teacher_layer, block_start]

        # Self-attention. `mix` is its output projection.
        qkv = self._fit_linear(layer.qkv, states, self._compute_qkv_targets(source_layers, feeds_head))
        head_size = self.student.head_size
        contexts = {width: self.calibration_set.compute_self_attention(qkv[width], head_size) for width in self.widths}
        target = self._compute_target(self.trace.feed_forward_inputs[block_start], feeds_head, is_last_layer)
        states = self._fit_residual_block(layer.mix, layer.mix_norm, states, contexts, target)

        # Feed-forward block. `expand` and `contract` are its input and output projections.
        intermediates = self._fit_linear(layer.expand, states, self._compute_pre_activation_targets(source_layers))
        intermediates = {width: layer.activation(intermediates[width]) for width in self.widths}
        target = self._compute_target(self.trace.states[block_end], feeds_head, is_last_layer)
        return self._fit_residual_block(layer.contract, layer.out_norm, states, intermediates, target)


@torch.no_grad()
def initialize_by_least_squares(
    student: ElasticEncoder,
    teacher: EncoderModel,
    rows: PackedSequences,
    dtype: torch.dtype,
    fits_tokens: bool = False,
    fisher_sampler: FisherSampler | None = None,
) -> None:
    """Overwrite the student's embeddings, layers and heads with a fit to the teacher on the calibration `rows`.

    `HeadSolver` describes `fits_tokens`, and `TeacherTrace` describes `fisher_sampler`.
    """
    layer_solver = _LayerSolver(student, teacher, rows, dtype, fisher_sampler)
    head_solver = HeadSolver(student, teacher, layer_solver.calibration_set, layer_solver.trace.states[-1], fits_tokens)
    states = layer_solver.fit_embeddings()
    for depth in range(1, student.config.num_layers + 1):
        states = layer_solver.fit_layer(depth, states)
        for shape in student.shapes:
            if shape.num_layers == depth:
                head_solver.fit_head(shape, states[shape.hidden_size])


@torch.no_grad()
def fit_relation_projections(
    projections: dict[str, ElasticLinear],
    student: ElasticEncoder,
    teacher: EncoderModel,
    layer: int,
    rows: PackedSequences,
    dtype: torch.dtype,
) -> None:
    """Fit `projections`, keyed by shape, from each subnet's final state to the Q, K and V of the teacher's `layer`."""
    calibration_set = CalibrationSet(rows, student.device, dtype, uses_first_token_only=False)
    qkv = torch.cat(
        [batch.remove_padding(teacher(batch, logits=False, qkv_layer=layer).qkv) for batch in calibration_set.batches]
    )
    target = qkv.view(len(qkv), 3, -1)  # [tokens, 3, teacher heads * head size]
    for shape, state in calibration_set.compute_states(student).items():
        fit_ridge_regression(projections[str(shape)], state, target, calibration_set.token_weights)
