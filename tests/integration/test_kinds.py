"""Each task kind end to end, from its data files to predictions from the export."""

import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from pipeline import runner
from pipeline.publishing import publish_export
from stages.commands.predict import write_predictions
from stages.core.errors import StillhouseError
from stages.data.tokenizer import TextTokenizer
from stages.inference.predictor import Predictor
from stages.tasks import create_task_kind
from tests.helpers import task_data, tiny


def run_predict(capsys, model_directory, input_path):
    capsys.readouterr()
    write_predictions(Predictor(model_directory), input_path, None, {})
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def check_multi_label(model_directory, row, prediction):
    classifier = transformers.pipeline("text-classification", model_directory, top_k=None)
    (class_scores,) = classifier([row["text"]])
    assert [entry["label"] for entry in class_scores if entry["score"] > 0.5] == prediction["labels"]


def check_regression(model_directory, row, prediction):
    regressor = transformers.pipeline("text-classification", model_directory)
    assert regressor(row["text"])[0]["score"] == pytest.approx(prediction["score"])
    assert prediction["score"] == pytest.approx(row["label"], abs=40)


def check_relation(model_directory, row, prediction):
    assert prediction["text"].endswith(f"@ is # {row['object']} #")
    classifier = transformers.pipeline("text-classification", model_directory)
    assert classifier(prediction["text"])[0]["label"] == prediction["label"]


def check_tagging(model_directory, row, prediction):
    tagger = transformers.pipeline("token-classification", model_directory, aggregation_strategy="first")
    expected = [(entity["start"], entity["end"], entity["entity_group"]) for entity in tagger(prediction["text"])]
    assert [(entity["start"], entity["end"], entity["label"]) for entity in prediction["entities"]] == expected


def check_extractive_qa(model_directory, row, prediction):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(model_directory)
    inputs = tokenizer(*prediction["text"], return_tensors="pt")
    start_token = model(**inputs).start_logits.argmax().item()
    assert inputs.token_to_chars(start_token).start == prediction["start"]
    assert row["context"][prediction["start"] : prediction["end"]] == prediction["answer"]


def check_embedding(model_directory, row, prediction):
    from sentence_transformers import SentenceTransformer

    embedding = SentenceTransformer(model_directory).encode(row["text"])
    np.testing.assert_allclose(embedding, prediction["embedding"], atol=1e-5)


def check_mlm(model_directory, row, prediction):
    text = "wren crow [MASK] swan kite heron"
    (actual,) = Predictor(Path(model_directory)).predict([[text]], 1)
    expected = transformers.pipeline("fill-mask", model_directory)(text)[0]
    assert actual["tokens"] == [expected["token_str"]]
    assert actual["scores"] == [pytest.approx(expected["score"], abs=1e-3)]


def assert_ready_for_the_hub(model_directory, report, project_directory, texts):
    graph_names = {path.name for path in (model_directory / "onnx").iterdir()}
    assert "model.onnx" in graph_names
    assert ("model_quantized.onnx" in graph_names) == (report["export"]["precision"] == "int8")
    private_strings = [str(project_directory.parents[1]), max(np.atleast_1d(texts), key=len)]
    for path in filter(Path.is_file, model_directory.rglob("*")):
        assert not [text for text in private_strings if text.encode() in path.read_bytes()], path


LIBRARY_CHECKS = {
    "multi_label": check_multi_label,
    "regression": check_regression,
    "tagging": check_tagging,
    "relation": check_relation,
    "extractive_qa": check_extractive_qa,
    "embedding": check_embedding,
    "mlm": check_mlm,
}


@pytest.mark.parametrize(
    ("task_name", "metric"),
    [
        ("multi_label", "micro_f1"),
        ("regression", "pearson"),
        ("tagging", "entity_f1"),
        ("relation", "micro_f1"),
        ("extractive_qa", "token_f1"),
        ("embedding", "agreement"),
        ("mlm", "accuracy"),
    ],
)
def test_kind_trains_exports_and_loads_in_hugging_face_libraries(project, capsys, monkeypatch, task_name, metric):
    task_data.configure_task(project, task_name)
    project.params["corpus"] = [] if task_name == "mlm" else "corpus.txt"
    if task_name in ("tagging", "extractive_qa", "mlm"):  # These converge sooner than the other kinds.
        project.params["teacher"]["steps"] = 100
        project.params["distill"][1]["steps"] = 30
    project.run("export")
    report = project.read_json("export/report.json")
    assert report["metric"] == metric
    assert report["teacher"]["test"][metric] > 0.7
    assert report["export"]["test"][metric] > 0.7

    export_directory = project.output_directory / "export"
    test_path = project.directory / "test.jsonl"
    predictions = run_predict(capsys, export_directory / "model", test_path)
    onnx_predictions = run_predict(capsys, export_directory, test_path)
    assert len(predictions) == len(onnx_predictions) == 40
    rows = task_data.generate_task_rows(task_name, 40, "test")
    shortest_row, prediction = min(zip(rows, predictions, strict=True), key=lambda pair: len(str(pair[0])))
    assert_ready_for_the_hub(export_directory / "model", report, project.directory, prediction["text"])
    LIBRARY_CHECKS[task_name](str(export_directory / "model"), shortest_row, prediction)

    monkeypatch.setattr(runner, "launch_step", project.launch_step)
    assert publish_export(project.create_plan()) == []
    project.params["export"]["int8"] = False
    project.params["publish"] = {"tolerance": 20}
    project.run("export")
    violated_rules = [violation.rule for violation in publish_export(project.create_plan())]
    # The mlm data has one distinct text per topic, which is too few to compare the export with the live model.
    expected_rules = ["dev_size"] if task_name == "mlm" else []
    assert violated_rules == expected_rules


