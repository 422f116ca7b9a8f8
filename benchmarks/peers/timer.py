"""The clock of one contender's run, which stops while the student is scored."""

import math
import time
from collections.abc import Callable

import torch

EVALUATION_INTERVAL = 40


class RunFinishedError(Exception):
    pass


class RunTimer:
    """Times one run, and raises `RunFinishedError` once it reaches `target_score` or exceeds `timeout_seconds`."""

    def __init__(self, target_score: float, timeout_seconds: float) -> None:
        self.target_score = target_score
        self.timeout_seconds = timeout_seconds
        self.step_count = 0
        self.best_score = 0.0
        self.seconds = 0.0
        self.resume()

    @property
    def has_succeeded(self) -> bool:
        return self.best_score >= self.target_score

    @property
    def seconds_to_target(self) -> float:
        return self.seconds if self.has_succeeded else math.inf

    def get_sort_key(self) -> tuple[float, float]:
        """Return a sort key that puts the fastest run first, and orders the failed ones by score."""
        return self.seconds_to_target, -self.best_score

    def resume(self) -> None:
        self.resume_time = time.perf_counter()

    def record_step(self, compute_score: Callable[[], float], total_steps: int) -> None:
        self.step_count += 1
        if self.step_count % EVALUATION_INTERVAL and self.step_count < total_steps:
            return
        self.seconds += time.perf_counter() - self.resume_time
        with torch.no_grad():
            self.best_score = max(self.best_score, compute_score())
        if self.has_succeeded or self.seconds > self.timeout_seconds:
            raise RunFinishedError
        self.resume()
