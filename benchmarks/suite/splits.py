"""Splits each public data set into train, dev and test, and returns the `task` section for those files."""

import csv
import gzip
import json
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, TypeVar

from stages.core.io import JsonDict

SPLIT_SEED = 0  # Runs with different seeds have the same files.
SST2_DEV_SENTENCE_COUNT = 600
MIN_SENTENCE_WORD_COUNT = 4
LARGE_DEV_ROW_COUNT = 2000

RowT = TypeVar("RowT")


class PreparedTask(NamedTuple):
    """`task` sections: the pipeline's, and one with labels for plain fine-tuning if the former has none."""

    settings: JsonDict
    labelled_settings: JsonDict | None = None


class SplitWriter:
    """Writes a data set's splits to `directory`, or a seeded sample of those that `max_rows_by_split` limits."""

    def __init__(self, directory: Path, max_rows_by_split: Mapping[str, int] | None = None) -> None:
        self.directory = directory
        self.max_rows_by_split = max_rows_by_split or {}

    def sample_rows(self, split: str, rows: Sequence[RowT]) -> Sequence[RowT]:
        return sample_in_order(rows, self.max_rows_by_split.get(split, len(rows)))

    def write_file(self, name: str, content: bytes) -> str:
        """Return the file's path. An unchanged file is left alone, because another command may be reading it."""
        path = self.directory / name
        if not path.exists() or path.read_bytes() != content:
            self.directory.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return str(path)

    def write_records(self, name: str, records: Sequence[JsonDict]) -> str:
        lines = [f"{json.dumps(record)}\n" for record in records]
        return self.write_file(f"{name}.jsonl", "".join(lines).encode())


def sample_in_order(rows: Sequence[RowT], row_count: int) -> list[RowT]:
    indices = random.Random(SPLIT_SEED).sample(range(len(rows)), min(row_count, len(rows)))
    return [rows[index] for index in sorted(indices)]


def _read_text(path: Path) -> str:
    content = path.read_bytes()
    if path.suffix == ".gz":
        content = gzip.decompress(content)
    return content.decode()


def read_unquoted_tsv(path: Path) -> list[JsonDict]:
    header, *lines = _read_text(path).rstrip("\n").split("\n")
    columns = header.split("\t")
    return [dict(zip(columns, line.split("\t"), strict=True)) for line in lines]


def _read_conll(path: Path) -> list[JsonDict]:
    records = []
    for sentence in _read_text(path).strip("\n").split("\n\n"):
        cells = [line.split("\t") for line in sentence.split("\n")]
        records.append({"tokens": [row[0] for row in cells], "tags": [row[-1] for row in cells]})
    return records


def split_by_group(records: Sequence[JsonDict], key: str, dev_row_count: int) -> tuple[list[JsonDict], list[JsonDict]]:
    """Return train and dev, such that no value of `key` is in both and dev has at least `dev_row_count` rows."""
    row_counts = Counter(record[key] for record in records)
    groups = list(row_counts)
    random.Random(SPLIT_SEED).shuffle(groups)
    dev_groups = set()
    while dev_row_count > 0:
        group = groups.pop()
        dev_groups.add(group)
        dev_row_count -= row_counts[group]
    train = [record for record in records if record[key] not in dev_groups]
    dev = [record for record in records if record[key] in dev_groups]
    return train, dev


def _iterate_phrases(words: list[str]) -> Iterable[str]:
    for start in range(len(words)):
        for stop in range(start + 1, len(words) + 1):
            yield " ".join(words[start:stop])


def split_treebank(records: Sequence[JsonDict], sentence_count: int) -> tuple[list[JsonDict], list[JsonDict]]:
    """Return train and dev for SST-2. Dev has whole sentences, and train has none of their phrases.

    The file does not mark sentences. A row counts as one if it ends with a sentence's punctuation mark and is not the
    end of a longer row.
    """
    word_lists = [record["sentence"].split() for record in records]
    suffixes = {" ".join(words[start:]) for words in word_lists for start in range(1, len(words))}
    sentences = {}
    for record, words in zip(records, word_lists, strict=True):
        text = " ".join(words)
        if len(words) >= MIN_SENTENCE_WORD_COUNT and words[-1] in (".", "!", "?") and text not in suffixes:
            sentences[text] = record
    dev = sample_in_order(list(sentences.values()), sentence_count)
    dev_phrases = {phrase for record in dev for phrase in _iterate_phrases(record["sentence"].split())}
    train = [record for record, words in zip(records, word_lists, strict=True) if " ".join(words) not in dev_phrases]
    return train, dev


def _write_splits(writer: SplitWriter, **splits: Sequence[JsonDict]) -> JsonDict:
    return {split: writer.write_records(split, writer.sample_rows(split, records)) for split, records in splits.items()}


