"""The hooks through which the training loop is extended."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from stages.data.sequences import PackedSequences
from stages.training.state import StepContext

if TYPE_CHECKING:
    from stages.training.trainer import Trainer


class Callback:
    """Hooks that do nothing by default. Every rank calls each hook, in the order of `Trainer.callbacks`.

    A hook may call a collective only under a condition that is equal on all ranks. A decision from a local clock or
    signal belongs in `should_stop` or `should_checkpoint`, which the trainer reduces over the ranks.
    """

    @contextmanager
    def wrap_training(self, trainer: Trainer) -> Iterator[None]:
        """Enclose the loop. It is entered once any checkpoint is loaded and `trainer.total_steps` is known."""
        yield

    def on_step_end(self, trainer: Trainer, context: StepContext, rows: PackedSequences) -> None:
        """Handle a completed step on the global batch `rows`. `trainer.state` already counts the step."""

    def on_evaluation(self, trainer: Trainer, dev_scores: dict[str, float]) -> None:
        """Handle the dev scores of the current weights, by model shape."""

    def should_stop(self, trainer: Trainer) -> bool:
        """Return whether this rank requests a checkpoint and then an exit. It is called after every step."""
        return False

    def should_checkpoint(self, trainer: Trainer) -> bool:
        """Return whether this rank requests a checkpoint. It is called after every step."""
        return False

    def on_checkpoint(self, trainer: Trainer) -> None:
        """Save state, because some rank requested a checkpoint or a stop. The training timer is paused."""