def test_student_embeddings_match_a_teacher_with_dense_and_normalize_modules(project, base_model):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    teacher_modules = [
        modules.Transformer(str(base_model)),
        modules.Pooling(48, "cls"),
        modules.Dense(48, 20),
        modules.Normalize(),
    ]
    teacher = SentenceTransformer(modules=teacher_modules)
    teacher.save(str(project.directory / "sentence"))
    texts = [text for text, _ in tiny.generate_examples(30, seed=4)]
    scored_pairs = [(first, second, index % 5) for index, (first, second) in enumerate(pairwise(texts))]
    tiny.write_csv(project.directory / "test.csv", scored_pairs, ("a", "b", "c"))
    project.params["task"] = {"kind": "embedding", "test": "test.csv", "text": ["a", "b"], "label": "c"}
    project.params |= {"corpus": "corpus.txt", "teacher": {"model": "sentence"}}
    project.params["distill"] = [project.params["distill"][1] | {"layers": 2, "hidden": 32, "lr": 1e-3}]
    project.run()

    expected = teacher.encode(texts)
    saved_teacher = SentenceTransformer(str(project.output_directory / "teacher/model"))
    np.testing.assert_allclose(saved_teacher.encode(texts), expected, atol=1e-5)
    student = SentenceTransformer(str(project.output_directory / "prune/2x32"))
    cosines = (student.encode(texts) * expected).sum(1)
    assert cosines.mean() > 0.95
    assert project.read_json("evaluate/report.json")["metrics"] == {"dev": "agreement", "test": "spearman"}


@pytest.mark.parametrize("task", [None, {"test": "test.csv"}, {"train": "texts.csv", "test": "test.csv"}])
def test_fine_tuned_teacher_labels_unlabelled_text(projects, task):
    teacher_project = projects("tuned")
    teacher_project.run("teacher")
    project = projects("unlabelled")
    tiny.write_csv(project.directory / "texts.csv", [(text,) for text, _ in tiny.generate_examples(300)], ["text"])
    project.params["task"] = task
    project.params["teacher"] = {"model": str(teacher_project.output_directory / "teacher/model"), "train": False}
    has_train_file = task is not None and "train" in task
    project.params["corpus"] = [] if has_train_file else "corpus.txt"
    project.run("export")
    report = project.read_json("export/report.json")
    assert report["metric"] == "agreement"
    assert report["teacher"]["dev"] == {"agreement": 1}
    assert report["export"]["dev"]["agreement"] > 0.85
    assert report["baselines"]["tfidf"]["dev"]["agreement"] > 0.7
    if task:
        assert report["export"]["test"]["accuracy"] > 0.85


@pytest.mark.parametrize("method", ["finetune", "ofa"])
def test_task_agnostic_supernet_initializes_a_task(projects, method):
    general_project = projects("general")
    general_project.params |= {"task": None, "corpus": "corpus.txt"}
    general_project.run("distill-2")

    project = projects("task")
    round_config = project.params["distill"][1] | {
        "method": method,
        "init": str(general_project.output_directory / "distill-2/model"),
        "steps": 0,
    }
    if method == "finetune":
        del round_config["layers"]
        del round_config["hidden"]
    project.params["distill"] = [round_config]
    project.run("distill-1")
    name = "encoder.layer.1.output.dense.weight"
    initial_weight = project.load_weights("distill-1")[f"bert.{name}"]
    supernet_weight = general_project.load_weights("distill-2")[name]
    assert initial_weight.equal(supernet_weight)

    project.params["distill"][0] |= {"steps": 100, "lr": 3e-3, "augment": 0}
    project.run()
    students = project.read_json("evaluate/report.json")["students"]
    assert set(students) == {"2x32", "2x16", "1x32", "1x16"}
    assert students["2x32"]["test"]["accuracy"] > 0.9


