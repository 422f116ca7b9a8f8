"""Training metrics: TensorBoard scalars, the points of `curves.json`, and progress events for the launcher."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from typing_extensions import override

from stages.core.events import emit_event
from stages.core.phases import postpone_report
from stages.data.sequences import PackedSequences
from stages.training.callbacks.base import Callback
from stages.training.state import CurvePoint, StepContext

if TYPE_CHECKING:
    from stages.training.trainer import Trainer

TENSORBOARD_DIRECTORY = "tensorboard"
CURVE_POINT_COUNT = 100
MAX_LOG_INTERVAL_STEPS = 100


class MetricsCallback(Callback):
    """Logs mean losses, the learning rate and the throughput at intervals, and every dev score. Rank 0 writes.

    The points are stored in checkpoints. A resumed run replaces the event files with those points, so no step is
    duplicated or missing, whatever had been written before the interruption.
    """

    loss_sums: Tensor  # [loss terms], on the device, since the last logged step.

    def __init__(self) -> None:
        self.writer: SummaryWriter | None = None
        # The number of steps that had items of each loss term. A small task of a mixture is not in every batch.
        self.step_counts_by_loss: Counter[str] = Counter()
        self.last_logged_tokens = 0
        self.last_logged_seconds = 0.0

    @override
    @contextmanager
    def wrap_training(self, trainer: Trainer) -> Iterator[None]:
        self.loss_sums = torch.zeros_like(trainer.executor.optimizer.losses)
        try:
            if trainer.distributed.is_rank_zero:
                self._open_writer(trainer)
            trainer.update_elapsed_time()
            self._start_interval(trainer)
            yield
        finally:
            if self.writer is not None:
                self.writer.close()

    @override
    def on_step_end(self, trainer: Trainer, context: StepContext, rows: PackedSequences) -> None:
        self.loss_sums += trainer.executor.optimizer.losses
        item_counts = trainer.objective.count_loss_items(rows)
        self.step_counts_by_loss.update(name for name, item_count in item_counts.items() if item_count)

        steps_per_point = max(context.total_steps // CURVE_POINT_COUNT, 1)
        log_interval = min(steps_per_point, MAX_LOG_INTERVAL_STEPS)
        if trainer.state.step % log_interval == 0 or trainer.state.step == context.total_steps:
            trainer.update_elapsed_time()
            if trainer.distributed.is_rank_zero:
                self._log_interval(trainer, context)
            self._start_interval(trainer)

    @override
    def on_evaluation(self, trainer: Trainer, dev_scores: dict[str, float]) -> None:
        if trainer.distributed.is_rank_zero:
            scalars = {f"dev/{name}": score for name, score in dev_scores.items()}
            self._add_point(trainer, scalars | trainer.objective.subtask_scores)

    def _open_writer(self, trainer: Trainer) -> None:
        log_directory = trainer.directory / TENSORBOARD_DIRECTORY
        log_directory.mkdir(exist_ok=True)
        for stale_path in log_directory.iterdir():
            stale_path.unlink()
        # `purge_step` makes a running TensorBoard discard what it has read from the deleted files.
        self.writer = SummaryWriter(str(log_directory), purge_step=0)
        self._write_points(trainer.state.curves)

    def _start_interval(self, trainer: Trainer) -> None:
        self.loss_sums.zero_()
        self.step_counts_by_loss.clear()
        self.last_logged_tokens = trainer.state.tokens
        self.last_logged_seconds = trainer.state.train_seconds

    def _log_interval(self, trainer: Trainer, context: StepContext) -> None:
        state = trainer.state
        mean_losses = {}
        for name, loss_sum in zip(trainer.objective.loss_weights, self.loss_sums.tolist(), strict=True):
            if self.step_counts_by_loss[name]:
                mean_losses[name] = loss_sum / self.step_counts_by_loss[name]
        loss_weights = trainer.objective.get_loss_weights(context.step, context.total_steps)
        total_loss = sum(loss_weights[name] * loss for name, loss in mean_losses.items())
        interval_tokens = state.tokens - self.last_logged_tokens
        interval_seconds = state.train_seconds - self.last_logged_seconds
        tokens_per_second = interval_tokens / interval_seconds

        scalars = {"loss/total": total_loss}
        scalars |= {f"loss/{name}": loss for name, loss in mean_losses.items()}
        scalars |= {"lr": context.lr, "tokens_per_second": tokens_per_second}
        self._add_point(trainer, scalars)
        emit_event("progress", step=state.step, total=context.total_steps, loss=total_loss, rate=tokens_per_second)
        postpone_report()  # The progress event replaces the periodic status line of the current phase.

    def _add_point(self, trainer: Trainer, scalars: dict[str, float]) -> None:
        point = (trainer.state.step, time.time(), scalars)
        trainer.state.curves.append(point)
        self._write_points([point])

    def _write_points(self, points: list[CurvePoint]) -> None:
        assert self.writer is not None
        for step, wall_time, scalars in points:
            for tag, value in scalars.items():
                self.writer.add_scalar(tag, value, step, wall_time)
        self.writer.flush()  # Also raises any error of the writer's thread, such as a full disk.
