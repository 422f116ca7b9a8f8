"""Reading a search task's files, and keeping held-out queries out of training."""

import pytest

from stages.config import BaseTaskConfig, TaskConfig
from stages.core.errors import StillhouseError
from stages.core.specs import ResolvedTaskConfig
from stages.model_config import HeadConfig
from stages.tasks.search_splits import SearchSplits
from tests.helpers.data_files import create_split_ref, format_json_lines

HEADER = "query-id\tcorpus-id\tscore\n"
DOCUMENTS = [
    {"_id": 1, "text": "owls hunt mice at night"},
    {"_id": "b", "title": "Figs", "text": "ripen in late summer"},
    {"_id": "c", "text": "When do figs ripen"},
]
QUERIES = {"q1": "what do owls eat", "q2": "when do figs ripen?", "q3": "When do FIGS ripen", "q4": "owl", "q5": "fig"}
BEIR_FILES = {
    "documents.jsonl": format_json_lines(DOCUMENTS),
    "queries.jsonl": format_json_lines({"_id": key, "text": text} for key, text in QUERIES.items()),
    "train.tsv": HEADER + "q3\tb\t1\nq4\t1\t1\n",
    "dev.tsv": HEADER + "q1\t1\t1\n",
    "test.tsv": HEADER + "q2\tb\t2\nq2\t1\t0\n",
}


def open_search_splits(directory, files, kind="retrieval", **settings):
    """Write `files`, whose stems are their settings. A later file replaces an earlier one that has the same stem."""
    refs = {}
    for name, content in files.items():
        (directory / name).write_bytes(content.encode())
        refs[name.partition(".")[0]] = create_split_ref(directory / name)
    task = TaskConfig(kind=kind, **dict.fromkeys(refs, "file"), **settings)
    fields = task.model_dump(include=set(BaseTaskConfig.model_fields)) | dict.fromkeys(("train", "dev", "test")) | refs
    resolved_task = ResolvedTaskConfig(**fields, split_seed=0, head_labels=None, head_is_fixed=True)
    head = HeadConfig("sequence", ("LABEL_0",)) if kind == "reranking" else None
    return SearchSplits(resolved_task, head, max_length=32, mined_candidates=None)


def read_examples(splits, split):
    ((_, examples),) = splits.iterate_subtask_examples(split)
    return list(examples)


def test_held_out_and_unjudged_queries_are_not_trained_on(tmp_path):
    splits = open_search_splits(tmp_path, BEIR_FILES)
    training_texts = [example.texts for example in read_examples(splits, "train")]
    assert {("owl",), ("", "Figs ripen in late summer"), ("", "owls hunt mice at night")} <= set(training_texts)
    assert not [texts for texts in training_texts if "figs ripen" in texts[-1].lower() and "do" in texts[-1].lower()]
    assert ("fig",) not in training_texts
    assert splits.list_notices() == ["Queries removed from train because a held-out split has them: 1."]


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"test.txt": "q2 0 b 2\r\nq2 0 1 0\r\n"},
        {"test.tsv": "q2\tb\t2\n\nq2\t1\t-1\n"},
        {"test.csv": "Judgements;;\nQuery ID;Doc ID;Relevance\nq2;b;2,0\n;;\nq2;1;0\n"},
        {"queries.csv": "QID,Query\n" + "".join(f"{key},{text}\n" for key, text in QUERIES.items())},
        {"queries.tsv": "".join(f"{key}\t{text}\n" for key, text in QUERIES.items())},
    ],
)
def test_equivalent_files_give_the_same_test_examples(tmp_path, files):
    (example,) = read_examples(open_search_splits(tmp_path, BEIR_FILES | files), "test")
    assert example.texts == ("when do figs ripen?",)
    assert example.target["relevance"] == {"b": 2}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"test.tsv": HEADER + "q9\tb\t1\n"}, r"test.tsv, line 2: .* no query with the ID 'q9'"),
        ({"test.tsv": HEADER + "q2\tz\t1\n"}, r"test.tsv, line 2: .* no document with the ID 'z'"),
        ({"test.tsv": HEADER + "q2\tb\thigh\n"}, "line 2: the score 'high' is not a number"),
        ({"test.tsv": HEADER + "q2\tb\t1\nq2\tb\t0\n"}, "line 3: an earlier row gives"),
        ({"test.tsv": "query-id\tcorpus-id\tscores\nq2\tb\t0\n"}, "Did you mean `scores`"),
        ({"test.tsv": HEADER + "q2\tb\t0\n"}, "gives no test queries"),
        ({"dev.tsv": BEIR_FILES["test.tsv"]}, "gives no dev queries"),
        ({"documents.jsonl": format_json_lines([*DOCUMENTS, {"_id": "b", "text": "x"}])}, "line 4: an earlier row"),
        ({"documents.jsonl": format_json_lines([{"_id": "b", "summary": "x"}])}, "no column `text`"),
    ],
)
def test_invalid_files_are_rejected_with_their_location(tmp_path, files, message):
    with pytest.raises(StillhouseError, match=message):
        open_search_splits(tmp_path, BEIR_FILES | files)


