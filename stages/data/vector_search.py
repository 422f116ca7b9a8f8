"""Exact nearest-neighbour search over document vectors that are read one block at a time."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stages.data.readers.search_files import TextRecord
from stages.data.sequences import Array
from stages.data.shards import BlockDataset

BLOCK_DOCUMENTS = 1024
BATCH_QUERIES = 1024  # With BLOCK_DOCUMENTS, it bounds the matrix of scores.


class VectorBlock(NamedTuple):
    """The IDs of consecutive documents, and their vectors [documents, dimensions]."""

    ids: Sequence[str]
    vectors: Array


def split_into_blocks(documents: Iterable[TextRecord]) -> Iterator[list[TextRecord]]:
    """Yield consecutive lists of BLOCK_DOCUMENTS documents. The last may be shorter."""
    iterator = iter(documents)
    while block := list(islice(iterator, BLOCK_DOCUMENTS)):
        yield block


def get_vectors_path(index_directory: Path, block_index: int) -> Path:
    """Return the file in which an `index` step stores the vectors of one block of `split_into_blocks`."""
    return index_directory / f"vectors-{block_index:05d}.npy"


def attach_index_vectors(
    documents: Iterable[TextRecord], index_directory: Path
) -> Iterator[tuple[list[TextRecord], Array]]:
    """Yield each block of `documents` with its vectors from the `index` step that encoded them."""
    for block_index, block in enumerate(split_into_blocks(documents)):
        yield block, np.load(get_vectors_path(index_directory, block_index), allow_pickle=False)


def iterate_stored_documents(stored_documents: BlockDataset) -> Iterator[TextRecord]:
    """Yield the documents in the `documents` split of a task's shards."""
    for block in stored_documents.blocks:
        yield from map(TextRecord, block.read_member("ids.json"), block.read_member("texts.json"))


def iterate_stored_vectors(stored_documents: BlockDataset) -> Iterator[VectorBlock]:
    """Yield the teacher's vectors in the `documents` split of a task's shards."""
    for block in stored_documents.blocks:
        yield VectorBlock(block.read_member("ids.json"), block.read_member("vectors.npy"))


def normalize_rows(vectors: Array) -> Array:
    """Return `vectors` [rows, dimensions] scaled to unit length. A zero vector stays zero."""
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors / np.maximum(norms, 1e-12)


class _TopResults:
    """The best `depth` documents so far for a batch of queries, in no particular order."""

    def __init__(self, query_vectors: Array, depth: int) -> None:
        self.query_vectors = query_vectors
        self.depth = depth
        self.scores = np.empty((len(query_vectors), 0), np.float32)  # [queries, at most depth]
        self.document_indices = np.empty((len(query_vectors), 0), np.int64)

    def add_block(self, document_vectors: Array, first_index: int) -> None:
        """Merge in the documents that have the indices from `first_index`."""
        block_scores = self.query_vectors @ document_vectors.T
        block_indices = np.broadcast_to(first_index + np.arange(len(document_vectors)), block_scores.shape)
        scores = np.hstack([self.scores, block_scores])
        document_indices = np.hstack([self.document_indices, block_indices])
        kept_count = min(self.depth, scores.shape[1])
        kept_columns = np.argpartition(-scores, kept_count - 1, axis=1)[:, :kept_count]
        self.scores = np.take_along_axis(scores, kept_columns, axis=1)
        self.document_indices = np.take_along_axis(document_indices, kept_columns, axis=1)

    def sort_indices(self) -> Array:
        """Return [queries, at most depth] document indices, best first. The earlier document wins a tie."""
        order = np.lexsort((self.document_indices, -self.scores), axis=1)
        return np.take_along_axis(self.document_indices, order, axis=1)


def search_blocks(
    query_vectors: Sequence[Array], blocks: Iterable[VectorBlock], similarity: str, depth: int
) -> list[list[str]]:
    """Return the IDs of each query's `depth` most similar documents, best first.

    Only one block's vectors are in memory at a time. If the queries and the documents differ in their number of
    dimensions, every ranking is empty.

    Args:
        query_vectors: One vector [dimensions] for each query.
        blocks: The documents. They are iterated once.
        similarity: `cosine` or `dot`.
        depth: The maximum length of a ranking.
    """
    # A query's norm does not affect its ranking, so only the documents are normalized.
    batches = [
        _TopResults(np.stack(query_vectors[start : start + BATCH_QUERIES], dtype=np.float32), depth)
        for start in range(0, len(query_vectors), BATCH_QUERIES)
    ]
    document_ids: list[str] = []
    for block in blocks:
        document_vectors = normalize_rows(block.vectors) if similarity == "cosine" else block.vectors
        for batch in batches:
            if batch.query_vectors.shape[1] == document_vectors.shape[1]:
                batch.add_block(document_vectors, len(document_ids))
        document_ids.extend(block.ids)

    rankings = []
    for batch in batches:
        for indices in batch.sort_indices().tolist():
            rankings.append([document_ids[index] for index in indices])
    return rankings
