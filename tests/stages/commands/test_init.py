"""The task that `stillhouse init` infers."""

import argparse
import json
import re
import shlex
import uuid

import pytest
import yaml

from stages.commands import init
from stages.commands.init import render_params_file
from stages.core.errors import StillhouseError
from tests.helpers import tiny
from tests.helpers.data_files import create_label_studio_result, create_label_studio_task, format_json_lines

ROWS = tiny.generate_examples(60)
CLASSIFICATION = {"kind": "classification", "text": "text", "label": "label"}


def format_table(header, template):
    """Return a table with one `template` for each of ROWS."""
    lines = [header] if header else []
    for index, (text, label) in enumerate(ROWS):
        other_text, other_label = ROWS[index - 1]
        fields = {"index": index, "text": text, "label": label, "other_text": other_text, "bit": index % 2}
        fields |= {"uuid": uuid.UUID(int=index * 7**40), "score": index / 7, "first_word": text.split()[0]}
        fields |= {"labels": "#".join(sorted({label, other_label})), "spam": ("spam", "ham")[index % 2]}
        lines.append(template.format(**fields))
    return "\n".join(lines) + "\n"


def format_records(create_record):
    return format_json_lines(create_record(index, text, label) for index, (text, label) in enumerate(ROWS))


def create_span(text, label):
    return {"start": 0, "end": text.index(" "), "label": label}


def run_init(path, content=None, **options):
    """Return the params that `init` writes, and its summary."""
    if content is not None:
        path.write_bytes(content.encode())
    namespace = argparse.Namespace(**{"text": None, "label": None, "format": None} | options)
    params_text, summary = render_params_file(path, path.parent / "job.yaml", namespace)
    return yaml.safe_load(params_text), summary


FILES = {
    "uuid.csv": (format_table("id,text,label", "{uuid},{text},{label}"), CLASSIFICATION),
    "url.csv": (
        format_table("link,post,queue", "https://example.org/a/{uuid},{text},{label}"),
        CLASSIFICATION | {"text": "post", "label": "queue"},
    ),
    "longer.csv": (
        format_table("text,reply,label,category", "{text},{text} {other_text},{label},{bit}"),
        CLASSIFICATION,
    ),
    "rte.tsv": (
        format_table("index\tsentence1\tsentence2\tlabel", "{index}\t{text} {text} {text} {text}\t{other_text}\t{bit}"),
        CLASSIFICATION | {"text": ["sentence1", "sentence2"]},
    ),
    "mrpc.tsv": (
        format_table("\ufeffQuality\t#1 ID\t#1 String\t#2 String", '{bit}\t{index}\t"{text}\t{other_text}"'),
        CLASSIFICATION | {"text": ["#1 String", "#2 String"], "label": "Quality"},
    ),
    "spam.csv": (format_table("message,spam", "{text},{spam}"), CLASSIFICATION | {"text": "message", "label": "spam"}),
    "scores.csv": (
        format_table("", "{text} and {text},{other_text} or {text},{score}"),
        {"kind": "regression", "text": [0, 1], "label": 2},
    ),
    "extra-key.jsonl": (
        format_records(lambda index, text, label: {"text": text, "label": label} | ({} if index else {"note": "a b"})),
        CLASSIFICATION,
    ),
    "doccano.csv": (
        format_table("id,text,label,Comments", "{index},{text},{labels},"),
        CLASSIFICATION | {"multi_label": True, "label_separator": "#"},
    ),
    "one-item-lists.jsonl": (format_records(lambda _, text, label: {"text": text, "label": [label]}), CLASSIFICATION),
    "multi-hot.jsonl": (
        format_records(lambda index, text, _: {"text": text, "label": [index % 2, 1, 0]}),
        CLASSIFICATION | {"multi_label": True},
    ),
    "fasttext.txt": (format_table("", "__label__{label} {text}"), CLASSIFICATION),
    "prodigy-binary.jsonl": (
        format_records(lambda index, text, _: {"text": text, "label": "x", "answer": ("accept", "reject")[index % 2]}),
        CLASSIFICATION | {"label": "answer"},
    ),
    "prodigy-spans.jsonl": (
        format_records(
            lambda _, text, label: {
                "text": text,
                "tokens": [{"text": word} for word in text.split()],
                "spans": [create_span(text, label)],
                "answer": "accept",
            }
        ),
        {"kind": "tagging", "text": "text", "label": "spans"},
    ),
    "spacy.jsonl": (
        format_records(lambda _, text, label: [text, {"entities": [create_span(text, label)]}]),
        {"kind": "tagging", "text": 0, "label": 1},
    ),
    "label-studio.json": (
        json.dumps(
            [
                create_label_studio_task(text, create_label_studio_result("choices", choices=[label]))
                for text, label in ROWS
            ]
        ),
        CLASSIFICATION,
    ),
    "tokens.tsv": (
        format_table("sentence_id\tword\tpos\tner", "{index}\t{first_word}\tNN\tB-{label}\n{index}\tw{index}\tVB\tO"),
        {"kind": "tagging", "text": "word", "label": "ner", "format": "tsv"},
    ),
    "spaces.txt": (
        format_table("", "{first_word} -X- _ B-{label} name\nw{index} -X- _ O\n"),
        {"kind": "tagging", "text": "tokens", "label": "tags"},
    ),
    "summaries.csv": (
        format_table("text,summary", "{text},{other_text}"),
        {"kind": "text2text", "input": "text", "target": "summary"},
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_init_infers_the_task(tmp_path, name):
    content, expected_settings = FILES[name]
    params, summary = run_init(tmp_path / name, content)
    assert params["task"] == expected_settings | {"train": name}
    assert "(60 rows)" in summary


@pytest.mark.parametrize(("target", "expected_teacher"), [("{text}", "t5-small"), ("<{text}>", "bart-base")])
def test_the_teacher_can_generate_the_targets(tmp_path, target, expected_teacher):
    params, _ = run_init(tmp_path / "a.csv", format_table("input,output", "{other_text}," + target))
    assert params["teacher"]["model"].endswith(expected_teacher)


def test_init_accepts_the_flag_that_its_error_suggests(tmp_path):
    content = format_table("text,label", "{text},{label}") + "no label,-\n"
    with pytest.raises(StillhouseError, match="line 62") as error_info:
        run_init(tmp_path / "a.csv", content)
    (assignment,) = shlex.split(re.search(r"--set ('.*?')", str(error_info.value))[1])
    params, summary = run_init(tmp_path / "a.csv", set=[assignment])
    assert params["task"]["skip_labels"] == ["-"]
    assert "Rows skipped because their label is '-'" in summary


def test_repeated_label_flags_name_indicator_columns(tmp_path):
    with pytest.raises(StillhouseError, match='"toxic" and "spam" could each be the label.*repeat --label'):
        run_init(tmp_path / "a.csv", format_table("text,toxic,spam", "{text},{bit},{bit}"))
    params, _ = run_init(tmp_path / "a.csv", label=["toxic", "spam"])
    assert params["task"]["multi_label"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_table("text,label", "{text},{label}") + "the last row,\n", "line 62: column `label` is empty"),
        ("text,label\na b,x\nc d,y\n", "too few distinct texts"),
        (format_table("image,question,answer", "{index}.jpg,{text},{label}"), "`image` names images"),
    ],
)
def test_init_writes_no_task_that_shard_would_reject_or_misread(tmp_path, content, message):
    with pytest.raises(StillhouseError, match=message):
        run_init(tmp_path / "a.csv", content)


