"""End-to-end tests that run the real `luigi` command and torchrun."""

import json
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch

from benchmarks import faults
from tests.helpers import tiny
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.resume import assert_same_weights, run_until_step, simulate_crash
from tests.helpers.task_params import configure_mixture_task

FAULTS = [("luigi", signal.SIGKILL), ("luigi", signal.SIGINT), ("server", signal.SIGKILL), ("agent", signal.SIGKILL)]


def list_listening_addresses(process):
    connections = []
    for child in process.children(recursive=True):
        connections += child.net_connections()
    return {connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN}


def resolve_links(project):
    return {path: path.resolve() for path in project.output_directory.iterdir()}


def test_nightly_publishes_then_skips_unchanged_data_then_rejects(project):
    (project.directory / "train.csv").rename(project.directory / "2030-01-01.csv")
    shutil.copy(project.directory / "2030-01-01.csv", project.directory / "2030-01-02.csv")
    missing_class_rows = [(text, label) for text, label in tiny.generate_examples(400) if label != "fruit"]
    tiny.write_csv(project.directory / "2030-01-03.csv", missing_class_rows)
    project.params["task"] = {"train": "{date}.csv"}
    project.params["distill"] = project.params["distill"][1:]
    first_run = project.run_luigi("Nightly", "--date", "2030-01-01", PATH="")
    assert first_run.returncode == 0, first_run.stdout
    assert "Published" in first_run.stdout, first_run.stdout
    assert first_run.stdout.count("Training should take") == 1
    live_directory = (project.output_directory / "live").resolve()
    assert (live_directory / "model.onnx").exists()
    assert (project.output_directory / "evaluate" / "report.html").exists()

    no_op_run = project.run_luigi("Nightly", "--date", "2030-01-02", PYTHONPROFILEIMPORTTIME="1")
    assert no_op_run.returncode == 0
    assert "Running" not in no_op_run.stdout
    assert "pipeline.estimation" not in no_op_run.stdout
    assert not re.search(r"\| +(torch|transformers|numpy|huggingface_hub)$", no_op_run.stdout, re.MULTILINE)
    export_run = project.run_luigi("Export", "--date", "2030-01-02")
    assert re.search(r"teacher int8 .*\n(.*\n)*Report: ", export_run.stdout)

    project.run("export", date="2030-01-03")
    rejected = project.run_luigi("Nightly", "--date", "2030-01-03")
    assert rejected.returncode == 3, rejected.stdout
    assert "lacks 1 of the live model's classes, such as 'fruit'" in rejected.stdout
    assert "WARNING" not in rejected.stdout
    project.params["goal"] = {"min_speedup": 1000}
    project.run("evaluate", date="2030-01-01")
    unmet_goal_run = project.run_luigi("Nightly", "--date", "2030-01-01")
    assert unmet_goal_run.returncode == 3
    assert "No model meets the goal. The nearest is" in unmet_goal_run.stdout
    assert project.run_luigi("Clean", "--days", "0").returncode == 0
    assert (project.output_directory / "live").resolve() == live_directory
    assert (live_directory / "model.onnx").exists()


def test_failures_exit_with_a_short_error_message(project):
    project.params["teacher"]["epocs"] = 1
    misspelt = project.run_luigi("Evaluate")
    assert misspelt.returncode == 2
    assert misspelt.stdout.count("\n") == 1
    assert "`epochs`" in misspelt.stdout
    del project.params["teacher"]["epocs"]
    project.params["task"]["label"] = "labels"
    failed = project.run_luigi("Evaluate")
    assert failed.returncode == 1
    assert failed.stdout.count("\n") < 5
    assert "Did you mean `label`" in failed.stdout
    assert "log.txt" in failed.stdout
    assert len(list((project.directory / "runs" / "steps").iterdir())) == 1


