"""The step executor that pads batches to a few shapes, and replays each step as CUDA graphs."""

import logging
from functools import partial

import torch
from torch import Tensor
from typing_extensions import override

from stages.config import TrainingConfig
from stages.data.sequences import PackedSequences
from stages.distributed.parallelize import FsdpRoot
from stages.models.batch import Batch, StaticShape
from stages.models.layers.kernels import enable_fusion
from stages.training.executors.eager import EagerStepExecutor
from stages.training.executors.graph_cache import GraphCache, GraphRecorder, Outputs, State
from stages.training.objective import Objective
from stages.training.state import PreparedBatch, StepContext

logger = logging.getLogger(__name__)

MIN_STATIC_LENGTH = 16


def get_static_length(length: int) -> int:
    """Return the first of 16, 24, 32, 48, 64, 96, 128, ... that is at least `length`."""
    if length <= MIN_STATIC_LENGTH:
        return MIN_STATIC_LENGTH
    power_of_two = 1 << (length - 1).bit_length()
    intermediate_length = power_of_two * 3 // 4
    if length <= intermediate_length:
        return intermediate_length
    return power_of_two


class GraphedStepExecutor(EagerStepExecutor):
    """Replays the forward pass, the backward pass, clipping and the update as one graph.

    The teacher's pass is a second graph, so one training graph serves cached, replayed and computed teacher outputs.
    If a graph fails or memory runs out, the rest of the run is eager. `EagerStepExecutor` documents the arguments.

    Attributes:
        graphs: The graphs, or None once the run is eager.
        uses_fusion: Whether graphed steps run inside `enable_fusion`.
    """

    warmup_run_count = 2  # The capture and the verification.

    def __init__(
        self, objective: Objective, settings: TrainingConfig, seed: int, fsdp_root: FsdpRoot, recorder: GraphRecorder
    ) -> None:
        super().__init__(objective, settings, seed, fsdp_root)
        self.batch_size = settings.batch_size
        self.graphs: GraphCache | None = GraphCache(recorder)
        self.uses_fusion = self.distributed.parallelism.fused_kernels
        # The learning rate, each term's weight and each term's divisor. A Python number would be constant in a graph.
        self._scalars = torch.zeros(1 + 2 * len(objective.loss_weights), device=self.distributed.device)

    @override
    def prepare_batch(self, rows: PackedSequences) -> PreparedBatch:
        if self.graphs is None or len(rows) == 0:
            return super().prepare_batch(rows)
        row_count = max(self.batch_size, len(rows))
        length = get_static_length(int(rows.lengths.max()))
        static_batch = self.objective.prepare_static_batch(rows, StaticShape(row_count, length))
        return PreparedBatch(rows, [static_batch])

    @override
    def run_step(self, batch: PreparedBatch, context: StepContext) -> None:
        if self.graphs is None or len(batch.rows) == 0:
            super().run_step(batch, context)
            return
        try:
            with enable_fusion(self.uses_fusion):
                self._run_graphed_step(self.graphs, batch, context)
        except torch.OutOfMemoryError:
            pass  # The retry is outside this block, whose traceback keeps the failed pass's tensors alive.
        else:
            if self.graphs.failure_reason:
                self._disable_graphs(self.graphs.failure_reason)
            return
        self._disable_graphs("the GPU ran out of memory")
        super().run_step(self.prepare_batch(batch.rows), context)

    def _disable_graphs(self, reason: str) -> None:
        logger.warning(f"Continuing without CUDA graphs, because {reason}.")
        self.graphs = None

    def _run_graphed_step(self, graphs: GraphCache, batch: PreparedBatch, context: StepContext) -> None:
        (host_batch,) = batch.micro_batches
        device_batch = host_batch.to(self.distributed.device)
        device_batch = self.objective.attach_teacher_outputs(device_batch, partial(self._run_teacher, graphs))
        self._write_scalars(batch.rows, context)
        self._seed_dropout(context.step)
        update_count = self.optimizer.update_count
        graph_name = ("step", self.objective.get_step_variant(context))
        outputs = graphs.run(graph_name, partial(self._compute_step, context), device_batch, self._get_state)
        self.is_loss_finite &= outputs["is_finite"]
        # A capture calls `optimizer.step` without an update, and a replay updates without calling it.
        self.optimizer.update_count = update_count + 1

    def _run_teacher(self, graphs: GraphCache, batch: Batch) -> Outputs:
        """Return copies of the teacher graph's outputs, because the objective may keep them for later steps."""
        outputs = graphs.run("teacher", self.objective.compute_teacher_outputs, batch)
        return {name: tensor.clone() for name, tensor in outputs.items()}

    def _write_scalars(self, rows: PackedSequences, context: StepContext) -> None:
        loss_weights = self.objective.get_loss_weights(context.step, context.total_steps)
        divisors = self._get_loss_divisors(rows)
        scalars = torch.tensor([context.lr, *loss_weights.values(), *divisors.values()])
        if self._scalars.is_cuda:
            scalars = scalars.pin_memory()
        self._scalars.copy_(scalars, non_blocking=True)

    def _compute_step(self, context: StepContext, batch: Batch) -> Outputs:
        """Run the part of a step that a graph captures. The gradients and the losses are returned for verification."""
        term_names = list(self.objective.loss_weights)
        lr = self._scalars[0]
        weights, divisors = self._scalars[1:].chunk(2)
        weights_by_name = dict(zip(term_names, weights, strict=True))
        divisors_by_name = dict(zip(term_names, divisors, strict=True))
        self.optimizer.buffer.zero_()
        self._backpropagate(batch, context, weights_by_name, divisors_by_name)
        is_finite = self.optimizer.step(lr)
        return {"losses": self.optimizer.losses, "gradients": self.optimizer.gradients, "is_finite": is_finite}

    def _get_state(self) -> State:
        weights: list[Tensor] = [parameter.detach() for parameter in self.optimizer.parameters]
        return {"weights": weights, "optimizer state": self.optimizer.list_state_tensors()}
