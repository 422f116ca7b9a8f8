"""All ranks take the same branch ahead of a collective, regardless of their local clocks, files and hardware."""

import json
import os
import time
from unittest.mock import patch

import pytest
import torch

from stages import worker
from stages.distributed.context import init_distributed
from stages.models.layers.tensor_parallel import is_distributed
from stages.objectives.supervised import SupervisedObjective
from stages.steps import train_teacher
from stages.training.checkpoints import CheckpointManager
from stages.training.executors.eager import EagerStepExecutor
from stages.training.optimizer import FlatGradientOptimizer
from tests.helpers import tiny
from tests.helpers.process_group import prepare_step, run_ranks


def get_rank():
    return int(os.environ["RANK"])


def train_with_slow_saves(spec, output_directory, slow_rank):
    """One rank exits each save late, so its checkpoint interval ends after the other's. Return the saved steps."""
    saved_steps = []
    save = CheckpointManager.save
    run_step = EagerStepExecutor.run_step

    def save_slowly(checkpoints, step_index, *arguments):
        save(checkpoints, step_index, *arguments)
        saved_steps.append(step_index)
        if get_rank() == slow_rank:
            time.sleep(0.7)

    def step_slowly(executor, *arguments):
        run_step(executor, *arguments)
        time.sleep(0.1)  # A checkpoint is due within six steps, on any processor.

    with patch.object(CheckpointManager, "save", save_slowly), patch.object(EagerStepExecutor, "run_step", step_slowly):
        worker.execute_step(spec, output_directory, time.time())
    return saved_steps


@pytest.mark.parametrize(("parallelism", "slow_rank"), [({}, 0), ({"fsdp": True}, 1)], ids=["data_parallel", "fsdp"])
def test_timed_checkpoints_fall_on_the_same_steps_in_all_ranks(project, parallelism, slow_rank):
    project.params["teacher"] |= {"steps": 8, "checkpoint_every": "0.6s"}
    spec, output_directory = prepare_step(project, "teacher", "shard-task")
    first_steps, second_steps = run_ranks(
        train_with_slow_saves, spec, output_directory, slow_rank, parallelism=parallelism
    )
    assert first_steps
    assert first_steps == second_steps
    assert json.loads((output_directory / "result.json").read_text())["steps"] == 8


def train_with_different_dev_scores(spec, output_directory):
    """Rank 0's scores rise and rank 1's fall. Return the step whose weights this rank kept."""
    direction = 1 if get_rank() == 0 else -1
    scores = iter({"model": direction * index} for index in range(10))
    with patch.object(SupervisedObjective, "compute_dev_scores", lambda _: next(scores)):
        return train_teacher.run(spec, output_directory)["best_step"]


def test_all_ranks_keep_the_weights_that_rank_0_scored_best(project):
    project.params["teacher"]["steps"] = 4
    spec, output_directory = prepare_step(project, "teacher", "shard-task")
    assert run_ranks(train_with_different_dev_scores, spec, output_directory) == [4, 4]


def get_auto_dtype(bf16_ranks):
    with patch("torch.cpu._is_avx512_bf16_supported", lambda: get_rank() in bf16_ranks):
        return init_distributed().resolve_dtype("auto")


@pytest.mark.parametrize(("bf16_ranks", "expected"), [({0}, torch.float32), ({0, 1}, torch.bfloat16)])
def test_auto_precision_is_bf16_only_if_every_rank_supports_it(bf16_ranks, expected):
    assert run_ranks(get_auto_dtype, bf16_ranks) == [expected, expected]


def train_with_noisy_gradients(spec, output_directory):
    """Return this rank's last copy of each weight that tensor parallelism does not split."""
    weights = {}
    step = FlatGradientOptimizer.step
    generator = torch.Generator().manual_seed(get_rank())

    def step_with_noise(optimizer, lr):
        noise = torch.randn(len(optimizer.gradients), generator=generator)
        optimizer.gradients.mul_(1 + 1e-4 * noise)
        is_finite = step(optimizer, lr)
        for index, parameter in enumerate(optimizer.parameters):
            if not is_distributed(parameter):
                weights[index] = parameter.detach().numpy().copy()
        return is_finite

    with patch.object(FlatGradientOptimizer, "step", step_with_noise):
        train_teacher.run(spec, output_directory)
    return weights


@pytest.mark.parametrize("head_count", [4, 3], ids=["split", "replicated"])
def test_replicated_weights_stay_equal_under_tensor_parallelism(project, head_count):
    model_directory = tiny.save_model(project.directory / "base", head_count=head_count)
    project.params["teacher"] |= {"model": str(model_directory), "steps": 2}
    del project.params["distill"][1]
    spec, output_directory = prepare_step(project, "teacher", "shard-task")
    first_weights, second_weights = run_ranks(
        train_with_noisy_gradients, spec, output_directory, parallelism={"tensor_parallel": 2}
    )
    assert first_weights
    torch.testing.assert_close(first_weights, second_weights, atol=0, rtol=0)
