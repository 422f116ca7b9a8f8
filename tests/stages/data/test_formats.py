"""Every file format gives the same rows, and each task kind parses its usual input forms."""

import bz2
import gzip
import json
import zipfile
from types import SimpleNamespace

import datasets
import huggingface_hub
import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from tfrecord.writer import TFRecordWriter
from transformers import AutoTokenizer

from stages.config import BaseTaskConfig, TaskConfig
from stages.core.errors import StillhouseError
from stages.data.readers.corpus import read_corpus
from stages.data.readers.data_file import DataFile
from stages.data.shards import ShardSet
from stages.tasks import create_task_kind
from tests.helpers import tiny

ROWS = [{"post": {"text": "a café"}, "label": "007"}, {"post": {"text": "NA"}, "label": "NA"}]


def read_examples(path, content=None, **settings):
    if content is not None:
        path.write_bytes(content.encode())
    task_settings = TaskConfig(**settings).model_dump(include=set(BaseTaskConfig.model_fields))
    kind = create_task_kind(task_settings)
    file = DataFile(path, settings.get("format"), kind.default_text_format)
    return list(kind.read_examples(file, labelled=True))


def write_xlsx(path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["notes"])
    sheet = workbook.create_sheet()
    for row in [["Tickets"], [], ["Label", "post.text"], [7, "a café"], [], ["NA", "NA"]]:
        sheet.append(row)
    sheet["A4"].number_format = "000"
    workbook.save(path)


