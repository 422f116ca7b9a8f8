"""Default hyperparameters that depend on the data or the model.

`benchmarks/recipes.py` holds the experiments behind these values. The time estimate applies them in Luigi's process,
so this module imports neither torch nor numpy.
"""

import math
from statistics import fmean
from typing import NamedTuple, Protocol

from stages.config import (
    CYCLE_LENGTHS_BY_EFFORT,
    DistillationConfig,
    FeatureLossConfig,
    LossWeightsConfig,
    TrainingConfig,
)
from stages.core.errors import StillhouseError
from stages.core.transfer_schedule import TransferSchedule
from stages.model_config import ModelConfig

TEACHER_BASE_LR = 1e-4
TEACHER_REFERENCE_SIZE = 6 * 384  # Layers times hidden size. Larger teachers get a lower learning rate.
# A student's default learning rate is this value for its `init`, divided by its hidden size. A good
# initialization needs small updates, and Adam's updates have more effect in a wider model.
LR_TIMES_HIDDEN_SIZE = {"fitted": 0.055, "model": 0.04, "sliced": 0.12, "random": 0.12}
SOAP_REFERENCE_TEACHER_WIDTH = 384  # With SOAP, the students of a wider teacher need a proportionally lower rate.
T5_STUDENT_LR = 1.5e-3
PRETRAINING_LR_FACTOR = 4
ADAFACTOR_LR_FACTOR = 25  # Its updates are relative to the magnitude of the weights, which is about 0.04.

SMALL_DATASET_ROW_COUNT = 50_000  # Only a dataset with fewer rows is augmented by default.
DEFAULT_AUGMENT_FRACTION = 0.4
MIN_EPOCHS_FOR_AUGMENTATION = 3  # Augmentation helps only once the real rows have been read a few times.
MAX_EPOCH_MULTIPLIER = 3

# The fractions of a transfer set's steps that are synthetic: in the first cycle, and in the later ones.
SMALL_DATASET_SYNTHETIC_FRACTIONS = (0.5, 0.75)
LARGE_DATASET_SYNTHETIC_FRACTIONS = (0.2, 0.5)
MAX_SYNTHETIC_USE_COUNT = 4  # The maximum number of steps that train on one synthetic batch.
TRAINING_COST_FACTOR = 3  # A forward and a backward pass, relative to a forward pass.
# The defaults of `losses.hidden` in a round with a transfer set. Only SOAP gains from the higher weight.
HIDDEN_LOSS_WEIGHT = 2.0
SOAP_HIDDEN_LOSS_WEIGHT = 20.0

# The transfer set of an encoder-decoder, whose targets the teacher generates before training.
GENERATED_SYNTHETIC_FRACTION = 0.75
GENERATED_USE_COUNT = 2  # Epochs over the synthetic inputs in the first cycle, unless MAX_SYNTHETIC_INPUTS applies.
MAX_SYNTHETIC_INPUTS = 200_000
DECODER_STATE_MATCH = FeatureLossConfig(feature="hidden", side="decoder", layers="last", only=1, weight=3.0)


class KindLike(Protocol):
    """What the recipes read of a task kind. Both a `Kind` and its `TaskCapabilities` provide it."""

    @property
    def supports_augmentation(self) -> bool:
        """See `TaskCapabilities.supports_augmentation`."""

    @property
    def is_search(self) -> bool:
        """See `TaskCapabilities.is_search`."""


class DefaultDuration(NamedTuple):
    """A number of epochs, with bounds on the total number of examples that training reads."""

    epochs: int
    min_examples: int
    max_examples: int

    def compute_step_count(self, row_count: int, batch_size: int) -> int:
        """Return the steps in `epochs`, extended for a small dataset and limited for a large one.

        The result is at least one epoch, and at most MAX_EPOCH_MULTIPLIER times `epochs`.
        """
        example_count = self.epochs * row_count
        if example_count < self.min_examples:
            example_count = min(self.min_examples, MAX_EPOCH_MULTIPLIER * example_count)
        example_count = min(example_count, self.max_examples)
        example_count = max(example_count, row_count)
        return math.ceil(example_count / batch_size)


TEACHER_DURATION = DefaultDuration(epochs=3, min_examples=12_000, max_examples=1_000_000)
MINILM_DURATION = DefaultDuration(epochs=2, min_examples=8_000, max_examples=2_000_000)
STUDENT_DURATION = DefaultDuration(epochs=6, min_examples=24_000, max_examples=2_000_000)
# A search task has several rows for each document, and they are long.
SEARCH_DURATION = DefaultDuration(epochs=2, min_examples=24_000, max_examples=2_000_000)


