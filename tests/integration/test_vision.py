"""Vision-language models end to end."""

import json
import re

import pytest
from PIL import Image

from pipeline.planning.score_plan import ScorePlan
from stages.commands.predict import write_predictions
from stages.core.errors import StillhouseError
from stages.data.shards import ShardSet
from stages.inference.predictor import Predictor
from stages.models import serialization
from stages.models.architectures.image_encoder import ImageEncoder
from stages.objectives import image_features
from stages.tasks.evaluation_set import EvaluationSet
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.resume import assert_same_weights, run_until_step, simulate_crash
from tests.helpers.task_params import (
    COLOUR_TO_WORD,
    configure_vision_task,
    save_image_encoder,
    write_vision_task,
)


def load_documented_answer_function():
    page = (REPOSITORY_ROOT / "docs/images.md").read_text()
    source = re.search("```python\n(import torch.*?)```", page, re.DOTALL)[1]
    namespace = {}
    exec(source, namespace)
    return namespace["answer"]


def run_predict(capsysbinary, predictor, input_path, **options):
    capsysbinary.readouterr()
    write_predictions(predictor, input_path, None, {}, **options)
    return [json.loads(line) for line in capsysbinary.readouterr().out.splitlines()]


def compute_image_encoder_fingerprint(project):
    teacher = serialization.load_model(project.output_directory / "teacher/model")
    return teacher.vision.encoder.compute_fingerprint()


def test_vqa_trains_on_images_distils_and_predicts(project, capsysbinary, monkeypatch):
    configure_vision_task(project, "vqa", steps=150)
    project.params["task"]["answers"] = "train"
    project.params["teacher"]["lr"] = 3e-3
    project.params["distill"][0] |= {
        "method": "ofa",
        "student": None,
        "layers": 2,
        "decoder_layers": 1,
        "hidden": [48, 32],
        "image_layers": 1,
        "steps": 100,
        "lr": 3e-3,
        "generations": True,
        "matches": [
            {"feature": "hidden", "weight": 0.01},
            {"feature": "attention", "pool": "mean", "weight": 0.01},
            {"feature": "cross_attention", "pool": "mean", "weight": 0.01},
        ],
    }
    project.params["export"]["int8"] = True
    project.params["goal"] = {"max_drop": 15}
    batch_sizes = []
    original_forward = ImageEncoder.forward

    def record_forward(encoder, pixels):
        batch_sizes.append(len(pixels))
        return original_forward(encoder, pixels)

    monkeypatch.setattr(ImageEncoder, "forward", record_forward)
    project.run("teacher")
    assert sum(batch_sizes) == len(ShardSet(project.output_directory / "shard-task").images) == 136

    project.run("export")
    report = project.read_json("export/report.json")
    assert report["teacher"]["dev"]["accuracy"] > 0.85
    assert report["export"]["dev"]["accuracy"] > 0.75
    assert (project.output_directory / "export/report.html").read_text().count("data:image/jpeg") == 12
    feature_caches = list(project.output_directory.glob(f"distill-1/{image_features.IMAGE_FEATURES_DIRECTORY}/*"))
    assert len(feature_caches) == 1  # Only the student's: the teacher's cache is reused.

    dev_path = project.directory / "dev.jsonl"
    predictor = Predictor(project.output_directory / "export")
    predictions = run_predict(capsysbinary, predictor, dev_path, images=project.directory / "images")
    rows = [json.loads(line) for line in dev_path.read_text().splitlines()]
    assert [prediction["image"] for prediction in predictions] == [row["image"] for row in rows]
    is_correct = [prediction["output"] == row["answer"] for prediction, row in zip(predictions, rows, strict=True)]
    assert sum(is_correct) / len(rows) == report["export"]["dev"]["accuracy"]


@pytest.mark.parametrize(("text_family", "image_family"), [("bart", "resnet"), ("untied t5", "dinov2"), ("t5", "vit")])
def test_predictions_match_in_torch_onnx_and_transformers(project, text_family, image_family):
    configure_vision_task(project, "caption", text_family, image_family, steps=25)
    project.run("teacher")
    model_directory = project.output_directory / "teacher/model"
    dev_set = EvaluationSet.from_shards(ShardSet(project.output_directory / "shard-task"), "dev")
    captions = [prediction["output"] for prediction in Predictor(model_directory).predict(dev_set.texts, 3)]
    best_score = project.read_json("teacher/result.json")["best_score"]
    assert dev_set.compute_primary_score(captions) == pytest.approx(best_score)

    generate_answer = load_documented_answer_function()
    for index in range(3):
        image = Image.open(project.directory / f"images/dev-{index}.png")
        assert generate_answer(model_directory, image, "describe the image").strip() == captions[index]


def test_self_critical_training_increases_the_reward(project):
    configure_vision_task(project, "caption", steps=20)
    project.params["teacher"]["self_critical"] = {"steps": 40, "lr": 2e-3, "precision": "fp32"}
    assert project.run("teacher") == ["shard-task", "teacher-likelihood", "teacher"]
    points = project.read_json("teacher/curves.json")["points"]
    rewards = [scalars["loss/reward"] for _, _, scalars in points if "loss/reward" in scalars]
    assert sum(rewards[-10:]) > 1.2 * sum(rewards[:10])