def prepare_sst2(directory: Path, writer: SplitWriter) -> PreparedTask:
    train, dev = split_treebank(read_unquoted_tsv(directory / "train.tsv.gz"), SST2_DEV_SENTENCE_COUNT)
    files = _write_splits(writer, train=train, dev=dev, test=read_unquoted_tsv(directory / "dev.tsv"))
    return PreparedTask(files | {"text": "sentence"})


def prepare_qnli(directory: Path, writer: SplitWriter) -> PreparedTask:
    train, dev = split_by_group(read_unquoted_tsv(directory / "train.tsv.gz"), "question", LARGE_DEV_ROW_COUNT)
    files = _write_splits(writer, train=train, dev=dev, test=read_unquoted_tsv(directory / "dev.tsv"))
    return PreparedTask(files | {"text": ["question", "sentence"]})


def _read_squad(path: Path) -> list[JsonDict]:
    questions = []
    for article in json.loads(_read_text(path))["data"]:
        for paragraph in article["paragraphs"]:
            for question in paragraph["qas"]:
                questions.append({"title": article["title"], "context": paragraph["context"], "qa": question})
    return questions


def _write_squad(writer: SplitWriter, split: str, questions: Sequence[JsonDict]) -> str:
    articles = []
    for (title, context), group in groupby(writer.sample_rows(split, questions), itemgetter("title", "context")):
        paragraph = {"context": context, "qas": [question["qa"] for question in group]}
        articles.append({"title": title, "paragraphs": [paragraph]})
    return writer.write_file(f"{split}.json", json.dumps({"version": "1.1", "data": articles}).encode())


def prepare_squad(directory: Path, writer: SplitWriter) -> PreparedTask:
    train, dev = split_by_group(_read_squad(directory / "train-v1.1.json.gz"), "title", LARGE_DEV_ROW_COUNT)
    splits = {"train": train, "dev": dev, "test": _read_squad(directory / "dev-v1.1.json.gz")}
    files = {split: _write_squad(writer, split, questions) for split, questions in splits.items()}
    return PreparedTask({"kind": "extractive_qa"} | files)


def prepare_wikineural(directory: Path, writer: SplitWriter) -> PreparedTask:
    """Only test has labels for the pipeline, which therefore selects by agreement with the teacher."""
    splits = {split: _read_conll(directory / f"{split}.conll.gz") for split in ("train", "dev", "test")}
    splits["dev"] = sample_in_order(splits["dev"], LARGE_DEV_ROW_COUNT)
    labelled_settings = {"kind": "tagging"} | _write_splits(writer, **splits)
    settings = dict(labelled_settings)
    for split in ("train", "dev"):
        unlabelled_records = [{"tokens": record["tokens"]} for record in writer.sample_rows(split, splits[split])]
        settings[split] = writer.write_records(f"{split}-unlabelled", unlabelled_records)
    return PreparedTask(settings, labelled_settings)


def prepare_uner(directory: Path, writer: SplitWriter) -> PreparedTask:
    settings = {"kind": "tagging"}
    for split in ("train", "dev", "test"):
        path = directory / f"{split}.conll"
        settings[split] = str(path)
        if split in writer.max_rows_by_split:
            settings[split] = writer.write_records(split, writer.sample_rows(split, _read_conll(path)))
    return PreparedTask(settings)


def prepare_sentiment_sentences(directory: Path, writer: SplitWriter) -> PreparedTask:
    lines: list[bytes] = []
    for path in sorted(directory.glob("*_labelled.txt")):
        with path.open("rb") as file:
            lines.extend(file)
    random.Random(SPLIT_SEED).shuffle(lines)
    settings: JsonDict = {"text": 0, "label": 1}
    for split, split_lines in {"test": lines[:750], "dev": lines[750:1350], "train": lines[1350:]}.items():
        settings[split] = writer.write_file(f"{split}.tsv", b"".join(writer.sample_rows(split, split_lines)))
    return PreparedTask(settings)


def _read_csv(path: Path) -> list[JsonDict]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def prepare_banking77(directory: Path, writer: SplitWriter) -> PreparedTask:
    """The pipeline takes dev from train, by the run's seed."""
    settings = {"train": str(directory / "train.csv"), "test": str(directory / "test.csv"), "label": "category"}
    if writer.max_rows_by_split:
        train = writer.sample_rows("train", _read_csv(directory / "train.csv"))
        classes = {record["category"] for record in train}  # Shard rejects a test row of any other class.
        test = [record for record in _read_csv(directory / "test.csv") if record["category"] in classes]
        settings |= _write_splits(writer, train=train, test=test)
    return PreparedTask(settings)
