"""Writing and reading shards, and the batch loader."""

import hashlib
import json
import os
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from stages.core.errors import StillhouseError
from stages.data import loader
from stages.data.augmentation import augment_sequences
from stages.data.loader import BatchLoader
from stages.data.sequences import PackedSequences, chunk_with_special_tokens
from stages.data.shard_writer import ShardBlock, write_shard
from stages.data.shards import ShardSet
from stages.steps import shard_splits, shard_task
from tests.helpers import tiny
from tests.helpers.paths import ASSETS_DIRECTORY


def list_sequences(rows):
    return [tokens.tolist() for tokens in np.split(rows.tokens, rows.start_offsets[1:])]


def test_webdataset_reads_the_tokens_that_transformers_produces(project, base_model):
    project.params["max_length"] = 10
    project.run("shard-task")
    split = project.read_json("shards/manifest.json")["splits"]["test"]
    path = project.output_directory / "shards" / split["shards"][0]["file"]
    (block,) = webdataset.WebDataset(str(path), shardshuffle=False).decode()
    tokenizer = AutoTokenizer.from_pretrained(base_model)
    texts = [text for text, _ in tiny.generate_examples(60, seed=1)]
    expected = tokenizer(texts, truncation=True, max_length=10).input_ids
    assert list_sequences(PackedSequences.from_arrays(block["tokens.npy"], block["lengths.npy"])) == expected
    expected_truncated_count = sum(len(ids) > 10 for ids in tokenizer(texts).input_ids)
    assert split["truncated"] == expected_truncated_count > 0
    assert split["shards"][0]["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()


def test_pairs_store_the_tokenizers_token_type_ids(project, base_model):
    rows = [(text, text[::-1], label) for text, label in tiny.generate_examples(80)]
    tiny.write_csv(project.directory / "train.csv", rows, ("a", "b", "label"))
    project.params["task"] = {"train": "train.csv", "dev": "train.csv", "text": ["a", "b"]}
    project.run("shard-task")
    stored = ShardSet(project.output_directory / "shard-task").get_split("dev").rows
    tokenizer = AutoTokenizer.from_pretrained(base_model)
    expected = tokenizer([row[:2] for row in rows], truncation=True, max_length=32)
    assert list_sequences(stored) == expected.input_ids
    assert stored.token_type_ids.tolist() == sum(expected.token_type_ids, [])


def test_a_corpus_is_packed_into_full_sequences_without_losing_tokens(project, base_model):
    project.params |= {"task": None, "corpus": "corp*.txt"}
    project.run("shard-corpus")
    shards = ShardSet(project.output_directory / "shard-corpus")
    assert set(shards.get_split("corpus").rows.lengths[:-1]) == {32}
    lines = (project.directory / "corpus.txt").read_text().splitlines()
    dataset = shards.get_split("corpus", as_lines=True) + shards.get_split("corpus_dev", as_lines=True)
    tokenizer = AutoTokenizer.from_pretrained(base_model)
    assert sorted(list_sequences(dataset.rows)) == sorted(tokenizer(lines).input_ids)
    assert len(dataset) == len(dataset.rows)
    assert dataset.token_count == len(dataset.rows.tokens)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=6), st.integers(1, 8))
def test_chunking_keeps_every_token_in_order(lengths, capacity):
    content = np.arange(10, 10 + sum(lengths))
    tokens, chunk_lengths = chunk_with_special_tokens(content, np.array(lengths), (1, 2), capacity)
    restored_content = []
    for chunk in list_sequences(PackedSequences.from_arrays(tokens, chunk_lengths)):
        assert (chunk[0], chunk[-1]) == (1, 2)
        assert 3 <= len(chunk) <= capacity + 2
        restored_content.extend(chunk[1:-1])
    assert restored_content == content.tolist()


def test_new_rows_move_no_old_row_to_another_split(project):
    def read_text_set(split):
        dataset = ShardSet(project.output_directory / "shard-task").get_split(split)
        return {text for (text,) in dataset.iterate_texts()}

    project.run("shard-task")
    old_train_texts = read_text_set("train")
    old_dev_texts = read_text_set("dev")
    rows = tiny.generate_examples(100, seed=9) + tiny.generate_examples(400)[::-1]
    tiny.write_csv(project.directory / "train.csv", rows)
    project.run("shard-task")
    assert old_train_texts < read_text_set("train")
    assert old_dev_texts < read_text_set("dev")
    assert read_text_set("train").isdisjoint(read_text_set("dev"))


