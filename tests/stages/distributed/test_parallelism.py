"""One process, data parallelism, FSDP2 and tensor parallelism give equal losses and load each other's checkpoints."""

import json

import pytest
import torch
from safetensors.torch import load_file

from stages.config import PARALLELISM_ENV_VAR
from stages.core.errors import StillhouseError
from stages.distributed.context import init_distributed
from stages.training.callbacks import evaluation
from tests.helpers import task_data, tiny
from tests.helpers.parallel_worker import EVALUATION_COUNT, LayoutCase, run_cases
from tests.helpers.process_group import run_ranks
from tests.helpers.resume import assert_same_weights
from tests.helpers.task_params import configure_text2text_task

# Has each transition from one layout to another once. `parallel_worker.LAYOUTS` defines the names.
ALL_TRANSITIONS = "single dp fsdp tp single fsdp+ dp tp+ fsdp single tp dp single".split()  # noqa: SIM905
DETERMINISTIC_SETTINGS = {"dropout": 0, "checkpoint_every": 2, "lr": 5e-4, "warmup": 0, "max_grad_norm": 0.3}


@pytest.fixture(autouse=True)
def evaluation_count(monkeypatch):
    monkeypatch.setattr(evaluation, "EVALUATION_COUNT", EVALUATION_COUNT)


def configure_encoder(project, family="bert", steps=4):
    project.params["teacher"]["model"] = str(tiny.save_model(project.directory / "base", family, head_count=4))
    # With micro-batches of 3, one replica has one more forward pass than the other.
    project.params["teacher"] |= DETERMINISTIC_SETTINGS | {"steps": steps, "batch_size": 7, "micro_batch_size": 3}
    round_settings = DETERMINISTIC_SETTINGS | {"steps": 4, "batch_size": 349, "precision": "fp32", "augment": 0}
    matched_feature = "attention" if family == "bert" else "qkv"
    minilm_round = {"method": "minilm", "layers": 2, "hidden": 48, "matches": [{"feature": matched_feature}]}
    supernet_round = {
        "method": "ofa",
        "layers": [2, 1],
        "hidden": [48, 24],
        "losses": {"relation": 1},
        "temperature_schedule": {"kind": "flsw", "beta": 4, "gamma": 1},
    }
    project.params["distill"] = [round_settings | minilm_round, round_settings | supernet_round]
    return project


def configure_seq2seq(project, family):
    configure_text2text_task(project, family)
    tiny.save_seq2seq_model(project.directory / "base", family, head_count=4)
    project.params["task"] |= {"label_smoothing": 0.1, "generation": {"max_length": 3}, "dev": "test.csv", "test": None}
    project.params["teacher"] |= DETERMINISTIC_SETTINGS | {"steps": 4, "batch_size": 5}
    round_settings = {
        "method": "kd",
        "student": "2+1x48",
        "steps": 4,
        "batch_size": 5,
        "precision": "fp32",
        "generations": True,
        "matches": [{"feature": "cross_attention"}],
    }
    project.params["distill"] = [DETERMINISTIC_SETTINGS | round_settings]
    return project


def read_teacher_scores(step_directory):
    teacher = json.loads((step_directory / "report.json").read_text())["teacher"]
    return [teacher["dev"], teacher["test"], teacher["int8"]["dev"], teacher["int8"]["test"]]


def assert_same_training(expected_directory, actual_directory, layouts):
    expected_points = json.loads((expected_directory / "curves.json").read_text())["points"]
    actual_points = json.loads((actual_directory / "curves.json").read_text())["points"]
    for (step, _, expected), (_, _, actual) in zip(expected_points, actual_points, strict=True):
        expected.pop("tokens_per_second", None)
        actual.pop("tokens_per_second", None)
        assert actual == pytest.approx(expected, rel=2e-4, abs=1e-5), (actual_directory, layouts, step)
    expected_weights = load_file(expected_directory / "model/model.safetensors")
    actual_weights = load_file(actual_directory / "model/model.safetensors")
    assert_same_weights(expected_weights, actual_weights, 5e-4)


