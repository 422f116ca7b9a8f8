"""Time how long each library takes to train a student to within 2 points of its teacher on dev.

Every library starts with the same teacher and token IDs. The time includes teacher passes, training and stillhouse's
initialization, and excludes scoring dev. On the first seed, a library runs all of its schedules, and its shortest time
counts. On the other seeds it runs them from the best, until one succeeds, or only the best if none had succeeded.
Only the run that succeeds is counted. A run that misses the score is listed with its best score and its duration.
"""

import contextlib
import io
import math
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

import transformers

from benchmarks import jobs
from benchmarks.peers.cases import CASES
from benchmarks.peers.contenders import Contenders
from benchmarks.peers.timer import RunFinishedError, RunTimer
from pipeline.console.summary import format_table
from pipeline.launchers.local import build_worker_environment
from stages.core.io import JsonDict

CONTENDERS = ("stillhouse", "textbrewer", "silverspoon")
MAX_SCORE_DROP = 0.02


def run_schedule(contenders: Contenders, name: str, settings: JsonDict, timeout_seconds: float) -> RunTimer:
    transformers.set_seed(contenders.seed)
    timer = RunTimer(contenders.teacher_score - MAX_SCORE_DROP, timeout_seconds)
    with (
        tempfile.TemporaryDirectory() as output_directory,
        contextlib.suppress(RunFinishedError),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        getattr(contenders, f"run_{name}")(timer, Path(output_directory), **settings)
    summary = f"{timer.best_score:.2%} after {timer.step_count} steps, {timer.seconds:.1f} s"
    print(f"{name}, seed {contenders.seed}, {settings}: {summary}", flush=True)
    return timer


def time_contender(contenders: Contenders, name: str, seed_count: int, timeout_seconds: float) -> list[RunTimer]:
    """Return the best run on each seed. It stops once most seeds have failed, which decides the median."""
    contenders.seed = 0
    runs = []
    for settings in contenders.case.schedules[name]:
        best_seconds = min([timeout_seconds, *(timer.seconds_to_target for timer, _settings in runs)])
        runs.append((run_schedule(contenders, name, settings, best_seconds), settings))
    runs.sort(key=lambda run: run[0].get_sort_key())
    timers = [runs[0][0]]
    for seed in range(1, seed_count):
        if sum(not timer.has_succeeded for timer in timers) > seed_count / 2:
            break
        contenders.seed = seed
        attempts = []
        for _timer, settings in runs:
            attempts.append(run_schedule(contenders, name, settings, timeout_seconds))
            if attempts[-1].has_succeeded or not timers[0].has_succeeded:
                break
        timers.append(min(attempts, key=RunTimer.get_sort_key))
    return timers


def format_run(timer: RunTimer) -> str:
    if timer.has_succeeded:
        return f"{timer.seconds:.0f}"
    return f"({timer.best_score:.1%} by {timer.seconds:.0f})"


def main() -> None:
    parser = jobs.create_benchmark_parser(__doc__)
    parser.add_argument("--sets", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--seeds", type=int, default=3, help="the number of the students' seeds")
    parser.add_argument("--timeout-ratio", type=float, default=4.5, help="as a multiple of the first contender's time")
    options = parser.parse_args()
    if "MALLOC_MMAP_MAX_" not in os.environ:  # Every library gets the workers' allocator settings.
        os.execve(sys.executable, sys.orig_argv, os.environ | build_worker_environment(1) | {"HF_HUB_OFFLINE": "0"})
    rows = [["set", "contender", "seconds", "median", "ratio"]]
    for case_name in options.sets:
        contenders = Contenders(options, case_name)
        print(f"On {case_name}, the teacher has {contenders.teacher_score:.2%} on dev.")
        reference_seconds = None
        for name in options.only:
            timeout_seconds = options.timeout_ratio * (reference_seconds or math.inf)
            timers = time_contender(contenders, name, options.seeds, timeout_seconds)
            median_seconds = median(timer.seconds_to_target for timer in timers)
            reference_seconds = reference_seconds or median_seconds
            ratio = median_seconds / reference_seconds
            summary = [f"{median_seconds:.0f}", f"{ratio:.1f}x"] if 0 < ratio < math.inf else ["", ""]
            rows.append([case_name, name, ", ".join(map(format_run, timers)), *summary])
    print(format_table(rows))


if __name__ == "__main__":
    main()
