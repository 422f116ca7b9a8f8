"""The steps that only search tasks have give the same files on two ranks as on one."""

import json
import time
from pathlib import Path

import numpy as np
import pytest

from stages import worker
from stages.core.specs import StepSpec
from stages.data import vector_search
from stages.evaluation import inference_batches
from stages.tasks.stored_predictions import load_predictions
from tests.helpers import search_data, tiny
from tests.helpers.process_group import run_ranks

BLOCK_DOCUMENTS = 48  # The last of three blocks has one batch, so rank 1 has no work in it.
BATCH_TOKENS = 128


def run_steps(specs_by_directory: dict[Path, StepSpec]) -> None:
    vector_search.BLOCK_DOCUMENTS = BLOCK_DOCUMENTS
    inference_batches.MAX_INFERENCE_BATCH_TOKENS["cpu"] = BATCH_TOKENS
    for directory, spec in specs_by_directory.items():
        worker.execute_step(spec, directory, time.time())


def test_two_ranks_equal_one(project, base_model: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(vector_search, "BLOCK_DOCUMENTS", BLOCK_DOCUMENTS)
    monkeypatch.setitem(inference_batches.MAX_INFERENCE_BATCH_TOKENS, "cpu", BATCH_TOKENS)
    search_data.configure_search_task(project, "reranking", embedder=str(base_model), top_k=4)
    project.params["teacher"]["model"] = str(tiny.save_model(tmp_path / "cross_encoder", labels=["score"]))
    project.run("score-teacher")
    steps = project.create_plan().steps
    specs_by_directory = {tmp_path / name: steps[name].spec for name in ("index", "mine", "score-teacher")}
    for directory in specs_by_directory:
        directory.mkdir()
    # An earlier attempt left a complete block, which every rank must skip.
    vector_search.get_vectors_path(tmp_path / "index", 0).hardlink_to(
        vector_search.get_vectors_path(steps["index"].directory, 0)
    )

    assert run_ranks(run_steps, specs_by_directory) == [None, None]

    for block_index in range(3):
        expected_vectors = np.load(vector_search.get_vectors_path(steps["index"].directory, block_index))
        actual_vectors = np.load(vector_search.get_vectors_path(tmp_path / "index", block_index))
        np.testing.assert_array_equal(actual_vectors, expected_vectors)
    assert json.loads((tmp_path / "mine/candidates.json").read_text()) == project.read_json("mine/candidates.json")
    for precision in ("fp32", "int8"):
        expected_predictions = load_predictions(steps["score-teacher"].directory, "teacher", precision)
        assert load_predictions(tmp_path / "score-teacher", "teacher", precision) == expected_predictions
