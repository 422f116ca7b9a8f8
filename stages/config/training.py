"""The training settings that `teacher`, each `distill` entry and `export.finish` have in common."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from stages.config.base import BaseConfig, BatchSize, NonNegativeFloat, PositiveFloat, PositiveInt, ScheduleName

_CHECKPOINT_INTERVAL_PATTERN = re.compile(r"[1-9]\d*|\d+(\.\d+)?[smh]")
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600}


def _convert_to_lowercase(name: Any) -> str:
    return str(name).lower()


OptimizerName = Annotated[Literal["adamw", "soap", "adafactor"], BeforeValidator(_convert_to_lowercase)]
DropoutProbability = Annotated[float, Field(ge=0, le=0.9)]


class TrainingConfig(BaseConfig):
    """The hyperparameters of one training run. `stages.training.recipes` chooses an unset duration and `lr`."""

    epochs: PositiveFloat | None = Field(default=None, description="Duration in passes over the training data.")
    steps: Annotated[int, Field(ge=0)] | None = Field(default=None, description="Duration in optimizer steps.")
    minutes: PositiveFloat | None = Field(
        default=None,
        description="Duration in minutes, excluding evaluation and checkpointing. The first steps are timed once to "
        "convert it to a step count, which is recorded.",
    )
    batch_size: BatchSize = Field(default=32, description="Rows in one optimizer step, over all processes.")
    micro_batch_size: PositiveInt | None = Field(
        default=None,
        description="Rows in one forward pass of one process. Gradients are accumulated. By default, the process's "
        "whole part of the batch.",
    )
    optimizer: OptimizerName | None = Field(
        default=None,
        description="The optimizer. By default, `soap` for a round with a transfer set, and otherwise or with "
        "`launch.fsdp` or `tensor_parallel`, `adamw`. `soap` trains weight matrices at 2.5 times `lr`. `adafactor` "
        "keeps almost no state, and its learning rates are relative and about 25 times AdamW's.",
    )
    lr: PositiveFloat | None = Field(
        default=None, description="Peak learning rate. The default depends on the model and the method."
    )
    lr_scale: PositiveFloat | None = Field(
        default=None,
        description="A factor on the default of `lr`. By default, the square root of `batch_scale`, or 1 if "
        "`batch_size` is set.",
    )
    schedule: ScheduleName = Field(
        default="linear",
        description="Learning rate schedule. `cosine_with_restarts` has 3 cycles, and `polynomial` has degree 2.",
    )
    warmup: NonNegativeFloat = Field(
        default=0.06, description="Learning rate warmup: a fraction of the steps if below 1, else a number of steps."
    )
    weight_decay: NonNegativeFloat = Field(default=0.01, description="Weight decay, applied to matrices only.")
    max_grad_norm: NonNegativeFloat = Field(default=1.0, description="Gradient clipping threshold. 0 disables it.")
    dropout: DropoutProbability = Field(
        default=0.1, description="Dropout probability for hidden states. There is no attention dropout."
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = Field(
        default="auto",
        description="Training precision. `auto` is bf16 if the hardware of every process supports it. The log and "
        "`result.json` name the device and the precision.",
    )
    compile: Literal["auto"] | bool = Field(
        default="auto",
        description="Run BERT-family layers through `torch.compile`. `auto` does so on a GPU, for runs of over a "
        "billion tokens that use no CUDA graphs.",
    )
    checkpoint_every: int | str = Field(
        default="2m", description="Checkpoint interval: a number of steps, or a time such as 30s, 10m or 1h."
    )
    keep_checkpoints: PositiveInt = Field(
        default=2,
        description="Number of recent checkpoints to keep. Prune and Export delete the checkpoints of finished steps.",
    )

    @model_validator(mode="after")
    def _check_duration_and_checkpoint_interval(self) -> Self:
        durations = [value for value in (self.epochs, self.steps, self.minutes) if value is not None]
        if len(durations) > 1:
            raise ValueError("set only one of `epochs`, `steps` and `minutes`")
        if not _CHECKPOINT_INTERVAL_PATTERN.fullmatch(str(self.checkpoint_every)):
            raise ValueError("`checkpoint_every` is a number of steps, or a time such as 30s, 10m or 1h")
        return self

    @property
    def has_duration(self) -> bool:
        """True if `epochs`, `steps` or `minutes` is set."""
        return self.epochs is not None or self.steps is not None or self.minutes is not None

    def scale_default_batch(self, batch_scale: int) -> Self:
        """Return these settings with `batch_scale` times the default `batch_size`, unless they set `batch_size`.

        The default learning rate grows with the square root, as suits Adam (Malladi et al. 2022, arXiv 2205.10287).
        """
        if batch_scale == 1 or "batch_size" in self.model_fields_set:
            return self
        lr_scale = self.lr_scale or math.sqrt(batch_scale)
        return self.model_copy(update={"batch_size": self.batch_size * batch_scale, "lr_scale": lr_scale})

    def is_checkpoint_due(self, step: int, seconds_since_last: float) -> bool:
        """Return True if `checkpoint_every` requires a checkpoint after optimizer step `step`."""
        interval = str(self.checkpoint_every)
        if interval.isdigit():
            return step % int(interval) == 0
        interval_seconds = float(interval[:-1]) * _SECONDS_PER_UNIT[interval[-1]]
        return seconds_since_last >= interval_seconds
