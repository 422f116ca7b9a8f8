"""The work of one training run, from its recipe, the size of its data and the FLOPs of its models.

The constants are fitted to CPU runs with an all-MiniLM-L6-v2 teacher. docs/commands.md gives their limits.
"""

import math
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from stages.config import DistillationConfig, ModelShape, TrainingConfig
from stages.config.task_kinds import TaskCapabilities
from stages.core.transfer_schedule import TransferSchedule
from stages.model_config import ModelConfig
from stages.training import recipes

# Element-wise operations and the optimizer cost as much as the matrix products in a model of this hidden size.
OVERHEAD_HIDDEN_SIZE = 240
RELATION_LOSS_FACTOR = 1.15  # The cost of a student's step with the relation loss, relative to one without it.
SOAP_LAYER_FLOPS = 78  # Times the cube of the hidden size: one layer's covariances and rotations in one step.
INT8_TEACHER_FACTOR = 0.6  # The cost of a teacher's forward pass in int8, relative to fp32.
INITIALIZATION_TOKENS = 20_000  # The size of the sample of training rows that initial weights are fitted on.
FITTED_INITIALIZATION_PASSES = 5  # In forward passes of the teacher over INITIALIZATION_TOKENS.
EVALUATIONS_PER_CYCLE = 4
SANDWICH_WIDTH_COUNT = 3  # The number of hidden sizes that `subnets: sandwich` trains in each step.
# The element sizes in the teacher's cache: hidden states are fp16, and queries, keys and values are counted as fp32.
STATE_BYTES = 2
QKV_BYTES = 4


@dataclass(frozen=True)
class Workload:
    """An amount of training.

    Attributes:
        steps: The number of optimizer steps.
        tokens: The number of tokens that they train on.
        flops: The cost of those steps, their initialization and their evaluation, in FLOPs of matrix multiplication
            that would take the same time.
        timed_seconds: The duration of the runs that set `minutes`, which the other fields exclude.
    """

    steps: int = 0
    tokens: float = 0.0
    flops: float = 0.0
    timed_seconds: float = 0.0

    def __add__(self, other: "Workload") -> "Workload":
        return Workload(
            self.steps + other.steps,
            self.tokens + other.tokens,
            self.flops + other.flops,
            self.timed_seconds + other.timed_seconds,
        )


class WorkloadRange(NamedTuple):
    """The work if every run stops at its first opportunity, and if none stops early."""

    minimum: Workload
    maximum: Workload


class DatasetSize(NamedTuple):
    """The size of a run's data. The token counts include special tokens."""

    row_count: int
    token_count: float
    dev_token_count: float

    @property
    def mean_length(self) -> float:
        """The mean number of tokens in a training row."""
        return self.token_count / self.row_count

    def compute_batch_tokens(self, batch_size: int) -> float:
        """Return the mean number of tokens in a batch."""
        return self.token_count / math.ceil(self.row_count / batch_size)


