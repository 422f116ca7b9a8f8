"""The steps that `stillhouse status` lists, and its reasons for running them again."""

import pytest

from pipeline.console.status import format_status, format_unplanned_status
from stages.core.io import write_record
from tests.helpers import tiny
from tests.helpers.search_data import configure_search_task
from tests.helpers.task_params import configure_vision_task


def configure_corpora(project):
    project.params |= {"corpus": "corpus.txt", "general_corpus": "corpus.txt"}


def configure_retrieval(project):
    configure_search_task(project, "retrieval")


def configure_reranking(project):
    configure_search_task(project, "reranking", embedder=project.params["teacher"]["model"])
    project.params["teacher"]["model"] = str(tiny.save_model(project.directory / "cross_encoder", labels=["score"]))


def configure_self_critical_training(project):
    configure_vision_task(project, "caption")
    project.params["teacher"]["self_critical"] = {"steps": 1}


@pytest.mark.parametrize(
    "configure", [configure_corpora, configure_retrieval, configure_reranking, configure_self_critical_training]
)
def test_the_status_without_a_plan_lists_every_planned_step(project, configure):
    configure(project)
    plan = project.create_plan()
    expected_names = [*plan.steps, "export", "live"]
    for status in (format_status(plan), format_unplanned_status(plan, reason="")):
        assert [line.split()[0] for line in status.splitlines()] == expected_names


@pytest.mark.parametrize("option_name", ["digest", "path", "title"])
def test_the_status_names_a_changed_plugin_option(project, option_name):
    project.params["task"] |= {"kind": "stages.tasks.classification:Classification", "options": {option_name: "old"}}
    old_spec = project.create_plan().steps["shard-task"].spec.model_dump(mode="json")
    old_step_directory = project.output_directory / "shard-task"
    old_step_directory.mkdir(parents=True)
    write_record(old_step_directory / "settings.json", {"job": old_spec})

    project.params["task"]["options"] = {option_name: "new"}
    shard_line = format_status(project.create_plan()).splitlines()[0]
    assert shard_line.endswith(f'to do      `task.options.{option_name}` was "old", is "new"')
