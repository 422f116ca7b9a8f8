"""The `ExportBackend` contract, and the table of ONNX graph writers."""

import subprocess
import sys

import numpy as np
import pytest

from stages.data.tokenizer import save_tokenizer
from stages.export.backend import create_export_backend
from stages.export.onnx.encoder_graph import write_encoder_graph
from stages.export.onnx.graph_writers import get_graph_writer
from stages.export.onnx.traced_graph import write_traced_graph
from stages.inference.predictor import Predictor
from stages.models import serialization
from stages.models.architectures.bert import ElasticEncoder
from stages.models.architectures.huggingface import HuggingFaceEncoder
from tests.helpers import tiny
from tests.helpers.paths import REPOSITORY_ROOT

BACKEND = create_export_backend()
PREDICT_WITHOUT_TORCH = """
import sys
from pathlib import Path
from stages.inference.predictor import Predictor

Predictor(Path(sys.argv[1])).predict([["the old owl"]], 1)
assert "torch" not in sys.modules
"""


@pytest.mark.parametrize("precision", BACKEND.precisions)
def test_partitions_of_a_session_concatenate_to_its_outputs(tmp_path, precision):
    predictor = Predictor(tiny.save_model(tmp_path / "model", labels=["a", "b"]))
    path = tmp_path / "model.onnx"
    assert BACKEND.export_model(predictor.model, path, precision, False) == path.stat().st_size
    session = BACKEND.load_session(path, 1)
    arguments = (tiny.generate_random_sequences([4, 9, 6, 3, 7]), 2, predictor.kind, predictor.head)
    partitions = [session.compute_outputs(*arguments, rank, 2) for rank in range(2)]
    assert [len(partition) for partition in partitions] == [4, 1]
    np.testing.assert_array_equal(partitions[0] + partitions[1], session.compute_outputs(*arguments))


def test_model_class_uses_the_graph_writer_of_its_nearest_base_class():
    class DerivedEncoder(ElasticEncoder):
        pass

    assert get_graph_writer(DerivedEncoder) is write_encoder_graph
    assert get_graph_writer(HuggingFaceEncoder) is write_traced_graph


def test_predicting_with_an_export_does_not_import_torch(tmp_path):
    model_directory = tiny.save_model(tmp_path / "model", labels=["a", "b"])
    save_tokenizer(model_directory, 32, model_directory)
    BACKEND.export_model(serialization.load_model(model_directory), tmp_path / "model.onnx", "fp32", True)
    subprocess.run([sys.executable, "-c", PREDICT_WITHOUT_TORCH, tmp_path], cwd=REPOSITORY_ROOT, check=True)