def test_mixture_of_all_kinds_trains_with_text_and_another_image_encoder(project, capsysbinary):
    configure_vision_task(project, "vqa", steps=10)
    vision_kinds = ("caption", "vqa", "visual_entailment", "grounding")
    vision_tasks = [write_vision_task(project, kind) | {"name": kind} for kind in vision_kinds]
    text_task = {"name": "words", "train": "train.csv", "dev": "test.csv", "input": "text", "target": "label"}
    project.params["task"] = {"mixture": [*vision_tasks, text_task], "generation": {"max_length": 6}}
    project.params["distill"][0] |= {
        "image_encoder": save_image_encoder(project.directory / "other", "resnet"),
        "train_images": True,
        "image_layers": 1,
    }
    project.run("export")
    assert serialization.load_model(project.output_directory / "finish/model").config.vision.layers == 1
    assert len(project.read_json("evaluate/report.json")["teacher"]["tasks"]["dev"]) == 5
    assert serialization.load_model(project.output_directory / "prune/2+1x48").config.vision.family == "resnet"

    input_path = project.directory / "images/input.txt"
    input_path.write_text("dev-0.png\tfig\n\n")
    predictor = Predictor(project.output_directory / "teacher/model")
    grounding_prediction, blank_prediction = run_predict(capsysbinary, predictor, input_path, task="grounding")
    assert grounding_prediction["text"] == "locate fig"
    assert blank_prediction["output"] is None
    entailment_prediction, _ = run_predict(capsysbinary, predictor, input_path, task="visual_entailment")
    assert entailment_prediction["output"] in COLOUR_TO_WORD.values()
    with pytest.raises(StillhouseError, match="--task"):
        write_predictions(predictor, project.directory / "dev.jsonl", None, {})


def test_image_encoder_training_resumes_and_cached_features_match_uncached(projects, monkeypatch):
    uninterrupted = configure_vision_task(projects("uninterrupted"), "vqa", steps=6)
    resumed = configure_vision_task(projects("resumed"), "vqa", steps=6)
    cached = configure_vision_task(projects("cached"), "vqa", steps=6)
    uncached = configure_vision_task(projects("uncached"), "vqa", steps=6)
    for project in (uninterrupted, resumed):
        project.params["teacher"] |= {"train_images": True, "checkpoint_every": 2}
    run_until_step(resumed, "teacher", 3, simulate_crash)
    for project in (uninterrupted, resumed, cached):
        project.run("teacher")
    monkeypatch.setattr("stages.steps.train_teacher.cache_image_features", lambda *_: None)
    uncached.run("teacher")

    assert_same_weights(uninterrupted.load_weights("teacher"), resumed.load_weights("teacher"), 0)
    assert_same_weights(cached.load_weights("teacher"), uncached.load_weights("teacher"), 2e-3)
    trained_fingerprint = compute_image_encoder_fingerprint(uninterrupted)
    assert compute_image_encoder_fingerprint(resumed) == trained_fingerprint
    assert compute_image_encoder_fingerprint(cached) != trained_fingerprint


@pytest.mark.parametrize("text_family", ["t5", "bart"])
def test_untrained_model_predicts_a_box_in_original_image_pixels(project, capsysbinary, text_family):
    configure_vision_task(project, "grounding", text_family, steps=1)
    project.params["task"]["generation"]["beams"] = 2
    project.run("evaluate")
    assert '<rect class="student"' in (project.output_directory / "evaluate/report.html").read_text()

    Image.new("RGB", (3000, 10)).save(project.directory / "wide.jpg")
    input_path = project.directory / "input.csv"
    input_path.write_text("text,image\nfig,wide.jpg\n")
    (prediction,) = run_predict(capsysbinary, Predictor(project.output_directory / "teacher/model"), input_path)
    fractions = [int(bin_index) / 999 for bin_index in re.findall(r"\d+", prediction["output"])]
    expected_box = [fraction * extent for fraction, extent in zip(fractions, [3000, 10, 3000, 10], strict=True)]
    assert prediction["box"] == pytest.approx(expected_box, abs=0.1)


def test_saved_model_can_be_scored_and_used_as_teacher_of_a_text_only_task(project):
    configure_vision_task(project, "vqa", steps=2)
    project.params["task"]["answers"] = "train"
    project.run("teacher")
    model_directory = (project.output_directory / "teacher/model").resolve()
    step = ScorePlan(str(project.params_path), "", "", "", str(model_directory)).step
    step.directory.mkdir()
    project.launch_step(step)
    report = json.loads((step.directory / "report.json").read_text())
    assert report["dev"]["accuracy"] == project.read_json("teacher/result.json")["best_score"]

    del project.params["image_size"]
    project.params["task"] = {"kind": "text2text", "train": "train.csv", "input": "text", "target": "label"}
    project.params["task"]["generation"] = {"max_length": 3}
    project.params["teacher"] = {"model": str(model_directory), "train": False}
    assert "prune" in project.run("prune")


def test_changing_an_image_changes_the_shard_key(project):
    configure_vision_task(project, "vqa")
    original_key = project.create_plan().steps["shard-task"].key
    Image.new("RGB", (9, 9)).save(project.directory / "images/train-0.png")
    assert project.create_plan().steps["shard-task"].key != original_key