def test_two_ranks_resume_a_one_rank_checkpoint_and_match_one_rank(projects):
    one_rank = projects("one")
    two_ranks = projects("two")
    for project in (one_rank, two_ranks):
        # An odd batch size, and a last batch so small that a rank has no rows.
        project.params["distill"] = [project.params["distill"][1] | {"batch_size": 349, "steps": 5, "lr": 1e-3}]
        project.params["distill"][0] |= {"init": "sliced", "losses": {"relation": 1}}
        project.params["teacher"] |= {"dropout": 0, "steps": 10, "batch_size": 15, "checkpoint_every": 3}
    one_rank.run("distill-1")
    run_until_step(two_ranks, "teacher", 4, simulate_crash)
    two_ranks.params["launch"] = {"processes": 2}
    with psutil.Popen(
        two_ranks.build_luigi_command("Distill"), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        addresses = set()
        while process.poll() is None:
            with suppress(psutil.Error):
                addresses |= list_listening_addresses(process)
            time.sleep(0.1)
        output = process.stdout.read()
    assert process.returncode == 0, output
    assert "Resuming from step 3" in output, output
    assert addresses == {"127.0.0.1"}
    for step in ("teacher", "distill-1"):
        assert_same_weights(one_rank.load_weights(step), two_ranks.load_weights(step), 1e-3)


def test_a_second_command_waits_for_a_shared_step(project):
    project.run("shard-task")
    commands = [
        project.build_luigi_command("TrainTeacher"),
        project.build_luigi_command("TrainTeacher", "--workers", "1"),
    ]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    output = "".join(process.communicate()[0] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert output.count("[teacher] Running") == 1
    assert output.count("Waiting for it") == 1


def find_latest_checkpoint_step(step_directory):
    checkpoint_paths = step_directory.glob("checkpoints/step-*")
    return max((int(path.name.removeprefix("step-")) for path in checkpoint_paths), default=0)


def test_a_killed_command_leaves_no_process_and_resumes_to_the_same_weights(projects, capsys):
    uninterrupted = projects("uninterrupted")
    interrupted = projects("interrupted")
    for project in (uninterrupted, interrupted):
        round_settings = {"steps": 200, "batch_size": 4, "dropout": 0.1, "checkpoint_every": "0.05s"}
        project.params["distill"] = [project.params["distill"][1] | round_settings]
        project.params["teacher"]["steps"] = 10
        project.params["launch"] = {"processes": 1, "retries": 0}
        project.run("teacher")
    uninterrupted.params["distill"][0]["checkpoint_every"] = 200
    uninterrupted.run("distill-1")

    # Each command resumes the previous one's run, and is signalled once it has saved a later checkpoint.
    step_directory = interrupted.output_directory / "distill-1"
    workdir = interrupted.directory / "runs"
    checkpoint_steps = [0]
    for process_name, signal_number in FAULTS:
        trigger = faults.Trigger("distill-1", checkpoint_steps[-1] + 1, 0)
        exit_description = faults.inject_fault(interrupted.params_path, workdir, process_name, signal_number, trigger)
        assert exit_description != "exit 0", (process_name, signal_number)
        checkpoint_steps.append(find_latest_checkpoint_step(step_directory))
    capsys.readouterr()
    interrupted.run("distill-1")

    output = (step_directory / "log.txt").read_text() + capsys.readouterr().out
    assert [int(step) for step in re.findall(r"Resuming from step (\d+)", output)] == checkpoint_steps[1:]
    expected_weights = uninterrupted.load_weights("distill-1")
    torch.testing.assert_close(interrupted.load_weights("distill-1"), expected_weights, atol=0, rtol=0)


def test_the_wheel_contains_the_examples_and_templates(tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(REPOSITORY_ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    pip_install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip_install, "--target", tmp_path / "site", source], check=True)
    for name in (
        "pipeline/examples/demo.yaml",
        "stages/report/page.html.jinja",
        "stages/commands/init.py",
        "stillhouse/tasks.py",
        "bin/stillhouse",
    ):
        assert (tmp_path / "site" / name).is_file()


def test_evaluate_scores_a_saved_model_with_overrides_and_changes_no_link(project):
    project.run("export")
    links = resolve_links(project)
    completed = project.run_luigi("Evaluate", "--model", "runs/job/export", "--set", "task.metric=mcc")
    assert completed.returncode == 0, completed.stdout
    (report,) = (json.loads(path.read_text()) for path in project.directory.glob("runs/steps/score-*/report.json"))
    export_scores = project.read_json("export/report.json")["export"]["test"]
    assert report["metric"] == "mcc"
    assert report["test"].items() <= export_scores.items()
    assert f"{export_scores['mcc']:.4f}" in completed.stdout
    assert resolve_links(project) == links


def test_two_ranks_partition_a_mixtures_generations_and_match_one_rank(projects):
    one_rank = configure_mixture_task(projects("one"))
    two_ranks = configure_mixture_task(projects("two"))
    for project in (one_rank, two_ranks):
        project.params["task"]["generation"] = {"max_length": 4}
        project.params["teacher"] = {"model": project.params["teacher"]["model"], "train": False}
        entry = {"method": "kd", "student": "2+1x48", "steps": 1, "generations": True, "precision": "fp32"}
        project.params["distill"] = [entry | {"matches": [{"feature": "cross_attention"}]}]
        project.run("teacher")
    one_rank.run("distill-1")
    completed = two_ranks.run_luigi("Distill", "--set", "launch.processes=2")
    assert completed.returncode == 0, completed.stdout
    one_rank_points = one_rank.read_json("distill-1/curves.json")["points"]
    two_rank_points = two_ranks.read_json("distill-1/curves.json")["points"]
    ignored_metrics = {"tokens_per_second": 0}  # Overwrites the measured value on both sides of the comparison.
    for (_, _, one_rank_metrics), (_, _, two_rank_metrics) in zip(one_rank_points, two_rank_points, strict=True):
        expected = pytest.approx(two_rank_metrics | ignored_metrics, rel=1e-3, abs=1e-4)
        assert one_rank_metrics | ignored_metrics == expected
