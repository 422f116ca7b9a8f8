"""The links in a project's directory follow its current plan."""

from tests.helpers import tiny
from tests.helpers.search_data import configure_search_task


def test_the_links_of_steps_that_left_the_plan_are_removed(projects, base_model):
    reranking = projects("reranking")
    configure_search_task(reranking, "reranking", embedder=str(base_model))
    reranking.params["teacher"]["model"] = str(tiny.save_model(reranking.directory / "teacher", labels=["score"]))
    project = projects("classification")
    removed_names = reranking.create_plan().steps.keys() - project.create_plan().steps.keys()
    assert removed_names >= {"index", "mine", "score-teacher"}

    project.output_directory.mkdir(parents=True, exist_ok=True)
    removed_names |= {"distill-12", "shard-general", "labels_only"}
    kept_names = {"finish", "export", "shard-backup"}  # The last is a user's own link.
    for name in removed_names | kept_names:
        (project.output_directory / name).symlink_to(reranking.directory)
    project.run("shard-task")
    link_names = {path.name for path in project.output_directory.iterdir()}
    assert not removed_names & link_names
    assert kept_names <= link_names
