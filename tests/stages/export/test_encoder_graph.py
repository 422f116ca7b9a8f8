"""The operators that ONNX Runtime executes for an encoder's graph."""

import onnx
import onnxruntime
import pytest

from stages.export.onnx.encoder_graph import write_encoder_graph
from stages.export.onnx.row_isolation import has_operator
from stages.models import serialization


@pytest.mark.parametrize("int8", [False, True])
def test_runtime_does_not_fuse_residual_norms_into_the_slower_operator(base_model, tmp_path, int8):
    graph_path = tmp_path / "model.onnx"
    write_encoder_graph(serialization.load_model(base_model), graph_path, int8, uses_token_type_ids=True)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(graph_path, options, ["CPUExecutionProvider"])
    optimized_graph = onnx.load(options.optimized_model_filepath)
    assert has_operator(optimized_graph, "LayerNormalization")
    assert not has_operator(optimized_graph, "SkipLayerNormalization")
