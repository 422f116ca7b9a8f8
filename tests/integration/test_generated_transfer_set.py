"""The transfer set of an encoder-decoder: its planning, its rows, the frozen encoder and resumption."""

import numpy as np
import pytest
import torch

from pipeline.planning.export_rounds import build_export_rounds
from stages.core.errors import StillhouseError
from stages.data.shards import ShardSet
from stages.steps import distill
from stages.training.recipes import apply_distillation_defaults, count_synthetic_inputs
from tests.helpers import tiny
from tests.helpers.resume import run_until_step, simulate_crash
from tests.helpers.task_params import configure_mixture_task, configure_text2text_task

TRANSFER_ROUND = {"method": "kd", "student": "3+1x48", "steps": 8, "batch_size": 8, "transfer_set": True}


def configure_transfer_round(project, family="t5", **settings):
    configure_text2text_task(project, family, steps=0)
    project.params["task"]["generation"] = {"max_length": 3}
    project.params["distill"] = [TRANSFER_ROUND | {"precision": "fp32"} | settings]
    return project


def test_transfer_set_is_opt_in_and_its_cache_key_covers_the_test_file(project):
    configure_text2text_task(project)
    project.params["distill"] = [{"method": "kd"}, {"method": "kd", "transfer_set": True}]
    plan = project.create_plan()
    default_round, transfer_round = plan.rounds
    assert (default_round.transfer_set, default_round.optimizer) == (None, None)
    assert transfer_round.optimizer == "soap"

    tiny.write_csv(project.directory / "test.csv", tiny.generate_examples(5, seed=7))
    new_steps = project.create_plan().steps
    assert new_steps["distill-1"].key == plan.steps["distill-1"].key
    assert new_steps["distill-2"].key != plan.steps["distill-2"].key


def test_mixture_has_no_transfer_set(project):
    configure_mixture_task(project)
    project.params["distill"] = [TRANSFER_ROUND]
    with pytest.raises(StillhouseError, match="`text2text` without `choices` or a `mixture`"):
        project.create_plan()


def test_transfer_set_rejects_minutes_and_several_templates(project):
    configure_transfer_round(project, steps=None, minutes=1)
    with pytest.raises(StillhouseError, match="`minutes` cannot limit"):
        project.create_plan()

    project.params["distill"] = [TRANSFER_ROUND]
    project.params["export"]["finish"] = {"minutes": 1}
    with pytest.raises(StillhouseError, match="`minutes` cannot limit"):
        project.create_plan()

    task = project.params["task"]
    template = {"input": task.pop("input"), "target": task.pop("target")}
    task["templates"] = [template, template | {"input": "say: {{ text }}"}]
    with pytest.raises(StillhouseError, match="`task.templates` has 2"):
        project.create_plan()


def test_synthetic_input_count_depends_on_the_first_cycle_only(project):
    plan = configure_transfer_round(project, steps=None).create_plan()
    for effort in ("quick", "thorough"):
        requested = plan.rounds[0].model_copy(update={"effort": effort})
        settings = apply_distillation_defaults(requested, 4000, None, True, plan.teacher_config)
        assert count_synthetic_inputs(settings, 4000) == 9000


def test_final_finetuning_inherits_augment_and_matches(project):
    plan = configure_transfer_round(project, augment=0, matches=[]).create_plan()
    specs = build_export_rounds(plan.steps, "3+1x48", plan.params.export, plan.teacher_config, plan.teacher_weights)
    assert specs["finish"].round.augment == 0
    assert specs["finish"].round.matches == ()


def test_synthetic_rows_exclude_held_out_inputs_and_have_trainable_tokens(project):
    # Splicing the two training inputs at "and" gives the test input, or "a saw and a crow".
    tiny.write_csv(project.directory / "train.csv", [("my owl and a crow", "birds"), ("a saw and the nail", "tools")])
    tiny.write_csv(project.directory / "dev.csv", [("a saw and a crow", "tools")])
    tiny.write_csv(project.directory / "test.csv", [("my owl and the nail", "birds")])
    configure_transfer_round(project, "untied t5", steps=40, init="random")
    project.params["task"]["dev"] = "dev.csv"
    project.run("teacher")
    spec = project.create_plan().steps["distill-1"].spec
    trainer = distill.build_trainer(spec, project.directory)
    trainable_token_ids = trainer.objective.student.words.ids.numpy()

    fingerprints = set()
    for step in range(40):
        sources, _ = trainer.loader.get_batch(step).split_source_target()
        assert np.isin(sources.tokens, trainable_token_ids).all()
        fingerprints.update(sources.compute_fingerprints().tolist())
    held_out_sources, _ = ShardSet(spec.task.path).get_held_out_splits().rows.split_source_target()
    assert len(fingerprints) > 10
    assert not np.isin(held_out_sources.compute_fingerprints(), list(fingerprints)).any()


@pytest.mark.parametrize(
    ("settings", "expected_trainable"),
    [({}, False), ({"student": "2+1x48", "augment": 0}, True), ({"init": "random"}, True)],
)
def test_only_a_copy_of_the_teacher_encoder_is_frozen(project, settings, expected_trainable):
    configure_transfer_round(project, "untied t5", **settings)
    project.run("teacher")
    spec = project.create_plan().steps["distill-1"].spec
    objective = distill.build_trainer(spec, project.directory).objective
    assert (objective.score_tolerance == 0) == (spec.round.augment == 0)
    student = objective.student
    for module in (student.encoder, student.words, student.output):
        assert any(parameter.requires_grad for parameter in module.parameters()) == expected_trainable


def test_resumed_round_equals_an_uninterrupted_one_and_a_later_round_keeps_the_encoder(projects):
    uninterrupted = configure_transfer_round(projects("uninterrupted"), checkpoint_every=3)
    resumed = configure_transfer_round(projects("resumed"), checkpoint_every=3)
    uninterrupted.params["distill"].append(TRANSFER_ROUND | {"student": "distill-1", "steps": 2})
    uninterrupted.run("distill-2")
    run_until_step(resumed, "distill-1", 5, simulate_crash)
    resumed.run("distill-1")
    first_weights = uninterrupted.load_weights("distill-1")
    torch.testing.assert_close(resumed.load_weights("distill-1"), first_weights, atol=0, rtol=0)
    assert "match 1" in resumed.read_json("distill-1/result.json")["losses"]

    second_weights = uninterrupted.load_weights("distill-2")
    changed_names = [name for name, weight in first_weights.items() if not weight.equal(second_weights[name])]
    assert changed_names
    assert all(name.startswith("decoder.") for name in changed_names)
