"""An input file that changes between planning and the end of Shard."""

import pytest

from stages.core.errors import RetryableError, StillhouseError
from stages.data.input_guard import InputGuard
from stages.data.shards import ShardSet
from stages.steps import shard_corpus, shard_splits, shard_task


def plan_step_and_create_directory(project, name):
    project.params["corpus"] = "corpus.txt"
    step = project.create_plan().steps[name]
    step.directory.mkdir(parents=True)
    return step


def shorten_file(path):
    """Truncate `path` to 100 lines, and return its original content."""
    content = path.read_text()
    path.write_text("".join(content.splitlines(keepends=True)[:100]))
    return content


def count_corpus_texts(step):
    return sum(split["texts"] for split in ShardSet(step.directory).manifest["splits"].values())


def test_a_corpus_that_is_shortened_after_planning_is_rejected(project):
    step = plan_step_and_create_directory(project, "shard-corpus")
    path = project.directory / "corpus.txt"
    content = shorten_file(path)
    with pytest.raises(StillhouseError, match="corpus.txt changed while it was being read"):
        project.launch_step(step)
    path.write_text(content)
    project.launch_step(step)
    assert count_corpus_texts(step) == 300


def test_a_corpus_that_is_shortened_and_restored_during_shard_leaves_no_shard(project, monkeypatch):
    step = plan_step_and_create_directory(project, "shard-corpus")
    read_corpus = shard_corpus.read_corpus

    def read_shortened_corpus(path, column):
        content = shorten_file(path)
        texts = list(read_corpus(path, column))
        path.write_text(content)
        yield from texts

    monkeypatch.setattr(shard_corpus, "MAX_CORPUS_BLOCK_TEXTS", 10)
    monkeypatch.setattr(shard_splits, "BLOCKS_PER_SHARD", 1)
    monkeypatch.setattr(shard_corpus, "read_corpus", read_shortened_corpus)
    with pytest.raises(RetryableError, match="corpus.txt changed while it was being read"):
        project.launch_step(step)
    assert not list(step.directory.glob("*.tar"))


def test_a_training_file_that_is_shortened_and_restored_during_shard_leaves_no_shard(project, monkeypatch):
    step = plan_step_and_create_directory(project, "shard-task")
    path = project.directory / "train.csv"
    iterate_chunks = shard_task.iterate_chunks

    def read_shortened_chunks(*arguments):
        content = shorten_file(path)
        try:
            yield from iterate_chunks(*arguments)
        finally:
            path.write_text(content)

    monkeypatch.setattr(shard_task, "iterate_chunks", read_shortened_chunks)
    with pytest.raises(StillhouseError, match="train.csv changed while it was being read"):
        project.launch_step(step)
    assert not list(step.directory.glob("*.tar"))


@pytest.fixture
def dataset_ref(project):
    """The planned reference to a saved dataset's directory."""
    directory = project.directory / "dataset"
    directory.mkdir()
    (directory / "data-0.arrow").write_text("rows")
    return project.create_plan().input_resolver.resolve_file("dataset", "task.dataset")


@pytest.mark.parametrize("file_name", ["data-0.arrow", "data-1.arrow"])
def test_a_directory_that_changes_after_planning_is_rejected(dataset_ref, file_name):
    guard = InputGuard()
    guard.watch([dataset_ref])
    (dataset_ref.path / file_name).write_text("other rows")
    with pytest.raises(StillhouseError, match="dataset changed while it was being read"):
        guard.verify()
    with pytest.raises(StillhouseError, match="dataset changed while it was being read"):
        InputGuard().watch([dataset_ref])


def test_cache_files_and_hidden_files_do_not_change_a_directory(dataset_ref):
    guard = InputGuard()
    guard.watch([dataset_ref])
    (dataset_ref.path / "cache-0.arrow").write_text("cache")
    (dataset_ref.path / ".lock").touch()
    guard.watch([dataset_ref])
