"""Reads a search task's files as its steps do, so that `stillhouse init` writes a task that runs."""

from itertools import islice
from statistics import fmean
from typing import NamedTuple

from stages.commands.search_inference import SearchData
from stages.commands.task_check import estimate_token_count, parse_task, resolve_task
from stages.config import Params
from stages.core.errors import StillhouseError
from stages.data.pseudo_queries import sample_spans
from stages.tasks.search_collection import Query, SearchCollection
from stages.tasks.search_splits import (
    MAX_PSEUDO_QUERIES,
    TRAINING_LIST_LENGTH,
    count_spans_per_document,
    create_search_kind,
)

SAMPLED_DOCUMENT_COUNT = 2000
# The lengths at which the default teachers truncate, in tokens.
EMBEDDER_MAX_LENGTH = 256
RERANKER_MAX_LENGTH = 512


class TrainingSize(NamedTuple):
    """The approximate size of a search task's shards: training rows, their tokens, and the tokens of dev."""

    row_count: int
    token_count: float
    dev_token_count: float


def read_search_collection(data: SearchData) -> SearchCollection:
    """Read every file of `data`.

    Raises:
        StillhouseError: If a step would reject the settings or a file.
    """
    task = resolve_task(parse_task(data.task_section), data.paths)
    task = task.model_copy(update={"split_seed": Params.model_fields["seed"].default})
    kind = create_search_kind(task)
    kind.check_metric()
    collection = SearchCollection(task, kind)
    if "dev" not in collection.queries:
        raise StillhouseError("Only the test queries have candidates. Add other queries' candidates to train on.")
    return collection


def _count_query_tokens(queries: list[Query]) -> float:
    return sum(estimate_token_count((query.text,)) for query in queries)


def _estimate_retrieval_size(collection: SearchCollection, document_texts: list[str]) -> TrainingSize:
    span_count = count_spans_per_document(collection.document_count)
    texts = list(document_texts)
    for text in document_texts:
        texts.extend(sample_spans(text, span_count))
    sample_token_count = sum(min(estimate_token_count((text,)), EMBEDDER_MAX_LENGTH) for text in texts)
    scale = collection.document_count / len(document_texts)
    training_queries = collection.queries["train"]
    return TrainingSize(
        row_count=len(training_queries) + round(scale * len(texts)),
        token_count=_count_query_tokens(training_queries) + scale * sample_token_count,
        dev_token_count=_count_query_tokens(collection.queries["dev"]),
    )


def _estimate_reranking_size(collection: SearchCollection, document_texts: list[str]) -> TrainingSize:
    task = collection.task
    query_text = collection.queries["dev"][0].text
    pair_length = fmean(min(estimate_token_count((query_text, text)), RERANKER_MAX_LENGTH) for text in document_texts)

    def count_pairs(split: str) -> int:
        return sum(len(query.candidate_ids) or task.resolved_top_k for query in collection.queries[split])

    row_count = count_pairs("train")
    if task.documents and not task.candidates:  # The `mine` step adds pseudo-queries.
        row_count += TRAINING_LIST_LENGTH * min(collection.document_count, MAX_PSEUDO_QUERIES)
    return TrainingSize(row_count, row_count * pair_length, count_pairs("dev") * pair_length)


def estimate_training_size(collection: SearchCollection) -> TrainingSize:
    """Return the size of the shards for the default teacher, from the word counts of the first documents."""
    document_texts = [document.text for document in islice(collection.iterate_documents(), SAMPLED_DOCUMENT_COUNT)]
    if collection.kind.capabilities.has_candidate_lists:
        return _estimate_reranking_size(collection, document_texts)
    return _estimate_retrieval_size(collection, document_texts)
