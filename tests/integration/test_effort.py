"""Rounds without a duration: `effort`, early stopping and the transfer set."""

import pytest
import torch

from stages.core.errors import StillhouseError
from stages.data.shards import ShardSet
from stages.models.quantization import Int8Linear
from stages.objectives import teacher
from stages.objectives.distillation import DistillationObjective
from stages.steps import distill
from stages.training import recipes
from tests.helpers import task_data, tiny
from tests.helpers.resume import assert_same_weights, run_until_step, simulate_crash

QUICK_STEPS = 6
BATCH_SIZE = 16
SUPERNET_ROUND = {"method": "ofa", "layers": [2, 1], "hidden": [32, 16], "batch_size": BATCH_SIZE, "precision": "fp32"}


@pytest.fixture(autouse=True)
def short_default_duration(monkeypatch):
    monkeypatch.setattr(recipes.DefaultDuration, "compute_step_count", lambda *_: QUICK_STEPS)


@pytest.fixture
def never_solved(monkeypatch):
    monkeypatch.setattr(DistillationObjective, "is_solved", lambda *_: False)


def configure_round(project, **params):
    project.params |= {"distill": [dict(SUPERNET_ROUND)], **params}
    return project


def get_round_steps(project):
    return {name: step.key for name, step in project.create_plan().steps.items() if name.startswith("distill-")}


def test_each_cycle_has_a_whole_schedule_and_the_first_equals_a_quick_run(project, never_solved):
    def read_curve(effort):
        configure_round(project, effort=effort).run("distill-1")
        points = project.read_json("distill-1/curves.json")["points"]
        return [(scalars["lr"], scalars["loss/total"]) for _step, _time, scalars in points if "lr" in scalars]

    quick_curve = read_curve("quick")
    standard_curve = read_curve("standard")
    assert len(quick_curve) == QUICK_STEPS
    assert len(standard_curve) == 5 * QUICK_STEPS
    assert standard_curve[:QUICK_STEPS] == quick_curve
    second_cycle_rates = [lr for lr, _loss in standard_curve[QUICK_STEPS:]]
    assert max(second_cycle_rates) == pytest.approx(max(lr for lr, _loss in quick_curve))
    assert second_cycle_rates[-1] < second_cycle_rates[0] / 10


def test_a_solved_task_stops_after_its_first_cycle_even_if_resumed(project, monkeypatch):
    monkeypatch.setattr("stages.objectives.distillation.SOLVED_SCORE_TOLERANCE", 0.1)  # One dev row is 2 points.
    configure_round(project, effort="thorough")
    project.params["distill"][0] |= {"layers": 3, "hidden": 48, "checkpoint_every": 1, "lr": 1e-5}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(distill, "_save_student", lambda *_: simulate_crash())
        project.run("distill-1")
    project.run("distill-1")
    assert project.read_json("distill-1/result.json")["steps"] == QUICK_STEPS


def test_an_unsolved_task_uses_its_whole_budget(project):
    configure_round(project)
    project.params["distill"][0] |= {"init": "random", "lr": 1e-9}
    project.run("distill-1")
    assert project.read_json("distill-1/result.json")["steps"] == 5 * QUICK_STEPS


def test_resuming_and_replaying_change_no_weight(projects, monkeypatch, never_solved):
    monkeypatch.setattr("stages.data.transfer_set.REPLAY_WINDOW_TOKENS", 600)
    monkeypatch.setattr("stages.data.transfer_set.MIN_REPLAY_WINDOW_BATCHES", 1)
    teacher_passes = []
    compute_outputs = teacher.FrozenTeacher.compute_outputs_and_features

    def count_teacher_pass(frozen_teacher, batch, features):
        teacher_passes.append(batch)
        return compute_outputs(frozen_teacher, batch, features)

    monkeypatch.setattr(teacher.FrozenTeacher, "compute_outputs_and_features", count_teacher_pass)
    replayed = configure_round(projects("replayed"), general_corpus="corpus.txt")
    replayed.run("distill-1")
    replayed_pass_count = len(teacher_passes)

    teacher_passes.clear()
    monkeypatch.setattr(distill, "REPLAY_WINDOW_TOKENS", 0)
    resumed = configure_round(projects("resumed"), general_corpus="corpus.txt")
    resumed.params["distill"][0]["checkpoint_every"] = 1
    run_until_step(resumed, "distill-1", 2 * QUICK_STEPS, simulate_crash)
    resumed.run("distill-1")

    assert replayed_pass_count < len(teacher_passes) - QUICK_STEPS
    assert_same_weights(replayed.load_weights("distill-1"), resumed.load_weights("distill-1"), atol=0)


@pytest.mark.parametrize(
    ("task_name", "family"),
    [("tagging", "bert"), ("extractive_qa", "distilbert"), ("embedding", "modernbert"), ("regression", "electra")],
)
def test_the_saved_student_is_the_trained_one(project, tmp_path, task_name, family):
    task_data.configure_task(project, task_name)
    project.params["teacher"] |= {"model": str(tiny.save_model(tmp_path / "base", family)), "steps": 10}
    configure_round(project, general_corpus="corpus.txt")
    project.params["distill"][0] |= {"steps": 12, "lr": 1e-3}
    project.run("teacher")
    project.run("shard-general")
    spec = project.create_plan().steps["distill-1"].spec
    trainer = distill.build_trainer(spec, tmp_path)
    trainer.objective.score_tolerance = float("inf")
    trainer.run()
    student = trainer.objective.student
    assert student.words.projection.abs().max() > 0

    distill._save_student(spec, trainer.objective, tmp_path)
    saved_student = distill.serialization.load_supernet(tmp_path / "model").eval()
    batch = trainer.objective.prepare_batch(trainer.loader.get_batch(1))
    with torch.no_grad():
        torch.testing.assert_close(saved_student(batch).logits, student(batch).logits, atol=1e-4, rtol=1e-4)


