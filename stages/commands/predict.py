"""`stillhouse predict`: write one record for each input row, in order."""

import queue
import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import tee
from pathlib import Path

from stages.commands.predict_input import InputRow, create_input_kind, read_input_rows
from stages.commands.predict_output import PredictionOutput, write_records
from stages.config import Column
from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.data.images import ImageRef
from stages.data.shard_writer import iterate_chunks
from stages.inference.predictor import Predictor
from stages.inference.probabilities import ProbabilityRequest
from stages.inference.streaming import CHUNK_ROWS, ExampleTexts, PredictionStream, count_characters
from stages.tasks import Kind

PIPE_BUFFER_ROWS = 1024
# A kept column with one of these names is written as `input_<name>`.
OUTPUT_FIELDS = frozenset(
    {"text", "text_pair", "image", "truncated", "top_k", "probabilities"}
    | {"label", "score", "labels", "scores", "entities", "answer", "start", "end"}
    | {"embedding", "tokens", "output", "box"}
)


def _iterate_available_chunks(rows: Iterable[InputRow]) -> Iterator[list[InputRow]]:
    """Yield the rows that a reader thread has buffered: large chunks from a fast pipe, single lines from a slow one.

    An empty chunk precedes each wait for input, so that the earlier rows' predictions are written.
    """
    buffer: queue.Queue[InputRow | None] = queue.Queue(PIPE_BUFFER_ROWS)

    def fill_buffer() -> None:
        for row in rows:
            buffer.put(row)
        buffer.put(None)  # The end of the input.

    threading.Thread(target=fill_buffer, daemon=True).start()
    while True:
        if buffer.empty():
            yield []
        items = [buffer.get()]
        for _ in range(buffer.qsize()):
            items.append(buffer.get())
        yield from _split_into_chunks(item for item in items if item is not None)
        if items[-1] is None:
            return


def _split_into_chunks(rows: Iterable[InputRow]) -> Iterator[list[InputRow]]:
    return iterate_chunks(rows, CHUNK_ROWS, lambda row: count_characters(row.texts))


def _iterate_until_error(rows: Iterable[InputRow], errors: list[Exception]) -> Iterator[InputRow]:
    """Yield `rows`. If reading one fails, append the exception to `errors` and stop."""
    try:
        yield from rows
    except Exception as error:
        errors.append(error)


def _iterate_row_chunks(rows: Iterable[InputRow], is_pipe: bool) -> Iterator[list[InputRow]]:
    """Yield `rows` in chunks. An empty chunk precedes an error, so that the earlier rows' predictions are written."""
    errors: list[Exception] = []
    valid_rows = _iterate_until_error(rows, errors)
    if is_pipe:
        yield from _iterate_available_chunks(valid_rows)
    else:
        yield from _split_into_chunks(valid_rows)
    if errors:
        yield []
        raise errors[0]


def _name_kept_columns(kept_columns: Sequence[Column], kind: Kind) -> list[str]:
    """Return an output field for each of `kept_columns` that is distinct from the prediction's and from the others."""
    used_names = {*OUTPUT_FIELDS, kind.prediction_field}
    names = []
    for column in kept_columns:
        name = f"column_{column}" if isinstance(column, int) else column
        while name in used_names:
            name = f"input_{name}"
        used_names.add(name)
        names.append(name)
    return names


def _format_text(kind: Kind, text: str) -> str:
    """Return `text` for the output. A tagging task terminates pre-split words with tabs, which become spaces."""
    if kind.default_text_format == "conll" and "\t" in text:
        return text.replace("\t", " ").rstrip()
    return text


def _build_input_fields(kind: Kind, texts: ExampleTexts) -> JsonDict:
    if isinstance(texts[0], ImageRef):
        return {"image": texts[0].name, "text": texts[1]}
    if len(texts) == 1:
        return {"text": _format_text(kind, texts[0])}
    return {"text": [_format_text(kind, text) for text in texts]}


def _iterate_record_chunks(
    stream: PredictionStream, kind: Kind, row_chunks: Iterable[list[InputRow]], kept_names: Sequence[str]
) -> Iterator[list[JsonDict]]:
    """Yield chunks of output records: a row's kept columns, its input, and its prediction."""
    chunks_to_predict, chunks_to_write = tee(row_chunks)
    example_chunks = ([row.texts for row in chunk] for chunk in chunks_to_predict)
    for predictions, chunk in zip(stream.predict_chunks(example_chunks), chunks_to_write, strict=True):
        records = []
        for row, prediction in zip(chunk, predictions, strict=True):
            kept_fields = dict(zip(kept_names, row.kept_values, strict=True))
            records.append(kept_fields | _build_input_fields(kind, row.texts) | prediction)
        yield records


def write_predictions(
    predictor: Predictor,
    path: Path,
    file_format: str | None,
    columns: JsonDict,
    task: str | None = None,
    images: Path | None = None,
    *,
    kept_columns: Sequence[Column] = (),
    probabilities: ProbabilityRequest | None = None,
    output: PredictionOutput | None = None,
) -> None:
    """Write a record for each row of `path`. An empty row gets a null prediction.

    Args:
        predictor: The loaded model.
        path: A table, a file with one text per line, an image, or `STANDARD_INPUT`.
        file_format: Overrides the format that the file extension implies.
        columns: Overrides the `text` and `image` columns that the model was trained on.
        task: For a model trained on a mixture, the name of the task that the rows belong to.
        images: The base directory of relative image paths. The default is the directory of `path`.
        kept_columns: The input columns to copy to each record.
        probabilities: The class probabilities to add to each record. By default there are none.
        output: The destination. The default is JSON Lines on standard output.
    """
    output = output or PredictionOutput()
    if output.path and output.path.exists() and output.path.samefile(path):
        raise StillhouseError(f"--output would overwrite the input, {path}. Name another file.")
    kind = create_input_kind(predictor.kind, task, columns)
    rows = read_input_rows(kind, path, file_format, bool(columns), images, kept_columns)
    stream = PredictionStream(predictor, probabilities or ProbabilityRequest())
    kept_names = _name_kept_columns(kept_columns, kind)
    is_pipe = not (path.is_file() or path.is_dir())
    row_chunks = _iterate_row_chunks(rows, is_pipe)
    write_records(_iterate_record_chunks(stream, kind, row_chunks, kept_names), output)
