"""Predictions for a stream of examples, at the runtime's throughput.

Worker threads run one chunk of examples in batches of equal length, while the calling thread tokenizes the next chunk
and decodes the previous one. Only the calling thread uses the tokenizer, which is not thread-safe. A row's prediction
is the one that it has at a batch size of 1.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from stages.core.cpu_quota import count_available_cores
from stages.core.io import JsonDict
from stages.data.sequences import Array, PackedSequences
from stages.data.shard_writer import iterate_chunks
from stages.data.tokenizer import EncodedExamples
from stages.export.backend import find_request_starts
from stages.inference.predictor import Predictor
from stages.inference.probabilities import ProbabilityRequest

CHUNK_ROWS = 4096  # A larger chunk has more rows of each length, and more repeated words for the tokenizer.
MAX_BATCH_TOKENS = 512  # Larger batches are slower on a CPU, because their activations exceed its cache.

# The inputs of one example: a text, a pair of texts, or an `ImageRef` followed by its text.
ExampleTexts = tuple[str, ...]
_SubmittedBatch = tuple[Array, Callable[[], list[Array]]]


class _SubmittedChunk(NamedTuple):
    """A chunk whose batches are queued or running.

    Attributes:
        examples: The chunk's examples, including the empty ones.
        encoded: The tokenized examples that are not empty, or None if there are none.
        batches: Each batch's row indices in `encoded.rows`, and a function that waits for those rows' outputs.
    """

    examples: Sequence[ExampleTexts]
    encoded: EncodedExamples | None
    batches: list[_SubmittedBatch]


def count_characters(texts: ExampleTexts) -> int:
    """Return the total length of an example's texts."""
    return sum(map(len, texts))


def iterate_example_chunks(examples: Iterable[ExampleTexts]) -> Iterator[list[ExampleTexts]]:
    """Group `examples` for `PredictionStream`, in chunks whose rows and characters are both limited."""
    return iterate_chunks(examples, CHUNK_ROWS, count_characters)


def group_by_length(rows: PackedSequences, max_tokens: int) -> list[Array]:
    """Return the row indices of batches that need no padding. A row longer than `max_tokens` is a batch by itself."""
    order = np.argsort(rows.lengths, kind="stable")
    boundaries = np.flatnonzero(np.diff(rows.lengths[order])) + 1
    batches = []
    for group in np.split(order, boundaries):
        batch_size = max(1, max_tokens // int(rows.lengths[group[0]]))
        batches += [group[start : start + batch_size] for start in range(0, len(group), batch_size)]
    return batches


class PredictionStream:
    """Predicts chunks of examples in order.

    Raises:
        StillhouseError: If the model cannot give the probabilities that `request` names.
    """

    def __init__(self, predictor: Predictor, request: ProbabilityRequest) -> None:
        request.validate(predictor.head)
        self.predictor = predictor
        self.request = request
        self.batch_session = predictor.batch_session

    def predict_chunks(self, chunks: Iterable[Sequence[ExampleTexts]]) -> Iterator[list[JsonDict]]:
        """Yield each chunk's predictions, once the next chunk has been submitted.

        A source that is about to wait for input should therefore yield an empty chunk first. An empty example gets a
        null prediction, and one that exceeds the model's maximum length gets `truncated`.
        """
        worker_count = max(1, count_available_cores() // self.predictor.thread_count)
        executor = ThreadPoolExecutor(worker_count)
        try:
            previous_chunk = None
            for examples in chunks:
                submitted_chunk = self._submit_chunk(examples, executor)
                if previous_chunk is not None:
                    yield self._decode_chunk(previous_chunk)
                previous_chunk = submitted_chunk
            if previous_chunk is not None:
                yield self._decode_chunk(previous_chunk)
        finally:
            executor.shutdown(cancel_futures=True)

    def _plan_batches(self, rows: PackedSequences) -> list[Array]:
        if self.batch_session:
            return group_by_length(rows, MAX_BATCH_TOKENS)
        request_starts = find_request_starts(rows, self.predictor.head)
        return np.split(np.arange(len(rows)), request_starts[1:])

    def _run_batch(self, rows: PackedSequences, row_indices: Array) -> list[Array]:
        session = self.batch_session or self.predictor.session
        return session.run_batch(rows.take(row_indices), self.predictor.kind, self.predictor.head)

    def _submit_chunk(self, examples: Sequence[ExampleTexts], executor: Executor) -> _SubmittedChunk:
        nonempty_examples = [texts for texts in examples if any(texts)]
        if not nonempty_examples:
            return _SubmittedChunk(examples, None, [])
        encoded = self.predictor.kind.encode(self.predictor.tokenizer, nonempty_examples)
        if len(encoded.rows) == 1:  # Starting a worker thread can take longer than running one row.
            run_row = partial(self.predictor.session.run_batch, encoded.rows, self.predictor.kind, self.predictor.head)
            return _SubmittedChunk(examples, encoded, [(np.arange(1), run_row)])
        batches: list[_SubmittedBatch] = []
        for row_indices in self._plan_batches(encoded.rows):
            future = executor.submit(self._run_batch, encoded.rows, row_indices)
            batches.append((row_indices, future.result))
        return _SubmittedChunk(examples, encoded, batches)

    def _decode_nonempty_examples(self, chunk: _SubmittedChunk) -> list[JsonDict]:
        if chunk.encoded is None:
            return []
        outputs_by_row: dict[int, Array] = {}
        for row_indices, wait_for_outputs in chunk.batches:
            outputs_by_row.update(zip(row_indices.tolist(), wait_for_outputs(), strict=True))
        row_outputs = [outputs_by_row[row_index] for row_index in range(len(outputs_by_row))]
        outputs = self.predictor.apply_crf(row_outputs)

        examples = [texts for texts in chunk.examples if any(texts)]
        predictions = self.predictor.kind.answers(outputs, chunk.encoded, examples, self.predictor.tokenizer)
        if self.request.field_names:
            for prediction, logits in zip(predictions, outputs, strict=True):
                prediction.update(self.request.compute_fields(logits, self.predictor.head))
        for index in chunk.encoded.truncated_indices.tolist():
            predictions[index]["truncated"] = True
        return predictions

    def _decode_chunk(self, chunk: _SubmittedChunk) -> list[JsonDict]:
        nonempty_predictions = iter(self._decode_nonempty_examples(chunk))
        null_fields = [self.predictor.kind.prediction_field, "score", *self.request.field_names]
        predictions = []
        for texts in chunk.examples:
            if any(texts):
                predictions.append(next(nonempty_predictions))
            else:
                predictions.append(dict.fromkeys(null_fields))
        return predictions
