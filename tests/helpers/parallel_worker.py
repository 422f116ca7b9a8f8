"""What each rank of a parallelism test runs: steps that pass through a series of parallelism layouts.

Each layout resumes from the checkpoint of the previous one.
"""

import io
import json
import os
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch.distributed as dist

from stages import worker
from stages.config import PARALLELISM_ENV_VAR
from stages.core.specs import StepSpec
from stages.distributed.context import init_distributed
from stages.training.callbacks import evaluation
from stages.training.executors.eager import EagerStepExecutor

EVALUATION_COUNT = 2  # One evaluation in each of two layouts. Sharded inference is slow.
# The suffix `+` on a layout's name adds activation checkpointing.
LAYOUTS = {
    "single": {},
    "dp": {},
    "fsdp": {"fsdp": True},
    "tp": {"tensor_parallel": 2},
    "fsdp_tp": {"fsdp": True, "tensor_parallel": 2},
}


class LayoutCase(NamedTuple):
    spec: StepSpec
    output_directory: Path
    layouts: list[str]
    steps_per_layout: int


class EndOfSegmentError(Exception):
    """Interrupts training at the step where the next layout resumes."""


def run_training_segment(spec, output_directory, layout_name, end_step):
    run_step = EagerStepExecutor.run_step

    def run_step_until_end(executor, batch, context):
        if context.step == end_step:
            raise EndOfSegmentError
        run_step(executor, batch, context)

    parallelism = LAYOUTS[layout_name.removesuffix("+")] | {"activation_checkpointing": layout_name.endswith("+")}
    environment = {PARALLELISM_ENV_VAR: json.dumps(parallelism)}
    if layout_name == "single":
        environment["WORLD_SIZE"] = "1"
    init_distributed.cache_clear()
    with (
        patch.dict(os.environ, environment),
        patch.object(EagerStepExecutor, "run_step", run_step_until_end),
        suppress(EndOfSegmentError),
    ):
        if layout_name != "single" or dist.get_rank() == 0:
            worker.execute_step(spec, output_directory, time.time())
    dist.barrier()


def run_case(case: LayoutCase) -> None:
    case.output_directory.mkdir(exist_ok=True)
    for segment_count, layout_name in enumerate(case.layouts, 1):
        end_step = None
        if segment_count < len(case.layouts):
            end_step = segment_count * case.steps_per_layout
        try:
            run_training_segment(case.spec, case.output_directory, layout_name, end_step)
        except Exception as error:
            error.add_note(f"In {case.output_directory.name}, with the layout {layout_name}.")
            raise


def run_cases(cases: list[LayoutCase]) -> str:
    """Run `cases` on this rank, and return what they logged."""
    evaluation.EVALUATION_COUNT = EVALUATION_COUNT
    init_distributed()
    dist.init_process_group = lambda *_, **__: None  # Every layout reuses the default process group.
    with redirect_stdout(io.StringIO()) as output:
        for case in cases:
            run_case(case)
    return output.getvalue()
