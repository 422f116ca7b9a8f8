"""The time estimate counts the steps that training runs, and is printed once."""

import argparse
import multiprocessing

import pytest
import yaml

from pipeline.estimation import message
from pipeline.estimation.new_project import TEACHER_CONFIGS, describe_new_project
from pipeline.estimation.notice import EstimateNotice
from pipeline.estimation.planned_training import estimate_remaining_workload, estimate_step_workload
from pipeline.estimation.workload import DatasetSize, RoundEstimator, Workload, WorkloadRange
from pipeline.launchers.gpus import GpuInventory
from stages.commands.init import render_params_file
from stages.config import DistillationConfig, LaunchConfig, Params, TeacherConfig
from stages.config.task_kinds import TaskCapabilities
from stages.core.io import read_record

TEACHER = TEACHER_CONFIGS[TeacherConfig().model]
WORKLOADS = WorkloadRange(Workload(1000, 512_345, 72e12), Workload(5000, 2_561_725, 270e12))


@pytest.fixture
def fixed_rate(monkeypatch):
    monkeypatch.setattr(message, "measure_matmul_rate", lambda launch: 1e11)
    monkeypatch.setattr(message, "get_gpu_inventory", lambda: GpuInventory([], []))


def test_estimated_steps_and_tokens_match_training(project):
    project.params["corpus"] = "corpus.txt"
    project.params["teacher"] |= {"steps": None, "epochs": 1, "batch_size": 64}
    round_settings = {"method": "kd", "student": "1x16", "init": "sliced", "batch_size": 128}
    project.params["distill"] = [round_settings | {"epochs": 1, "augment": 0.25}]
    project.run("distill-1")
    plan = project.create_plan()
    for name in ("teacher", "distill-1"):
        result = read_record(plan.steps[name].directory / "result.json")
        workload = estimate_step_workload(plan, plan.steps[name]).maximum
        assert workload.steps == result["steps"]
        assert workload.tokens == pytest.approx(result["tokens"], rel=0.2)
    assert estimate_remaining_workload(plan, plan.steps).maximum == Workload()


def test_estimate_covers_the_scheduled_steps_and_is_printed_once(project, fixed_rate, capsys):
    project.run("shard-task")
    plan = project.create_plan()
    for names, expected_steps in [(["teacher"], 60), (plan.steps, 92), ([*plan.steps, "export"], 100)]:
        assert estimate_remaining_workload(plan, names).maximum.steps == expected_steps
    (plan.steps["teacher"].directory / "checkpoints" / "step-000000045").mkdir(parents=True)
    assert estimate_remaining_workload(plan, ["teacher"]).maximum.steps == 15

    notice = EstimateNotice()
    capsys.readouterr()
    for name in ("shard-task", "teacher", "distill-1"):
        notice.print_before_step(plan, plan.steps[name])
    assert capsys.readouterr().out == "Training should take less than a minute.\n"


def test_forked_tasks_print_one_estimate(project, capfd):
    project.run("shard-task")
    plan = project.create_plan()
    notice = EstimateNotice()
    for name in ("teacher", "distill-1"):
        task = multiprocessing.get_context("fork").Process(
            target=notice.print_before_step, args=(plan, plan.steps[name])
        )
        task.start()
        task.join()
    assert capfd.readouterr().out.count("Training should take") == 1


def test_failure_to_estimate_is_not_raised(project, capsys):
    plan = project.create_plan()  # It has no shards.
    EstimateNotice().print_before_step(plan, plan.steps["teacher"])
    assert capsys.readouterr().out == ""


def test_minimum_ends_with_the_current_cycle():
    settings = DistillationConfig(method="ofa", layers=(3,), hidden=(192,), effort="thorough", transfer_set=True)
    estimator = RoundEstimator(settings, TEACHER, DatasetSize(10_000, 160_000, 16_000), TaskCapabilities())
    minimum, maximum = estimator.estimate_workload()
    cycle_steps = minimum.steps
    assert maximum.steps == 25 * cycle_steps
    assert 18 * minimum.flops < maximum.flops < 25 * minimum.flops  # Initialization and caching happen once.
    resumed = estimator.estimate_workload(completed_steps=2 * cycle_steps)
    assert [workload.steps for workload in resumed] == [3 * cycle_steps, 23 * cycle_steps]


def test_duration_is_given_only_for_the_local_cpu(fixed_rate, monkeypatch):
    monkeypatch.setattr(message, "SUSTAINED_RATE_FRACTION", 1)
    local_text = message.describe_workload(WORKLOADS, "standard", LaunchConfig(), TEACHER)
    assert "about 12 min, and up to 45 min if the task is not solved by then (`effort: standard`)" in local_text
    remote_text = message.describe_workload(WORKLOADS, "standard", LaunchConfig(hosts=("a", "b")), TEACHER)
    assert "1,000 steps on about 510,000 tokens, and up to 5,000 steps" in remote_text
    monkeypatch.setattr(message, "get_gpu_inventory", lambda: GpuInventory(["a GPU"], []))
    assert message.describe_workload(WORKLOADS, "standard", LaunchConfig(), TEACHER) == remote_text


def test_probe_returns_a_rate():
    assert message.measure_matmul_rate(LaunchConfig()) > 0


def test_init_writes_the_estimate_and_settings_that_can_be_uncommented(project, fixed_rate):
    options = argparse.Namespace(text=None, label=None, format=None)
    train_path = project.directory / "train.csv"
    content, summary = render_params_file(train_path, project.params_path, options, describe_new_project)
    assert "# Training should take about" in content
    assert "Training should take about" in summary
    for key in ("effort", "corpus", "general_corpus"):
        content = content.replace(f"\n# {key}:", f"\n{key}:")
    params = Params.model_validate(yaml.safe_load(content))
    assert {"effort", "corpus", "general_corpus", "goal", "teacher"} <= params.model_fields_set
