"""When a checkpoint is saved, what it contains, and how a run resumes from it."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor, nn
from typing_extensions import override

from stages.core.errors import StillhouseError
from stages.training.callbacks.base import Callback
from stages.training.checkpoints import CheckpointManager
from stages.training.state import TrainerState

if TYPE_CHECKING:
    from stages.training.trainer import Trainer

logger = logging.getLogger(__name__)


class CheckpointCallback(Callback):
    """Requests a checkpoint at the `checkpoint_every` interval, and saves and restores the trainer's state.

    Tensors are stored as `weights/NAME`, `best/NAME` and `optimizer/NAME`.
    """

    def __init__(self, manager: CheckpointManager) -> None:
        self.manager = manager
        self.last_save_time = 0.0

    @override
    @contextmanager
    def wrap_training(self, trainer: Trainer) -> Iterator[None]:
        self.last_save_time = time.perf_counter()
        yield

    @override
    def should_checkpoint(self, trainer: Trainer) -> bool:
        if trainer.state.step >= trainer.total_steps:  # The model itself is saved next.
            return False
        return trainer.settings.is_checkpoint_due(trainer.state.step, time.perf_counter() - self.last_save_time)

    @override
    def on_checkpoint(self, trainer: Trainer) -> None:
        optimizer_tensors, optimizer_metadata = trainer.executor.optimizer.get_state()
        tensors_by_group = {
            "weights": _get_unique_weights(trainer.objective),
            "best": trainer.best_weights,
            "optimizer": optimizer_tensors,
        }
        tensors = {}
        for group, group_tensors in tensors_by_group.items():
            for name, tensor in group_tensors.items():
                tensors[f"{group}/{name}"] = tensor
        metadata = {"progress": asdict(trainer.state), "optimizer": optimizer_metadata}
        self.manager.save(trainer.state.step, tensors, metadata)
        self.last_save_time = time.perf_counter()

    def restore_trainer(self, trainer: Trainer, checkpoint_path: Path) -> None:
        """Load the weights, the best weights, the optimizer state and `trainer.state` from a checkpoint."""
        optimizer = trainer.executor.optimizer
        weights = trainer.objective.state_dict()
        optimizer_tensors: dict[str, Tensor] = {}

        def get_destination(key: str, meta_tensor: Tensor) -> Tensor:
            """Return the tensor into which the checkpoint entry `key` is read in place."""
            group, name = key.split("/")
            if group == "weights":
                return weights[name]
            if group == "optimizer":
                optimizer_tensors[name] = optimizer.allocate_state_tensor(name, meta_tensor)
                return optimizer_tensors[name]
            # The group is "best". Copying the weight allocates a CPU tensor with the same sharding.
            trainer.best_weights[name] = weights[name].to("cpu", copy=True)
            return trainer.best_weights[name]

        tensors, metadata = self.manager.load(checkpoint_path, get_destination)
        for name in _get_unique_weights(trainer.objective):
            if f"weights/{name}" not in tensors:
                raise StillhouseError(f"{checkpoint_path} has no weight {name}. Delete it to restart the step.")
        optimizer.load_state(optimizer_tensors, metadata["optimizer"])
        trainer.state = TrainerState(**metadata["progress"])
        logger.info(f"Resuming from step {trainer.state.step:,}.")


def _get_unique_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's state dict, with each tied weight under its first name only."""
    weights = {}
    seen_ids = set()
    for name, tensor in module.state_dict(keep_vars=True).items():
        if id(tensor) not in seen_ids:
            seen_ids.add(id(tensor))
            weights[name] = tensor.detach()
    return weights
