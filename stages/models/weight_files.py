"""Read and write the weight files of a Hugging Face model directory, without importing transformers."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from stages.core.errors import StillhouseError
from stages.model_config import WEIGHTS_FILE, ModelConfig, find_weight_files
from stages.models.layers.elastic import ElasticLinear, ElasticNorm

# Hugging Face weight names, each with a view of the corresponding weights of an elastic model.
NamedTensors = Iterator[tuple[str, Tensor]]

# In files, these tables begin with `position_offset` unused rows, which elastic models omit.
_POSITION_TABLE_PATTERN = re.compile("position_embeddings|embed_positions")


def write_json(path: Path, content: object) -> None:
    """Write a configuration file of a model directory."""
    path.write_text(json.dumps(content, indent=2))


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file, and raise `StillhouseError` if it is missing or corrupt."""
    try:
        return load_file(path)
    except (SafetensorError, FileNotFoundError) as error:
        raise StillhouseError(f"{path} is missing or corrupt ({error}). Copy or download it again.") from error


def read_model_weights(directory: Path) -> dict[str, Tensor]:
    """Read the weights of a model, which may be sharded over several files."""
    weights: dict[str, Tensor] = {}
    for path in find_weight_files(directory):
        weights.update(read_tensors(path))
    return weights


def copy_stored_weight(
    destination: Tensor, stored_weight: Tensor | None, name: str, directory: Path, config: ModelConfig
) -> None:
    """Copy the weight `name`, which was read from `directory`, into `destination`.

    Args:
        destination: A view of the elastic model's weight.
        stored_weight: The tensor in the file, or None if the file lacks it.
        name: The weight's Hugging Face name.
        directory: The model directory, for the error message.
        config: Supplies `position_offset`, the number of leading rows to drop from a position table.

    Raises:
        StillhouseError: If `stored_weight` is None or has the wrong shape.
    """
    if stored_weight is not None and _POSITION_TABLE_PATTERN.search(name):
        stored_weight = stored_weight[config.position_offset :]
    if stored_weight is None or stored_weight.shape != destination.shape:
        raise StillhouseError(
            f"{directory} has no weight {name} of the size that its config.json specifies. Save the model again."
        )
    destination.copy_(stored_weight)


def write_model_weights(weights: NamedTensors, directory: Path, config: ModelConfig) -> None:
    """Write `weights` to model.safetensors in fp32, with `position_offset` zero rows before position tables."""
    tensors = {}
    for name, weight in weights:
        if _POSITION_TABLE_PATTERN.search(name):
            unused_rows = weight.new_zeros(config.position_offset, weight.shape[1])
            weight = torch.cat([unused_rows, weight])
        tensors[name] = weight.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
    save_file(tensors, directory / WEIGHTS_FILE, {"format": "pt"})


def write_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """Write `tensors`, which may be views on any device, to a safetensors file."""
    save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, path, metadata)


def iterate_linear_weights(
    name: str, linear: ElasticLinear, input_size: int, output_size: int | None, part: int = 0, has_bias: bool = True
) -> NamedTensors:
    """Yield a subnet's slice of `linear`: the weight [output_size, input_size], then the bias [output_size].

    Args:
        name: The Hugging Face module name, to which `.weight` and `.bias` are appended.
        linear: The supernet's layer.
        input_size: The number of leading input channels to keep.
        output_size: The number of leading output channels to keep. None keeps all.
        part: The index of one of the fused layers in `linear`, such as 0, 1 or 2 for the query, key or value.
        has_bias: Whether the Hugging Face module has a bias.
    """
    yield f"{name}.weight", linear.weight.data[part, :output_size, :input_size]
    if has_bias:
        yield f"{name}.bias", linear.bias.data[part, :output_size]


def iterate_norm_weights(name: str, norm: ElasticNorm, hidden_size: int) -> NamedTensors:
    """Yield the parameters that `norm` has for `hidden_size`, as the normalization module `name`."""
    yield f"{name}.weight", norm.gains[str(hidden_size)].data
    if norm.biases:
        yield f"{name}.bias", norm.biases[str(hidden_size)].data
