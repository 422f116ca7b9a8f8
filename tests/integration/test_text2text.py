"""Text-to-text tasks and mixtures end to end, and `kd` rounds."""

import json
from collections import Counter

import numpy as np
import pytest
import sacrebleu
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from stages.config import TemplateConfig
from stages.core.errors import StillhouseError
from stages.data.shards import ShardSet
from stages.inference.predictor import Predictor
from stages.steps import distill
from stages.tasks import create_task_kind
from stages.tasks.templates import PromptTemplate
from stages.training.state import StepContext
from stages.training.training_data import TrainingData
from tests.helpers import tiny
from tests.helpers.task_params import configure_mixture_task, configure_text2text_task


@pytest.mark.parametrize(("family", "export_options"), [("t5", {}), ("bart", {"trim_vocabulary": True})])
def test_students_generate_with_transformers_and_onnx(project, family, export_options):
    configure_text2text_task(project, family)
    project.params["export"] |= export_options
    project.params["task"]["metric"] = "exact_match"
    project.params["corpus"] = "corpus.txt"
    project.run("export")
    report = project.read_json("export/report.json")
    assert len(report["students"]) == 9
    assert report["export"]["test"]["exact_match"] > 0.75
    assert {"bleu", "rouge1", "rouge2", "rougel"} < report["teacher"]["test"].keys()
    losses = project.read_json("distill-1/result.json")["losses"]
    assert {"encoder relation", "decoder relation", "logits"} < losses.keys()

    export_directory = project.output_directory / "export"
    texts = [text for text, _ in tiny.generate_examples(10, seed=1)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(export_directory / "model")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(export_directory / "model")
    generated_ids = model.generate(**tokenizer(texts, padding=True, return_tensors="pt"))
    expected = tokenizer.batch_decode(generated_ids, skip_special_tokens=True)
    predictions = Predictor(export_directory / "model").predict([[text] for text in texts], 1)
    assert [prediction["output"] for prediction in predictions] == expected
    (onnx_prediction,) = Predictor(export_directory).predict([["an owl and a crow"]], 1)
    assert onnx_prediction["output"].endswith("is here")


def test_generative_plugin_with_a_base_trains_and_predicts(project):
    source = "from stages.tasks.text2text import Text2Text\n\nclass Summary(Text2Text):\n    pass\n"
    (project.directory / "generative_plugin.py").write_text(source)
    configure_text2text_task(project, steps=1)
    project.params["task"] |= {"kind": "generative_plugin:Summary", "base": "text2text", "metric": "exact_match"}
    project.run("teacher")
    predictor = Predictor(project.output_directory / "teacher/model", allowed_kind="generative_plugin:Summary")
    (prediction,) = predictor.predict([["an owl and a crow"]], 1)
    assert isinstance(prediction["output"], str)


def test_rows_with_the_same_input_are_merged_and_bleu_matches_sacrebleu(project):
    owl_references = ["the owl is here now", "here is a small owl"]
    saw_reference = "a very old saw is there"
    rows = [("an owl", owl_references[0]), ("a saw", saw_reference), ("an owl", owl_references[1])]
    tiny.write_csv(project.directory / "test.csv", rows)
    configure_text2text_task(project)
    project.params["task"]["target"] = "label"
    project.run("shard-task")
    shards = ShardSet(project.output_directory / "shard-task")
    targets = shards.get_split("test").read_targets()
    assert [target["references"] for target in targets] == [owl_references, [saw_reference]]

    predictions = ["the owl is here", "a very old saw is here"]
    metrics = create_task_kind(shards.task_settings).metrics
    reference_streams = [[owl_references[0], saw_reference], [owl_references[1], None]]
    expected_bleu = sacrebleu.corpus_bleu(predictions, reference_streams).score / 100
    assert metrics["bleu"](predictions, targets) == pytest.approx(expected_bleu)
    assert metrics["rougel"](predictions, targets) == pytest.approx((8 / 9 + 5 / 6) / 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"input": "{{ text.__class__.__mro__ }}"}, "leaves Jinja's sandbox"),
        ({"input": "{text}"}, "uses no column"),
        ({"input": "{{ txt }}"}, "no column `txt`. .*Did you mean `text`"),
        ({"input": "{{ text"}, "not valid Jinja"),
        ({"choices": ["a", "b"]}, "line \\d+: the target .* is not one of the choices"),
    ],
)
def test_invalid_templates_are_rejected(project, settings, message):
    configure_text2text_task(project)
    project.params["task"] |= settings
    with pytest.raises(StillhouseError, match=message):
        project.run()