def test_teacher_pretrained_from_a_config_is_usable_by_another_project(projects):
    pretraining = task_data.configure_task(projects("first"), "mlm")
    model_directory = tiny.save_model(pretraining.directory / "empty")
    (model_directory / "model.safetensors").unlink()
    train_rows = task_data.generate_task_rows("mlm", 300, 0)
    train_lines = [f"{row['text']} {'a ' * (index % 9)}\n" for index, row in enumerate(train_rows)]
    (pretraining.directory / "corpus.txt").write_text("".join(train_lines))
    dev_lines = [f"{row['text']}\n" for row in task_data.generate_task_rows("mlm", 20, 1)]
    (pretraining.directory / "dev.txt").write_text("".join(dev_lines))
    pretraining.params["teacher"] |= {
        "model": "empty",
        "pretrain": True,
        "optimizer": "Adafactor",
        "lr": 0.03,
        "steps": 400,
    }
    pretraining.params["task"] = {"kind": "mlm", "whole_word": True, "train": "corpus.txt", "dev": "dev.txt"}
    pretraining.run("teacher")
    assert pretraining.read_json("teacher/result.json")["best_score"] > 0.6

    fine_tuning = projects("second")
    fine_tuning.params["teacher"]["model"] = str(pretraining.output_directory / "teacher/model")
    fine_tuning.run("teacher")
    assert fine_tuning.read_json("teacher/result.json")["best_score"] > 0.9


def test_crf_is_saved_with_the_teacher_and_omitted_from_students(project):
    task_data.configure_task(project, "tagging")
    project.params["teacher"] |= {"crf": True, "lr": 1e-3}
    project.run()
    report = project.read_json("evaluate/report.json")
    best_score = project.read_json("teacher/result.json")["best_score"]
    assert report["teacher"]["dev"]["entity_f1"] == pytest.approx(best_score)
    assert project.load_weights("teacher")["crf.transitions"].abs().max() > 0
    assert report["students"]["2x48"]["test"]["entity_f1"] > 0.9
    assert "crf.transitions" not in project.load_weights("distill-2")


@pytest.mark.parametrize(
    ("may_abstain", "no_answer_logit", "expected"), [(None, 9, "owl"), (True, 9, ""), (True, 1, "owl")]
)
def test_qa_abstains_only_if_allowed_and_likelier_than_any_span(base_model, may_abstain, no_answer_logit, expected):
    kind = create_task_kind({"kind": "extractive_qa", "text": ["question", "context"], "may_abstain": may_abstain})
    tokenizer = TextTokenizer(base_model)
    texts = [("is there a", "my owl")]
    encoded = kind.encode(tokenizer, texts)
    logits = np.zeros((len(encoded.rows.tokens), 2))
    logits[0] = no_answer_logit
    logits[encoded.offsets[:, 0] == len("my ")] = 5
    assert kind.answers([logits], encoded, texts, tokenizer)[0]["answer"] == expected


PLUGIN_SOURCE = """
from stages.tasks.classification import Classification

class Shouted(Classification):
    def target(self, values, inputs):
        return values[0].upper() + self.task.options["ending"]

def bird_recall(predictions, targets):
    true_positives = sum(predicted == target == "BIRDS!" for predicted, target in zip(predictions, targets))
    return true_positives / targets.count("BIRDS!")

def focal(logits, labels):
    log_probs = logits.log_softmax(-1).gather(1, labels[:, None])[:, 0]
    return -log_probs * (1 - log_probs.exp())

def squared(student, teacher):
    return (student - teacher).square().mean(-1)
"""


def test_plugin_adds_a_kind_a_metric_and_losses(project):
    plugin_path = project.directory / "user_plugin.py"
    plugin_path.write_text(PLUGIN_SOURCE)
    project.params["task"] |= {
        "kind": "user_plugin:Shouted",
        "metric": "user_plugin.bird_recall",
        "loss": "user_plugin:focal",
        "options": {"ending": "!"},
    }
    project.params["distill"][1]["losses"] = {"logits": 0, "user_plugin:squared": 0.5}
    project.params["goal"] = {"max_drop": 20}
    project.run("export")
    report = project.read_json("export/report.json")
    assert report["metric"] == "bird_recall"
    assert report["export"]["test"]["bird_recall"] > 0.7
    assert project.read_json("distill-2/result.json")["losses"] == {"labels": 0.1, "user_plugin:squared": 0.5}

    export_directory = project.output_directory / "export"
    with pytest.raises(StillhouseError, match="add --kind user_plugin:Shouted"):
        Predictor(export_directory)
    command = [sys.executable, "-c", "from pipeline.cli import main; main()"]
    command += ["predict", export_directory, "--kind", "user_plugin:Shouted"]
    output = subprocess.check_output(command, input=b"an owl and a crow\n", cwd=project.directory)
    assert json.loads(output)["label"] == "BIRDS!"

    original_key = project.create_plan().steps["teacher"].key
    plugin_path.write_text(PLUGIN_SOURCE + "# changed\n")
    assert project.create_plan().steps["teacher"].key != original_key


@pytest.mark.parametrize("task_name", ["tagging", "extractive_qa", "mlm", "multi_label"])
def test_gradient_accumulation_matches_one_batch_for_token_level_losses(projects, task_name):
    weights = []
    for micro_batch_size in (None, 5):
        project = task_data.configure_task(projects(str(micro_batch_size)), task_name)
        project.params["teacher"] |= {
            "steps": 3,
            "dropout": 0,
            "micro_batch_size": micro_batch_size,
            "optimizer": "adafactor",
        }
        project.run("teacher")
        weights.append(project.load_weights("teacher")["bert.encoder.layer.0.output.dense.weight"])
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)
