"""The mine step: each query's candidates for reranking, which are its nearest documents in an embedder's index."""

import json
import logging
from pathlib import Path

from stages.core.io import JsonDict
from stages.core.phases import report_phase
from stages.core.specs import MineSpec
from stages.data.sequences import Array
from stages.data.vector_search import VectorBlock, attach_index_vectors, search_blocks
from stages.distributed.context import init_distributed
from stages.evaluation.embedder import load_embedder
from stages.tasks.search_collection import SearchCollection
from stages.tasks.search_splits import CANDIDATES_FILE, MAX_PSEUDO_QUERIES, TRAINING_LIST_LENGTH, create_search_kind

logger = logging.getLogger(__name__)


def run(spec: MineSpec, directory: Path) -> JsonDict:
    """Write CANDIDATES_FILE, with `task.top_k` documents per query and one training list per pseudo-query."""
    distributed = init_distributed()
    task = spec.task
    collection = SearchCollection(task, create_search_kind(task))
    query_texts = list(dict.fromkeys(query.text for queries in collection.queries.values() for query in queries))
    spans = collection.sample_pseudo_queries(MAX_PSEUDO_QUERIES)
    pseudo_queries = [span for span in spans if not collection.is_held_out(span)]
    with load_embedder(spec.model.path, task, spec.max_length, distributed) as embed:
        # Each list is batched separately, so that the test queries cannot affect the rounding of the others.
        text_lists = [[query.text for query in queries] for queries in collection.queries.values()]
        text_lists.append(pseudo_queries)
        vectors_by_text: dict[str, Array] = {}
        for texts in filter(None, text_lists):
            query_vectors = embed([(text,) for text in texts])
            vectors_by_text.update(zip(texts, query_vectors, strict=True))
    if not distributed.is_rank_zero:
        return {}

    with report_phase("Searching the index"):
        index_blocks = attach_index_vectors(collection.iterate_documents(), spec.index.path)
        blocks = (VectorBlock([document.id for document in block], vectors) for block, vectors in index_blocks)
        rankings = search_blocks(list(vectors_by_text.values()), blocks, task.resolved_similarity, task.resolved_top_k)
    rankings_by_text = dict(zip(vectors_by_text, rankings, strict=True))
    candidates = {
        "queries": {text: rankings_by_text[text] for text in query_texts},
        "pseudo_queries": {text: rankings_by_text[text][:TRAINING_LIST_LENGTH] for text in pseudo_queries},
    }
    (directory / CANDIDATES_FILE).write_text(json.dumps(candidates))
    logger.info(f"Mined candidates for {len(query_texts):,} queries and {len(pseudo_queries):,} spans of documents.")
    return {}
