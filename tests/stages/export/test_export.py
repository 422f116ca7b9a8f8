"""The Export step, its ONNX graphs and reports, and the commands that use them."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import tokenizers
import transformers
import yaml
from hypothesis import given
from hypothesis import strategies as st

from stages.core.process import get_processor_name
from stages.data.sequences import PackedSequences
from stages.export.onnx.graph_writers import write_graph
from stages.export.onnx.session import OnnxSession
from stages.export.vocabulary import select_retained_token_ids, trim_tokenizer
from stages.models import serialization
from stages.models.huggingface_loader import build_transformers_inputs, load_transformers_model
from tests.helpers import tiny

TEST_EXAMPLES = tiny.generate_examples(60, seed=1)
TEXTS = [text for text, _ in TEST_EXAMPLES]
LABELS = [label for _, label in TEST_EXAMPLES]
SENTENCES = ["the old heron stood here", "a chisel and a drill", "zebras quickly vex jumpy fowl", "ünï 123 ?!"]


def compute_accuracy(predictions):
    return np.mean(np.array(predictions) == LABELS)


def run_stillhouse(*arguments, **options):
    command = [sys.executable, "-c", "from pipeline.cli import main; main()", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_onnx_graph_matches_transformers_at_any_batch_size_and_length(tmp_path, family):
    model_directory = tiny.save_model(tmp_path, family, ["x", "y", "z"])
    reference = load_transformers_model(model_directory)
    uses_token_type_ids = family == "bert"
    graph_path = tmp_path / "model.onnx"
    size_by_int8 = {}
    for int8, tolerance in ((False, 1e-5), (True, 0.08)):
        model = serialization.load_model(model_directory)
        size_by_int8[int8] = write_graph(model, graph_path, int8, uses_token_type_ids)
        session = OnnxSession(graph_path)
        for lengths in ([1], [9], [4, 33, 20]):
            rows = tiny.generate_random_sequences(lengths)
            if uses_token_type_ids:
                token_type_ids = (rows.tokens % 2).astype(np.uint8)
                rows = PackedSequences.from_arrays(rows.tokens, rows.lengths, token_type_ids=token_type_ids)
            expected = reference(**build_transformers_inputs(rows, reference)).logits.detach().numpy()
            actual = session.run(session.build_input_feed(rows))
            np.testing.assert_allclose(actual, expected, atol=tolerance)
    assert size_by_int8[True] < size_by_int8[False] / 2


@pytest.mark.parametrize(
    ("export_settings", "max_size_mb", "expected_precision"),
    [({}, 0.02, "int8"), ({"int8": False, "trim_vocabulary": True}, 1, "fp32")],  # Only int8 fits in 0.02 MB.
)
def test_report_has_the_scores_of_the_exported_files(project, export_settings, max_size_mb, expected_precision):
    project.params["export"] |= export_settings
    project.params["goal"]["max_size_mb"] = max_size_mb
    project.run("export")
    graph_path = project.output_directory / "export" / "model.onnx"
    model_directory = project.output_directory / "export" / "model"
    report = project.read_json("export/report.json")
    assert report["export"]["precision"] == expected_precision
    assert report["export"]["size_mb"] == graph_path.stat().st_size / 1e6

    tokenizer = tokenizers.Tokenizer.from_file(str(model_directory / "tokenizer.json"))
    session = onnxruntime.InferenceSession(graph_path)
    id_to_label = json.loads((model_directory / "config.json").read_text())["id2label"]
    predictions = []
    for encoding in tokenizer.encode_batch(TEXTS):
        feed = {
            "input_ids": [encoding.ids],
            "attention_mask": [encoding.attention_mask],
            "token_type_ids": [encoding.type_ids],
        }
        label_id = session.run(None, feed)[0].argmax()
        predictions.append(id_to_label[str(label_id)])
    assert compute_accuracy(predictions) == report["export"]["test"]["accuracy"] > 0.85
    assert len(tokenizer.encode("owl " * 500)) == 32

    outputs = transformers.pipeline("text-classification", str(model_directory))(TEXTS)
    assert compute_accuracy([output["label"] for output in outputs]) == report["folder"]["test"]["accuracy"]
    card = (model_directory / "README.md").read_text()
    assert project.create_plan().steps["teacher"].key in card
    assert "train.csv" in card
    assert str(project.directory) not in card


def test_reports_name_the_processor_that_measured_latency(project, monkeypatch):
    monkeypatch.setattr("pipeline.planning.evaluation_steps.get_processor_name", lambda: "login node processor")
    project.params["goal"] = {"max_drop": 100}
    project.params["distill"] = [project.params["distill"][1] | {"steps": 0}]
    project.run()
    monkeypatch.setattr("stages.report.page.get_processor_name", lambda: "another node")
    project.run("export")
    assert project.read_json("evaluate/report.json")["serving"]["processor"] == get_processor_name()
    serving = project.read_json("export/report.json")["serving"]
    assert serving["processor"] == "another node"
    assert serving["students_processor"] == get_processor_name()
    export_directory = project.output_directory / "export"
    assert "another node" in (export_directory / "model" / "README.md").read_text()
    assert "another node (the subnets were timed on" in (export_directory / "report.html").read_text()


def test_final_fine_tuning_is_discarded_if_it_lowers_the_dev_score(project):
    project.params["export"]["finish"] = {"steps": 12, "lr": 1.0, "warmup": 0}
    project.run("export")
    report = project.read_json("export/report.json")
    assert not report["export"]["finished"]
    assert report["folder"]["dev"] == report["students"][report["chosen"]["name"]]["dev"]


def test_page_escapes_markup_and_shows_the_baselines(project):
    markup = "<script>alert(1)</script>"
    train_rows = [(f"{text} <img src=x>", label + markup) for text, label in tiny.generate_examples(400)]
    mislabelled_rows = []
    for index, (text, _) in enumerate(tiny.generate_examples(60, seed=5)):
        _, unrelated_label = train_rows[index]
        mislabelled_rows.append((f"{text} <img src=x>", unrelated_label))
    tiny.write_csv(project.directory / "train.csv", train_rows)
    tiny.write_csv(project.directory / "test.csv", mislabelled_rows + train_rows[:7])
    project.params["task"]["dev"] = "test.csv"
    project.params["export"]["baselines"] = ["labels_only", "dropped_layers"]
    project.params |= {"goal": {"max_drop": 100}, "max_length": 48}
    project.params["distill"] = [project.params["distill"][1] | {"steps": 0, "init": "random"}]
    project.params["export"]["finish"] = {"steps": 0}
    project.run("export")

    page = (project.output_directory / "export" / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "&lt;img src=x&gt;" in page
    assert not re.search("<script|<img|<link", page)
    assert "labels alone" in page
    assert "half its layers" in page
    report = project.read_json("export/report.json")
    assert report["overlap"]["test"]["train"] == 7
    interval = report["export"]["against_teacher"]["test"]
    assert interval["low"] <= interval["difference"] <= interval["high"]


@pytest.fixture(scope="module", params=["Bert", "Roberta", "XLMRoberta"])
def trimming_result(request, tmp_path_factory):
    """A tokenizer, its copy that is trimmed to the first sentence, and the retained token IDs."""
    directory = tmp_path_factory.mktemp("trimmed")
    tokenizer_class = getattr(transformers, f"{request.param}Tokenizer")
    original = tokenizer_class().train_new_from_iterator(SENTENCES * 9, 400)
    original.save_pretrained(directory)
    (directory / "config.json").write_text(json.dumps({"model_type": "bert", "pad_token_id": original.pad_token_id}))
    retained_ids = select_retained_token_ids(directory, np.array(original(SENTENCES[0]).input_ids))
    trim_tokenizer(directory, retained_ids)
    return original, transformers.AutoTokenizer.from_pretrained(directory), retained_ids


@given(st.text("abcdefhilnorstuvwxyz ü1?", max_size=40))
def test_trimmed_tokenizer_still_encodes_any_text(trimming_result, text):
    original, trimmed, retained_ids = trimming_result
    assert len(trimmed) == len(retained_ids) < len(original)
    assert retained_ids[trimmed(SENTENCES[0]).input_ids].tolist() == original(SENTENCES[0]).input_ids
    assert trimmed.decode(trimmed(text).input_ids) == original.decode(original(text).input_ids)


def test_predict_labels_files_and_streams_standard_input(project):
    project.run("export")
    export_directory = project.output_directory / "export"
    report = project.read_json("export/report.json")
    for model_name, metrics in (("model.onnx", report["export"]), ("model", report["folder"])):
        result = run_stillhouse("predict", export_directory / model_name, project.directory / "test.csv")
        outputs = [json.loads(line) for line in result.stdout.splitlines()]
        assert [output["text"] for output in outputs] == TEXTS
        assert compute_accuracy([output["label"] for output in outputs]) == metrics["test"]["accuracy"]

    command = [sys.executable, "-c", "from pipeline.cli import main; main()", "predict", str(export_directory)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        for line, expected_label in (("the owl and the crow", "birds"), ("", None)):
            process.stdin.write(f"{line}\n")
            assert json.loads(process.stdout.readline())["label"] == expected_label
    assert process.returncode == 0

    copied_graph_path = shutil.copy(export_directory / "model.onnx", project.directory)
    result = run_stillhouse("predict", copied_graph_path, input="")
    assert result.returncode == 1
    assert "Copy the whole export" in result.stderr


@pytest.mark.parametrize(
    ("file_name", "separator", "header", "text_column", "label_column"),
    [
        ("train.csv", ",", ("id", "Ticket: body", "queue #"), "Ticket: body", "queue #"),
        ("train.tsv", "\t", None, 1, 2),
    ],
    ids=["csv", "tsv"],
)
def test_init_writes_a_params_file_that_runs(project, file_name, separator, header, text_column, label_column):
    rows = [(str(index), *example) for index, example in enumerate(tiny.generate_examples(200))]
    if header:
        rows.insert(0, header)
    lines = [separator.join(row) + "\n" for row in rows]
    (project.directory / file_name).write_text("".join(lines))
    (project.directory / "test.csv").unlink()
    assert run_stillhouse("init", file_name, cwd=project.directory).returncode == 0

    params = yaml.safe_load(project.params_path.read_text())
    assert params["task"] == {"kind": "classification", "train": file_name, "text": text_column, "label": label_column}
    assert "exists already" in run_stillhouse("init", file_name, cwd=project.directory).stderr
    project.params |= {section: params[section] for section in ("task", "goal", "serving")}
    assert project.run("shard-task") == ["shard-task"]
