"""The documents and queries of a search task, validated and divided into train, dev and test."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from stages.config import Column
from stages.core.errors import StillhouseError
from stages.core.specs import ResolvedTaskConfig
from stages.data.input_guard import InputGuard
from stages.data.near_duplicates import compute_near_duplicate_fingerprint
from stages.data.pseudo_queries import sample_spans
from stages.data.readers import search_files
from stages.data.readers.data_file import DataFile
from stages.data.readers.lines import create_empty_file_error
from stages.data.readers.search_files import PairRecord, TextRecord
from stages.data.sequences import compute_text_hash
from stages.tasks import Kind
from stages.tasks.dev_split import DEV_FRACTION
from stages.tasks.splits import SPLIT_NAMES

# Judgements are never trained on and an embedder's queries are cheap to score, so retrieval holds out more of them.
RETRIEVAL_DEV_FRACTION = 0.5
MAX_RETRIEVAL_DEV_QUERIES = 2000
MAX_RERANKING_DEV_QUERIES = 200
MAX_SYNTHETIC_LOG_QUERIES = 2000
MAX_UNKNOWN_DOCUMENT_FRACTION = 0.5  # Above it, a file of judgements is taken to belong to another collection.


@dataclass
class Query:
    """A query with its judgements and its candidates.

    Attributes:
        text: The query, without a prompt.
        relevance: The grade of each relevant document by ID, or None if the query has no judgements.
        candidate_ids: For reranking, the given candidates. It is empty if they are mined.
    """

    text: str
    relevance: dict[str, float] | None = None
    candidate_ids: list[str] = field(default_factory=list)

    @property
    def fingerprint(self) -> int:
        """A hash that is equal for queries that differ only in case, spacing or punctuation."""
        return compute_near_duplicate_fingerprint([self.text])


class SearchCollection:
    """Reads a task in BEIR's layout, or a reranking task's tables of queries and passages.

    The constructor validates every file. Queries and judgements are held in memory, and documents are streamed.

    Attributes:
        queries: The queries of each split. No two splits have near-duplicates in common. Only a reranking task that
            has no query outside test lacks dev.
        document_count: The number of documents.
        input_guard: Detects a file that changes while it is read.
    """

    def __init__(self, task: ResolvedTaskConfig, kind: Kind) -> None:
        self.task = task
        self.kind = kind
        self.input_guard = InputGuard()
        self.input_guard.watch(source for source in task.split_refs.values() if not source.revision)
        self._files = {
            name: DataFile(source, task.format if name in SPLIT_NAMES else None)
            for name, source in task.split_refs.items()
        }
        self._notices: list[str] = []
        self._table_passages: dict[str, str] = {}
        split_names = [name for name in SPLIT_NAMES if name in self._files]
        if task.documents:
            self.queries = self._read_beir_splits(split_names)
        else:
            self.queries = {name: self._read_table(self._files[name]) for name in split_names}
            self.document_count = len(self._table_passages)
        self._remove_shared_queries()
        if "dev" not in self.queries:
            self._hold_out_dev_queries()
        held_out_queries = self.queries["dev"] + self.queries.get("test", [])
        self._held_out_fingerprints = {query.fingerprint for query in held_out_queries}
        self._remove_unanswerable_queries()
        self._check_split_sizes()
        self._check_candidate_counts()
        self.input_guard.verify()

    def iterate_documents(self) -> Iterator[TextRecord]:
        """Yield the documents of `task.documents` or, without it, the distinct passages of the tables."""
        if not self.task.documents:
            yield from map(TextRecord, self._table_passages.keys(), self._table_passages.values())
            return
        yield from search_files.read_documents(self._files["documents"])
        self.input_guard.verify()

    def is_held_out(self, text: str) -> bool:
        """Return whether `text` is a near-duplicate of a dev or test query, and so must not be trained on."""
        return Query(text).fingerprint in self._held_out_fingerprints

    def sample_pseudo_queries(self, max_count: int) -> list[str]:
        """Return one span from each of up to `max_count` evenly spaced documents."""
        stride = math.ceil(self.document_count / max_count)
        spans = []
        for index, document in enumerate(self.iterate_documents()):
            if index % stride == 0:
                spans += sample_spans(document.text, 1)
        return list(dict.fromkeys(spans))

    def list_notices(self) -> list[str]:
        """Describe the rows and the queries that were skipped."""
        file_notices = [notice for file in self._files.values() for notice in file.format_notices()]
        return [*file_notices, *self._notices]

    def _add_notice(self, description: str, count: int) -> None:
        if count:
            self._notices.append(f"{description}: {count:,}.")

    # BEIR's layout

    def _read_beir_splits(self, split_names: list[str]) -> dict[str, list[Query]]:
        """Return the queries that each file of judgements names. Without `task.train`, train has all queries."""
        document_ids = {document.id for document in self.iterate_documents()}
        self.document_count = len(document_ids)
        query_texts: dict[str, str] = {}
        if self.task.queries:
            query_texts = dict(search_files.read_queries(self._files["queries"], self.task.text[0]))
        candidate_ids = self._read_run(query_texts, document_ids)

        def create_query(query_id: str, relevance: dict[str, float] | None) -> Query:
            return Query(query_texts[query_id], relevance, candidate_ids.get(query_id, []))

        queries = {"train": [create_query(query_id, None) for query_id in query_texts]}
        for name in split_names:
            judgements = self._read_judgements(self._files[name], query_texts, document_ids)
            queries[name] = [create_query(query_id, relevance) for query_id, relevance in judgements.items()]
        return queries

    def _read_known_pairs(
        self, file: DataFile, query_texts: dict[str, str], allow_ranks: bool = False
    ) -> Iterator[PairRecord]:
        for pair in search_files.read_pairs(file, allow_ranks):
            if pair.query_id not in query_texts:
                raise StillhouseError(
                    f"{file.format_location(pair.line_number)}: {self._files['queries']} has no query with the ID "
                    f"{pair.query_id!r}. Add it there, with its ID in a column `_id`, or delete this row."
                )
            yield pair

    def _read_judgements(
        self, file: DataFile, query_texts: dict[str, str], document_ids: set[str]
    ) -> dict[str, dict[str, float]]:
        """Return the grades of the relevant documents, by query ID and then by document ID."""
        grades_by_query: dict[str, dict[str, float]] = defaultdict(dict)
        pair_count = 0
        unknown_pairs = []
        for pair in self._read_known_pairs(file, query_texts):
            pair_count += 1
            grade = 1.0 if pair.value is None else pair.value
            self._record_grade(file, pair.line_number, grades_by_query[pair.query_id], pair.document_id, grade)
            if pair.document_id not in document_ids:
                unknown_pairs.append(pair)
                file.notices.add("Judgements of documents that `task.documents` lacks", pair.line_number)
        if not pair_count:
            raise create_empty_file_error(file)
        if len(unknown_pairs) > MAX_UNKNOWN_DOCUMENT_FRACTION * pair_count:
            raise self._create_unknown_document_error(file, unknown_pairs[0])
        return {query_id: _select_relevant(grades) for query_id, grades in grades_by_query.items()}

    def _record_grade(
        self, file: DataFile, line_number: int, grades: dict[str, float], document_id: str, grade: float
    ) -> None:
        earlier_grade = grades.setdefault(document_id, grade)
        if earlier_grade != grade:
            raise StillhouseError(
                f"{file.format_location(line_number)}: an earlier row gives this query and document the score "
                f"{earlier_grade:g}, not {grade:g}. Delete one of the two rows."
            )

    def _create_unknown_document_error(self, file: DataFile, pair: PairRecord) -> StillhouseError:
        return StillhouseError(
            f"{file.format_location(pair.line_number)}: {self._files['documents']} has no document with the ID "
            f"{pair.document_id!r}. Give the documents that this file refers to, with their IDs in a column `_id`."
        )

    def _read_run(self, query_texts: dict[str, str], document_ids: set[str]) -> dict[str, list[str]]:
        """Return each query's best `task.top_k` documents in `task.candidates`: by score or rank, or in file order."""
        if not self.task.candidates:
            return {}
        file = self._files["candidates"]
        scores_by_query: dict[str, dict[str, float]] = defaultdict(dict)
        for pair in self._read_known_pairs(file, query_texts, allow_ranks=True):
            if pair.document_id not in document_ids:
                raise self._create_unknown_document_error(file, pair)
            scores_by_query[pair.query_id].setdefault(pair.document_id, pair.value or 0.0)
        are_ranks = all(_are_ranks(list(scores.values())) for scores in scores_by_query.values())
        return {
            query_id: sorted(scores, key=scores.__getitem__, reverse=not are_ranks)[: self.task.resolved_top_k]
            for query_id, scores in scores_by_query.items()
        }

    # Tables of queries and passages

    def _find_grade_column(self, file: DataFile) -> Column | None:
        """Return the column of judgements, which is optional unless `task.label` names another than the default."""
        label = self.task.label_columns
        if label == ("score",):
            return search_files.find_column(file, search_files.GRADE_COLUMNS)
        if not label:
            return None
        split_files = [self._files[name] for name in SPLIT_NAMES if name in self._files]
        columns = [*self.task.text, *label]
        if file.has_columns(columns) or not any(other.has_columns(columns) for other in split_files):
            return label[0]  # If no file has it, reading this one reports the error.
        return None

    def _read_table(self, file: DataFile) -> list[Query]:
        """Group the rows of query, passage and optional grade by query."""
        grade_column = self._find_grade_column(file)
        table_kind = type(self.kind)(self.kind.task.model_copy(update={"label": grade_column}), {})
        grades_by_query: dict[str, dict[str, float]] = defaultdict(dict)
        for example in table_kind.read_examples(file, labelled=grade_column is not None):
            query_text, passage = example.texts
            passage_id = search_files.derive_text_id(passage)
            self._table_passages.setdefault(passage_id, passage)
            self._record_grade(file, example.line_number, grades_by_query[query_text], passage_id, example.target or 0)
        if not grades_by_query:
            raise create_empty_file_error(file)
        queries = []
        for query_text, grades in grades_by_query.items():
            relevance = None if grade_column is None else _select_relevant(grades)
            queries.append(Query(query_text, relevance, list(grades)))
        return queries

    # Splits

    def _remove_shared_queries(self) -> None:
        """Remove the test queries from dev, and the dev and test queries from train."""
        taken_fingerprints: set[int] = set()
        for name in reversed(SPLIT_NAMES):
            if name not in self.queries:
                continue
            queries = self.queries[name]
            self.queries[name] = [query for query in queries if query.fingerprint not in taken_fingerprints]
            if name in self._files:  # A query log is expected to have the judged queries too.
                removed_count = len(queries) - len(self.queries[name])
                self._add_notice(f"Queries removed from {name} because a held-out split has them", removed_count)
            taken_fingerprints.update(query.fingerprint for query in queries)

    def _hold_out_dev_queries(self) -> None:
        """Move a seeded sample of train to dev. Without any training query, sample spans of the documents instead."""
        queries = self.queries.get("train", [])
        if not queries and self.task.documents and not self.task.candidates:
            test_fingerprints = {query.fingerprint for query in self.queries.get("test", ())}
            spans = map(Query, self.sample_pseudo_queries(MAX_SYNTHETIC_LOG_QUERIES))
            queries = [query for query in spans if query.fingerprint not in test_fingerprints]
            self._notices.append("There are no queries for dev, so its queries are spans of the documents.")
        fraction, max_count = DEV_FRACTION, MAX_RERANKING_DEV_QUERIES
        if self.kind.capabilities.has_document_index:
            fraction, max_count = RETRIEVAL_DEV_FRACTION, MAX_RETRIEVAL_DEV_QUERIES
        threshold = min(fraction, max_count / max(1, len(queries))) * 2**64
        self.queries["train"] = []
        self.queries["dev"] = []
        for query in queries:
            is_dev = compute_text_hash([str(query.fingerprint)], self.task.split_seed or 0) < threshold
            self.queries["dev" if is_dev else "train"].append(query)

    def _remove_unanswerable_queries(self) -> None:
        """Remove the queries that lack given candidates, and the held-out ones that have no relevant document."""
        for name, queries in self.queries.items():
            kept_queries = queries
            if self.task.candidates:
                kept_queries = [query for query in queries if query.candidate_ids]
                self._add_notice(f"Queries of {name} that `task.candidates` lacks", len(queries) - len(kept_queries))
            if name != "train":
                query_count = len(kept_queries)
                kept_queries = [query for query in kept_queries if query.relevance != {}]
                self._add_notice(f"Queries of {name} without a relevant document", query_count - len(kept_queries))
            self.queries[name] = kept_queries

    def _check_split_sizes(self) -> None:
        """Reject an empty dev or test split. A reranking task with only test queries has no dev, and can be scored."""
        has_only_test = "dev" not in self._files and not (self.queries["dev"] or self.queries["train"])
        if has_only_test and "test" in self.queries and self.kind.capabilities.has_candidate_lists:
            del self.queries["dev"]
        for name, queries in self.queries.items():
            if name != "train" and not queries:
                raise self._create_empty_split_error(name)

    def _check_candidate_counts(self) -> None:
        """Reject given candidates that no model could reorder, since every model would get the same score."""
        candidate_counts = {len(query.candidate_ids) for queries in self.queries.values() for query in queries}
        if candidate_counts == {1}:
            source = self._files.get("candidates") or next(iter(self._files.values()))
            raise StillhouseError(
                f"{source} has one candidate for each query, so there is nothing to rerank. Add other passages for "
                "each query, or set `task.documents` and `task.queries` so that candidates are mined."
            )

    def _create_empty_split_error(self, split: str) -> StillhouseError:
        remedy = "Give judged queries that no other split has."
        source = self._files.get(split)
        if source is None:
            remedy = "Add queries, or give `task.dev`."
            source = self._files.get("train") or self._files.get("queries") or self._files["documents"]
        return StillhouseError(" ".join([f"{source} gives no {split} queries.", *self._notices, remedy]))


def _are_ranks(values: list[float]) -> bool:
    """Return whether `values` count up from 0 or 1, as the third field of a run in MS MARCO's format does."""
    return any(values == list(range(start, start + len(values))) for start in (0, 1))


def _select_relevant(grades: dict[str, float]) -> dict[str, float]:
    return {document_id: grade for document_id, grade in grades.items() if grade > 0}
