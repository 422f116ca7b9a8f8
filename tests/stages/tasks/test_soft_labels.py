"""Reading stored probabilities, and the targets and losses that they give."""

import csv
import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stages.config import BaseTaskConfig, TaskConfig
from stages.core.errors import StillhouseError
from stages.core.specs import ResolvedTaskConfig, SoftLabelSpec
from stages.tasks import Example, create_task_kind
from stages.tasks.soft_label_reader import SoftLabelReader, is_scored_on_labels
from tests.helpers.data_files import create_split_ref, format_json_lines


def open_reader(directory, content, name="train.csv", dev_content=None, label_weight=0.5, **settings):
    config = TaskConfig(**({"probabilities": "scores"} | settings))
    paths = {"train": directory / name, "dev": directory / f"dev-{name}"}
    paths["train"].write_text(content)
    paths["dev"].write_text(dev_content or content)
    task = ResolvedTaskConfig(
        **config.model_dump(include=set(BaseTaskConfig.model_fields)),
        **{split: create_split_ref(path) for split, path in paths.items()},
        test=None,
        split_seed=None,
        head_labels=None,
        head_is_fixed=False,
    )
    classes = tuple(entry.name for entry in config.classes) if config.classes else None
    soft_labels = SoftLabelSpec(classes=classes, probabilities=config.probabilities, label_weight=label_weight)
    return SoftLabelReader(soft_labels, task, None, 32)


def format_csv(*rows):
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    return buffer.getvalue()


def read_training_targets(reader):
    return reader.kind.mark(None, list(reader.iterate_examples("train")))["values"]


@pytest.mark.parametrize(
    "cell",
    [
        '{"b": 0.75, "a": 0.25}',
        "{'A': 0.25, 'B': 0.75}",
        "[0.25, 0.75]",
        "[0.25 0.75]",
        '[{"label": "b", "score": 0.75}, {"label": "a", "score": 0.25}]',
        '{"sequence": "x", "labels": ["b", "a"], "scores": [0.75, 0.25]}',
        '{"a": 0.2, "b": 0.6}',
    ],
)
def test_forms_of_a_probability_cell(tmp_path, cell):
    reader = open_reader(tmp_path, format_csv(("text", "scores"), ("x", cell)), label=None, classes=["a", "b"])
    assert read_training_targets(reader).tolist() == [[0.25, 0.75]]


def test_one_column_for_each_class_as_a_spreadsheet_saves_it(tmp_path):
    content = "Scores;;\nText;p.Yes;p.No\n;;\nx;0,25;0,75\ny;100%;0\n"
    reader = open_reader(tmp_path, content, probabilities=["p.yes", "p.no"])
    assert reader.kind.labels == ["no", "yes"]
    assert read_training_targets(reader).tolist() == [[0.75, 0.25], [0, 1]]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ('{"a": 0.9, "b": 0.9}', "line 3: the probabilities sum to 1.8.*multi_label"),
        ('{"a": 2.5, "b": -1}', "line 3: the probability of 'a' is '2.5'"),
        ('{"a": "high"}', "line 3: the probability of 'a' is 'high'"),
        ('{"a": NaN, "b": 1}', "line 3: the probability of 'a' is"),
        ('{"a": null, "b": 0.1}', "line 3: the probability of 'a' is ''"),
        ('{"a": 0, "b": 0}', "line 3: every probability is 0"),
        ('{"c": 1}', "line 3: 'c' is not one of the classes"),
        ('{"a": 0.5, "A": 0.5}', "line 3: a class has two probabilities"),
        ("[0.2, 0.3, 0.5]", "line 3: there are 3 probabilities without class names"),
        ("0.9", "line 3: column `scores` holds '0.9'"),
    ],
)
def test_invalid_probabilities_are_rejected_with_their_line(tmp_path, cell, message):
    content = format_csv(("text", "scores"), ("x", '{"a": 1}'), ("y", cell))
    with pytest.raises(StillhouseError, match=message):
        read_training_targets(open_reader(tmp_path, content, classes=["a", "b"]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,score\nx,{}\n", "no column `scores`"),
        ('text,scores,gold\nx,"{""a"": 1}",a\n', "no column `label`.*task.label: null"),
    ],
)
def test_missing_column_is_named(tmp_path, content, message):
    with pytest.raises(StillhouseError, match=message):
        read_training_targets(open_reader(tmp_path, content, label="label" if "gold" in content else None))


