"""Runs of the graphed executor beside the eager one, for the CPU tests and the CUDA tests."""

import copy

import numpy as np
import torch

from stages.distributed.parallelize import FsdpRoot
from stages.models import serialization
from stages.objectives.supervised import SupervisedObjective
from stages.steps import distill
from stages.training.executors.eager import EagerStepExecutor
from stages.training.executors.graphed import GraphedStepExecutor
from stages.training.executors.selection import find_graph_obstacle
from stages.training.state import StepContext
from tests.helpers import task_data, tiny

STEP_COUNT = 8
# By case: the task, and the round's settings.
CASES = {
    "supernet": ("classification", {"transfer_set": True, "weight_schedules": {"labels": "falling"}}),
    "sandwich": ("regression", {"layers": 1, "hidden": [48, 32, 24, 16], "subnets": "sandwich"}),
    "minilm": ("classification", {"method": "minilm", "layers": 1, "hidden": 32}),
    "tagging": ("tagging", {"layers": 1, "temperature_schedule": {"kind": "flsw"}}),
    "embedding": ("embedding", {"layers": 1}),
    "teacher": ("multi_label", {}),
}


def build_trainer(project, case, precision="fp32"):
    """Return the trainer of one of `CASES`, with initialized weights."""
    task_name, round_settings = CASES[case]
    task_data.configure_task(project, task_name)
    teacher_directory = project.directory / "teacher"
    if case == "sandwich":  # Heads of 8 channels allow four widths.
        project.params["teacher"]["model"] = str(tiny.save_model(teacher_directory, head_count=6))
    project.params["teacher"]["steps"] = 1
    shared_settings = {"layers": [2, 1], "hidden": [32, 16], "init": "sliced", "precision": precision}
    project.params["distill"] = [project.params["distill"][1] | shared_settings | round_settings]
    project.run("teacher")
    spec = project.create_plan().steps["distill-1"].spec
    trainer = distill.build_trainer(spec, project.directory)
    objective = trainer.objective
    objective.initialize_weights()
    if case == "teacher":
        model = serialization.load_model(spec.teacher.path / "model")
        trainer.objective = SupervisedObjective(model, objective.dev_set, objective.distributed, objective.dtype, print)
    elif case in ("supernet", "tagging"):
        assert objective.prepare_teacher_cache(total_steps=1000)
        objective.teacher.replay_capacity = 10**6
    trainer.objective.to(objective.distributed.device).train()
    return trainer


def create_executors(trainer, recorder):
    """Return an eager and a graphed executor, each with its own copy of the objective."""
    objective = trainer.objective
    assert find_graph_obstacle(objective, trainer.settings) is None
    shared_objects = [objective.distributed, objective.dev_set, trainer.loader]
    objective_copy = copy.deepcopy(objective, memo={id(value): value for value in shared_objects})
    eager = EagerStepExecutor(objective_copy, trainer.settings, 0, FsdpRoot())
    graphed = GraphedStepExecutor(objective, trainer.settings, 0, FsdpRoot(), recorder)
    return eager, graphed


def iterate_steps(trainer):
    """Yield rows and a context. The batches recur, have several row counts, and one of them is empty."""
    batches = [trainer.loader.get_batch(step) for step in range(STEP_COUNT)]
    batches = [rows.take(np.arange(len(rows) - index % 3)) for index, rows in enumerate(batches)]
    batches += [batches[0].take(slice(0)), *batches[:4]]
    for step, rows in enumerate(batches):
        yield rows, StepContext(step, total_steps=len(batches), lr=2e-5 * (step + 1))


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-12)).item()


def flatten_weights(executor):
    return torch.cat([parameter.detach().flatten() for parameter in executor.optimizer.parameters])


def update_eigenbases(first_optimizer, second_optimizer):
    """Give both optimizers the first one's bases, so that their rotated gradients can be compared."""
    bases = []
    first_optimizer.preconditioner.update_eigenbases(bases.append)
    second_optimizer.preconditioner.update_eigenbases(lambda basis: basis.copy_(bases.pop(0)))


def assert_same_training(trainer, expected_executor, executor, gradient_tolerance, update_tolerance):
    """Run both executors, and compare each step's losses and gradients, and the sum of the updates."""
    initial_weights = flatten_weights(executor)
    for rows, context in iterate_steps(trainer):
        if executor.optimizer.preconditioner and context.step == STEP_COUNT:
            update_eigenbases(expected_executor.optimizer, executor.optimizer)
        for current_executor in (expected_executor, executor):
            current_executor.run_step(current_executor.prepare_batch(rows), context)
        for name in ("losses", "gradients"):
            actual = getattr(executor.optimizer, name)
            expected = getattr(expected_executor.optimizer, name)
            assert compute_relative_error(actual, expected) <= gradient_tolerance, (name, context.step)
    actual_update = flatten_weights(executor) - initial_weights
    expected_update = flatten_weights(expected_executor) - initial_weights
    assert expected_update.norm() > 0
    assert compute_relative_error(actual_update, expected_update) <= update_tolerance
    assert executor.optimizer.update_count == expected_executor.optimizer.update_count
    assert executor.is_loss_finite