WRITERS = {
    "a.json": lambda path: path.write_text("\ufeff" + json.dumps(ROWS, indent=1)),
    "wrapped.json": lambda path: path.write_text(json.dumps({"version": 1, "rows": ROWS})),
    "lines.json": lambda path: path.write_text("\n".join(map(json.dumps, ROWS))),
    "a.json.gz": lambda path: path.write_bytes(gzip.compress(json.dumps(ROWS).encode())),
    "a.parquet": lambda path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path),
    "a.xlsx": write_xlsx,
    "saved": lambda path: datasets.Dataset.from_list(ROWS).class_encode_column("label").save_to_disk(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_rows_as_written(tmp_path, name):
    WRITERS[name](tmp_path / name)
    examples = read_examples(tmp_path / name, text="post.text")
    assert [(*example.texts, example.target) for example in examples] == [("a café", "007"), ("NA", "NA")]
    with pytest.raises(StillhouseError, match="no column `lable`.*Did you mean `[Ll]abel`"):
        read_examples(tmp_path / name, text="post.text", label="lable")


@pytest.mark.parametrize(
    ("columns", "expected_values"),
    [([1, 0], ("b", "a")), ([1], ("b",)), (["text.clean", "0"], ("d", "a"))],
)
def test_a_parquet_column_name_may_be_a_number_or_contain_a_dot(tmp_path, columns, expected_values):
    table = pyarrow.table({"0": ["a"], "1": ["b"], "text": ["c"], "text.clean": ["d"]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    (row,) = DataFile(tmp_path / "a.parquet").read_rows(columns)
    assert row.values == expected_values


def test_the_format_setting_applies_to_an_unknown_extension(tmp_path):
    assert read_examples(tmp_path / "a.dat", '{"text": "a", "label": 1.50}\n', format="jsonl")[0].target == "1.50"


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        (
            "a.json",
            '[\n {"text": "a", "label": 1},\n {"text": " ",\n  "label": 2}\n]',
            {},
            "line 3: column `text` is empty",
        ),
        ("a.json", '[\n {"text": "a", "label": 1},\n {"text" "b"}]', {}, "line 3: not valid JSON"),
        ("a.json", '[{"text": "a", "label": [1, 2]}]', {}, "record 1: .*multi_label"),
        ("a.csv", "text,label,note\na,x,\nwell, no,y,\n", {}, "line 3: 4 fields"),
        ("a.csv", "id,text,label,source\n1,a,x,web\nb,y,web\n", {}, "line 3: 3 fields"),
        ("a.csv", "text,label\na,x\n", {"text": 0, "label": 1}, "line 1: this looks like a header"),
        ("a.tsv", "tokens\ttags\nAda wrote\tB-PER O\n", {"kind": "tagging"}, "several tags.*format: tsv"),
        ("a.parquet", "text,label", {}, "not a valid Parquet"),
        ("a.xlsx", "text,label", {}, "not a whole xlsx"),
        ("a.csv", "text,label\na,1\nb,high\n", {"kind": "regression"}, "line 3: 'high' is not a number"),
        ("a.csv", "text,label\na,nan\n", {"kind": "regression"}, "line 2: 'nan' is not a number"),
        ("a.csv", "text;label\na;7\nb;1,234\n", {"kind": "regression"}, "line 3: the comma .* decimals or thousands"),
        ("a.csv", "text;label\na;2,5\nb;3.5\n", {"kind": "regression"}, "line 3: .*another decimal mark"),
        ("a.txt", "a O\nb O\nc\n", {"kind": "tagging"}, "line 3: 1 columns where 2"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', {"kind": "tagging"}, "line 1: 2 words have 1 tags"),
        ("a.csv", "question,context,answers\nwho,Ada wrote,Bob\n", {"kind": "extractive_qa"}, "line 2: .*not in its"),
        ("a.csv", "text,subject,object,label\na b a,a,b,x\n", {"kind": "relation"}, "line 2: .*occurs 2 times"),
    ],
)
def test_an_invalid_row_raises_an_error_with_its_location(tmp_path, name, content, settings, message):
    with pytest.raises(StillhouseError, match=message):
        read_examples(tmp_path / name, content, **settings)


@pytest.mark.parametrize("column", [["3.8", "1250", "-0.5"], ["3,800", "1.250", "-0,5"], ["3.80", "1,250", "-.5"]])
def test_decimal_commas_and_grouping_give_the_same_numbers(tmp_path, column):
    content = "text;label\n" + "".join(f"a;{number}\n" for number in column)
    examples = read_examples(tmp_path / "a.csv", content, kind="regression")
    assert [example.target for example in examples] == [3.8, 1250, -0.5]


@pytest.mark.parametrize(
    ("content", "label"),
    [
        ('text,label\na,"x, y"\nb,\n', "label"),
        ("text,label\na,x|y\nb,\n", "label"),
        ("text,label\na,['x' 'y']\nb,[]\n", "label"),
        ('text,label\na,"[x, y]"\nb,\n', "label"),
        ("text,label\na,\"['x', 'y']\"\nb,[]\n", "label"),
        ("text,x,y\na,1,TRUE\nb,0,\n", ["x", "y"]),
    ],
)
def test_multiple_labels_are_parsed_in_every_common_syntax(tmp_path, content, label):
    examples = read_examples(tmp_path / "a.csv", content, multi_label=True, label=label)
    assert [example.target for example in examples] == [["x", "y"], []]


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("word\ttag\n#\tO\nNew\tB_LOC\nYork\tM_LOC\n\nAda\tS_PER\n", {}),
        ("#\tO\nNew\tB-LOC\nYork\tI-LOC\n\t\n\nAda\tB-PER", {}),
        ("-DOCSTART- -X- O\r\n\r\n# SYM O\r\nNew NNP I-LOC\r\nYork NNP I-LOC\r\n\r\nAda NNP I-PER\r\n", {}),
        (
            "# sent_id = 1\n1\t#\tO\t_\n2\tNew\tB-LOC\t_\n3\tYork\tE-LOC\t_\n\n1\tAda\tS-PER\t_\n",
            {"text": 1, "label": 2},
        ),
    ],
)
def test_conll_in_any_scheme_gives_the_same_entities(tmp_path, content, settings):
    examples = read_examples(tmp_path / "a.txt", content, kind="tagging", **settings)
    assert [example.texts[0].split() for example in examples] == [["#", "New", "York"], ["Ada"]]
    spans = []
    for example in examples:
        for entity in example.target:
            spans.append((example.texts[0][entity["start"] : entity["end"]], entity["label"]))
    assert spans == [("New\tYork", "LOC"), ("Ada", "PER")]


