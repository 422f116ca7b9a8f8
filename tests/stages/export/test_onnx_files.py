"""What another account or machine needs in order to open an ONNX export."""

import os
import stat

import numpy as np
import pytest

from stages.export.onnx import builder
from tests.helpers.paths import REPOSITORY_ROOT


@pytest.mark.parametrize("umask", [0o022, 0o027])
def test_external_data_has_the_mode_of_its_graph(tmp_path, monkeypatch, umask):
    monkeypatch.setattr(builder, "MAX_PROTOBUF_BYTES", 0)
    graph = builder.OnnxGraphBuilder(int8=False)
    output = graph.add_matmul("x", np.ones((32, 32), np.float32), np.zeros(32, np.float32))
    previous_umask = os.umask(umask)
    try:
        graph.write_model(tmp_path / "model.onnx", {"x": [1, 32]}, {output: [1, 32]})
    finally:
        os.umask(previous_umask)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    assert modes == dict.fromkeys(["model.onnx", "model.onnx.data"], 0o666 & ~umask)


def test_the_package_requires_the_minimum_onnxruntime_version():
    setup_script = REPOSITORY_ROOT / "setup.py"
    assert f'"onnxruntime>={builder.MIN_ONNXRUNTIME_VERSION}"' in setup_script.read_text()
