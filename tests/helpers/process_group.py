"""Runs a function in each rank of a gloo process group. The ranks are forks of one server, which imports torch once."""

import json
import multiprocessing
import os
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch

from stages.config import PARALLELISM_ENV_VAR

FORKSERVER_CONTEXT = multiprocessing.get_context("forkserver")
PRELOADED_MODULES = [
    "pytest",
    "tests.helpers.tiny",
    "stages.steps.distill",
    "stages.steps.train_teacher",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
]
FORKSERVER_CONTEXT.set_forkserver_preload(PRELOADED_MODULES)


def run_rank(connection, environment, function, arguments):
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        outcome = function(*arguments)
    except Exception as error:
        traceback.print_exc()
        outcome = error
    connection.send(outcome)
    connection.recv()  # The rank's sockets stay open until the test has every outcome.


def run_ranks(function, *arguments, parallelism=None, rank_count=2, awaited_ranks=None, timeout=120):
    """Return the return value or the exception of each awaited rank (by default all), and then kill every rank."""
    processes = []
    connections = []
    with tempfile.TemporaryDirectory() as scratch_directory:
        try:
            for rank in range(rank_count):
                environment = {
                    "RANK": str(rank),
                    "WORLD_SIZE": str(rank_count),
                    "LOCAL_WORLD_SIZE": str(rank_count),
                    "STILLHOUSE_SCRATCH": scratch_directory,
                    "GLOO_SOCKET_IFNAME": "lo",
                    "CUDA_VISIBLE_DEVICES": "",
                    PARALLELISM_ENV_VAR: json.dumps(parallelism or {}),
                }
                connection, child_connection = FORKSERVER_CONTEXT.Pipe()
                process = FORKSERVER_CONTEXT.Process(
                    target=run_rank, args=(child_connection, environment, function, arguments)
                )
                process.start()
                child_connection.close()
                processes.append(process)
                connections.append(connection)
            deadline = time.monotonic() + timeout
            outcomes = []
            for rank in awaited_ranks or range(rank_count):
                assert wait([connections[rank]], deadline - time.monotonic()), f"Rank {rank} hung for {timeout} s."
                outcomes.append(connections[rank].recv())
            return outcomes
        finally:
            for process in processes:
                process.kill()
                process.join()


def prepare_step(project, step_name, dependency):
    """Run `dependency` in this process. Return the spec of `step_name` and an empty output directory for it."""
    project.run(dependency)
    output_directory = Path(tempfile.mkdtemp(dir=project.directory))
    return project.create_plan().steps[step_name].spec, output_directory
