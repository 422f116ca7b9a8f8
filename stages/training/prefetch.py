"""Preparation of batches ahead of the steps that use them."""

from collections.abc import Callable, Iterator

import torch

from stages.core.threads import map_in_threads
from stages.training.state import PreparedBatch

PREFETCH_STEPS = 3


def prefetch_batches(
    prepare_step: Callable[[int], PreparedBatch], steps: range, device: torch.device
) -> Iterator[PreparedBatch]:
    """Yield `prepare_step(step)` for each of `steps`. For a GPU, a thread prefetches into pinned memory."""
    if device.type == "cpu":  # No core is idle, so a second thread would only slow the step down.
        yield from map(prepare_step, steps)
        return

    def prepare_pinned_batch(step: int) -> PreparedBatch:
        torch.cuda.set_device(device)
        rows, micro_batches = prepare_step(step)
        return PreparedBatch(rows, [micro_batch.pin_memory() for micro_batch in micro_batches])

    yield from map_in_threads(prepare_pinned_batch, steps, thread_count=1, prefetch_count=PREFETCH_STEPS)
