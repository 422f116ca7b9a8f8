"""The training loop. An executor runs each step, and callbacks do everything between steps."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from torch import Tensor

from stages.config import TrainingConfig
from stages.core.errors import StillhouseError
from stages.core.io import JsonDict, write_record
from stages.core.phases import report_phase
from stages.core.timing import loading_timer
from stages.data.loader import BatchLoader
from stages.distributed.hardware import PRECISIONS
from stages.distributed.parallelize import FsdpRoot, parallelize_models
from stages.models.layers.tensor_parallel import to_local_tensor
from stages.training.callbacks.base import Callback
from stages.training.callbacks.checkpoint import CheckpointCallback
from stages.training.callbacks.evaluation import EvaluationCallback
from stages.training.callbacks.metrics import MetricsCallback
from stages.training.callbacks.stop_signals import StopSignalCallback
from stages.training.checkpoints import CheckpointManager
from stages.training.executors.base import StepExecutor
from stages.training.executors.graphed import GraphedStepExecutor
from stages.training.executors.selection import create_executor
from stages.training.objective import Objective
from stages.training.optimizer import compute_lr_factor
from stages.training.prefetch import prefetch_batches
from stages.training.state import PreparedBatch, StepContext, TrainerState
from stages.training.step_count import resolve_total_steps, split_into_cycles

logger = logging.getLogger(__name__)

COMPILE_TOKEN_THRESHOLD = 10**9  # Tokens per rank, above which `compile: auto` saves more time than it takes.


class Trainer:
    """Trains an objective, resuming from the latest checkpoint if there is one. Every rank creates one and runs it.

    Args:
        objective: The models and losses, unsharded and on `DistributedContext.staging_device`.
        loader: The source of global batches.
        settings: The training settings, with their defaults applied.
        directory: The output directory, for checkpoints, `curves.json` and TensorBoard logs.
        cycle_lengths: The relative lengths of the run's cycles. Each has a whole learning rate schedule, and the run
            ends after the first one whose dev scores satisfy `Objective.is_solved`.

    Attributes:
        callbacks: Called in order. The list may be edited before `run`.
        state: The counters that checkpoints store.
        best_weights: This rank's shards of the trainable parameters that had the best dev score, on the CPU.
        total_steps: The number of steps in the run, once `run` has resolved it.
        cycles: The step range of each cycle, once `run` has resolved `total_steps`.
    """

    def __init__(
        self,
        objective: Objective,
        loader: BatchLoader,
        settings: TrainingConfig,
        directory: Path,
        cycle_lengths: Sequence[int] = (1,),
    ) -> None:
        self.cycle_lengths = cycle_lengths
        self.objective = objective
        self.loader = loader
        self.settings = settings
        self.directory = directory
        self.distributed = objective.distributed

        self.state = TrainerState()
        self.best_weights: dict[str, Tensor] = {}
        self.total_steps = 0
        self.cycles: list[range] = []
        self._fsdp_root = FsdpRoot()
        self._timer_start = 0.0

        checkpoint_manager = CheckpointManager(directory / "checkpoints", settings.keep_checkpoints, self.distributed)
        self._checkpoint_callback = CheckpointCallback(checkpoint_manager)
        self.callbacks: list[Callback] = [
            MetricsCallback(),
            EvaluationCallback(),
            StopSignalCallback(),
            self._checkpoint_callback,
        ]

    @cached_property
    def executor(self) -> StepExecutor:
        """The step executor. It is created on first use, because its optimizer needs the weights on their device."""
        return create_executor(self.objective, self.settings, self.loader.seed, self._fsdp_root)

    def run(self) -> JsonDict:
        """Train to the last step, and leave the weights with the best dev score in the objective.

        Returns:
            The training fields of `result.json`. `earlier_seconds` is the training time before the restored checkpoint,
            and `start_seconds` is the time to initialize or restore the weights, excluding model loading.

        Raises:
            StillhouseError: If the loss is not finite, or a stop signal arrives.
        """
        objective = self.objective
        device_fields = self._report_device()
        start_time = time.perf_counter()
        checkpoint_path = self._checkpoint_callback.manager.find_latest_valid()
        earlier_loading_seconds = loading_timer.elapsed_seconds
        if checkpoint_path is None:
            with report_phase("Initializing the weights"):
                self.distributed.run_on_rank_zero(objective.initialize_weights, "initializing the weights")
                self.distributed.broadcast_state(objective)

        trained_model = objective.models[0]
        with parallelize_models(
            objective.models, self.distributed, objective.dtype, gather_on_exit=[trained_model]
        ) as fsdp_root:
            self._fsdp_root = fsdp_root
            objective.to(self.distributed.device)
            if checkpoint_path is not None:
                self._checkpoint_callback.restore_trainer(self, checkpoint_path)
            loading_seconds = loading_timer.elapsed_seconds - earlier_loading_seconds
            initialization_seconds = time.perf_counter() - start_time - loading_seconds
            earlier_train_seconds = self.state.train_seconds

            self._prepare_training(start_time)
            with ExitStack() as stack:
                for callback in self.callbacks:
                    stack.enter_context(callback.wrap_training(self))
                self._run_loop()

            state_bytes = self._measure_state_bytes()
            objective.load_state_dict(self.best_weights, strict=False)
            with report_phase("Finalizing the best weights"):
                objective.eval()
                self.state.dev = objective.finalize_weights(self.state.dev)

        if self.distributed.is_rank_zero:
            write_record(self.directory / "curves.json", {"points": self.state.curves})
        return {
            "tokens": self.state.tokens,
            "train_seconds": self.state.train_seconds,
            "best_score": self.state.best_score,
            "best_step": self.state.best_step,
            "dev": self.state.dev,
            "earlier_seconds": earlier_train_seconds,
            "start_seconds": initialization_seconds,
            **device_fields,
            "steps": self.state.step,
            "state_bytes": state_bytes,
        }

    def prepare_step(self, step: int) -> PreparedBatch:
        """Load and collate the batch of the zero-based `step`."""
        return self.executor.prepare_batch(self.loader.get_batch(step))

    def update_elapsed_time(self) -> None:
        """Synchronize the device, check that the loss is finite, and add the time since the last update to `state`."""
        if not self.executor.is_loss_finite:
            raise StillhouseError(
                f"The loss stopped being finite by step {self.state.step}. The last good checkpoint is kept. "
                "Lower `lr`, lengthen `warmup`, or set `precision: fp32`."
            )
        now = time.perf_counter()
        self.state.train_seconds += now - self._timer_start
        self._timer_start = now

    @contextmanager
    def pause_timer(self) -> Iterator[None]:
        """Exclude the block from the training time. The block runs only if the loss has been finite so far."""
        self.update_elapsed_time()
        yield
        self._timer_start = time.perf_counter()

    def _prepare_training(self, start_time: float) -> None:
        """Start the timer, resolve `total_steps`, and set up the teacher cache and compilation, which depend on it.

        Args:
            start_time: The `time.perf_counter` value from which `settings.minutes` counts.
        """
        self.objective.train()
        self.executor.optimizer.buffer.zero_()  # Exclude the gradient buffer's allocation from the timing.
        self._timer_start = time.perf_counter()
        self.total_steps = resolve_total_steps(self, start_time)
        self.cycles = split_into_cycles(self.total_steps, self.cycle_lengths)
        self.objective.prepare_teacher_cache(self.total_steps)
        if self._should_compile():
            for model in self.objective.models:
                model.compile_layers()

    def _should_compile(self) -> bool:
        if self.settings.compile != "auto":
            return bool(self.settings.compile)
        if self.distributed.device.type != "cuda" or self.distributed.is_model_parallel:
            return False
        if isinstance(self.executor, GraphedStepExecutor):
            return False
        tokens_per_rank = self.total_steps * self.loader.mean_batch_tokens / self.distributed.world_size
        return tokens_per_rank > COMPILE_TOKEN_THRESHOLD

    def _run_loop(self) -> None:
        state = self.state
        remaining_steps = range(state.step, self.total_steps)
        with report_phase("Training", self.total_steps, "steps") as phase:
            phase.advance(state.step)
            for batch in prefetch_batches(self.prepare_step, remaining_steps, self.distributed.device):
                if state.is_solved:
                    logger.info(f"Stopping at step {state.step:,}: every student matches the teacher on dev.")
                    break
                context = StepContext(state.step, self.total_steps, lr=self._compute_learning_rate())
                self.executor.optimizer.update_preconditioner()
                self.executor.run_step(batch, context)

                state.step += 1
                state.tokens += len(batch.rows.tokens)
                phase.advance()
                for callback in self.callbacks:
                    callback.on_step_end(self, context, batch.rows)
                self._checkpoint_or_stop_if_requested()

    def _compute_learning_rate(self) -> float:
        """Return the learning rate of the next update. Updates that fp16 skipped do not advance the schedule."""
        assert self.settings.lr is not None
        update_index = self.executor.optimizer.update_count
        cycle = next(cycle for cycle in self.cycles if update_index in cycle)
        return self.settings.lr * compute_lr_factor(self.settings, update_index - cycle.start, len(cycle))

    def _checkpoint_or_stop_if_requested(self) -> None:
        """Act on the callbacks' requests. Clocks and signals differ between ranks, so one collective combines them."""
        local_requests = [
            any(callback.should_stop(self) for callback in self.callbacks),
            any(callback.should_checkpoint(self) for callback in self.callbacks),
        ]
        purpose = f"deciding whether to stop or checkpoint after step {self.state.step}"
        should_stop, should_checkpoint = self.distributed.reduce_flags(local_requests, purpose)
        if should_stop or should_checkpoint:
            with self.pause_timer():
                for callback in self.callbacks:
                    callback.on_checkpoint(self)
        if should_stop:
            raise StillhouseError(
                f"Stopped at step {self.state.step} of {self.total_steps}, with a checkpoint. Run again to resume."
            )

    def _report_device(self) -> JsonDict:
        """Log the device and the precision of this run, and return them as fields of its result."""
        device_type = self.distributed.device.type
        distinct_device_names = dict.fromkeys(hardware.name for hardware in self.distributed.hardware)
        device_name = ", ".join(distinct_device_names)
        precision = PRECISIONS[self.objective.dtype]
        world_size = self.distributed.world_size
        process_noun = "process" if world_size == 1 else "processes"
        logger.info(f"Training on {device_type} ({device_name}) in {precision}, with {world_size} {process_noun}.")
        return {"device": device_type, "device_name": device_name, "precision": precision, "processes": world_size}

    def _measure_state_bytes(self) -> int:
        """Return the most bytes that any rank holds in weights, including a teacher's, and in optimizer state."""
        optimizer_tensors, _ = self.executor.optimizer.get_state()
        tensors = [*self.objective.state_dict().values(), *optimizer_tensors.values()]
        for teacher in self.objective.models[1:]:
            tensors.extend(teacher.state_dict().values())
        local_bytes = sum(to_local_tensor(tensor).nbytes for tensor in tensors)
        return int(self.distributed.all_reduce_max(local_bytes, "measuring the state's size"))
