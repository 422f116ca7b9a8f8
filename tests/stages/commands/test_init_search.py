"""The search tasks that `stillhouse init` writes."""

import argparse
from pathlib import Path

import pytest
import yaml

from pipeline.estimation import new_project
from stages.commands.init import render_params_file
from stages.config import Params
from stages.core.errors import StillhouseError
from tests.helpers import search_data

BEIR_FILES = {
    "documents": "corpus.jsonl",
    "queries": "queries.jsonl",
    "train": "qrels/train.tsv",
    "test": "qrels/test.tsv",
}
PAIR_SETTINGS = {"kind": "reranking", "train": "pairs.csv", "text": ["query", "passage"]}


@pytest.fixture(autouse=True)
def write_collection(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    search_data.write_collection(tmp_path)
    Path("qrels").mkdir()
    for name in ("train.tsv", "test.tsv"):
        Path(name).rename(f"qrels/{name}")


def run_init(path: str, **options: object) -> tuple[dict, str]:
    """Return the params that `init` writes, and its summary."""
    namespace = argparse.Namespace(**{"text": None, "label": None, "format": None} | options)
    content, summary = render_params_file(Path(path), Path("job.yaml"), namespace, new_project.describe_new_project)
    params = yaml.safe_load(content)
    Params.model_validate(params)
    return params, summary


@pytest.fixture(autouse=True)
def describe_workload_in_steps(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(new_project, "describe_workload", lambda workloads, *_: f"{workloads.minimum.steps} steps.")


def write_pairs(header: str, passage_count: int = 3) -> None:
    """Write 60 queries with `passage_count` passages each, and a third column if `header` does not have two."""
    lines = [header] if header else []
    for index in range(60 * passage_count):
        cells = [f"query number {index // passage_count}", f"passage number {index}", str(index % 2)]
        lines.append(",".join(cells[:2] if header.count(",") == 1 else cells))
    Path("pairs.csv").write_text("\n".join(lines))


@pytest.mark.parametrize("path", [".", "corpus.jsonl", "qrels/train.tsv"])
def test_beir_directory_gives_a_retrieval_task(path: str) -> None:
    params, summary = run_init(path)
    assert params["task"] == {"kind": "retrieval"} | BEIR_FILES
    assert params["teacher"] == {"model": "sentence-transformers/all-MiniLM-L6-v2"}
    assert "100 documents" in summary
    assert " steps." in summary


def test_beir_directory_gives_a_reranking_task_on_request() -> None:
    Path("run.txt").write_text("".join(f"q{index // 3} d{index % 100}\n" for index in range(300)))
    params, summary = run_init(".", set=["task.kind=reranking", "task.candidates=run.txt", "task.top_k=3"])
    assert params["task"] == {"kind": "reranking", "candidates": "run.txt", "top_k": 3} | BEIR_FILES
    assert params["teacher"] == {"model": "cross-encoder/ms-marco-MiniLM-L6-v2"}
    assert " steps." in summary


def test_documents_alone_give_a_retrieval_task_on_request() -> None:
    Path("corpus.jsonl").rename("articles.jsonl")
    params, _ = run_init("articles.jsonl", set=["task.kind=retrieval"])
    assert params["task"] == {"kind": "retrieval", "documents": "articles.jsonl"}


@pytest.mark.parametrize(
    ("header", "options", "expected_settings"),
    [
        ("query,passage", {}, {}),
        ("Query,Document,Relevance", {}, {"text": ["Query", "Document"], "label": "Relevance"}),
        ("query,passage,score", {}, {"label": "score"}),
        ("query,passage,label", {}, {"kind": "classification", "label": "label"}),
        ("query,passage,stance", {}, {"kind": "classification", "label": "stance"}),
        ("query,passage,rank", {}, {}),
        ("query,passage,label", {"set": ["task.kind=reranking"]}, {"label": "label"}),
        ("query,passage,score", {"set": ["task.kind=regression"]}, {"kind": "regression", "label": "score"}),
        ("", {"set": ["task.kind=reranking"], "text": [0, 1]}, {"text": [0, 1], "label": None}),
    ],
)
def test_table_of_queries_and_passages(header: str, options: dict, expected_settings: dict) -> None:
    write_pairs(header)
    params, _ = run_init("pairs.csv", **options)
    assert params["task"] == PAIR_SETTINGS | expected_settings


def test_a_chosen_label_beside_a_corpus_gives_classification() -> None:
    write_pairs("text,passage,label")
    Path("queries.jsonl").unlink()
    Path("pairs.csv").rename("queries.csv")
    params, _ = run_init("queries.csv", text=["passage"], label=["label"])
    assert params["task"]["kind"] == "classification"


def test_invalid_search_data_is_rejected() -> None:
    write_pairs("query,passage", passage_count=1)
    with pytest.raises(StillhouseError, match="one candidate"):
        run_init("pairs.csv", set=["task.kind=reranking"])
    with pytest.raises(StillhouseError, match="`top_k` is a setting of the kind reranking"):
        run_init(".", set=["task.top_k=5"])
    Path("qrels/test.tsv").write_text(search_data.QRELS_HEADER + "unknown\td1\t1\n")
    with pytest.raises(StillhouseError, match="test.tsv, line 2"):
        run_init(".")
