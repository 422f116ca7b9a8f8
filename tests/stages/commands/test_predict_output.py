"""`predict`'s kept columns, class probabilities, output formats and batching."""

import csv
import json
import threading
from collections.abc import Iterator
from itertools import chain, repeat

import numpy as np
import pyarrow.parquet
import pytest

from stages.commands import predict_output
from stages.commands.predict import _iterate_row_chunks, write_predictions
from stages.commands.predict_input import InputRow, read_input_rows
from stages.commands.predict_output import PredictionOutput, format_csv_cell
from stages.core.errors import StillhouseError
from stages.data.shard_writer import MAX_BLOCK_CHARACTERS
from stages.data.tokenizer import save_tokenizer
from stages.export.backend import create_export_backend
from stages.inference.predictor import Predictor
from stages.inference.probabilities import ProbabilityRequest
from stages.inference.streaming import PredictionStream, group_by_length
from stages.model_config import HeadConfig
from stages.models import serialization
from stages.tasks import create_task_kind
from tests.helpers import tiny
from tests.helpers.data_files import format_json_lines

ROWS = [("007", "", "x"), ("-5", "=owl()", "y"), ("@a", "owl " * 20, "z")]


@pytest.fixture(scope="module")
def int8_classifier(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    model_directory = tiny.save_model(directory / "model", labels=["=a", "b", "c"])
    save_tokenizer(model_directory, 16, model_directory)
    model = serialization.load_model(model_directory)
    create_export_backend().export_model(model, directory / "model.onnx", "int8", True)
    return Predictor(directory)


@pytest.fixture
def input_path(tmp_path):
    return tiny.write_csv(tmp_path / "new.csv", ROWS, ("id", "text", "label"))


def predict_to_file(predictor, input_path, name, kept_columns=("id", "label")):
    output = PredictionOutput.from_options(input_path.with_name(name), None)
    request = ProbabilityRequest(top_k=2, all_classes=True)
    write_predictions(predictor, input_path, None, {}, kept_columns=kept_columns, probabilities=request, output=output)
    return output.path


def test_every_format_has_the_same_records(int8_classifier, input_path, monkeypatch):
    monkeypatch.setattr(predict_output, "PARQUET_ROW_GROUP_ROWS", 1)  # The first group has only null predictions.
    lines = predict_to_file(int8_classifier, input_path, "out.jsonl").read_text().splitlines()
    records = [json.loads(line) for line in lines]
    assert [(record["id"], record["input_label"]) for record in records] == [(row[0], row[2]) for row in ROWS]
    record = records[1]
    assert record["top_k"][0] == {"label": record["label"], "score": record["score"]}
    assert record["top_k"][1]["score"] == pytest.approx(sorted(record["probabilities"].values())[1], abs=1e-4)

    table = pyarrow.parquet.read_table(predict_to_file(int8_classifier, input_path, "out.parquet"))
    assert table.to_pylist() == [{"truncated": False} | record for record in records]

    with predict_to_file(int8_classifier, input_path, "out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["id"] for row in rows] == ["007", "-5", "'@a"]
    assert [row["truncated"] for row in rows] == ["False", "False", "True"]
    assert rows[1]["text"] == "'=owl()"
    assert float(rows[1]["top_2.score"]) == record["top_k"][1]["score"]
    assert float(rows[1]["probabilities.=a"]) == record["probabilities"]["=a"]


@pytest.mark.parametrize("input_name", ["new.jsonl", "new.parquet"])
def test_kept_values_keep_their_types(int8_classifier, tmp_path, input_name):
    columns = {"id": [2**60 + 1, None], "code": ["007", ""], "weight": [0.5, 2.0], "flags": [[True], []]}
    table = pyarrow.table(columns | {"text": ["owl", "fig"]})
    pyarrow.parquet.write_table(table, tmp_path / "new.parquet")
    (tmp_path / "new.jsonl").write_text(format_json_lines(table.to_pylist()))
    output_path = predict_to_file(int8_classifier, tmp_path / input_name, "out.parquet", list(columns))
    assert pyarrow.parquet.read_table(output_path).select(list(columns)).to_pydict() == columns


def test_kept_values_that_fit_no_parquet_type_are_text(int8_classifier, tmp_path):
    rows = [{"text": "owl", "id": 1, "hash": 2**64 - 1}, {"text": "fig", "id": "a", "hash": 1}]
    (tmp_path / "new.jsonl").write_text(format_json_lines(rows))
    output_path = predict_to_file(int8_classifier, tmp_path / "new.jsonl", "out.parquet", ["id", "hash"])
    table = pyarrow.parquet.read_table(output_path)
    assert table.select(["id", "hash"]).to_pydict() == {"id": ["1", "a"], "hash": [str(2**64 - 1), "1"]}


def test_a_column_with_an_always_empty_object_is_text_in_parquet(tmp_path):
    records = [
        {"empty": {}, "nested": [{"meta": {}}], "partly_empty": {}},
        {"empty": None, "nested": [], "partly_empty": {"page": 1}},
    ]
    predict_output.write_records([records], PredictionOutput(tmp_path / "out.parquet", "parquet"))
    columns = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert columns["empty"] == ["{}", None]
    assert columns["nested"] == ['[{"meta": {}}]', "[]"]
    assert columns["partly_empty"] == [{"page": None}, {"page": 1}]


def test_a_kept_sentence_id_is_one_value(tmp_path):
    kind = create_task_kind({"kind": "tagging", "text": ["word"], "label": "tag"})
    (tmp_path / "a.csv").write_text("doc,sent,word\nd,1,Ada\n,,left\n,2,Bob\n,,left\n")
    rows = read_input_rows(kind, tmp_path / "a.csv", None, False, None, ["doc", "sent"])
    assert [row.kept_values for row in rows] == [("d", "1"), ("d", "2")]
    (tmp_path / "a.conll").write_text("Ada B-PER\nleft O\n")
    with pytest.raises(StillhouseError, match="columns have no names"):
        read_input_rows(kind, tmp_path / "a.conll", None, False, None, ["id"])


def test_a_kept_columns_name_cannot_be_a_formula(int8_classifier, tmp_path):
    input_path = tiny.write_csv(tmp_path / "new.csv", [("1", "owl")], ("=id", "text"))
    assert predict_to_file(int8_classifier, input_path, "out.csv", ["=id"]).read_text().startswith('"\'=id",')


@pytest.mark.parametrize("text", ["=1+1", "+1+1", "-1+1", "@SUM(A1)", "\ta", "\ra", "  =1", "\uff1d1"])
def test_a_csv_cell_cannot_be_a_formula(text):
    assert format_csv_cell(text) == f"'{text}"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("a;=1+1;b", "a;'=1+1;b"),
        ("a\n@SUM(A1)", "a\n'@SUM(A1)"),
        ("\t=1", "'\t'=1"),
        (["a;=1"], '["a;\'=1"]'),
        ("a; b = -1", "a; b = -1"),
    ],
)
def test_no_formula_follows_another_separator_in_a_csv_cell(value, expected):
    assert format_csv_cell(value) == expected


