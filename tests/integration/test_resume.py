import errno
import os
import signal

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pipeline.console.status import format_status
from stages import worker
from stages.core.errors import StillhouseError
from stages.objectives.supervised import SupervisedObjective
from tests.helpers import tiny
from tests.helpers.resume import run_until_step, simulate_crash

CHECKPOINT_FILES = "teacher/checkpoints/*/*.safetensors"


def send_sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


def read_tensorboard_curves(project, step_name):
    events = EventAccumulator(str(project.output_directory / step_name / "tensorboard")).Reload()
    curves = {}
    for tag in events.Tags()["scalars"]:
        if tag != "tokens_per_second":
            curves[tag] = [(point.step, point.value) for point in events.Scalars(tag)]
    return curves


def assert_identical_weights(actual_project, expected_project, step_name):
    actual = actual_project.load_weights(step_name)
    expected = expected_project.load_weights(step_name)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_resumed_run_equals_an_uninterrupted_run_bit_for_bit(projects, precision):
    uninterrupted = projects("uninterrupted")
    resumed = projects("resumed")
    for project in (uninterrupted, resumed):
        round_settings = {"steps": 28, "dropout": 0.1, "subnets": "sandwich"}
        project.params["teacher"]["steps"] = 28
        project.params["distill"] = [project.params["distill"][1] | round_settings]
        for settings in (project.params["teacher"], *project.params["distill"]):
            settings.update(checkpoint_every=5, precision=precision)
    uninterrupted.run("distill-1")

    run_until_step(resumed, "teacher", 18, simulate_crash)
    assert "teacher         resumable  from step 15" in format_status(resumed.create_plan())
    resumed.run("teacher")
    stop_error = run_until_step(resumed, "distill-1", 8, send_sigterm)
    assert "Stopped at step 9 of 28, with a checkpoint" in str(stop_error)
    run_until_step(resumed, "distill-1", 23, simulate_crash)
    resumed.run("distill-1")

    for step_name in ("teacher", "distill-1"):
        assert_identical_weights(resumed, uninterrupted, step_name)
        assert read_tensorboard_curves(resumed, step_name) == read_tensorboard_curves(uninterrupted, step_name)
        actual_result = resumed.read_json(f"{step_name}/result.json")
        expected_result = uninterrupted.read_json(f"{step_name}/result.json")
        for key in ("best_score", "best_step", "tokens", "steps"):
            assert actual_result[key] == expected_result[key]


def test_a_corrupt_checkpoint_falls_back_to_the_previous_one(projects, capsys):
    uninterrupted = projects("uninterrupted")
    uninterrupted.run("teacher")
    resumed = projects("resumed")
    resumed.params["teacher"]["checkpoint_every"] = 10
    run_until_step(resumed, "teacher", 35, simulate_crash)
    _, latest_file = sorted(resumed.output_directory.glob(CHECKPOINT_FILES))
    latest_file.write_bytes(latest_file.read_bytes()[:-50] + bytes(range(50)))
    resumed.run("teacher")
    assert "Resuming from step 20" in capsys.readouterr().out
    assert_identical_weights(resumed, uninterrupted, "teacher")


def test_a_model_with_tied_weights_resumes(project, capsys):
    model_directory = tiny.save_model(project.directory / "t5", "t5")
    project.params["teacher"] |= {"model": str(model_directory), "steps": 4, "checkpoint_every": 1}
    run_until_step(project, "teacher", 2, simulate_crash)
    project.run("teacher")
    assert "Resuming from step 2" in capsys.readouterr().out


def test_a_minutes_budget_keeps_its_step_count_on_resuming(project):
    project.params["teacher"] |= {"steps": None, "minutes": 0.04, "checkpoint_every": 1}
    run_until_step(project, "teacher", 2, simulate_crash)
    scheduled_steps = project.read_json("teacher/schedule.json")["steps"]
    project.params["teacher"]["checkpoint_every"] = "1h"
    project.run("teacher")
    assert scheduled_steps > 2
    assert project.read_json("teacher/result.json")["steps"] == scheduled_steps


def test_a_loss_that_is_not_finite_stops_and_keeps_the_last_good_checkpoint(project, monkeypatch):
    project.params["teacher"]["checkpoint_every"] = 5
    forward = SupervisedObjective.forward

    def diverge_at_step_12(objective, batch, context):
        loss = forward(objective, batch, context)["labels"]
        if context.step == 12:
            loss = loss / 0
        return {"labels": loss}

    monkeypatch.setattr(SupervisedObjective, "forward", diverge_at_step_12)
    with pytest.raises(StillhouseError, match="stopped being finite.*Lower `lr`"):
        project.run("teacher")
    latest_file = max(project.output_directory.glob(CHECKPOINT_FILES))
    assert latest_file.parent.name == "step-000000010"
    assert all(tensor.isfinite().all() for tensor in load_file(latest_file).values())


def test_a_full_disk_is_explained_and_keeps_the_last_checkpoint(project, monkeypatch):
    project.params["teacher"] |= {"checkpoint_every": 5, "keep_checkpoints": 1}
    run_until_step(project, "teacher", 7, simulate_crash)

    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("safetensors.torch.save", raise_disk_full)
    with pytest.raises(StillhouseError, match="is full. Free some space"):
        project.run("teacher")
    checkpoint_directory = project.output_directory / "teacher" / "checkpoints"
    assert [path.name for path in checkpoint_directory.iterdir()] == ["step-000000005"]


def test_out_of_device_memory_halves_the_micro_batch_until_it_fits(projects, monkeypatch):
    unlimited = projects("unlimited")
    memory_limited = projects("memory_limited")
    for project in (unlimited, memory_limited):
        project.params["teacher"] |= {"dropout": 0, "steps": 4}
    unlimited.run("teacher")
    forward = SupervisedObjective.forward

    def forward_with_limit(objective, batch, context):
        if len(batch) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(objective, batch, context)

    monkeypatch.setattr(SupervisedObjective, "forward", forward_with_limit)
    memory_limited.run("teacher")
    weight_name = "bert.encoder.layer.0.output.dense.weight"
    actual = memory_limited.load_weights("teacher")[weight_name]
    expected = unlimited.load_weights("teacher")[weight_name]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_out_of_host_memory_is_explained(tmp_path):
    with pytest.raises(RuntimeError) as error_info:
        torch.empty(2**58)
    assert "Lower `micro_batch_size`" in str(worker.classify_error(error_info.value, tmp_path))