def _resolve_learning_rate(settings: TrainingConfig, default_adamw_lr: float) -> float:
    if settings.lr:
        return settings.lr
    lr = default_adamw_lr * (settings.lr_scale or 1)
    if settings.optimizer == "adafactor":
        return lr * ADAFACTOR_LR_FACTOR
    return lr


def _resolve_duration(settings: TrainingConfig, row_count: int, default: DefaultDuration) -> dict[str, int]:
    """Return the update to `settings` that sets `steps`, or no update if it already has a duration."""
    if settings.has_duration:
        return {}
    return {"steps": default.compute_step_count(row_count, settings.batch_size)}


def apply_teacher_defaults(
    settings: TrainingConfig, model: ModelConfig, row_count: int, pretrain: bool = False
) -> TrainingConfig:
    """Return `settings` with the learning rate and the duration set.

    Args:
        settings: The user's training settings. Values that are set are kept.
        model: The teacher's architecture.
        row_count: The number of rows in one epoch.
        pretrain: True if the teacher is trained from random weights.
    """
    default_lr = TEACHER_BASE_LR
    if pretrain or model.family == "t5":  # T5's weights have larger magnitudes than BERT's.
        default_lr *= PRETRAINING_LR_FACTOR
    relative_size = TEACHER_REFERENCE_SIZE / (model.num_layers * model.hidden_size)
    default_lr *= min(1, math.sqrt(relative_size))
    lr = _resolve_learning_rate(settings, default_lr)
    duration = _resolve_duration(settings, row_count, TEACHER_DURATION)
    return settings.model_copy(update={"lr": lr, **duration})


def has_generated_transfer_set(settings: DistillationConfig) -> bool:
    """Return whether `settings`, whose sizes are resolved, train an encoder-decoder on a transfer set."""
    return bool(settings.transfer_set and settings.decoder_layers)


def _resolve_loss_weights(settings: DistillationConfig, kind: KindLike | None, has_labels: bool) -> LossWeightsConfig:
    """Return `settings.losses` with a default `relation` weight, and with `labels` set to 0 unless `has_labels`."""
    losses = settings.losses
    if losses.relation is None:
        # With logits available, a supernet gains less from the relation loss than that loss costs in time.
        uses_relation_loss = settings.method == "minilm" or not kind
        losses = losses.model_copy(update={"relation": float(uses_relation_loss)})
    has_encoder_transfer_set = settings.transfer_set and not has_generated_transfer_set(settings)
    if losses.hidden is None and has_encoder_transfer_set and losses.logits and not settings.matches:
        hidden_weight = SOAP_HIDDEN_LOSS_WEIGHT if settings.optimizer == "soap" else HIDDEN_LOSS_WEIGHT
        losses = losses.model_copy(update={"hidden": hidden_weight})
    if not has_labels:
        losses = losses.model_copy(update={"labels": 0.0})
        if kind and not losses.active_weights and not settings.matches:
            raise StillhouseError("A round that trains on labels alone needs `task.train` with a `label`.")
    return losses


def _estimate_epoch_count(settings: TrainingConfig, row_count: int) -> float:
    """Return the number of epochs that `settings` asks for, or infinity if it is not known in advance."""
    if settings.epochs:
        return settings.epochs
    if settings.steps is None:
        return math.inf
    return settings.steps * settings.batch_size / row_count


def _get_synthetic_fractions(row_count: int) -> tuple[float, float]:
    if row_count < SMALL_DATASET_ROW_COUNT:
        return SMALL_DATASET_SYNTHETIC_FRACTIONS
    return LARGE_DATASET_SYNTHETIC_FRACTIONS


def _resolve_augment_fraction(settings: DistillationConfig, row_count: int, kind: KindLike | None) -> float:
    if settings.augment is not None:
        return settings.augment
    if has_generated_transfer_set(settings):
        return GENERATED_SYNTHETIC_FRACTION
    if settings.transfer_set:
        first_fraction, _later_fraction = _get_synthetic_fractions(row_count)
        return first_fraction
    if settings.method == "minilm" or not kind or not kind.supports_augmentation:
        return 0.0
    if row_count >= SMALL_DATASET_ROW_COUNT:
        return 0.0
    if _estimate_epoch_count(settings, row_count) < MIN_EPOCHS_FOR_AUGMENTATION:
        return 0.0
    return DEFAULT_AUGMENT_FRACTION


def _compute_default_student_lr(settings: DistillationConfig, teacher: ModelConfig) -> float:
    if teacher.decoder and teacher.family == "t5":
        return T5_STUDENT_LR
    hidden_sizes = {shape.hidden_size for shape in settings.shapes}
    lr_times_hidden_size = LR_TIMES_HIDDEN_SIZE[settings.init]
    if settings.optimizer != "soap":
        return lr_times_hidden_size / min(hidden_sizes)
    if settings.init in ("fitted", "model"):  # A warm start usually continues a fitted student.
        lr_times_hidden_size *= min(1, SOAP_REFERENCE_TEACHER_WIDTH / teacher.hidden_size)
    return lr_times_hidden_size / fmean(hidden_sizes)