def test_completed_shards_are_reused_and_a_corrupt_one_is_rebuilt(project, monkeypatch, capsys):
    monkeypatch.setattr(shard_task, "MAX_BLOCK_ROWS", 50)
    monkeypatch.setattr(shard_splits, "BLOCKS_PER_SHARD", 2)
    project.run("shard-task")
    intact_path = project.output_directory / "shard-task" / "train-00000.tar"
    corrupt_path = project.output_directory / "shard-task" / "train-00001.tar"
    original_mtime = intact_path.stat().st_mtime_ns
    original_content = corrupt_path.read_bytes()
    corrupt_path.write_bytes(original_content[:600] + b"\xff" + original_content[601:])
    assert project.run("shard-task") == ["shard-task"]
    assert "train-00001.tar. Rebuilding" in capsys.readouterr().out
    assert intact_path.stat().st_mtime_ns == original_mtime
    assert corrupt_path.read_bytes() == original_content


SMALL_SHARD_SETTINGS = {
    "stages.steps.shard_task.MAX_BLOCK_ROWS": 40,
    "stages.steps.shard_corpus.MAX_CORPUS_BLOCK_TEXTS": 75,
    "stages.steps.shard_splits.BLOCKS_PER_SHARD": 2,
}
WORKER_SCRIPT = f"""
import sys
from pathlib import Path
from unittest import mock
from stages import worker
from stages.core import errors, specs
for name, value in {SMALL_SHARD_SETTINGS}.items():
    mock.patch(name, value).start()
for directory in map(Path, sys.argv[1:]):
    spec = specs.ShardSpec.model_validate_json((directory / "settings.json").read_bytes())
    try:
        worker.execute_step(spec, directory, 0)
    except errors.StillhouseError as error:
        print(error, flush=True)
"""


def run_on_three_ranks(step_directories, scratch_directory):
    """Run the Shard step in each directory under torchrun, listening only on the loopback interface."""
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=3",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={scratch_directory / 'rendezvous'}",
        "--rdzv-conf=store_type=file",
        "--local-addr=127.0.0.1",
        f"--log-dir={scratch_directory}",
        "--no-python",
        sys.executable,
        "-c",
        WORKER_SCRIPT,
        *step_directories,
    ]
    environment = os.environ | {
        "STILLHOUSE_SCRATCH": str(scratch_directory),
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)


def read_output_files(directory):
    contents = {}
    for path in directory.rglob("*.*"):
        if path.name not in ("settings.json", "result.json", "log.txt"):
            contents[path.relative_to(directory)] = path.read_bytes()
    return contents


def test_three_ranks_match_one_rank_and_reuse_completed_shards(project, monkeypatch, tmp_path):
    """Train has five shards, the corpus two, and the other splits one each."""
    for name, value in SMALL_SHARD_SETTINGS.items():
        monkeypatch.setattr(name, value)
    project.params["corpus"] = "corpus.txt"
    project.run("shard-task")
    project.run("shard-corpus")
    task_step, corpus_step = project.create_plan().shard_steps
    tiny.write_csv(project.directory / "bad.csv", [*tiny.generate_examples(100), ("", "fruit")])
    project.params["task"]["test"] = "bad.csv"
    invalid_step = project.create_plan().steps["shard-task"]

    task_directory = tmp_path / "task"
    corpus_directory = tmp_path / "corpus"
    invalid_directory = tmp_path / "invalid"
    steps_by_directory = {task_directory: task_step, corpus_directory: corpus_step, invalid_directory: invalid_step}
    for directory, step in steps_by_directory.items():
        directory.mkdir()
        (directory / "settings.json").write_text(json.dumps(step.spec.model_dump(mode="json")))
    for name in ("train-00001.tar", "train-00001.json"):
        (task_directory / name).hardlink_to(task_step.directory / name)
    process = run_on_three_ranks(list(steps_by_directory), tmp_path)
    assert process.returncode == 0, process.stderr

    assert read_output_files(task_directory) == read_output_files(task_step.directory)
    assert read_output_files(corpus_directory) == read_output_files(corpus_step.directory)
    assert len(list(task_directory.glob("*.tar"))) == 7
    assert len(list(corpus_directory.glob("*.tar"))) == 3
    assert (task_directory / "train-00001.tar").samefile(task_step.directory / "train-00001.tar")
    assert process.stdout.count("bad.csv, line 102") == 3
    assert not (invalid_directory / "result.json").exists()