MIXED_RECORDS = [
    {"text": "soft", "scores": {"a": 0.75, "b": 0.25}},
    {"text": "hard", "label": "b"},
    {"text": "both", "label": "b", "scores": {"a": 1}},
    {"text": "neither", "label": None},
]


@pytest.mark.parametrize(
    ("label_weight", "expected"), [(0.75, [[0.75, 0.25], [0, 1], [0.25, 0.75]]), (0, [[0.75, 0.25], [1, 0]])]
)
def test_labels_are_mixed_with_probabilities(tmp_path, label_weight, expected):
    reader = open_reader(tmp_path, format_json_lines(MIXED_RECORDS), "train.jsonl", label_weight=label_weight)
    assert read_training_targets(reader).tolist() == expected
    assert f"neither a label nor probabilities: {4 - len(expected)} " in reader.list_notices(None)[0]


def test_multi_label_probabilities_are_independent(tmp_path):
    records = [
        {"text": "soft", "scores": {"a": 0.75, "b": 1}, "label": ""},
        {"text": "no class", "scores": {"a": 0.5}, "label": []},
        {"text": "hard", "label": ["a", "b"]},
    ]
    reader = open_reader(tmp_path, format_json_lines(records), "train.jsonl", multi_label=True)
    assert read_training_targets(reader).tolist() == [[0.75, 1], [0.25, 0], [1, 1]]
    assert [example.target for example in reader.iterate_examples("dev")] == [[], [], ["a", "b"]]


@pytest.mark.parametrize(("labelled_count", "expected_targets"), [(10, ["b"] * 10), (9, [None] * 12)])
def test_dev_is_its_labelled_rows_if_there_are_enough(tmp_path, labelled_count, expected_targets):
    rows = [(f"text {index}", '{"a": 1, "b": 0}', "1" if index < labelled_count else "") for index in range(12)]
    reader = open_reader(tmp_path, format_csv(("text", "scores", "label"), *rows), classes=["a", "b"])
    assert [example.target for example in reader.iterate_examples("dev")] == expected_targets
    assert "read as indices, with 0 for 'a'" in reader.list_notices(None)[0]


def test_labelled_dev_row_without_probabilities_is_not_an_annotator_error(tmp_path):
    dev_content = format_json_lines(MIXED_RECORDS[1:3])
    reader = open_reader(tmp_path, format_json_lines(MIXED_RECORDS), "train.jsonl", dev_content)
    assert [example.annotation for example in reader.iterate_examples("dev")] == [None, None]


@pytest.mark.parametrize("multi_label", [False, True])
def test_label_loss_has_the_gradient_of_the_logit_loss(tmp_path, multi_label):
    kind = open_reader(tmp_path, format_json_lines(MIXED_RECORDS[:1]), "train.jsonl", multi_label=multi_label).kind
    teacher_logits = torch.tensor([[1.0, -0.5], [0.2, 2.0]])
    probabilities = teacher_logits.sigmoid() if multi_label else teacher_logits.softmax(-1)
    logits = torch.tensor([[0.3, 0.1], [-1.0, 0.4]], requires_grad=True)
    (gradient,) = torch.autograd.grad(kind.compute_label_loss(logits, probabilities).sum(), logits)
    (expected,) = torch.autograd.grad(kind.compute_logit_loss(logits, teacher_logits, 1).sum(), logits)
    assert np.allclose(gradient, expected, atol=1e-6)

    corpus_batch = SimpleNamespace(values=torch.empty(3, 0), labels=torch.full((3,), -1))
    targets, is_labelled = kind.targets(corpus_batch)
    assert targets.shape == (3, 2) and not is_labelled.any()


@pytest.mark.parametrize(
    ("labelled_count", "unlabelled_count", "expected"),
    [(10, 90, False), (25, 25, False), (9, 1, False), (0, 0, False), (10, 9, True), (3, 0, True)],
)
def test_split_is_scored_on_labels_only_if_most_rows_have_one(labelled_count, unlabelled_count, expected):
    examples = [Example(("text",), "billing")] * labelled_count + [Example(("text",))] * unlabelled_count
    assert is_scored_on_labels(examples) == expected


@pytest.mark.parametrize(("label_weight", "expected"), [(None, False), (0, True), (0.5, True)])
def test_only_a_numeric_label_weight_selects_soft_labels(label_weight, expected):
    serialized_config = TaskConfig().model_dump() | {"label_weight": label_weight}
    assert create_task_kind(serialized_config).has_soft_labels is expected
