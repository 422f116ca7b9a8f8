"""Timeouts of collectives: errors that name the collective, and heartbeats for work that only some ranks have."""

import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from enum import IntEnum

import torch
import torch.distributed as dist

from stages.core.errors import RetryableError

MAX_HEARTBEAT_INTERVAL_SECONDS = 5.0
HEARTBEATS_PER_TIMEOUT = 5
MAX_CAUSE_LENGTH = 300  # Characters of the backend's message to quote.


class CollectiveError(RetryableError):
    """A collective timed out or lost a peer. The launcher retries the step from its last checkpoint."""


class WorkState(IntEnum):
    """What a rank sends as its heartbeat. The maximum over all ranks is the state of the group."""

    DONE = 0
    BUSY = 1
    FAILED = 2


@contextmanager
def explain_collective_errors(collective: str, purpose: str, rank: int, timeout_seconds: float) -> Iterator[None]:
    """Raise a communication error of the block as a CollectiveError. Other errors propagate unchanged.

    Args:
        collective: The operation, such as "all_reduce".
        purpose: What it is for, such as "summing gradients".
        rank: This process's rank.
        timeout_seconds: The value of `launch.collective_timeout`.
    """
    try:
        yield
    except RuntimeError as error:
        message = str(error)
        # A FileStore's timeout can be a plain RuntimeError that does not mention gloo.
        is_communication_error = isinstance(error, dist.DistError) or re.search("gloo|NCCL|Wait timeout", message)
        if not is_communication_error or "out of memory" in message:
            raise
        timeout_text = f"`launch.collective_timeout` is {timeout_seconds:g} s"
        if re.search("timed out|timeout", message, re.IGNORECASE):
            raise CollectiveError(
                f"Rank {rank} timed out in {collective} while {purpose}: {timeout_text}. Another rank is frozen, "
                "unreachable or in a different collective. If it is only slow, raise that setting."
            ) from error
        raise CollectiveError(
            f"Rank {rank} failed in {collective} while {purpose}. Another rank may have exited or timed out "
            f"({timeout_text}). {message[:MAX_CAUSE_LENGTH]}"
        ) from error


class Heartbeat:
    """A barrier at which finished ranks wait, without a timeout, for as long as another rank is alive and busy.

    A thread in each rank repeats an all_reduce of its WorkState over `group`, a gloo group that nothing else uses.
    Each all_reduce has the group's timeout, so a rank that is frozen, or never enters the block, is still detected.

    Args:
        group: The gloo process group of the heartbeats.
        timeout_seconds: The timeout of `group`, which determines the interval between heartbeats.
    """

    def __init__(self, group: dist.ProcessGroup, timeout_seconds: float) -> None:
        self.group = group
        self.interval_seconds = min(timeout_seconds / HEARTBEATS_PER_TIMEOUT, MAX_HEARTBEAT_INTERVAL_SECONDS)
        self.state = WorkState.BUSY
        self.finished = threading.Event()

    def _exchange_states(self) -> None:
        group_state = WorkState.BUSY
        while group_state == WorkState.BUSY:
            self.finished.wait(self.interval_seconds)
            state_tensor = torch.tensor([int(self.state)])
            dist.all_reduce(state_tensor, dist.ReduceOp.MAX, self.group)
            group_state = WorkState(int(state_tensor))

    @contextmanager
    def keep_alive(self) -> Iterator[None]:
        """Send heartbeats during the block. After it, wait until all ranks have finished it or any has raised."""
        with ThreadPoolExecutor(1) as pool:
            exchange_future = pool.submit(self._exchange_states)
            try:
                yield
                self.state = WorkState.DONE
            except BaseException:
                self.state = WorkState.FAILED
                raise
            finally:
                self.finished.set()
            exchange_future.result()
