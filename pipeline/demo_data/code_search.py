"""The search examples' data, in BEIR's layout: find the ICD-10-CM code of a diagnosis.

A document is a code's title. A query is one of the inclusion terms, or synonyms, that ICD-10-CM lists under a code,
and that code is its only judged document.
"""

import json
import random
from collections.abc import Iterable
from typing import NamedTuple

from pipeline.demo_data.case_notes import SEED

DOCUMENT_COUNT = 1500
QUERY_COUNTS = {"train": 600, "dev": 150, "test": 150}
SEARCH_FILES = ("corpus.jsonl", "queries.jsonl", *(f"qrels/{split}.tsv" for split in QUERY_COUNTS))


class CodeEntry(NamedTuple):
    """An ICD-10-CM code, its title and its inclusion terms."""

    code: str
    title: str
    terms: list[str]


def _format_json_lines(texts_by_id: Iterable[tuple[str, str]]) -> str:
    return "".join(json.dumps({"_id": record_id, "text": text}) + "\n" for record_id, text in texts_by_id)


def generate_search_files(entries: list[CodeEntry]) -> dict[str, str]:
    """Return the content of each of SEARCH_FILES. A code has at most one query, so no two splits share a code."""
    rng = random.Random(SEED)
    sampled_entries = rng.sample([entry for entry in entries if entry.terms], DOCUMENT_COUNT)
    unused_entries = iter(sampled_entries)
    contents = {}
    queries: dict[str, str] = {}
    for split, query_count in QUERY_COUNTS.items():
        lines = ["query-id\tcorpus-id\tscore\n"]
        for _ in range(query_count):
            entry = next(unused_entries)
            query_id = f"q{len(queries)}"
            queries[query_id] = rng.choice(entry.terms)
            lines.append(f"{query_id}\t{entry.code}\t1\n")
        contents[f"qrels/{split}.tsv"] = "".join(lines)
    contents["queries.jsonl"] = _format_json_lines(queries.items())
    contents["corpus.jsonl"] = _format_json_lines((entry.code, entry.title) for entry in sorted(sampled_entries))
    return contents