def apply_distillation_defaults(
    settings: DistillationConfig, row_count: int, kind: KindLike | None, has_labels: bool, teacher: ModelConfig
) -> DistillationConfig:
    """Return `settings` with the learning rate, the loss weights, the augmentation and the duration set.

    Args:
        settings: The round's settings. Values that are set are kept.
        row_count: The number of rows in one epoch.
        kind: The task, or None if the round trains on a corpus only.
        has_labels: False if no training row has a label, which disables the label loss.
        teacher: The teacher's architecture.
    """
    if has_generated_transfer_set(settings):
        if settings.matches is None:
            settings = settings.model_copy(update={"matches": (DECODER_STATE_MATCH,)})
    elif settings.transfer_set and not (kind and kind.supports_augmentation):
        # The planner imports no plugin, so it may have enabled `transfer_set` for a kind that does not support it.
        settings = settings.model_copy(update={"transfer_set": None})
    losses = _resolve_loss_weights(settings, kind, has_labels)
    augment = _resolve_augment_fraction(settings, row_count, kind)
    lr = _resolve_learning_rate(settings, _compute_default_student_lr(settings, teacher))
    default_duration = STUDENT_DURATION
    if settings.method == "minilm":
        default_duration = MINILM_DURATION
    elif kind and kind.is_search:
        default_duration = SEARCH_DURATION
    duration = _resolve_duration(settings, row_count, default_duration)
    if duration:  # The default duration is that of one cycle of relative length 1.
        duration["steps"] *= sum(get_cycle_lengths(settings))
    return settings.model_copy(update={"lr": lr, "losses": losses, "augment": augment, **duration})


def get_cycle_lengths(settings: DistillationConfig) -> tuple[int, ...]:
    """Return the relative lengths of the round's learning rate cycles."""
    return CYCLE_LENGTHS_BY_EFFORT[settings.effort or "quick"]


def _count_first_cycle_steps(settings: DistillationConfig) -> int:
    """Return the steps in the first learning rate cycle, or 0 if `settings.steps` is not set."""
    return (settings.steps or 0) // sum(get_cycle_lengths(settings))


def count_synthetic_inputs(settings: DistillationConfig, row_count: int) -> int:
    """Return the number of synthetic inputs for which an encoder-decoder teacher generates targets.

    With `effort`, the count depends on the first cycle only, because the round may stop after it.

    Args:
        settings: The result of `apply_distillation_defaults`. It must not set `minutes`.
        row_count: The number of rows in one epoch.
    """
    assert settings.augment is not None
    assert settings.minutes is None
    if settings.epochs is None:
        example_count: float = _count_first_cycle_steps(settings) * settings.batch_size
    else:
        example_count = settings.epochs * row_count / (1 - settings.augment)
    input_count = math.ceil(example_count * settings.augment / GENERATED_USE_COUNT)
    return min(MAX_SYNTHETIC_INPUTS, input_count)


def plan_transfer_schedule(
    settings: DistillationConfig, has_default_augment: bool, row_count: int, teacher: ModelConfig
) -> TransferSchedule:
    """Return the schedule of a round's transfer set.

    Args:
        settings: The result of `apply_distillation_defaults`.
        has_default_augment: False if the user set `augment`, which then applies to every cycle.
        row_count: The number of rows in one epoch.
        teacher: The teacher's architecture.
    """
    assert settings.augment is not None
    later_fraction = settings.augment
    if has_default_augment and settings.effort:
        _first_fraction, later_fraction = _get_synthetic_fractions(row_count)
    first_cycle_steps = _count_first_cycle_steps(settings)

    # A batch is reused until the teacher's pass costs at most half as much as the student's steps on it.
    # A forward pass costs in proportion to the depth times the square of the hidden size.
    teacher_cost = teacher.num_layers * teacher.hidden_size**2
    depth = settings.shapes[0].num_layers
    student_cost = TRAINING_COST_FACTOR * depth * sum(hidden_size**2 for hidden_size in settings.hidden or ())
    use_count = min(MAX_SYNTHETIC_USE_COUNT, math.ceil(2 * teacher_cost / student_cost))
    # `minutes` times steps that have already run once. They would reuse the teacher's outputs, and so be too fast.
    if settings.minutes:
        use_count = 1
    return TransferSchedule(first_cycle_steps, settings.augment, later_fraction, use_count)
