"""Measurement of a step's start-up time: importing libraries and loading models."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class ReentrantTimer:
    """Accumulates the wall-clock time of the blocks that it wraps. Nested blocks are counted once."""

    def __init__(self) -> None:
        self.elapsed_seconds = 0.0
        self.nesting_depth = 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """Time a block, as a context manager or a decorator."""
        start_time = time.perf_counter()
        self.nesting_depth += 1
        try:
            yield
        finally:
            self.nesting_depth -= 1
            if self.nesting_depth == 0:
                self.elapsed_seconds += time.perf_counter() - start_time


loading_timer = ReentrantTimer()