def test_conll_with_repeated_sentences_is_not_taken_for_search_data(tmp_path):
    content = format_table("", "{first_word}\tB-PER\nw{index}\tO\n")
    params, _ = run_init(tmp_path / "a.conll", content * 3)
    assert params["task"] == {"kind": "tagging", "train": "a.conll", "text": "tokens", "label": "tags"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "text", "label": 1}, "must all be names, or all be indices"),
        ({"set": ["task.name=2024-13-01"]}, "not valid YAML"),
        ({"set": ["task.kind=regression", "task.skip_labels=[0, 1]"]}, "train.csv gives no train rows"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, options, message):
    (tmp_path / "dev.csv").write_text(format_table("text,label", "{text},{score}"))
    with pytest.raises(StillhouseError, match=message):
        run_init(tmp_path / "train.csv", format_table("text,label", "{text},{bit}"), **options)


def test_a_test_file_without_labels_is_commented_out(tmp_path):
    tiny.write_csv(tmp_path / "train.csv", ROWS)
    tiny.write_csv(tmp_path / "dev.csv", ROWS)
    (tmp_path / "test.csv").write_text(format_table("id,text", "{index},{text}"))
    params, summary = run_init(tmp_path / "train.csv")
    assert params["task"] == CLASSIFICATION | {"train": "train.csv", "dev": "dev.csv"}
    assert "`task.test` is commented out" in summary


def test_the_batch_scale_grows_with_the_rows_and_is_written_only_for_a_gpu(tmp_path, monkeypatch):
    row_counts = (19_999, 20_000, 79_999, 10**7)
    assert [init.choose_gpu_batch_scale(row_count) for row_count in row_counts] == [1, 2, 4, 8]

    monkeypatch.setattr(init, "MIN_ROWS_PER_BATCH_SCALE", len(ROWS) // 4)
    path = tiny.write_csv(tmp_path / "train.csv", ROWS)
    options = argparse.Namespace(text=None, label=None, format=None)
    for has_gpu, expected_scale in ((False, None), (True, 4)):
        params_text, _summary = render_params_file(path, tmp_path / "job.yaml", options, has_gpu=has_gpu)
        assert yaml.safe_load(params_text).get("batch_scale") == expected_scale


def test_summary_suggests_the_run_command(tmp_path):
    _, summary = run_init(tiny.write_csv(tmp_path / "train.csv", ROWS))
    assert f"stillhouse run Export --params {tmp_path / 'job.yaml'}" in summary