def test_a_file_that_tags_characters_keeps_its_spaces(tmp_path):
    (example,) = read_examples(
        tmp_path / "a.tsv", "## a\tcomment\n조\tB-PS\n \tI-PS\n뎁\tI-PS\n이\tO\n", kind="tagging"
    )
    assert example.texts == ("조 뎁이",)
    assert (example.target[0]["start"], example.target[0]["end"]) == (0, 3)


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        (
            {
                "subject": {"word": "Ada", "start_idx": 0, "end_idx": 2},
                "object": {"text": "Bob", "start": 8, "end": 11},
            },
            {},
        ),
        ({"subject": [0, 2], "object": [8, 10]}, {"inclusive_end": True}),
        ({"subject": "Ada", "object": "Bob"}, {}),
        ({"text": "['Ada', 'met', 'Bob']", "subject": "Ada", "object": [2, 3]}, {}),
        (
            {"text": ["Ada", "met", "Bob"], "a": 0, "b": 1, "c": 2, "d": 3},
            {"subject": ["a", "b"], "object": ["c", "d"]},
        ),
    ],
)
def test_entities_in_every_common_form_get_the_same_markers(tmp_path, row, settings):
    content = json.dumps({"text": "Ada met Bob", "label": "x"} | row)
    examples = read_examples(tmp_path / "a.jsonl", content, kind="relation", **settings)
    assert examples[0].texts == ("@ Ada @ met # Bob #",)


def test_squad_and_its_hugging_face_form_agree(tmp_path):
    questions = [
        {"question": "Who?", "answers": [{"text": "b", "answer_start": 5}]},
        {"question": "No?", "answers": []},
    ]
    squad = {"version": "2", "data": [{"title": "t", "paragraphs": [{"context": " b a b", "qas": questions}]}]}
    flat_records = [
        {"question": "Who?", "context": " b a b", "answers": {"text": ["b"], "answer_start": [5]}},
        {"question": "No?", "context": " b a b", "answers": {"text": [], "answer_start": []}},
    ]
    for content in (squad, flat_records):
        examples = read_examples(tmp_path / "a.json", json.dumps(content), kind="extractive_qa")
        assert [example.target for example in examples] == [{"texts": ["b"], "start": 5}, {"texts": [], "start": -1}]


@pytest.mark.parametrize("answer_start", ["17", "17.0", ["17"], ["17.0", "17.0"]])
def test_the_first_answer_start_locates_the_answer_and_all_texts_are_kept(answer_start):
    kind = create_task_kind({"kind": "extractive_qa"})
    answers = {"text": ["Ada", "Ada left"], "answer_start": answer_start}
    target = kind.target([answers], ["Who?", "Ada met Bob, and Ada left"])
    assert target == {"texts": ["Ada", "Ada left"], "start": 17}


def test_an_entity_object_with_numeric_keys_is_rejected(tmp_path):
    content = "text,subject,object,label\nAda met Bob,{0: 3},Bob,met\n"
    with pytest.raises(StillhouseError, match="line 2: `subject` must be a start and an end"):
        read_examples(tmp_path / "a.csv", content, kind="relation")


def test_an_archive_without_a_workbook_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as archive:
        archive.writestr("[Content_Types].xml", "<Types/>")
    with pytest.raises(StillhouseError, match="a.xlsx is not a whole xlsx file"):
        read_examples(tmp_path / "a.xlsx")


def test_wikiextractor_output_is_read_in_both_formats(tmp_path):
    document = '<doc id="1" url="u" title="Owl">\nOwl\n\nOwls &amp; crows.\nThey fly.\n</doc>\n'
    (tmp_path / "wiki_00.bz2").write_bytes(bz2.compress(document.encode()))
    (tmp_path / "wiki_01").write_text(json.dumps({"id": "1", "title": "Owl", "text": "Owls fly."}) + "\n")
    assert list(read_corpus(tmp_path / "wiki_00.bz2")) == ["Owls & crows.", "They fly."]
    assert list(read_corpus(tmp_path / "wiki_01")) == ["Owls fly."]


