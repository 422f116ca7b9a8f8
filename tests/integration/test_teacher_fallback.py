"""The int8 teacher as the export, when no student meets the goal."""

import luigi
import pytest
import transformers

from pipeline import runner
from pipeline.console.summary import format_export_summary
from pipeline.publishing import publish_export
from pipeline.tasks import Export, Nightly
from pipeline.workspace.releases import ReleaseRegistry
from stages.inference.predictor import Predictor
from tests.helpers import tiny

UNTRAINED_ROUND = {"method": "kd", "student": "1x16", "steps": 0, "init": "random"}


@pytest.fixture
def project(project, monkeypatch):
    monkeypatch.setattr(runner, "launch_step", project.launch_step)
    return project


def build_task(project, task_class, **parameters):
    project.create_plan()
    project.launched_steps = []
    return luigi.build([task_class(params=str(project.params_path), **parameters)], local_scheduler=True)


def test_int8_teacher_is_labelled_published_and_served(project):
    project.params["distill"] = [UNTRAINED_ROUND]
    project.params["export"]["trim_vocabulary"] = True  # It applies only to students.
    assert build_task(project, Nightly)
    assert "finish" not in project.launched_steps

    live_directory = project.output_directory / "live"
    report = project.read_json("live/report.json")
    assert report["chosen"] == {"name": "teacher", "precision": "int8"}
    assert report["export"]["size_mb"] == (live_directory / "model.onnx").stat().st_size / 1e6
    assert report["shortfall"]["advice"]["setting"] == "corpus"
    assert "# The int8 teacher" in (live_directory / "model" / "README.md").read_text()
    for text in ((live_directory / "report.html").read_text(), format_export_summary(project.create_plan())):
        assert "No student meets the goal, so the int8 teacher is selected" in text
        assert "A TF-IDF linear model is" in text

    texts, labels = zip(*tiny.generate_examples(60, seed=1), strict=True)
    graph_answers = Predictor(live_directory).predict([[text] for text in texts], 1)
    directory_answers = transformers.pipeline("text-classification", str(live_directory / "model"))(list(texts))
    for answers, metrics in ((graph_answers, report["export"]), (directory_answers, report["folder"])):
        correct_count = sum(answer["label"] == label for answer, label in zip(answers, labels, strict=True))
        assert correct_count / len(labels) == metrics["test"]["accuracy"] > 0.85

    project.params["goal"]["min_speedup"] = 1000
    assert not build_task(project, Export)
    assert project.launched_steps == ["evaluate"]  # A new goal repeats no scoring or timing.
    assert project.read_json("evaluate/report.json")["chosen"] is None

    del project.params["goal"]["min_speedup"]
    project.params["export"]["int8"] = False
    project.run("evaluate")
    assert project.read_json("evaluate/result.json")["unmet"].startswith("No model meets the goal.")


def test_int8_teacher_replaces_a_student_that_breaks_a_dev_rule(project):
    project.params["distill"] = [UNTRAINED_ROUND]
    project.params["export"]["finish"] = {"steps": 0}
    project.params["goal"] = {"max_drop": 99}  # The student is within this limit, but is no better than chance.
    project.run("export")

    report = project.read_json("export/report.json")
    assert report["chosen"] == {"name": "teacher", "precision": "int8"}
    assert report["violations"] == []
    assert "which breaks the `baseline` rule" in report["verdict"]


def test_int8_teacher_replaces_a_live_student_only_if_confirmed(project):
    project.params["distill"] = [project.params["distill"][1] | {"layers": 2, "hidden": 32}]
    project.params["export"]["finish"] = {"steps": 0}
    assert build_task(project, Nightly)
    student_export = ReleaseRegistry(project.output_directory).live_export

    project.params["distill"] = [UNTRAINED_ROUND]
    assert build_task(project, Export)
    assert not (project.output_directory / "finish").exists()
    plan = project.create_plan()
    assert [violation.rule for violation in publish_export(plan)] == ["teacher"]
    assert ReleaseRegistry(project.output_directory).live_export == student_export
    assert publish_export(plan, is_confirmed=True) == []

    ReleaseRegistry(project.output_directory).roll_back()
    project.params["teacher"]["steps"] = 40
    project.run("evaluate")
    next_export = project.create_plan().steps["export"]
    assert not ReleaseRegistry(project.output_directory).is_withdrawn(next_export)
