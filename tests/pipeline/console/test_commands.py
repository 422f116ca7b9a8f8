"""`stillhouse run`, `compare`, `status` and `--version`, and the format of scores and of validation errors."""

import re
import shutil
import sys

import pytest

from pipeline import cli
from pipeline.console.params_keys import find_params_key
from pipeline.params_loader import load_params
from pipeline.planning import hub
from stages.core.errors import StillhouseError
from stages.core.io import read_record, write_record
from stages.core.number_format import format_score
from tests.helpers import tiny
from tests.helpers.fake_stages import use_fake_stages


@pytest.fixture
def run_command(monkeypatch, capsys):
    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["stillhouse", *map(str, arguments)])
        cli.main()
        return capsys.readouterr().out

    return run


def test_version_names_the_release(run_command, capsys):
    with pytest.raises(SystemExit):
        run_command("--version")
    assert re.fullmatch(r"stillhouse \d+\.\d+\.\d+\n", capsys.readouterr().out)


def test_run_executes_the_luigi_command(run_command, monkeypatch, tmp_path):
    commands = []
    monkeypatch.setattr(cli.os, "execv", lambda _, command: commands.append(command[command.index("--module") :]))
    monkeypatch.chdir(tmp_path)
    run_command("run", "--set", "seed=1 max_length=9")
    (tmp_path / "job.yaml").touch()
    run_command("run", "Distill", "--iteration", "2")
    assert commands == [
        ["--module", "pipeline", "Export", "--params=", "--set", "seed=1 max_length=9"],
        ["--module", "pipeline", "Distill", "--params=job.yaml", "--iteration", "2"],
    ]


@pytest.mark.parametrize("task_name", ["NoSuchTask", "job.yaml"])
def test_unknown_task_is_a_usage_error(run_command, capsys, task_name):
    with pytest.raises(SystemExit) as exit_info:
        run_command("run", task_name)
    assert exit_info.value.code == 2
    assert f"There is no task `{task_name}`" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["status", "rollback"])
def test_params_default_to_the_file_that_init_writes(command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert cli.build_parser().parse_args([command]).params == ""
    (tmp_path / "job.yaml").touch()
    assert cli.build_parser().parse_args([command]).params == "job.yaml"
    assert cli.build_parser().parse_args([command, "--params", ""]).params == ""


def test_status_does_not_download_a_teacher(project, run_command, monkeypatch):
    project.create_plan()
    monkeypatch.setattr(hub, "download_model", lambda *_: pytest.fail("A download was attempted."))
    output = run_command("status", "--params", project.params_path, "--set", "teacher.model=owner/name")
    assert "distill-2       to do" in output
    assert "`owner/name` is not a directory" in output


@pytest.mark.parametrize(
    ("step_name", "spec_key", "expected"),
    [
        ("distill-2", "round.losses.labels", "distill[2].losses.labels"),
        ("finish", "round.steps", "export.finish.steps"),
        ("finish", "round.hidden", None),
        ("labels_only", "round.hidden", None),
        ("teacher", "training.lr", "teacher.lr"),
        ("shard-general", "corpus[1]", "general_corpus[1]"),
        ("teacher", "crf", "teacher.crf"),
    ],
)
def test_only_keys_of_the_params_file_are_named(step_name, spec_key, expected):
    assert find_params_key(step_name, spec_key) == expected


def export_with_score(project, score):
    """Run the fake stages, give the export a report and the teacher a duration, and return the export's directory."""
    project.run("export")
    model = {"name": "2x32", "precision": "int8", "dev": {"mcc": score}, "size_mb": 1.5, "latency_ms": 2.0}
    teacher = model | {"dev": {"mcc": 0.9}, "latency_ms": 8.0}
    report = {"metrics": {"dev": "mcc"}, "chosen": model, "export": model, "teacher": teacher}
    write_record(project.output_directory / "export" / "report.json", report)
    result_path = project.output_directory / "teacher" / "result.json"
    write_record(result_path, read_record(result_path) | {"train_seconds": 60, "seconds": 75})
    return (project.output_directory / "export").resolve()


def test_compare_lists_the_differing_settings_and_the_results(project, run_command):
    use_fake_stages(project)
    first_export = export_with_score(project, 0.5)
    first_teacher = (project.output_directory / "teacher").resolve()
    tiny.write_csv(project.directory / "train.csv", tiny.generate_examples(120))
    project.params["teacher"]["lr"] = 0.001
    project.params["distill"][0]["hidden"] = [32]
    project.params["goal"] = {"min_speedup": 2}
    export_with_score(project, 0.75)

    _, *lines = run_command("compare", first_export, project.params_path).splitlines()
    rows = {title: cells for title, *cells in (re.split(r"\s{2,}", line) for line in lines)}
    assert all(cell.startswith("train.csv ") for cell in rows.pop("task.train"))
    assert rows == {
        "distill[1].hidden": ["[32, 16]", "[32]"],
        "goal.max_drop": ["5.0", "-"],
        "goal.min_speedup": ["-", "2.0"],
        "teacher.lr": ["0.003", "0.001"],
        "model": ["2x32 int8", "2x32 int8"],
        "dev mcc": ["0.5000", "0.7500"],
        "teacher dev mcc": ["0.9000", "0.9000"],
        "size": ["1.5 MB", "1.5 MB"],
        "latency": ["2.00 ms", "2.00 ms"],
        "speed-up": ["4.0x", "4.0x"],
        "training time": ["75 s", "75 s"],
    }

    shutil.rmtree(first_teacher)
    assert re.search(r"training time +\? +75 s", run_command("compare", first_export, project.output_directory))
    with pytest.raises(SystemExit, match="has no finished export or evaluation"):
        run_command("compare", first_export, project.directory)


@pytest.mark.parametrize(
    ("metric", "task_kind", "expected"),
    [
        ("accuracy", "classification", "87.65%"),
        ("agreement", "classification", "87.65%"),
        ("agreement", "regression", "0.8765"),
        ("spearman", "embedding", "0.8765"),
    ],
)
def test_a_correlation_is_not_a_percentage(metric, task_kind, expected):
    assert format_score(metric, 0.87654, task_kind) == expected


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("seed: x", "`seed`: it must be a whole number, not 'x'."),
        ("teacher: bert", "`teacher`: it must be a mapping of `key: value` settings, not 'bert'."),
        ("teacher: {lr: -1}", "`teacher.lr`: it must be greater than 0, not -1."),
        ("teacher: {compile: 7}", "`teacher.compile`: it must be 'auto' or true or false, not 7."),
        ("distill: []", "`distill`: it must be a list of 1 or more items, not a list of 0."),
        ("distill: [{layers: 2}]", "`distill[1].method`: it is required. Add it."),
        ("max_length: https://user:secret@host", "`max_length`: it must be a whole number, not this text."),
    ],
)
def test_an_invalid_value_is_described_without_pydantics_wording(tmp_path, setting, expected):
    path = tmp_path / "job.yaml"
    path.write_text(f"corpus: a.txt\n{setting}\n")
    with pytest.raises(StillhouseError) as error:
        load_params(path)
    assert str(error.value) == f"{path}: {expected}"