def test_tfrecords_give_the_same_shards_as_their_text(project, base_model):
    lines = (project.directory / "corpus.txt").read_text().splitlines()
    tokenizer = AutoTokenizer.from_pretrained(base_model)
    tfrecord_path = project.directory / "part-0.tfrecord"
    writer = TFRecordWriter(str(tfrecord_path))
    for pair in zip(lines[::2], lines[1::2], strict=True):
        encoding = tokenizer(*pair, padding="max_length", max_length=40)
        writer.write({"indices": (encoding.input_ids, "int"), "segments": (encoding.token_type_ids, "int")})
    writer.close()
    tokens = []
    for corpus in ("corpus.txt", "*.tfrecord"):
        project.params |= {"task": None, "corpus": corpus}
        project.run("shard-corpus")
        tokens.append(ShardSet(project.output_directory / "shard-corpus").get_split("corpus").rows.tokens)
    np.testing.assert_array_equal(*tokens)

    tfrecord_path.write_bytes(tfrecord_path.read_bytes()[:-9])
    with pytest.raises(StillhouseError, match="part-0.tfrecord, record 150"):
        project.run("shard-corpus")


def shard_and_read_texts(project):
    """Run Shard, and return the texts of the train, dev and test splits."""
    project.run("shard-task")
    shards = ShardSet(project.output_directory / "shard-task")
    texts_by_split = []
    for split in ("train", "dev", "test"):
        texts_by_split.append([text for (text,) in shards.get_split(split).iterate_texts()])
    return texts_by_split


def test_slices_select_the_same_rows_as_hugging_face(project):
    texts, labels = zip(*tiny.generate_examples(95), strict=True)
    tiny.write_csv(project.directory / "train.csv", zip(texts, labels, strict=True))
    dataset = datasets.Dataset.from_dict({"text": texts, "label": labels}).class_encode_column("label")
    datasets.DatasetDict({"train": dataset, "other": dataset}).save_to_disk(project.directory / "saved")
    slices = {"train": "train[:70%]", "dev": "train[70%:-10]", "test": "train[-10:]"}
    expected = [list(texts[:66]), list(texts[66:85]), list(texts[85:])]
    for source_settings in ({"dataset": "saved"}, {"train": "train.csv[:70%]"}):
        project.params["task"] = slices | source_settings
        assert shard_and_read_texts(project) == expected
        assert project.read_json("shards/manifest.json")["labels"] == sorted(tiny.TOPICS)

    dataset.save_to_disk(project.directory / "one")
    project.params["task"] = {"dataset": "one", "dev": "validation"}
    with pytest.raises(StillhouseError, match="has one split, and no `validation`"):
        shard_and_read_texts(project)

    project.params["task"] = slices | {"train": "train.csv"}
    with pytest.raises(StillhouseError, match="`task.train` and `task.dev` share rows"):
        shard_and_read_texts(project)


def test_a_tag_seen_only_in_test_is_reported_with_its_line_number(project):
    (project.directory / "train.conll").write_text("the O\nowl B-bird\n\n")
    (project.directory / "test.conll").write_text("the O\nowl B-bird\nsaw B-tool\n")
    project.params["task"] = {"kind": "tagging", "train": "train.conll", "dev": "train.conll", "test": "test.conll"}
    with pytest.raises(StillhouseError, match="test.conll, line 3: the label 'tool' is not in the training file"):
        project.run()


def test_a_hub_dataset_is_read_at_the_revision_that_was_first_resolved(project, monkeypatch):
    texts, labels = zip(*tiny.generate_examples(200), strict=True)
    requests = []
    revisions = iter(["first", "second"])

    def load_dataset(name, subset, revision):
        requests.append((name, subset, revision))
        return {"train": datasets.Dataset.from_dict({"text": texts, "label": labels})}

    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda name: SimpleNamespace(sha=next(revisions)))
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    project.params["task"] = {"dataset": "makers/set", "subset": "small"}
    assert project.run("shard-task") == ["shard-task"]
    assert project.run("shard-task") == []
    assert set(requests) == {("makers/set", "small", "first")}
