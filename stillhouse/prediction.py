"""Predictions in the caller's process, equal to those of `stillhouse predict`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TypedDict, cast

from stages.commands.predict_input import parse_examples
from stages.core.errors import StillhouseError
from stages.data.sequences import Array
from stages.inference import predictor
from stages.inference.probabilities import ProbabilityRequest
from stages.inference.streaming import PredictionStream, iterate_example_chunks
from stages.tasks.examples import PredictedEntity

# A text, a pair of texts, or an image's path followed by any text.
Example = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class ClassScore(TypedDict):
    """A class and its probability."""

    label: str
    score: float


class Prediction(TypedDict, total=False):
    """One example's prediction. The task kind determines the fields, which are None for an empty text."""

    label: str | None
    score: float | None
    labels: list[str] | None
    scores: list[float]
    top_k: list[ClassScore] | None
    probabilities: dict[str, float] | None
    entities: list[PredictedEntity] | None
    answer: str | None
    start: int | None
    end: int | None
    embedding: Array | None
    tokens: list[str] | None
    output: str | None
    box: list[float]
    truncated: bool


def _list_fields(example: object, index: int) -> list[str]:
    fields = example if isinstance(example, list | tuple) else [example]
    for value in fields:
        if not isinstance(value, str | os.PathLike):
            raise StillhouseError(f"texts[{index}] holds a value of type {type(value).__name__}. Pass text or a pair.")
    return [str(value) for value in fields]


class Predictor:
    """Runs a saved model with ONNX Runtime. One instance must not be used by several threads at once.

    Args:
        directory: An export, a project's `live` link, an export's ONNX file, or a Hugging Face model directory.
        kind: The `module:Class` of the plugin task kind that the model was trained with, which is then imported.
        documents: For a retrieval model, encode documents instead of queries. A pair is then a title and a text.

    Raises:
        StillhouseError: If `directory` holds no usable model.
    """

    def __init__(self, directory: str | os.PathLike[str], kind: str | None = None, documents: bool = False) -> None:
        self._predictor = predictor.Predictor(Path(directory), allowed_kind=kind, encodes_documents=documents)

    def predict(
        self, texts: Iterable[Example], top_k: int | None = None, probabilities: bool = False
    ) -> list[Prediction]:
        """Return one prediction for each item of `texts`, in order.

        Args:
            texts: Texts, pairs of texts, or for an image model each image's path followed by any text.
            top_k: For a classifier, the number of most probable classes to list under `top_k`.
            probabilities: For a classifier, whether to map every class to its probability under `probabilities`.

        Raises:
            StillhouseError: If an item does not suit the model. The message has its index.
        """
        if isinstance(texts, str):
            raise StillhouseError("`texts` is one string. Pass a list of texts, such as [text].")
        if isinstance(texts, Mapping) or hasattr(texts, "columns"):  # Iterating over it would give column names.
            raise StillhouseError("`texts` is a mapping or a table. Pass one of its columns, or a list of pairs.")
        stream = PredictionStream(self._predictor, ProbabilityRequest(top_k, probabilities))
        located_fields = ((f"texts[{index}]", _list_fields(example, index)) for index, example in enumerate(texts))
        kind = self._predictor.kind
        examples = parse_examples(kind, located_fields, keep_whitespace=kind.returns_offsets)
        predictions = chain.from_iterable(stream.predict_chunks(iterate_example_chunks(examples)))
        return cast(list[Prediction], list(predictions))
