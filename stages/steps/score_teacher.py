"""The score_teacher step: a search teacher's predictions on dev and test, which no change to the students repeats."""

from functools import partial
from pathlib import Path

import torch

from stages.core.io import JsonDict
from stages.core.phases import report_phase
from stages.core.specs import ScoreTeacherSpec
from stages.data.sequences import Array
from stages.data.shards import ShardSet
from stages.data.tokenizer import accepts_token_type_ids
from stages.data.vector_search import iterate_stored_documents
from stages.distributed.context import DistributedContext, init_distributed
from stages.distributed.parallelize import parallelize_models
from stages.evaluation.inference import compute_row_outputs
from stages.export.backend import ExportBackend, InferenceSession, create_export_backend
from stages.export.session_inference import compute_session_outputs
from stages.gate.records import Precision
from stages.gate.rules import TEACHER
from stages.models import serialization
from stages.models.base import Model
from stages.tasks.evaluation_set import EvaluationSet, load_evaluation_sets
from stages.tasks.stored_predictions import PredictionsBySplit, save_predictions
from stages.tasks.student_index import RunModel, add_student_index_rankings, mark_as_own_index


def _predict_splits(eval_sets: dict[str, EvaluationSet], run_model: RunModel, precision: str) -> PredictionsBySplit:
    predictions = {}
    for split, eval_set in eval_sets.items():
        with report_phase(f"Scoring the teacher in {precision} on {split}"):
            predictions[split] = eval_set.decode_predictions(run_model(eval_set))
    return predictions


def _load_int8_session(
    spec: ScoreTeacherSpec, model: Model, backend: ExportBackend, path: Path, distributed: DistributedContext
) -> InferenceSession:
    """Write the int8 graph to `path` on rank 0, and load it. Every rank must call this."""
    uses_token_type_ids = accepts_token_type_ids(spec.teacher.path / "model")
    with (
        report_phase("Writing the int8 graph of the teacher"),
        distributed.suspend_collective_timeout("writing an ONNX graph"),
    ):
        if distributed.is_rank_zero:
            path.parent.mkdir(exist_ok=True)
            backend.export_model(model, path, "int8", uses_token_type_ids)
    return backend.load_session(path, spec.serving.threads)


def _predict_in_int8(eval_sets: dict[str, EvaluationSet], run_model: RunModel) -> PredictionsBySplit:
    predictions = _predict_splits(eval_sets, run_model, "int8")
    dev_set = eval_sets["dev"]
    if dev_set.documents is not None and dev_set.kind.task.index == "student":
        add_student_index_rankings(dev_set, predictions, iterate_stored_documents(dev_set.documents), run_model)
    return predictions


def _predict_in_fp32(
    eval_sets: dict[str, EvaluationSet], model: Model, distributed: DistributedContext
) -> PredictionsBySplit:
    def run_model(eval_set: EvaluationSet) -> list[Array]:
        (outputs,) = compute_row_outputs(model, eval_set, distributed, torch.float32)
        return outputs

    with parallelize_models([model], distributed, torch.float32):
        predictions = _predict_splits(eval_sets, run_model, "fp32")
    if eval_sets["dev"].documents is not None:
        mark_as_own_index(predictions)
    return predictions


@torch.no_grad()
def run(spec: ScoreTeacherSpec, directory: Path) -> JsonDict:
    """Write the teacher's predictions in each precision of the export back end."""
    distributed = init_distributed()
    eval_sets = load_evaluation_sets(ShardSet(spec.shards.path))
    model = serialization.load_model(spec.teacher.path / "model").eval()
    backend = create_export_backend()
    predictions_by_precision: dict[Precision, PredictionsBySplit] = {}
    if "int8" in backend.precisions:  # It precedes fp32, which may shard `model`.
        session = _load_int8_session(spec, model, backend, directory / "cache" / "teacher-int8", distributed)
        run_session = partial(compute_session_outputs, session, model, spec.serving.batch_size, distributed)
        predictions_by_precision["int8"] = _predict_in_int8(eval_sets, run_session)
    predictions_by_precision["fp32"] = _predict_in_fp32(eval_sets, model, distributed)
    if distributed.is_rank_zero:
        for precision, predictions in predictions_by_precision.items():
            save_predictions(directory, TEACHER, precision, predictions)
    return {}