def assert_layouts_equal_one_process(directory, process_count, cases):
    """Each case is a project, the name of one of its steps, and the layouts to run that step in."""
    worker_cases = []
    for index, (project, step_name, layouts) in enumerate(cases):
        project.run(step_name)
        spec = project.create_plan().steps[step_name].spec
        total_steps = project.read_json(f"{step_name}/result.json").get("steps", 0)
        output_directory = directory / f"{index}-{step_name}"
        worker_cases.append(LayoutCase(spec, output_directory, layouts, total_steps // len(layouts)))

    rank_outputs = run_ranks(run_cases, worker_cases, rank_count=process_count, timeout=300)
    assert all(isinstance(output, str) for output in rank_outputs), rank_outputs
    output = "".join(rank_outputs)
    assert "Resuming from" in output
    assert "cannot be split" not in output.replace("2x48 model cannot be split 2 ways", "")
    for (project, step_name, layouts), worker_case in zip(cases, worker_cases, strict=True):
        expected_directory = project.output_directory / step_name
        actual_directory = worker_case.output_directory
        if step_name == "measure":
            assert read_teacher_scores(actual_directory) == read_teacher_scores(expected_directory)
        else:
            assert_same_training(expected_directory, actual_directory, layouts)


def compute_state_fraction(project, step_name, parallel_directory):
    """Return the size of one rank's weights and optimizer state, relative to a single process's."""
    parallel_bytes = json.loads((parallel_directory / "result.json").read_text())["state_bytes"]
    return parallel_bytes / project.read_json(f"{step_name}/result.json")["state_bytes"]


def test_two_processes_in_any_layout_equal_one(projects, tmp_path):
    bert = configure_encoder(projects("bert"), steps=len(ALL_TRANSITIONS))
    bert.params["teacher"]["checkpoint_every"] = 1
    # The plan is made without `launch.fsdp`, so it would select SOAP, which cannot be sharded.
    bert.params["distill"][1] |= {"transfer_set": True, "augment": 0.5, "optimizer": "adamw"}
    mpnet = configure_encoder(projects("mpnet"), "mpnet")
    masked_lm = configure_encoder(task_data.configure_task(projects("masked_lm"), "mlm"))
    t5 = configure_seq2seq(projects("t5"), "untied t5")
    bart = configure_seq2seq(projects("bart"), "bart")
    bart.params["distill"][0] |= {"student": "3+1x48", "transfer_set": True, "optimizer": "adamw"}
    cases = [
        (bert, "distill-2", ["tp", "fsdp"]),
        (t5, "teacher", ["tp+", "fsdp"]),
        (bert, "teacher", ALL_TRANSITIONS),
        (bert, "distill-1", ["fsdp+", "tp"]),
        (bert, "measure", ["fsdp"]),
        (masked_lm, "teacher", ["fsdp", "tp"]),
        (t5, "distill-1", ["fsdp+", "tp"]),
        (bart, "teacher", ["fsdp", "tp"]),
        (bart, "distill-1", ["tp+", "fsdp"]),
        (mpnet, "teacher", ["fsdp"]),
        (mpnet, "distill-1", ["fsdp"]),
    ]
    assert_layouts_equal_one_process(tmp_path, 2, cases)
    assert compute_state_fraction(bert, "distill-2", tmp_path / "0-distill-2") < 0.7  # Projections are not sharded.
    assert compute_state_fraction(t5, "teacher", tmp_path / "1-teacher") < 0.6


def test_four_processes_combine_fsdp_and_tensor_parallelism(projects, tmp_path):
    bert = configure_encoder(projects("bert"))
    bert.params["teacher"]["checkpoint_every"] = 1
    t5 = configure_seq2seq(projects("t5"), "t5")
    cases = [(bert, "teacher", ["fsdp_tp", "tp", "fsdp", "fsdp_tp+"]), (t5, "distill-1", ["fsdp_tp"])]
    assert_layouts_equal_one_process(tmp_path, 4, cases)


def test_activation_checkpointing_changes_no_weight_even_with_dropout(projects, monkeypatch):
    baseline = projects("baseline")
    checkpointed = projects("checkpointed")
    for project, parallelism in ((baseline, "{}"), (checkpointed, '{"activation_checkpointing": true}')):
        monkeypatch.setenv(PARALLELISM_ENV_VAR, parallelism)
        init_distributed.cache_clear()
        project.params["teacher"]["steps"] = 5
        project.run("teacher")
    torch.testing.assert_close(baseline.load_weights("teacher"), checkpointed.load_weights("teacher"), atol=0, rtol=0)


def test_a_tensor_parallel_size_that_does_not_divide_the_world_size_is_rejected(project, monkeypatch):
    monkeypatch.setenv(PARALLELISM_ENV_VAR, '{"tensor_parallel": 2}')
    with pytest.raises(StillhouseError, match="tensor_parallel` is 2, and there are 1"):
        project.run("teacher")