def test_documents_alone_give_spans_as_dev_queries(tmp_path):
    lines = [" ".join(f"w{line}x{word}" for word in range(12)) for line in range(40)]
    splits = open_search_splits(tmp_path, {"documents.txt": "\n".join(lines)})
    dev_texts = {example.texts for example in read_examples(splits, "dev")}
    assert len(dev_texts) > 10
    assert dev_texts.isdisjoint(example.texts for example in read_examples(splits, "train"))


def test_run_gives_the_best_candidates_and_a_missed_document_still_counts(tmp_path):
    run = "q2 Q0 b 3 0.1 bm25\nq2 Q0 c 1 0.9 bm25\nq2 Q0 1 2 0.5 bm25\nq1 Q0 1 1 1 bm25\n"
    splits = open_search_splits(tmp_path, BEIR_FILES | {"candidates.run": run}, "reranking", top_k=2)
    (example,) = read_examples(splits, "test")
    assert set(example.texts[1:]) == {"When do figs ripen", "owls hunt mice at night"}
    assert example.target["relevance"] == {"missed b": 2}


def test_table_is_grouped_by_query_and_its_order_is_not_kept(tmp_path):
    rows = [f"query {query},passage {query} {rank},{int(rank == 0)}\n" for rank in range(5) for query in range(30)]
    files = {"train.csv": "query,passage\nq,p\n", "dev.csv": "Query,Passage,Label\n" + "".join(rows)}
    examples = read_examples(open_search_splits(tmp_path, files, "reranking"), "dev")
    relevant_positions = [int(*example.target["relevance"]) for example in examples]
    assert set(relevant_positions) == set(range(5))
    for query, (example, position) in enumerate(zip(examples, relevant_positions, strict=True)):
        assert example.texts[1 + position] == f"passage {query} 0"


@pytest.mark.parametrize(
    "run",
    [
        "q2\tc\t1\nq2\t1\t2\nq2\tb\t3\nq1\t1\t1\n",  # MS MARCO's format, whose third field is the rank.
        "qid\tpid\trank\nq2\tb\t3\nq2\tc\t1\nq2\t1\t2\nq1\t1\t1\n",
        "q2\tc\t3\nq2\t1\t2\nq2\tb\t1\nq1\t1\t1\n",
    ],
)
def test_ranks_in_a_run_are_not_read_as_scores(tmp_path, run):
    splits = open_search_splits(tmp_path, BEIR_FILES | {"candidates.tsv": run}, "reranking", top_k=2)
    (example,) = read_examples(splits, "test")
    assert set(example.texts[1:]) == {"When do figs ripen", "owls hunt mice at night"}


@pytest.mark.parametrize(
    "files",
    [
        {"test.csv": "query,passage,score\nq,a,1\nq,b,0\n"},
        {name: BEIR_FILES[name] for name in ("documents.jsonl", "queries.jsonl", "test.tsv")}
        | {"candidates.tsv": "q2\tb\nq2\tc\n"},
    ],
)
def test_reranker_can_be_scored_on_test_candidates_alone(tmp_path, files):
    splits = open_search_splits(tmp_path, files, "reranking")
    assert "dev" not in splits.split_names
    assert len(read_examples(splits, "test")) == 1
    with pytest.raises(StillhouseError, match="no training query"):
        read_examples(splits, "train")


def test_queries_with_one_candidate_each_are_rejected(tmp_path):
    files = {"train.csv": "query,passage\nq,a\n", "dev.csv": "query,passage\nr,b\ns,c\n"}
    with pytest.raises(StillhouseError, match="train.csv has one candidate for each query"):
        open_search_splits(tmp_path, files, "reranking")