@pytest.mark.parametrize(
    ("output_name", "kept_column", "message"),
    [
        ("new.csv", "id", "would overwrite the input"),
        ("old.csv", "idd", "Did you mean `id`"),
        ("old.csv", 0, "must all be names"),
        ("old.txt", "id", "pass --output-format"),
    ],
)
def test_invalid_options_leave_existing_files_unchanged(int8_classifier, input_path, output_name, kept_column, message):
    output_path = input_path.with_name(output_name)
    output_path.write_bytes(input_path.read_bytes())
    with pytest.raises(StillhouseError, match=message):
        predict_to_file(int8_classifier, input_path, output_name, [kept_column])
    assert len(output_path.read_text().splitlines()) == len(ROWS) + 1


def test_multi_label_probabilities_are_independent_and_regression_has_none():
    request = ProbabilityRequest(all_classes=True)
    head = HeadConfig("sequence", ("a", "b"), "multi_label_classification")
    assert request.compute_fields(np.array([0.0, -1000.0]), head) == {"probabilities": {"a": 0.5, "b": 0.0}}
    with pytest.raises(StillhouseError, match="classifies whole texts"):
        request.validate(HeadConfig("sequence", ("score",), "regression"))


def test_batches_have_one_length_and_a_bounded_size():
    batches = group_by_length(tiny.generate_random_sequences([4, 9, 4, 4, 20]), max_tokens=8)
    assert [batch.tolist() for batch in batches] == [[0, 2], [3], [1], [4]]


def test_an_int8_prediction_does_not_depend_on_its_batch(int8_classifier):
    examples = [(text,) for text, _ in tiny.generate_examples(60)]
    stream = PredictionStream(int8_classifier, ProbabilityRequest())
    assert stream.batch_session is not None
    first_chunk, second_chunk = stream.predict_chunks([examples[:50], examples[50:]])
    expected = [prediction["score"] for prediction in int8_classifier.predict(examples, 1)]
    assert [prediction["score"] for prediction in first_chunk + second_chunk] == pytest.approx(expected, abs=1.1e-4)
    assert [prediction["score"] for prediction in int8_classifier.predict(examples, 8)] != pytest.approx(
        expected, abs=1.1e-4
    )


def test_batched_int8_logits_equal_those_of_single_rows(int8_classifier: Predictor) -> None:
    rows = tiny.generate_random_sequences([9] * 8)
    actual = int8_classifier.batch_session.run_batch(rows, int8_classifier.kind, int8_classifier.head)
    expected = int8_classifier.compute_outputs(rows, 1, int8_classifier.kind)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("is_pipe", [False, True])
def test_rows_before_an_invalid_one_are_predicted(int8_classifier: Predictor, is_pipe: bool) -> None:
    def read_rows() -> Iterator[InputRow]:
        yield from repeat(InputRow(("owl",)), 3)
        raise StillhouseError("line 4")

    chunks = ([row.texts for row in chunk] for chunk in _iterate_row_chunks(read_rows(), is_pipe))
    predictions = chain.from_iterable(PredictionStream(int8_classifier, ProbabilityRequest()).predict_chunks(chunks))
    assert all(next(predictions)["label"] for _ in range(3))
    with pytest.raises(StillhouseError, match="line 4"):
        next(predictions)


@pytest.mark.parametrize("is_pipe", [False, True])
def test_chunks_of_long_rows_are_limited_by_characters(is_pipe: bool) -> None:
    row = InputRow(("a" * (MAX_BLOCK_CHARACTERS // 2),))
    row_counts = list(map(len, _iterate_row_chunks(repeat(row, 9), is_pipe)))
    assert sum(row_counts) == 9
    assert max(row_counts) <= 2


def test_a_row_is_predicted_before_the_next_one_arrives(int8_classifier):
    has_prediction = threading.Event()

    def read_slow_pipe():
        yield InputRow(("owl",))
        assert has_prediction.wait(10)
        yield InputRow(("fig",))

    chunks = ([row.texts for row in chunk] for chunk in _iterate_row_chunks(read_slow_pipe(), is_pipe=True))
    row_counts = []
    for predictions in filter(None, PredictionStream(int8_classifier, ProbabilityRequest()).predict_chunks(chunks)):
        row_counts.append(len(predictions))
        has_prediction.set()
    assert row_counts == [1, 1]
