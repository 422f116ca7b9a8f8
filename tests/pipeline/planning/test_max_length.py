"""The default sequence length, which covers the data up to the teacher's limit."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import transformers
import yaml

from pipeline.planning.max_length import check_init_model_length, get_position_limit
from pipeline.planning.score_plan import ScorePlan
from stages.config import Params
from stages.core.errors import StillhouseError
from stages.data.shards import ShardSet
from stages.data.tokenizer import TextTokenizer
from stages.model_config import ModelConfig
from stages.steps import distill, shard_splits
from tests.helpers import tiny

MAX_POSITIONS = 600


def save_long_model(directory, positions=MAX_POSITIONS):
    tiny.save_model(directory)
    config = transformers.AutoConfig.from_pretrained(directory, max_position_embeddings=positions)
    config.id2label = dict(enumerate(tiny.TOPICS))
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return save_long_model(tmp_path_factory.mktemp("long"))


@pytest.fixture
def project(project, long_model):
    del project.params["max_length"]
    project.params["teacher"] |= {"model": str(long_model), "steps": 1}
    project.params["task"]["dev"] = "dev.csv"
    tiny.write_csv(project.directory / "dev.csv", tiny.generate_examples(20, seed=3))
    return project


def append_row(project, split, token_count):
    with (project.directory / f"{split}.csv").open("a") as file:
        file.write(f"{'owl ' * (token_count - 2)},birds\n")


def run_shard(project):
    project.run("shard-task")
    return project.read_json("shard-task/manifest.json")


def get_step_keys(project):
    return {name: step.key for name, step in project.create_plan().steps.items()}


@pytest.mark.parametrize(
    ("split", "token_count", "expected_length", "expected_truncated"),
    [
        ("train", 128, 128, 0),
        ("train", 129, 256, 0),
        ("dev", 400, 512, 0),
        ("train", 601, 600, 1),
        ("test", 400, 128, 1),
    ],
)
def test_length_covers_train_and_dev(project, split, token_count, expected_length, expected_truncated):
    append_row(project, split, token_count)
    manifest = run_shard(project)
    shards = ShardSet(project.output_directory / "shard-task")
    assert manifest["max_length"] == shards.tokenizer.max_length == expected_length
    assert manifest["splits"][split]["truncated"] == expected_truncated
    assert shards.get_split(split).rows.lengths.max() == min(token_count, expected_length)


def test_an_explicit_max_length_is_not_increased(project):
    append_row(project, "train", 400)
    project.params["max_length"] = 128
    assert run_shard(project)["splits"]["train"]["truncated"] == 1


def test_short_data_gives_the_same_shards_as_an_explicit_max_length(project):
    default_manifest = run_shard(project)
    project.params["max_length"] = 128
    assert run_shard(project) == default_manifest
    assert project.launched_steps == ["shard-task"]


def test_a_retry_reuses_the_shards_of_the_increased_length(project, monkeypatch):
    append_row(project, "train", 200)
    manifest = run_shard(project)
    (project.output_directory / "shard-task" / "result.json").unlink()
    monkeypatch.delattr(shard_splits, "write_shard")
    assert run_shard(project) == manifest


@pytest.mark.parametrize("trains_teacher", [True, False])
@pytest.mark.parametrize(("token_count", "keeps_keys"), [(100, True), (200, False)])
def test_an_upgrade_keeps_every_key_unless_rows_were_truncated(project, trains_teacher, token_count, keeps_keys):
    append_row(project, "train", token_count)
    project.params["teacher"]["train"] = trains_teacher
    project.params["max_length"] = 128
    run_shard(project)
    fixed_keys = get_step_keys(project)
    del project.params["max_length"]
    is_key_unchanged = [key == fixed_keys[name] for name, key in get_step_keys(project).items()]
    assert set(is_key_unchanged) == {keeps_keys}


def test_students_of_a_frozen_teacher_get_the_increased_length(project):
    project.params["teacher"]["train"] = False
    project.params["distill"] = [project.params["distill"][1] | {"steps": 1}]
    project.run("teacher")
    append_row(project, "train", 550)
    project.run("distill-1")
    assert TextTokenizer(project.output_directory / "distill-1" / "model").max_length == MAX_POSITIONS


def test_a_task_with_only_a_corpus_covers_its_held_out_lines(project):
    (project.directory / "corpus.txt").write_text(f"{'owl ' * 300}\n" * 5)
    project.params |= {"task": None, "corpus": "corpus.txt"}
    project.params["teacher"]["train"] = False
    assert run_shard(project)["max_length"] == 512
    assert ShardSet(project.output_directory / "shard-task").get_split("dev").rows.lengths.tolist() == [302]
    for chunk_length, expected in {512: [302], 128: [128, 128, 50], 102: [102] * 3}.items():
        shards = ShardSet(project.output_directory / "shard-corpus", chunk_length=chunk_length)
        corpus = shards.get_split("corpus", as_lines=True)
        assert corpus.rows.lengths.tolist() == expected * 4
        assert (len(corpus), corpus.token_count) == (4 * len(expected), 4 * sum(expected))


def test_a_short_teacher_lowers_the_default(project, base_model):
    project.params["teacher"]["model"] = str(base_model)
    spec = project.create_plan().steps["shard-task"].spec
    assert (spec.max_length, spec.max_length_limit) == (72, None)


def test_an_init_model_lowers_the_limit(project):
    initial_model = save_long_model(project.directory / "start", positions=200)
    project.params["distill"] = [{"method": "finetune", "init": str(initial_model)}]
    assert project.create_plan().steps["shard-task"].spec.max_length_limit == 200


@pytest.mark.parametrize(("max_seq_length", "expected"), [(256, (128, 256)), (75, (75, None))])
def test_an_embedding_teacher_is_limited_to_its_max_seq_length(project, long_model, max_seq_length, expected):
    model = shutil.copytree(long_model, project.directory / "sentence")
    (model / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": max_seq_length}))
    project.params |= {"teacher": {"model": str(model)}, "task": {"kind": "embedding", "train": "train.csv"}}
    spec = project.create_plan().steps["shard-task"].spec
    assert (spec.max_length, spec.max_length_limit) == expected


def test_bart_keeps_a_position_for_the_start_token(tmp_path):
    assert get_position_limit(ModelConfig.from_directory(tiny.save_seq2seq_model(tmp_path, "bart"))) == 71


def test_an_explicit_length_leaves_an_init_model_positions_for_the_image_and_the_start_token(tmp_path):
    text_model = ModelConfig.from_directory(tiny.save_seq2seq_model(tmp_path, "bart"))  # It has 72 positions.
    check_init_model_length(Params(max_length=71, corpus="corpus.txt"), text_model, "start")
    with pytest.raises(StillhouseError, match="start generates at most 71 tokens, not 72"):
        check_init_model_length(Params(max_length=72, corpus="corpus.txt"), text_model, "start")
    template = {"input": "{{ text }}", "target": "{{ label }}"}
    short_output_task = {"kind": "text2text", "train": "train.csv", "generation": {"max_length": 8}} | template
    check_init_model_length(Params(max_length=72, task=short_output_task), text_model, "start")

    vision_model = replace(text_model, vision=SimpleNamespace(token_count=9))
    check_init_model_length(Params(max_length=63, corpus="corpus.txt"), vision_model, "start")
    with pytest.raises(StillhouseError, match="start takes at most 63 tokens"):
        check_init_model_length(Params(max_length=64, corpus="corpus.txt"), vision_model, "start")


def test_long_targets_increase_the_generation_length(project):
    append_row(project, "train", 200)
    project.params["teacher"]["model"] = str(tiny.save_seq2seq_model(project.directory / "t5", "t5"))
    project.params["task"] |= {"kind": "text2text", "input": "label", "target": "text"}
    project.params["distill"] = [{"method": "kd", "student": "1+1x48"}]
    manifest = run_shard(project)
    assert manifest["max_length"] == manifest["task"]["max_length"] == 256
    assert project.create_plan().steps["shard-task"].spec.max_length_limit == 512


def test_a_saved_model_is_scored_at_its_own_length(project, long_model):
    def plan_max_length(model):
        project.params_path.write_text(yaml.safe_dump(project.params))
        return ScorePlan(str(project.params_path), "", "2030-01-01", "", str(model)).step.spec.max_length

    project.run("teacher")
    assert plan_max_length(project.output_directory / "teacher" / "model") == 128
    assert plan_max_length(long_model) == MAX_POSITIONS
    project.params["max_length"] = 64
    assert plan_max_length(long_model) == 64


def test_a_long_dev_row_in_the_corpus_is_matched_untruncated_and_excluded(project):
    append_row(project, "dev", 200)
    (project.directory / "corpus.txt").write_text(f"{'owl ' * 198}\n{'saw ' * 190}\n")
    project.params["corpus"] = "corpus.txt"
    project.params["distill"][0]["augment"] = 0
    project.run("teacher")
    loader = distill.build_trainer(project.create_plan().steps["distill-1"].spec, project.directory).loader
    batches = [loader.get_batch(step) for step in range(loader.batches_per_epoch)]
    corpus_row_lengths = []
    for batch in batches:
        corpus_row_lengths.extend(batch.lengths[batch.labels < 0])
    assert corpus_row_lengths == [192]


def test_a_warm_start_from_a_shorter_live_model_gets_the_increased_length(project, monkeypatch):
    project.params["teacher"]["train"] = False
    project.params["distill"] = [project.params["distill"][1] | {"steps": 1}]
    project.params["publish"] = {"warm_start": True}
    project.run("distill-1")
    live_steps = {name: step.directory.name for name, step in project.create_plan().steps.items()}
    releases = SimpleNamespace(live_export="export-0", records={"export-0": {"steps": live_steps}})
    monkeypatch.setattr("pipeline.planning.warm_start.ReleaseRegistry", lambda _: releases)
    append_row(project, "train", 550)
    assert project.create_plan().steps["distill-1"].spec.start.path.parent.name == live_steps["distill-1"]
    project.run("distill-1")
    assert TextTokenizer(project.output_directory / "distill-1" / "model").max_length == MAX_POSITIONS
