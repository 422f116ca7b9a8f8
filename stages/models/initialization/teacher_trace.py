"""A teacher's activations on a calibration set, and the importance of its attention heads and feed-forward neurons.

The importance of a head or neuron is the expected loss from replacing its output with its mean, which the Fisher
information approximates (Theis et al. 2018, arXiv 1801.05787). Without that loss, it is the variance of its output.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stages.models.architectures.bert import ElasticEncoder
from stages.models.base import EncoderModel, LayerTrace
from stages.models.batch import Batch
from stages.models.initialization.calibration import CALIBRATION_BATCH_TOKENS, CalibrationSet
from stages.tasks import Kind

# About this many evenly spaced calibration batches rank the heads and neurons. A backward pass doubles a batch's cost.
IMPORTANCE_BATCH_COUNT = 3
MIN_CURVATURE = 1e-16  # A plugin's loss may have none, as the absolute error does.

# Maps a batch's logits to a random scalar. Its gradient's covariance is proportional to the logit loss's Hessian.
FisherSampler = Callable[[Tensor, Batch], Tensor]


class LayerImportance(NamedTuple):
    """The importance of one layer's attention heads, [heads], and of its feed-forward neurons, [intermediate_size]."""

    heads: Tensor
    neurons: Tensor


def _compute_loss_curvature(kind: Kind, temperature: float, items: Tensor) -> Tensor:
    """Return [items, classes]: the second derivatives at `items` of a logit loss that is a sum over the classes."""
    student_items = items.detach().requires_grad_()
    loss = kind.compute_logit_loss(student_items, items.detach(), temperature).sum()
    (gradient,) = torch.autograd.grad(loss, student_items, create_graph=True)
    (curvature,) = torch.autograd.grad(gradient.sum(), student_items)
    return curvature.abs().clamp(min=MIN_CURVATURE)


def sample_fisher_loss(kind: Kind, temperature: float, logits: Tensor, batch: Batch) -> Tensor:
    """The `FisherSampler` of a task."""
    items, item_mask = kind.flatten_logits(logits.float(), batch)
    if item_mask is not None:
        items = items[item_mask]
    noise = torch.randn(items.shape).to(items.device)
    if not kind.uses_softmax:
        curvature = _compute_loss_curvature(kind, temperature, items)
        return (noise * curvature.sqrt() * items).sum()
    log_probabilities = (items / temperature).log_softmax(-1)
    root_probabilities = log_probabilities.detach().exp().sqrt()
    return (noise * root_probabilities * log_probabilities).sum()


def _center_activations(activations: Tensor, batch: Batch) -> Tensor:
    """Convert [positions, channels] to fp32 [tokens, channels] with zero mean."""
    token_activations = batch.remove_padding(activations.detach()).float()
    return token_activations - token_activations.mean(0)


def _compute_added_variance(inputs: Tensor, weight: Tensor, batch: Batch) -> Tensor:
    """Return [channels]: the variance that each channel of `inputs` adds through `weight`, summed over tokens."""
    return _center_activations(inputs, batch).square().sum(0) * weight.float().square().sum(0)


def _compute_variance_importance(
    teacher: EncoderModel, layer_index: int, trace: LayerTrace, batch: Batch
) -> LayerImportance:
    _qkv, attention_output, _up_projection, down_projection = teacher.get_layer_weights(layer_index)
    channel_variance = _compute_added_variance(trace.attention_context, attention_output[0], batch)
    neuron_variance = _compute_added_variance(trace.feed_forward_activation, down_projection[0], batch)
    return LayerImportance(channel_variance.view(-1, teacher.head_size).sum(1), neuron_variance)


def _sum_squared_effects(activations: Tensor, gradient: Tensor, group_size: int, batch: Batch) -> Tensor:
    """Return [groups]: the squared first-order effect of each group of channels, summed over tokens."""
    effects = _center_activations(activations, batch) * batch.remove_padding(gradient)
    group_effects = effects.view(len(effects), -1, group_size).sum(2)
    return group_effects.square().sum(0)


