"""Queries about a saved model that combine its configuration with its other files."""

import json
from pathlib import Path

from stages.config import ModelShape
from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.model_config.encoder import ModelConfig
from stages.model_config.files import SUPERNET_FILE, read_raw_config

# The keys under `stillhouse` in config.json that are not task settings.
_NON_TASK_KEYS = ("format", "head", "pooling", "crf")
_SAFETENSORS_HEADER_LENGTH_BYTES = 8


def check_head_is_supported(directory: Path, name: str) -> None:
    """Reject the model in `directory`, which the user calls `name`, if it has a head that cannot be run unchanged."""
    head = ModelConfig.from_directory(directory).head
    if head and head.unsupported_reason:
        raise StillhouseError(f"{name} {head.unsupported_reason}")


def infer_task_from_head(directory: Path) -> JsonDict | None:
    """Return a fine-tuned model's task settings: those saved in config.json, or else those that its head implies."""
    head = ModelConfig.from_directory(directory).head
    metadata = read_raw_config(directory).get("stillhouse", {})
    if "kind" in metadata:
        return {name: value for name, value in metadata.items() if name not in _NON_TASK_KEYS}
    if head is None:
        return None
    return head.task_settings


def read_supernet_shapes(directory: Path) -> list[ModelShape]:
    """Return the shapes of a supernet's subnets, largest first. Any other model has one shape."""
    supernet_path = directory / SUPERNET_FILE
    if not supernet_path.exists():
        return [ModelConfig.from_directory(directory).shape]
    # A safetensors file starts with the length of its JSON header. safetensors' reader would import a tensor library.
    with supernet_path.open("rb") as file:
        header_length = int.from_bytes(file.read(_SAFETENSORS_HEADER_LENGTH_BYTES), "little")
        header = json.loads(file.read(header_length))
    supernet_metadata = json.loads(header["__metadata__"]["supernet"])
    return [ModelShape(*sizes) for sizes in supernet_metadata["shapes"]]