def resize_model(model: ModelConfig, shape: ModelShape) -> ModelConfig:
    """Return the architecture of a student of `model` that has `shape`."""
    return replace(
        model,
        num_layers=shape.num_layers,
        hidden_size=shape.hidden_size,
        num_heads=max(1, model.num_heads * shape.hidden_size // model.hidden_size),
        intermediate_size=model.get_intermediate_size(shape.hidden_size),
    )


def _estimate_forward_cost(model: ModelConfig, data: DatasetSize) -> float:
    """Return the cost of one token's forward pass, in the unit of `Workload.flops`."""
    flops = model.estimate_flops_per_token(data.mean_length)
    return flops * (1 + OVERHEAD_HIDDEN_SIZE / model.hidden_size)


def _count_steps(settings: TrainingConfig, data: DatasetSize, augment_fraction: float = 0.0) -> int:
    if settings.steps is not None:
        return settings.steps
    assert settings.epochs is not None
    steps_per_epoch = math.ceil(data.row_count / settings.batch_size) / (1 - augment_fraction)
    return math.ceil(settings.epochs * steps_per_epoch)


def _create_timed_range(minutes: float) -> WorkloadRange:
    workload = Workload(timed_seconds=60 * minutes)
    return WorkloadRange(workload, workload)


def _subtract_completed_steps(workload: Workload, completed_steps: int) -> Workload:
    if not completed_steps:
        return workload
    remaining_steps = max(0, workload.steps - completed_steps)
    fraction = remaining_steps / max(1, workload.steps)
    return Workload(remaining_steps, workload.tokens * fraction, workload.flops * fraction)


def estimate_teacher_workload(
    requested: TrainingConfig, model: ModelConfig, data: DatasetSize, completed_steps: int = 0
) -> WorkloadRange:
    """Return the work of fine-tuning `model`, after the `completed_steps` that a checkpoint holds."""
    settings = recipes.apply_teacher_defaults(requested, model, data.row_count)
    if settings.minutes:
        return _create_timed_range(settings.minutes)
    step_count = _count_steps(settings, data)
    token_count = step_count * data.compute_batch_tokens(settings.batch_size)
    inference_tokens = min(INITIALIZATION_TOKENS, data.token_count) + EVALUATIONS_PER_CYCLE * data.dev_token_count
    flops = _estimate_forward_cost(model, data) * (recipes.TRAINING_COST_FACTOR * token_count + inference_tokens)
    workload = _subtract_completed_steps(Workload(step_count, token_count, flops), completed_steps)
    return WorkloadRange(workload, workload)


class RoundEstimator:
    """Estimates the work of a distillation round.

    Args:
        requested: The round's settings, with its sizes resolved and before its recipe is applied.
        teacher: The architecture of the model that the round learns from.
        data: The size of the round's data.
        capabilities: The capabilities of the task's kind, or None without a task.
    """

    def __init__(
        self,
        requested: DistillationConfig,
        teacher: ModelConfig,
        data: DatasetSize,
        capabilities: TaskCapabilities | None,
    ) -> None:
        self.teacher = teacher
        self.data = data
        self.has_task = capabilities is not None
        self.settings = recipes.apply_distillation_defaults(
            requested, data.row_count, capabilities, has_labels=True, teacher=teacher
        )
        self.batch_tokens = data.compute_batch_tokens(self.settings.batch_size)
        augment_fraction = self.settings.augment or 0.0
        self.schedule = TransferSchedule(
            first_cycle_steps=0, first_fraction=augment_fraction, later_fraction=augment_fraction, use_count=1
        )
        if self.settings.transfer_set:
            has_default_augment = requested.augment is None
            self.schedule = recipes.plan_transfer_schedule(self.settings, has_default_augment, data.row_count, teacher)

    def _can_cache_teacher(self) -> bool:
        settings = self.settings
        bytes_per_token = 0
        if settings.losses.relation:
            bytes_per_token += QKV_BYTES * self.teacher.get_feature_size("qkv")
        if settings.losses.hidden:
            bytes_per_token += STATE_BYTES * self.teacher.hidden_size
        return not settings.matches and bytes_per_token * self.data.token_count <= settings.cache_gb * 1e9

    def _count_teacher_tokens(self, step_count: int) -> float:
        """Return the number of tokens that the teacher reads for the first `step_count` steps."""
        settings = self.settings
        if not (settings.losses.logits or settings.losses.relation or settings.matches):
            return 0.0
        schedule = self.schedule
        first_step_count = min(step_count, schedule.first_cycle_steps)
        synthetic_steps = first_step_count * schedule.first_fraction
        synthetic_steps += (step_count - first_step_count) * schedule.later_fraction
        dataset_tokens = (step_count - synthetic_steps) * self.batch_tokens
        if self._can_cache_teacher():
            dataset_tokens = min(dataset_tokens, self.data.token_count)
        return dataset_tokens + synthetic_steps * self.batch_tokens / schedule.use_count

    def _estimate_teacher_flops(self, step_count: int) -> float:
        settings = self.settings
        token_count = self._count_teacher_tokens(step_count)
        may_quantize = self.has_task and self.teacher.is_native and settings.precision == "auto"
        if may_quantize and (settings.transfer_set or settings.effort):
            token_count *= INT8_TEACHER_FACTOR
        if settings.init == "fitted":
            token_count += FITTED_INITIALIZATION_PASSES * min(INITIALIZATION_TOKENS, self.data.token_count)
        return token_count * _estimate_forward_cost(self.teacher, self.data)

    def _estimate_student_flops(self, step_count: int, cycle_count: int) -> float:
        settings = self.settings
        deepest_shapes = [shape for shape in settings.shapes if shape.num_layers == settings.shapes[0].num_layers]
        # The subnets of one width share the forward pass of the deepest.
        forward_cost = 0.0
        for shape in deepest_shapes:
            forward_cost += _estimate_forward_cost(resize_model(self.teacher, shape), self.data)
        training_cost = recipes.TRAINING_COST_FACTOR * forward_cost
        if settings.subnets == "sandwich":
            training_cost *= min(1, SANDWICH_WIDTH_COUNT / len(deepest_shapes))
        if settings.losses.relation:
            training_cost *= RELATION_LOSS_FACTOR
        evaluation_count = 1 + EVALUATIONS_PER_CYCLE * cycle_count  # One evaluation precedes training.
        evaluation_flops = forward_cost * evaluation_count * self.data.dev_token_count
        step_flops = training_cost * self.batch_tokens
        if settings.optimizer == "soap":
            step_flops += SOAP_LAYER_FLOPS * settings.shapes[0].num_layers * settings.shapes[0].hidden_size ** 3
        return step_flops * step_count + evaluation_flops

    def estimate_workload(self, completed_steps: int = 0) -> WorkloadRange:
        """Return the round's work, after the `completed_steps` that a checkpoint holds."""
        settings = self.settings
        if settings.minutes:
            return _create_timed_range(settings.minutes)
        total_steps = _count_steps(settings, self.data, self.schedule.first_fraction)
        cycle_lengths = recipes.get_cycle_lengths(settings)
        workloads = []  # The work up to each cycle's end at which the round can stop.
        for cycle_count, cycle_end in enumerate(accumulate(cycle_lengths), start=1):
            step_count = total_steps * cycle_end // sum(cycle_lengths)
            is_last_cycle = cycle_count == len(cycle_lengths)
            can_stop = self.has_task and step_count > completed_steps
            if not (can_stop or is_last_cycle):
                continue
            flops = self._estimate_student_flops(step_count, cycle_count) + self._estimate_teacher_flops(step_count)
            workload = Workload(step_count, step_count * self.batch_tokens, flops)
            workloads.append(_subtract_completed_steps(workload, completed_steps))
        return WorkloadRange(workloads[0], workloads[-1])


def sum_workloads(ranges: list[WorkloadRange]) -> WorkloadRange:
    """Return the work of all the runs in `ranges`."""
    minimum = sum((workload_range.minimum for workload_range in ranges), Workload())
    maximum = sum((workload_range.maximum for workload_range in ranges), Workload())
    return WorkloadRange(minimum, maximum)