@pytest.mark.parametrize(
    ("sampling", "weights", "expected_fraction"),
    [(None, (), 0.8), ({"cap": 150}, (), 0.6), ({"temperature": 2}, (), 2 / 3), (None, (1, 3), 0.25)],
)
def test_mixture_sampling_is_proportional_and_deterministic(project, sampling, weights, expected_fraction):
    configure_mixture_task(project, sampling=sampling)
    for subtask, weight in zip(project.params["task"]["mixture"], weights, strict=False):
        subtask["weight"] = weight
    project.run("shard-task")
    data = TrainingData(project.create_plan().steps["shard-task"].artifact_ref, None)
    loader = data.create_loader(20, 1)
    batches = [loader.get_batch(step) for step in range(30)]
    row_counts = Counter(np.concatenate([batch.values[:, 0] for batch in batches]))
    assert set(row_counts) == {0, 1}
    assert row_counts[0] / 600 == pytest.approx(expected_fraction, abs=0.005)
    new_loader = data.create_loader(20, 1)
    assert new_loader.get_batch(17).tokens.tolist() == batches[17].tokens.tolist()


def test_mixture_logs_each_task_and_scores_the_held_out_task_by_template(project):
    configure_mixture_task(project, generation={"max_length": 4})
    project.params["distill"] = [project.params["distill"][0] | {"method": "kd", "generations": True}]
    project.run()
    events = EventAccumulator(str(project.output_directory / "teacher" / "tensorboard")).Reload()
    tags = set(events.Tags()["scalars"])
    assert {"loss/labels/topic", "loss/labels/echo", "score/topic", "score/echo"} < tags
    assert "score/bird" not in tags

    teacher_report = project.read_json("evaluate/report.json")["teacher"]
    topic_scores = teacher_report["tasks"]["test"]["topic"]
    bird_scores = teacher_report["tasks"]["test"]["bird"]
    assert teacher_report["test"]["mean"] == pytest.approx(np.mean(topic_scores["templates"]))
    assert topic_scores["median"] > 0.8
    assert bird_scores["held_out"]
    assert [bird_scores["low"], bird_scores["high"]] == sorted(bird_scores["templates"])
    assert "bird, held out" in (project.output_directory / "evaluate" / "report.html").read_text()


ENCODER_MATCHES = [
    {"feature": "hidden", "teacher": [0, 3], "student": [0, 2]},
    {"feature": "hidden", "loss": "cosine", "layers": "last"},
    {"feature": "hidden", "loss": "fsp"},
    {"feature": "hidden", "loss": "nst", "only": 1},
    {"feature": "hidden", "loss": "pkd"},
    {"feature": "attention", "pool": "sum", "weight": 0.01},
    {"feature": "attention", "loss": "ce", "pool": "mean"},
    {"feature": "value"},
    {"feature": "qkv", "loss": "mse", "layers": "first"},
]
DECODER_MATCHES = [
    {"feature": "cross_attention", "loss": "ce", "pool": "mean"},
    {"feature": "key", "side": "decoder"},
    {"feature": "attention", "side": "decoder", "pool": "mean"},
    {"feature": "hidden", "side": "decoder"},
]


@pytest.mark.parametrize("is_generative", [False, True])
def test_kd_losses_are_invariant_to_micro_batching_and_decrease(project, is_generative):
    round_config = {
        "method": "kd",
        "student": "2x32",
        "matches": ENCODER_MATCHES,
        "precision": "fp32",
        "steps": 40,
        "lr": 1e-3,
        "augment": 0,
        "init": "random",
        "logit_loss": "ce",
        "probability_shift": True,
        "weight_schedules": {"labels": "rising", "logits": "falling"},
    }
    if is_generative:
        configure_text2text_task(project, steps=30)
        round_config["student"] = "2+1x32"
        round_config["matches"] = ENCODER_MATCHES + DECODER_MATCHES
        round_config["answers"] = ["fr is here", "to"]
    project.params["distill"] = [round_config]
    project.run("teacher")
    trainer = distill.build_trainer(project.create_plan().steps["distill-1"].spec, project.directory)
    trainer.objective.initialize_weights()
    executor = trainer.executor
    context = StepContext(step=1, total_steps=4, lr=3e-4)
    loss_weights = trainer.objective.get_loss_weights(context.step, context.total_steps)
    assert loss_weights["logits"] == 0.75
    assert loss_weights["labels"] == 0.025

    gradients = []
    for micro_batch_size in (32, 5):
        executor.micro_batch_size = micro_batch_size
        executor.accumulate_gradients(trainer.prepare_step(0), context)
        gradients.append(executor.optimizer.buffer.clone())
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)

    initial_losses = executor.optimizer.losses.clone()
    for _ in range(15):
        executor.run_step(trainer.prepare_step(0), context)
    assert len(initial_losses) == len(round_config["matches"]) + 2
    assert (initial_losses > 0).all()
    assert (executor.optimizer.losses < initial_losses).float().mean() > 0.7


