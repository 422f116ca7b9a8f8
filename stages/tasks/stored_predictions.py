"""A model's predictions as a file, so that later steps can score them without running the model again."""

import base64
import io
import json
from pathlib import Path
from typing import Any

import numpy as np

PREDICTIONS_DIRECTORY = "predictions"
TYPE_KEY = "__type__"  # Marks a JSON object that encodes a value of a type that JSON lacks.
_COLLECTION_TYPES = {"tuple": tuple, "set": set, "frozenset": frozenset}

PredictionsBySplit = dict[str, list[Any]]


def _encode_value(value: Any) -> Any:
    """Return `value` in JSON types. Arrays, tuples and sets are tagged, because a metric may depend on the type."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list):
        return [_encode_value(item) for item in value]
    if isinstance(value, dict):
        return {key: _encode_value(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        buffer = io.BytesIO()
        np.save(buffer, value, allow_pickle=False)
        return {TYPE_KEY: "array", "value": base64.b64encode(buffer.getvalue()).decode()}
    for type_name, collection_type in _COLLECTION_TYPES.items():
        if isinstance(value, collection_type):
            return {TYPE_KEY: type_name, "value": _encode_value(list(value))}
    return value


def _decode_object(fields: dict[str, Any]) -> Any:
    type_name = fields.get(TYPE_KEY)
    if type_name is None:
        return fields
    if type_name == "array":
        return np.load(io.BytesIO(base64.b64decode(fields["value"])), allow_pickle=False)
    return _COLLECTION_TYPES[type_name](fields["value"])


def _get_predictions_path(step_directory: Path, name: str, precision: str) -> Path:
    return step_directory / PREDICTIONS_DIRECTORY / f"{name}-{precision}.json"


def save_predictions(step_directory: Path, name: str, precision: str, predictions: PredictionsBySplit) -> None:
    """Write the predictions of the model `name` in `precision` to a step's directory."""
    path = _get_predictions_path(step_directory, name, precision)
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(_encode_value(predictions)))


def load_predictions(step_directory: Path, name: str, precision: str) -> PredictionsBySplit:
    """Read what `save_predictions` wrote."""
    content = _get_predictions_path(step_directory, name, precision).read_bytes()
    predictions: PredictionsBySplit = json.loads(content, object_hook=_decode_object)
    return predictions