def test_the_teacher_of_an_unlabelled_tagging_task_finds_the_entities(project, tmp_path):
    labels = ["O", "B-birds", "B-tools"]
    task_data.configure_task(project, "tagging")
    project.params["task"] = {"kind": "tagging"}
    project.params["teacher"] = {"model": str(tiny.save_model(tmp_path / "base", labels=labels, head="token"))}
    project.params["teacher"]["train"] = False
    configure_round(project, corpus="corpus.txt").run("teacher")
    trainer = distill.build_trainer(project.create_plan().steps["distill-1"].spec, tmp_path)
    _token_augmenter, entity_swapper = trainer.loader.augmenters
    rows = entity_swapper.rows
    batch = trainer.objective.student.build_batch(rows, torch.device("cpu"), torch.float32)
    teacher_logits = batch.remove_padding(trainer.objective.teacher.get_outputs(batch)["logits"])
    assert rows.tags.tolist() == teacher_logits.argmax(1).tolist()


@pytest.mark.skipif(not teacher.HAS_ONEDNN, reason="needs oneDNN")
@pytest.mark.parametrize(("max_error", "expects_int8"), [(teacher.MAX_INT8_ERROR, True), (1e-12, False)])
def test_the_teacher_runs_in_int8_only_if_that_is_accurate(project, tmp_path, monkeypatch, max_error, expects_int8):
    monkeypatch.setattr(teacher, "MIN_INT8_HIDDEN_SIZE", 0)
    monkeypatch.setattr(teacher, "MAX_INT8_ERROR", max_error)
    configure_round(project).run("teacher")
    trainer = distill.build_trainer(project.create_plan().steps["distill-1"].spec, tmp_path)
    frozen_teacher = trainer.objective.teacher
    batch = trainer.objective.prepare_batch(trainer.loader.get_batch(0))
    expected = frozen_teacher.get_outputs(batch)

    frozen_teacher.quantize(trainer.loader.sample_rows(64, 2048))

    assert isinstance(frozen_teacher.inference_model.layers[0].qkv, Int8Linear) == expects_int8
    assert not isinstance(frozen_teacher.model.layers[0].qkv, Int8Linear)
    torch.testing.assert_close(frozen_teacher.get_outputs(batch), expected, atol=0.2, rtol=0)


def test_a_general_corpus_of_test_texts_is_not_trained_on(project, tmp_path):
    test_texts = [text for text, _label in tiny.generate_examples(60, seed=1)]
    (project.directory / "general.txt").write_text("\n".join(test_texts))
    configure_round(project, general_corpus="general.txt").run("teacher")
    project.run("shard-general")
    spec = project.create_plan().steps["distill-1"].spec
    loader = distill.build_trainer(spec, tmp_path).loader
    tokenizer = ShardSet(spec.task.path).tokenizer.backend

    batches = [loader.get_batch(step) for step in range(60)]
    trained_text = "\n".join(tokenizer.decode(batch.tokens.tolist(), skip_special_tokens=False) for batch in batches)
    assert [text for text in test_texts if len(text.split()) > 5 and text in trained_text] == []

    tiny.write_csv(project.directory / "test.csv", tiny.generate_examples(60, seed=2))
    assert project.create_plan().steps["distill-1"].spec.compute_cache_key() != spec.compute_cache_key()


def test_small_drops_of_the_dev_score_do_not_accumulate(project, monkeypatch, never_solved):
    scores = iter([0.9, 0.875, 0.85, 0.825, 0.8])  # The tolerance is about 0.03.
    monkeypatch.setattr(DistillationObjective, "compute_dev_scores", lambda _: {"2x32": next(scores)})
    configure_round(project, effort="quick").run("distill-1")
    result = project.read_json("distill-1/result.json")
    assert (result["best_step"], result["dev"]) == (0, {"2x32": 0.875})


def test_effort_changes_only_the_rounds_that_it_lengthens(project):
    hand_tuned_steps = get_round_steps(project)
    project.params["effort"] = "thorough"
    assert get_round_steps(project) == hand_tuned_steps

    del project.params["distill"]
    thorough_steps = get_round_steps(project)
    project.params["effort"] = "quick"
    quick_steps = get_round_steps(project)
    assert quick_steps["distill-1"] == thorough_steps["distill-1"]
    assert quick_steps["distill-2"] != thorough_steps["distill-2"]
    plan = project.create_plan()
    assert plan.steps["distill-2"].spec.teacher == plan.steps["teacher"].artifact_ref


def test_projects_share_the_shards_of_a_general_corpus(project):
    project.params["general_corpus"] = "corpus.txt"
    classification_key = project.create_plan().steps["shard-general"].key
    task_data.configure_task(project, "tagging")
    project.params["max_length"] = 64
    assert project.create_plan().steps["shard-general"].key == classification_key


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"effort": "high"}, "effort"),
        ({"general_corpus": "missing/*.txt"}, "general_corpus"),
        ({"general_corpus": "corpus.txt", "corpus": "corpus.txt", "task": None}, "List its files in `corpus`"),
        ({"distill": [{"method": "kd", "effort": "quick", "steps": 5}]}, "and not both"),
        ({"distill": [{"method": "kd", "losses": {"hidden": 1, "logits": 0}}]}, "a weight for `logits`"),
    ],
)
def test_unusable_settings_are_rejected(project, params, message):
    project.params |= params
    with pytest.raises(StillhouseError, match=message):
        project.create_plan()
