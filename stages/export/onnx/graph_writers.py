"""The ONNX graph writer for each model class."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from stages.export.onnx.encoder_graph import write_encoder_graph
from stages.export.onnx.seq2seq_graph import write_seq2seq_graphs
from stages.export.onnx.traced_graph import write_traced_graph
from stages.models.architectures.bert import ElasticEncoder
from stages.models.architectures.seq2seq import ElasticSeq2Seq
from stages.models.base import Model

GraphWriter = Callable[[Any, Path, bool, bool], int]  # The signature of `write_graph`, for one model class.

# A class without an entry uses that of its nearest base class.
GRAPH_WRITERS: dict[type, GraphWriter] = {
    ElasticEncoder: write_encoder_graph,
    ElasticSeq2Seq: write_seq2seq_graphs,
    Model: write_traced_graph,
}


def get_graph_writer(model_class: type[Model]) -> GraphWriter:
    """Return the entry of `GRAPH_WRITERS` for `model_class`, or for its nearest base class that has one."""
    return next(GRAPH_WRITERS[base] for base in model_class.__mro__ if base in GRAPH_WRITERS)


def write_graph(model: Model, path: Path, int8: bool, uses_token_type_ids: bool) -> int:
    """Write `model` as ONNX, with dynamic batch and length axes, for inputs that are padded on the right.

    Returns:
        The total size in bytes of `path` and of any auxiliary files beside it.
    """
    writer = get_graph_writer(type(model))
    return writer(model, path, int8, uses_token_type_ids)