def test_a_shard_corrupted_during_a_run_is_never_read(project):
    project.run("shard-task")
    dataset = ShardSet(project.output_directory / "shard-task").get_split("train")
    (project.output_directory / "shard-task" / "train-00000.tar").write_bytes(b"\0" * 9000)
    with pytest.raises(StillhouseError, match="train-00000.tar is corrupt"):
        dataset.read_block(0)


@pytest.mark.parametrize("window_rows", [64, 2**17])
def test_an_epoch_reads_each_row_once_and_a_batch_depends_only_on_its_step(project, monkeypatch, window_rows):
    monkeypatch.setattr(shard_task, "MAX_BLOCK_ROWS", 50)
    monkeypatch.setattr(loader, "SHUFFLE_WINDOW_ROWS", window_rows)
    project.run("shard-task")
    dataset = ShardSet(project.output_directory / "shard-task").get_split("train")
    batch_loader = BatchLoader(dataset, batch_size=16, seed=5)
    epoch_steps = batch_loader.batches_per_epoch
    batches = [batch_loader.get_batch(step).dataset_indices.tolist() for step in range(2 * epoch_steps)]
    first_epoch = batches[:epoch_steps]
    second_epoch = batches[epoch_steps:]
    assert sorted(sum(first_epoch, [])) == list(range(len(dataset)))
    assert sorted(sum(second_epoch, [])) == list(range(len(dataset)))
    assert first_epoch != second_epoch
    for step in (3, epoch_steps + 7):
        resumed_loader = BatchLoader(dataset, batch_size=16, seed=5)
        assert resumed_loader.get_batch(step).dataset_indices.tolist() == batches[step]


def test_augmented_rows_keep_their_special_tokens_and_lose_their_labels():
    tokens, lengths = chunk_with_special_tokens(np.arange(10, 70), np.array([20, 20, 20]), (2, 3), 30)
    rows = PackedSequences.from_arrays(tokens, lengths, labels=np.arange(3))
    neighbor_ids = np.full((100, 2), 99)
    augmented = augment_sequences(rows, np.random.default_rng(0), np.array([0, 2, 3]), neighbor_ids)
    np.testing.assert_array_equal(augmented.tokens < 10, tokens < 10)
    assert (augmented.tokens != tokens).any()
    assert (augmented.labels < 0).all()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("a", "1"), ("b", "0"), ("c", "1.0")], "line 4: the label '1.0' differs only"),
        ([("a", "x")] * 50, "at least two"),
        ([("a", "Spam"), ("b", "ham"), ("c", "spam")], "line 4: the label 'spam' differs only in case"),
        (
            [(text, "x" if label == "fruit" else label) for text, label in tiny.generate_examples(99)],
            "'fruit' is not in",
        ),
    ],
)
def test_invalid_labels_are_rejected(project, rows, message):
    tiny.write_csv(project.directory / "train.csv", rows)
    with pytest.raises(StillhouseError, match=message):
        project.run()
    assert project.launched_steps == ["shard-task"]


def test_a_file_that_changes_after_planning_is_not_stored_under_its_old_digest(project):
    step = project.create_plan().steps["shard-task"]
    step.directory.mkdir(parents=True)
    tiny.write_csv(project.directory / "train.csv", tiny.generate_examples(300))
    with pytest.raises(StillhouseError, match="train.csv changed while"):
        project.launch_step(step)
    assert not list(step.directory.glob("*.tar"))


def test_a_shard_from_2f41dc3_is_read_and_rewritten_byte_for_byte(tmp_path):
    """A rebuilt shard must match the checksum and the offsets in the manifests that already describe it."""
    with tarfile.open(ASSETS_DIRECTORY / "workdir-2f41dc3.tar.xz") as archive:
        members = [member for member in archive if "/steps/shard-" in member.name]
        archive.extractall(tmp_path, members, filter="data")
    shards = ShardSet(min(tmp_path.rglob("manifest.json")).parent)
    (expected_entry,) = shards.manifest["splits"]["train"]["shards"]
    (stored_block,) = shards.get_split("train").blocks

    counts = dict(stored_block.index_entry)
    member_names = counts.pop("members")
    task_index = counts.pop("task")
    fields = {name.partition(".")[0]: stored_block.read_member(name) for name in member_names}
    written_shard = write_shard(tmp_path / expected_entry["file"], [ShardBlock(fields, counts, task_index)])
    assert written_shard.entry == expected_entry


def test_importing_the_reader_and_the_writer_imports_neither_webdataset_nor_torch():
    script = "import sys, stages.data.loader, stages.data.shard_writer; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60).split()
    assert "webdataset" not in module_names
    assert "torch" not in module_names
