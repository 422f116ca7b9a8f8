"""The examples of a search task: training texts or candidate lists, and the dev and test queries."""

import json
import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from stages.core.errors import StillhouseError
from stages.core.specs import ArtifactRef, ResolvedTaskConfig
from stages.data.pseudo_queries import sample_spans
from stages.data.sequences import compute_text_hash
from stages.data.tokenizer import TextTokenizer
from stages.model_config import HeadConfig
from stages.tasks import Example, Kind, create_task_kind
from stages.tasks.search import SearchTarget
from stages.tasks.search_collection import Query, SearchCollection
from stages.tasks.splits import SPLIT_NAMES, SplitReader, TaskSplits, serialize_settings

CANDIDATES_FILE = "candidates.json"  # In a `mine` step: under `queries` and `pseudo_queries`, document IDs by text.
MAX_PSEUDO_QUERIES = 20_000  # The spans for which a reranker's candidates are mined.
MAX_SPANS_PER_DOCUMENT = 8
TARGET_SPAN_COUNT = 200_000  # A larger collection gets fewer spans per document, down to one.
TRAINING_LIST_LENGTH = 4  # The candidates of one query that are in the same batch, if a loss compares them.


def create_search_kind(task: ResolvedTaskConfig) -> Kind:
    """Return the kind of `task` without metadata, which suffices to read its files."""
    return create_task_kind(serialize_settings(task))


def count_spans_per_document(document_count: int) -> int:
    """Return how many spans of each document an embedder is trained on, at most."""
    return min(MAX_SPANS_PER_DOCUMENT, math.ceil(TARGET_SPAN_COUNT / document_count))


class SearchSplits:
    """Reads the splits of a search task. It has the interface of `TaskSplits`.

    Args:
        task: The task.
        teacher_head: The teacher's head.
        max_length: The maximum sequence length, in tokens.
        mined_candidates: The output of the `mine` step, if the task's candidates are not given.
    """

    def __init__(
        self,
        task: ResolvedTaskConfig,
        teacher_head: HeadConfig | None,
        max_length: int,
        mined_candidates: ArtifactRef | None,
    ) -> None:
        kind = create_search_kind(task)
        kind.check_metric()
        metadata = kind.infer_metadata((), teacher_head, head_is_fixed=True)
        self.kind = create_task_kind(kind.serialized_config | metadata | {"max_length": max_length})
        self.collection = SearchCollection(task, self.kind)
        self.split_names = [name for name in SPLIT_NAMES if name in self.collection.queries]
        self.split_readers: list[SplitReader] = []
        self._mined_ids: dict[str, dict[str, list[str]]] = {"queries": {}, "pseudo_queries": {}}
        if mined_candidates:
            self._mined_ids = _read_mined_ids(mined_candidates.path)

    def verify_files(self) -> None:
        """Raise `StillhouseError` if a file has changed since it was first read."""
        self.collection.input_guard.verify()

    def list_notices(self, tokenizer: TextTokenizer | None = None) -> list[str]:
        """Describe the rows and the queries that were skipped."""
        return self.collection.list_notices()

    def iterate_subtask_examples(self, split: str) -> Iterator[tuple[int, Iterator[Example]]]:
        """Yield the index 0 and the examples of `split`. Training examples have no targets."""
        has_candidate_lists = self.kind.capabilities.has_candidate_lists
        if split == "train":
            yield 0, self._iterate_training_lists() if has_candidate_lists else self._iterate_training_texts()
        else:
            create_example = self._create_reranking_example if has_candidate_lists else _create_retrieval_example
            yield 0, map(create_example, self.collection.queries[split])

    def _iterate_training_texts(self) -> Iterator[Example]:
        """Yield the training queries, and each document with its spans, except duplicates of held-out queries."""
        collection = self.collection
        for query in collection.queries["train"]:
            yield Example((query.text,))
        span_count = count_spans_per_document(collection.document_count)
        for document in collection.iterate_documents():
            if collection.is_held_out(document.text):
                continue
            yield Example(("", document.text))  # The texts are (query, document), and an empty one is not encoded.
            for span in sample_spans(document.text, span_count):
                if not collection.is_held_out(span):
                    yield Example((span,))

    def _get_candidate_ids(self, query: Query) -> list[str]:
        """Return the query's candidates, in an order that is independent of the first stage and of the judgements."""
        candidate_ids = query.candidate_ids or self._mined_ids["queries"][query.text]
        return sorted(candidate_ids, key=lambda document_id: compute_text_hash([query.text, document_id]))

    @cached_property
    def _training_queries(self) -> list[Query]:
        """The training queries, followed by the pseudo-queries that candidates were mined for."""
        pseudo_queries = [Query(text, None, ids) for text, ids in self._mined_ids["pseudo_queries"].items()]
        return self.collection.queries.get("train", []) + pseudo_queries

    @cached_property
    def _candidate_texts(self) -> dict[str, str]:
        """The text of each document that is a candidate of any query, by ID."""
        candidate_ids = set()
        for queries in (*self.collection.queries.values(), self._training_queries):
            for query in queries:
                candidate_ids.update(self._get_candidate_ids(query))
        documents = self.collection.iterate_documents()
        return {document.id: document.text for document in documents if document.id in candidate_ids}

    def _get_candidate_texts(self, candidate_ids: list[str]) -> list[str]:
        texts_by_id = self._candidate_texts
        return [texts_by_id[document_id] for document_id in candidate_ids]

    def _iterate_training_lists(self) -> Iterator[Example]:
        if not self._training_queries:
            raise StillhouseError("`task` has no training query with candidates. Add some to `task.train`.")
        for query in self._training_queries:
            all_passages = self._get_candidate_texts(self._get_candidate_ids(query))
            passages = [passage for passage in all_passages if not self.collection.is_held_out(passage)]
            for start in range(0, len(passages), TRAINING_LIST_LENGTH):
                yield Example((query.text, *passages[start : start + TRAINING_LIST_LENGTH]))

    def _create_reranking_example(self, query: Query) -> Example:
        candidate_ids = self._get_candidate_ids(query)
        texts = (query.text, *self._get_candidate_texts(candidate_ids))
        if query.relevance is None:
            return Example(texts)
        keys_by_id = {document_id: str(position) for position, document_id in enumerate(candidate_ids)}
        relevance = {}
        for document_id, grade in query.relevance.items():
            # A relevant document that the first stage missed still counts, as it does for the whole search system.
            relevance[keys_by_id.get(document_id, f"missed {document_id}")] = grade
        return Example(texts, SearchTarget(relevance=relevance, relevant_ids=list(query.relevance)))


AnyTaskSplits = TaskSplits | SearchSplits


def _read_mined_ids(mine_directory: Path) -> dict[str, dict[str, list[str]]]:
    mined_ids: dict[str, dict[str, list[str]]] = json.loads((mine_directory / CANDIDATES_FILE).read_bytes())
    return mined_ids


def _create_retrieval_example(query: Query) -> Example:
    if query.relevance is None:
        return Example((query.text,))
    return Example((query.text,), SearchTarget(relevance=query.relevance, relevant_ids=list(query.relevance)))


def open_task_splits(
    task: ResolvedTaskConfig, teacher_head: HeadConfig | None, max_length: int, mined_candidates: ArtifactRef | None
) -> AnyTaskSplits:
    """Return the reader of the splits of any task. `SearchSplits` describes the arguments."""
    if task.declared_capabilities.is_search:
        return SearchSplits(task, teacher_head, max_length, mined_candidates)
    return TaskSplits(task, teacher_head, max_length)
