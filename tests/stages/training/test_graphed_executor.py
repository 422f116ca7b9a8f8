"""The graphed executor, with a recorder that emulates CUDA graphs on the CPU."""

from dataclasses import replace

import pytest
import torch

from stages.training.executors import graphed as graphed_module
from stages.training.executors import selection
from stages.training.executors.eager import EagerStepExecutor
from stages.training.executors.graphed import get_static_length
from stages.training.state import StepContext
from tests.helpers import graphed_steps
from tests.helpers.cpu_graph_recorder import CpuGraph, CpuGraphRecorder
from tests.helpers.graphed_steps import assert_same_training, build_trainer, create_executors

TOLERANCES = {"gradient_tolerance": 1e-3, "update_tolerance": 0.01}


@pytest.fixture
def messages(monkeypatch):
    logged_messages = []
    monkeypatch.setattr(graphed_module.logger, "warning", logged_messages.append)
    monkeypatch.setattr(selection.logger, "info", logged_messages.append)
    return logged_messages


@pytest.fixture
def replayed_graphs(monkeypatch):
    graphs = []
    replay = CpuGraph.replay

    def record_replay(graph):
        graphs.append(graph)
        replay(graph)

    monkeypatch.setattr(CpuGraph, "replay", record_replay)
    return graphs


def test_static_lengths_are_few_and_cover_every_length():
    static_lengths = {length: get_static_length(length) for length in range(1, 129)}
    assert sorted(set(static_lengths.values())) == [16, 24, 32, 48, 64, 96, 128]
    assert all(length <= static_length for length, static_length in static_lengths.items())


@pytest.mark.parametrize("case", graphed_steps.CASES)
def test_static_steps_equal_dynamic_steps_and_never_synchronize(project, case, messages, replayed_graphs):
    trainer = build_trainer(project, case)
    eager, graphed = create_executors(trainer, CpuGraphRecorder())
    assert_same_training(trainer, eager, graphed, **TOLERANCES)
    assert messages == []
    assert len(replayed_graphs) > len(set(replayed_graphs))  # Some replays came after the verification.
    if case == "supernet":
        assert set(trainer.objective.loss_weights) == {"logits", "labels", "hidden"}
        assert trainer.objective.student.words.projection is not None
        assert trainer.objective.teacher._replay_outputs
        assert graphed.optimizer.preconditioner


def test_replays_apply_dropout_and_follow_an_optimizer_reset(project, messages):
    trainer = build_trainer(project, "teacher")
    trainer.objective.model.dropout = 0.3
    eager, graphed = create_executors(trainer, CpuGraphRecorder())
    eager.prepare_batch = graphed.prepare_batch  # Dropout masks depend on the shape.
    for executor in (eager, graphed):
        for _ in range(executor.warmup_run_count):
            executor.run_step(executor.prepare_batch(trainer.loader.get_batch(0)), StepContext(0, 1, lr=0.0))
        executor.optimizer.reset_state()
    assert_same_training(trainer, eager, graphed, **TOLERANCES)
    assert messages == []


@pytest.mark.parametrize(
    ("fault", "expected_reason"),
    [
        ("synchronization", "a capture failed (aten._local_scalar_dense.default synchronizes with the host)"),
        ("constant", "a replay differed from the eager run in: losses"),
        ("memory", "the GPU ran out of memory"),
    ],
)
def test_training_continues_eagerly_after_a_fault(project, messages, fault, expected_reason):
    trainer = build_trainer(project, "minilm")
    eager, graphed = create_executors(trainer, CpuGraphRecorder())

    def inject_fault(objective, arguments, loss_sums):
        _batch, context = arguments
        if fault == "synchronization":
            loss_sums["relation"].item()
        if fault == "memory" and context.step == 1 and objective is graphed.objective and graphed.graphs:
            raise torch.OutOfMemoryError
        if fault == "constant":
            return {name: loss_sum * (context.step + 1) for name, loss_sum in loss_sums.items()}
        return loss_sums

    for executor in (eager, graphed):
        executor.objective.register_forward_hook(inject_fault)
    assert_same_training(trainer, eager, graphed, **TOLERANCES)
    (message,) = messages
    assert message.startswith(f"Continuing without CUDA graphs, because {expected_reason}")


def test_an_unsupported_run_is_eager_and_reports_why(project, messages):
    trainer = build_trainer(project, "minilm")
    messages.clear()
    assert type(trainer.executor) is EagerStepExecutor
    assert messages == []  # On a CPU, the default setting needs no explanation.

    objective = trainer.objective
    for name, value in {"micro_batch_size": 4, "optimizer": "adafactor", "compile": True}.items():
        settings = trainer.settings.model_copy(update={name: value})
        assert name in selection.find_graph_obstacle(objective, settings)
    objective.logit_terms.plugin_losses = {"losses:compute": print}
    assert selection.find_graph_obstacle(objective, trainer.settings) == "the plugin losses:compute"
    objective.dtype = torch.float16
    assert selection.find_graph_obstacle(objective, trainer.settings) == "`precision: fp16`"
    objective.distributed = replace(objective.distributed, world_size=2)
    assert selection.find_graph_obstacle(objective, trainer.settings) == "several processes"