def test_student_can_be_an_earlier_round_or_a_checkpoint_of_another_architecture(project):
    config_path = tiny.save_model(project.directory / "other", "distilbert", seed=3) / "config.json"
    modified_config = json.loads(config_path.read_text()) | {"n_heads": 6, "n_layers": 2}
    config_path.write_text(json.dumps(modified_config))
    defaults = {"method": "kd", "precision": "fp32", "temperature_schedule": {"kind": "flsw"}, "lr": 3e-3}
    project.params["distill"] = [
        defaults | {"student": "other", "steps": 60},
        defaults | {"student": "distill-1", "steps": 0},
    ]
    project.run()
    steps = project.create_plan().steps
    assert steps["distill-2"].spec.teacher == steps["teacher"].artifact_ref
    torch.testing.assert_close(project.load_weights("distill-2"), project.load_weights("distill-1"))
    student_config = transformers.AutoConfig.from_pretrained(project.output_directory / "prune" / "2x48")
    assert student_config.num_attention_heads == 6
    assert student_config.intermediate_size == 96
    assert project.read_json("evaluate/report.json")["students"]["2x48"]["test"]["accuracy"] > 0.8


@pytest.mark.parametrize(
    ("match", "message"),
    [
        ({"feature": "hidden", "teacher": 4, "student": 1}, "pairs layers 1 and 4"),
        ({"feature": "hidden", "teacher": 2, "student": 2}, "pairs layers 2 and 2"),
        ({"feature": "attention"}, "needs `pool: mean`"),
        ({"feature": "cross_attention"}, "no decoder"),
        ({"feature": "hidden", "project": "none"}, "needs a projection"),
        ({"feature": "hidden", "loss": "ce"}, "is one of mse"),
        ({"feature": "hidden", "loss": "fsp"}, "names one"),
    ],
)
def test_match_that_is_invalid_for_any_subnet_is_rejected_during_planning(project, match, message):
    project.params["distill"][1]["matches"] = [match]
    with pytest.raises(StillhouseError, match=rf"distill\[2\].*matches\[1\].*{message}"):
        project.create_plan()


@pytest.mark.parametrize(
    "expression", ["'y' if n == 1 else 'n'", "'y' if n else 'n'", "'y' if n > 0.5 else 'n'", "choices[n]"]
)
def test_numeric_template_value_behaves_as_a_number(expression):
    target = "{{ " + expression + " }}"
    prompt = PromptTemplate(TemplateConfig(input="{{ range }}!", target=target, choices="{{ choices | join('|||') }}"))
    assert prompt.render_inputs({"range": " 007 ", "choices": ["n", "y"]}) == ("007!", "n", "y")
    assert prompt.render_references({"n": "0"}, ["n", "y"]) == ["n"]
    assert prompt.render_references({"n": "1"}, ["n", "y"]) == ["y"]


def test_long_test_input_in_the_corpus_is_excluded_from_generation(project):
    long_examples = [(" ".join([text] * 8), label) for text, label in tiny.generate_examples(20, 9)]
    tiny.write_csv(project.directory / "test.csv", long_examples)
    (project.directory / "corpus.txt").write_text("".join(f"{text}\n" for text, _ in long_examples))
    configure_text2text_task(project, steps=0)
    project.params["corpus"] = "corpus.txt"
    project.run("teacher")
    spec = project.create_plan().steps["distill-1"].spec
    trainer = distill.build_trainer(spec, project.directory)
    train_sources, _ = trainer.loader.dataset.rows.split_source_target()
    test_sources, _ = ShardSet(spec.task.path).get_split("test").rows.split_source_target()
    assert len(train_sources) > 700
    assert not np.isin(test_sources.compute_fingerprints(), train_sources.compute_fingerprints()).any()


def test_decimal_template_value_keeps_its_value_and_formatting():
    template = TemplateConfig(input="{{ n | float * 2 }} {{ n | int }} {{ n > 2 }} {{ n == 2.5 }} {{ n }}")
    assert PromptTemplate(template).render_inputs({"n": "2.50"}) == ("5.0 2 True True 2.50",)