def _compute_fisher_importance(
    loss: Tensor, traces: Sequence[LayerTrace], head_size: int, batch: Batch
) -> list[LayerImportance]:
    """Backpropagate `loss`, the result of a `FisherSampler`, to each of `traces`."""
    contexts = [trace.attention_context for trace in traces]
    activations = [trace.feed_forward_activation for trace in traces]
    gradients = torch.autograd.grad(loss, contexts + activations)
    importances = []
    for index, (context, activation) in enumerate(zip(contexts, activations, strict=True)):
        heads = _sum_squared_effects(context, gradients[index], head_size, batch)
        neurons = _sum_squared_effects(activation, gradients[len(traces) + index], 1, batch)
        importances.append(LayerImportance(heads, neurons))
    return importances


def _trace_and_score_batch(
    teacher: EncoderModel, batch: Batch, layer_indices: Sequence[int], fisher_sampler: FisherSampler | None
) -> tuple[list[LayerTrace], Tensor, list[LayerImportance]]:
    """Return the result of `teacher.trace_layers`, and the importances in each layer of `layer_indices`."""
    if fisher_sampler and isinstance(teacher, ElasticEncoder):
        head = teacher.heads[str(teacher.shapes[0])]
        with torch.enable_grad():
            traces, final_state = teacher.trace_layers(batch)
            logits = head(final_state, batch, dropout_rate=0.0, token_embedding=teacher.words)
            loss = fisher_sampler(teacher.apply_crf(logits, batch), batch)
        scored_traces = [traces[index] for index in layer_indices]
        return traces, final_state, _compute_fisher_importance(loss, scored_traces, teacher.head_size, batch)
    traces, final_state = teacher.trace_layers(batch)
    importances = [_compute_variance_importance(teacher, index, traces[index], batch) for index in layer_indices]
    return traces, final_state, importances


def _rank_by_sum(importances: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(importances)).sum(0).argsort(descending=True, stable=True)


class TeacherTrace:
    """A teacher's activations on a calibration set.

    Args:
        teacher: The frozen teacher.
        calibration_set: The rows that it runs on.
        source_layers: The indices of the layers whose heads and neurons the student takes.
        fisher_sampler: The task's, or None to rank by variance. It is ignored for a teacher that runs on
            transformers, and if a row exceeds `CALIBRATION_BATCH_TOKENS`, which bounds the backward pass's memory.

    Attributes:
        states: The input [tokens, hidden] of each layer, followed by the final hidden state.
        feed_forward_inputs: For each of `source_layers`, the input [tokens, hidden] of its feed-forward block.
        head_order: For each of `source_layers`, its attention heads by decreasing importance.
        neuron_order: The same for its feed-forward neurons.
    """

    @torch.no_grad()
    def __init__(
        self,
        teacher: EncoderModel,
        calibration_set: CalibrationSet,
        source_layers: Sequence[int],
        fisher_sampler: FisherSampler | None,
    ) -> None:
        if any(batch.max_sequence_length > CALIBRATION_BATCH_TOKENS for batch in calibration_set.batches):
            fisher_sampler = None
        states_by_batch = []
        importances_by_batch = []
        inputs_by_layer: dict[int, list[Tensor]] = {index: [] for index in source_layers}
        layer_indices = list(inputs_by_layer)
        batches = calibration_set.batches
        stride = max(1, len(batches) // IMPORTANCE_BATCH_COUNT)
        for batch_index, batch in enumerate(batches):
            if batch_index % stride == stride // 2:
                traces, final_state, importances = _trace_and_score_batch(teacher, batch, layer_indices, fisher_sampler)
                importances_by_batch.append(importances)
            else:
                traces, final_state = teacher.trace_layers(batch)
            states = [trace.layer_input for trace in traces] + [final_state]
            states_by_batch.append([batch.remove_padding(state.detach()) for state in states])
            for index, inputs in inputs_by_layer.items():
                inputs.append(batch.remove_padding(traces[index].feed_forward_input.detach()))

        self.states = [torch.cat(layer_states) for layer_states in zip(*states_by_batch, strict=True)]
        self.feed_forward_inputs = {index: torch.cat(inputs) for index, inputs in inputs_by_layer.items()}
        self.head_order: dict[int, Tensor] = {}
        self.neuron_order: dict[int, Tensor] = {}
        for index, *layer_importances in zip(layer_indices, *importances_by_batch, strict=True):
            self.head_order[index] = _rank_by_sum([importance.heads for importance in layer_importances])
            self.neuron_order[index] = _rank_by_sum([importance.neurons for importance in layer_importances])
