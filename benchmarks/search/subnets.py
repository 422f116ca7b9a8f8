"""A cheaper substitute for Evaluate and Export: only the selected subnet runs on test, and on the documents."""

import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from pipeline.planning.plan import Plan
from stages.core.io import JsonDict, read_record, write_record
from stages.data.sequences import Array
from stages.data.shards import ShardSet
from stages.data.vector_search import iterate_stored_documents
from stages.export.backend import create_export_backend
from stages.export.latency import ExportedModel, LatencyBenchmark
from stages.models import serialization
from stages.tasks.evaluation_set import EvaluationSet, load_evaluation_sets
from stages.tasks.student_index import add_student_index_rankings


def _run_model(model: ExportedModel, eval_set: EvaluationSet) -> list[Array]:
    return model.session.compute_outputs(eval_set.rows, 1, eval_set.kind, model.head)


def _add_scores(model: ExportedModel, split: str, eval_set: EvaluationSet, encodes_documents: bool = False) -> None:
    predictions = eval_set.decode_predictions(_run_model(model, eval_set))
    if encodes_documents:
        documents = iterate_stored_documents(eval_set.documents)
        add_student_index_rankings(eval_set, {split: predictions}, documents, partial(_run_model, model))
    model.metrics[split] = eval_set.compute_scores(predictions)


def _measure_cpu_latency(model: ExportedModel, dev_set: EvaluationSet) -> float:
    """Return the mean CPU time of a request in milliseconds. Unlike wall time, other processes hardly affect it."""
    requests = [model.session.prepare_request(rows, dev_set.kind, model.head) for rows in model.benchmark_batches]
    requests[0]()  # A warm-up.
    start_time = time.process_time()
    for request in requests:
        request()
    return 1000 * (time.process_time() - start_time) / len(requests)


def _export_models(plan: Plan, dev_set: EvaluationSet, directory: Path) -> list[ExportedModel]:
    """Return the fp32 teacher, and then each subnet in fp32 and int8, with their latencies."""
    spec = plan.steps["measure"].spec
    benchmark = LatencyBenchmark(spec, create_export_backend(), dev_set.timed_rows, dev_set.kind)
    sources = [("teacher", plan.steps["teacher"].directory / "model", "fp32")]
    for name in spec.students:
        sources += [(name, plan.steps["prune"].directory / name, precision) for precision in ("fp32", "int8")]
    for name, model_directory, precision in sources:
        model = serialization.load_model(model_directory).eval()
        benchmark.add_model(name, model, precision, directory / f"{name}-{precision}", dev_set.timed_rows)
    for exported in benchmark.exported_models:
        exported.metrics["latency_ms"] = _measure_cpu_latency(exported, dev_set)
    return benchmark.exported_models


@torch.no_grad()
def measure_subnets(plan: Plan) -> JsonDict:
    """Return the metrics of the `teacher`, of all `students`, and of the `selected` one.

    That is the best on dev among those within `goal.min_speedup`, or the fastest if there is none.
    """
    eval_sets = load_evaluation_sets(ShardSet(plan.steps["shard-task"].directory))
    dev_set = eval_sets["dev"]
    with TemporaryDirectory() as directory:
        teacher, *students = _export_models(plan, dev_set, Path(directory))
    students.sort(key=lambda student: student.metrics["latency_ms"])
    max_latency_ms = teacher.metrics["latency_ms"] / plan.params.goal.min_speedup
    candidates = [student for student in students if student.metrics["latency_ms"] <= max_latency_ms] or students[:1]
    for student in candidates:
        _add_scores(student, "dev", dev_set)
    selected = max(candidates, key=lambda student: student.metrics["dev"][dev_set.primary_metric])
    teacher_scores_path = plan.workdir / "search" / f"teacher-{plan.steps['score-teacher'].key}.json"
    if not teacher_scores_path.exists():
        _add_scores(teacher, "test", eval_sets["test"])
        write_record(teacher_scores_path, {"test": teacher.metrics["test"]})
    teacher.metrics["test"] = read_record(teacher_scores_path)["test"]
    _add_scores(selected, "test", eval_sets["test"], encodes_documents=dev_set.documents is not None)
    return {"teacher": teacher.metrics, "students": [model.metrics for model in students], "selected": selected.metrics}
