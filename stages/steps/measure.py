"""The measure step: the teacher's and the students' predictions, scores and latency. `goal` does not affect it."""

from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from stages.config import ModelShape
from stages.core.io import JsonDict, read_record, write_record
from stages.core.phases import report_phase
from stages.core.process import get_processor_name
from stages.core.specs import MeasureSpec, StudentRef
from stages.core.step_files import PROJECTIONS_FILE
from stages.data.sequences import Array, PackedSequences
from stages.data.vector_search import iterate_stored_documents
from stages.distributed.context import DistributedContext, init_distributed
from stages.distributed.parallelize import parallelize_models
from stages.evaluation.inference import compute_row_outputs
from stages.evaluation.inference_batches import MAX_INFERENCE_BATCH_TOKENS
from stages.export.backend import create_export_backend
from stages.export.inputs import compute_trimmed_vocabulary, load_input_shards
from stages.export.latency import ExportedModel, LatencyBenchmark
from stages.export.session_inference import compute_session_outputs
from stages.gate.records import ModelMetrics, Precision
from stages.gate.rules import TEACHER
from stages.model_config import ModelConfig
from stages.models import serialization
from stages.models.base import Model
from stages.models.batch import Batch
from stages.objectives.image_features import cache_image_features
from stages.objectives.losses.relation import compute_relation_loss
from stages.report import analysis
from stages.report.annotation_audit import AnnotationAudit
from stages.report.records import RELATION_LOSS, Report, SuspectAnnotation
from stages.steps.annotator_report import build_annotator_report
from stages.tasks.evaluation_set import EvaluationSet, load_evaluation_sets
from stages.tasks.stored_predictions import PredictionsBySplit, load_predictions, save_predictions
from stages.tasks.student_index import RunModel, add_student_index_rankings

BYTES_PER_WEIGHT: dict[Precision, int] = {"fp32": 4, "int8": 1}
SEQ2SEQ_VOCABULARY_MATRICES = 3  # The embedding table in both graphs, and the decoder's output matrix.

OutputsBySplit = dict[str, list[Array]]  # A model's outputs for each row, by split name.


def _load_model(spec: MeasureSpec, name: str) -> Model:
    if name == TEACHER:
        return serialization.load_model(spec.steps["teacher"].path / "model").eval()
    return serialization.load_model(spec.steps["prune"].path / name).eval()


def _export_on_rank_zero(
    benchmark: LatencyBenchmark, name: str, model: Model, precision: Precision, path: Path, dev_rows: PackedSequences
) -> ExportedModel | None:
    """Add `model` to the benchmark on rank 0, which alone measures latency. Other ranks wait, and get None."""
    distributed = init_distributed()
    with (
        report_phase(f"Writing the {precision} graph of {name}"),
        distributed.suspend_collective_timeout("writing an ONNX graph"),
    ):
        if distributed.is_rank_zero:
            return benchmark.add_model(name, model, precision, path, dev_rows)
        return None


def _compute_total_relation_loss(
    model: Model, student: StudentRef, teacher_qkv: list[tuple[Batch, Tensor]], distributed: DistributedContext
) -> float:
    """Return the relation loss summed over all ranks' tokens. `teacher_qkv` has this rank's batches and targets."""
    relation_heads = read_record(student.step.path / "result.json")["relation_heads"]
    # A student may have a learned projection from its final states to queries, keys and values, which replace its own.
    projections = load_file(student.step.path / PROJECTIONS_FILE, str(model.device))
    weight = projections.get(f"projections.{student.shape}.weight")
    bias = projections.get(f"projections.{student.shape}.bias")
    total_loss = 0.0
    for batch, target in teacher_qkv:
        outputs = model(batch, logits=False, states=weight is not None, qkv_layer=student.shape.num_layers)
        qkv = outputs.qkv
        if weight is not None and bias is not None:
            fused_weight = weight.flatten(0, 1)  # [parts * output_size, hidden_size]
            qkv = torch.addmm(bias.flatten(), outputs.states[student.shape], fused_weight.T)
        total_loss += compute_relation_loss(target, [qkv], batch, relation_heads).item()
    return distributed.all_reduce_sum(torch.tensor(total_loss, dtype=torch.float64)).item()


def _compute_teacher_qkv(
    teacher: Model, layer: int, dev_rows: PackedSequences, distributed: DistributedContext
) -> list[tuple[Batch, Tensor]]:
    """Return this rank's batches, each with the queries, keys and values of the teacher's `layer`."""
    device = distributed.device
    batches = []
    for row_indices in dev_rows.batch_by_length(MAX_INFERENCE_BATCH_TOKENS[device.type]):
        batches.append(Batch.from_sequences(dev_rows.take(row_indices), device, torch.float32).to(device))
    with parallelize_models([teacher], distributed, torch.float32):
        local_batches = distributed.iterate_local_batches(batches)
        return [(batch, teacher(batch, logits=False, qkv_layer=layer).qkv) for batch in local_batches]


def _measure_without_task(spec: MeasureSpec, cache_directory: Path) -> Report | None:
    """Rank the students by relation loss on the corpus's held-out text. Only rank 0 returns a report."""
    distributed = init_distributed()
    corpus_shards = load_input_shards(spec)[0]
    dev_rows = corpus_shards.get_split("corpus_dev").rows
    benchmark = LatencyBenchmark(spec, create_export_backend(), dev_rows)
    teacher_qkv: list[tuple[Batch, Tensor]] = []
    metrics_by_name = {}
    for name in (TEACHER, *spec.students):
        model = _load_model(spec, name)
        exported = _export_on_rank_zero(benchmark, name, model, "fp32", cache_directory / name, dev_rows)
        if name == TEACHER:
            layer = spec.relation_layer or model.config.num_layers
            teacher_qkv = _compute_teacher_qkv(model, layer, dev_rows, distributed)
            total_loss = 0.0
        else:
            model.to(distributed.device)
            total_loss = _compute_total_relation_loss(model, spec.students[name], teacher_qkv, distributed)
        if exported:
            exported.metrics["dev"] = {RELATION_LOSS: total_loss / len(dev_rows.tokens)}
            metrics_by_name[name] = exported.metrics
    if not distributed.is_rank_zero:
        return None
    benchmark.measure_latency()
    teacher_metrics = metrics_by_name.pop(TEACHER)
    return Report(
        metric=RELATION_LOSS,
        teacher=teacher_metrics,
        students=metrics_by_name,
        rows={"dev": len(dev_rows)},
        chosen=None,
        verdict="",
    )


def _subtract_trimmed_size(metrics: ModelMetrics, config: ModelConfig, retained_token_count: int) -> None:
    """Reduce `size_mb` by the weights of the tokens that the export step will remove from the vocabulary."""
    removed_token_count = config.vocab_size - retained_token_count
    removed_million_weights = removed_token_count * config.hidden_size / 1e6
    if config.decoder:
        removed_million_weights *= SEQ2SEQ_VOCABULARY_MATRICES
    metrics["size_mb"] -= removed_million_weights * BYTES_PER_WEIGHT[metrics["precision"]]


class _TaskEvaluator:
    """Collects each model's predictions on dev and test, using every rank, and builds the report on rank 0."""

    def __init__(self, spec: MeasureSpec, cache_directory: Path, output_directory: Path) -> None:
        self.spec = spec
        self.cache_directory = cache_directory
        self.output_directory = output_directory
        self.task_shards = load_input_shards(spec)[0]
        self.distributed = init_distributed()
        self.eval_sets = load_evaluation_sets(self.task_shards)
        self.dev_set = self.eval_sets["dev"]
        self.retained_token_ids = compute_trimmed_vocabulary(spec)
        self.backend = create_export_backend()
        self.benchmark = LatencyBenchmark(spec, self.backend, self.dev_set.timed_rows, self.dev_set.kind)
        self.fp32_metrics: dict[str, ModelMetrics] = {}  # By model name, on rank 0.
        self.predictions: dict[tuple[str, Precision], PredictionsBySplit] = {}  # By name and precision.
        self.suspects: list[SuspectAnnotation] | None = None  # Set if the task has soft labels.
        self._subnet_outputs: dict[Path, dict[ModelShape, OutputsBySplit]] = {}  # By the supernet's directory.

    def evaluate_model(self, name: str) -> None:
        """Export the teacher or a student, and store its predictions. Every rank must call this."""
        model = _load_model(self.spec, name)
        exported = self._export_model(name, model, "fp32", self.cache_directory / name)
        if exported:
            self.fp32_metrics[name] = exported.metrics
        if "int8" in self.backend.precisions and (name == TEACHER or self.spec.packing.int8):
            self._evaluate_int8(name, model)

        predictions = self._load_stored_predictions(name, "fp32") or self._predict_in_fp32(name, model)
        self.predictions[name, "fp32"] = predictions
        if name == TEACHER:
            for split, eval_set in self.eval_sets.items():
                eval_set.teacher_predictions = predictions[split]

    def _load_stored_predictions(self, name: str, precision: Precision) -> PredictionsBySplit | None:
        """Return the predictions of the model `name` from the `score-teacher` step, or None if it has none."""
        if name == TEACHER and "score-teacher" in self.spec.steps:
            return load_predictions(self.spec.steps["score-teacher"].path, name, precision)
        return None

    def _predict_in_fp32(self, name: str, model: Model) -> PredictionsBySplit:
        if self.dev_set.kind.capabilities.has_candidate_lists:  # Each query has many long rows.
            return self._decode_predictions(self._run_supernet(self.spec.students[name]))
        predictions = self._decode_predictions(self._run_in_torch(model, is_teacher=name == TEACHER))
        if self.dev_set.documents is not None:
            self._search_own_index(predictions, partial(self._compute_set_outputs, model))
        return predictions

    def _export_model(self, name: str, model: Model, precision: Precision, path: Path) -> ExportedModel | None:
        exported = _export_on_rank_zero(self.benchmark, name, model, precision, path, self.dev_set.timed_rows)
        if exported and name != TEACHER and self.retained_token_ids is not None:
            _subtract_trimmed_size(exported.metrics, model.config, len(self.retained_token_ids))
        return exported

    def _evaluate_int8(self, name: str, model: Model) -> None:
        """Export `model` in int8 on rank 0, run that graph on every rank, and store its predictions."""
        path = self.cache_directory / f"{name}-int8"
        exported = self._export_model(name, model, "int8", path)
        if exported:
            self.fp32_metrics[name]["int8"] = exported.metrics
            session = exported.session
        else:
            session = self.backend.load_session(path, self.spec.serving.threads)
        stored_predictions = self._load_stored_predictions(name, "int8")
        if stored_predictions:
            self.predictions[name, "int8"] = stored_predictions
            return
        # A student skips test here, because the export step scores the selected student's int8 graph on it.
        splits = list(self.eval_sets) if name == TEACHER else ["dev"]
        run_model = partial(compute_session_outputs, session, model, self.spec.serving.batch_size, self.distributed)
        outputs = {}
        for split in splits:
            with report_phase(f"Scoring {path.name} on {split}"):
                outputs[split] = run_model(self.eval_sets[split])
        self.predictions[name, "int8"] = self._decode_predictions(outputs)
        if self.dev_set.kind.task.index == "student":
            self._search_own_index(self.predictions[name, "int8"], run_model)

    def _search_own_index(self, predictions: PredictionsBySplit, run_model: RunModel) -> None:
        assert self.dev_set.documents is not None
        documents = iterate_stored_documents(self.dev_set.documents)
        add_student_index_rankings(self.dev_set, predictions, documents, run_model)

    def _run_supernet(self, student: StudentRef) -> OutputsBySplit:
        """Return the outputs of `student`, from one pass that all subnets of its supernet share."""
        supernet_directory = student.step.path / "model"
        if supernet_directory not in self._subnet_outputs:
            supernet = serialization.load_supernet(supernet_directory).eval().to(self.distributed.device)
            outputs_by_shape: dict[ModelShape, OutputsBySplit] = {shape: {} for shape in supernet.shapes}
            for split, eval_set in self.eval_sets.items():
                outputs_by_subnet = compute_row_outputs(supernet, eval_set, self.distributed, torch.float32)
                for shape, outputs in zip(supernet.shapes, outputs_by_subnet, strict=True):
                    outputs_by_shape[shape][split] = outputs
            self._subnet_outputs[supernet_directory] = outputs_by_shape
        return self._subnet_outputs[supernet_directory][student.shape]

    def _run_in_torch(self, model: Model, is_teacher: bool) -> OutputsBySplit:
        images = self.task_shards.list_images(*self.eval_sets)
        cache_image_features(model, images, [self.cache_directory], self.distributed, torch.float32)
        if is_teacher:  # It may not fit on one device.
            with parallelize_models([model], self.distributed, torch.float32):
                if self.dev_set.kind.has_soft_labels:
                    audit = AnnotationAudit(self.task_shards, self.dev_set.kind)
                    self.suspects = audit.list_suspects(self._compute_outputs(model, audit.eval_sets))
                return self._compute_outputs(model, self.eval_sets)
        return self._compute_outputs(model.to(self.distributed.device), self.eval_sets)

    def _compute_outputs(self, model: Model, eval_sets: dict[str, EvaluationSet]) -> OutputsBySplit:
        return {split: self._compute_set_outputs(model, eval_set) for split, eval_set in eval_sets.items()}

    def _compute_set_outputs(self, model: Model, eval_set: EvaluationSet) -> list[Array]:
        outputs_by_subnet = compute_row_outputs(model, eval_set, self.distributed, torch.float32)
        return outputs_by_subnet[0]  # A saved model has a single subnet.

    def _decode_predictions(self, outputs: OutputsBySplit) -> PredictionsBySplit:
        return {split: self.eval_sets[split].decode_predictions(outputs[split]) for split in outputs}

    def build_report(self) -> Report:
        """Measure the evaluated models' latency and scores, and save their predictions. Only rank 0 may call this."""
        self.benchmark.measure_latency()
        bootstrap = analysis.PairedBootstrap(self.eval_sets)
        for exported in self.benchmark.exported_models:
            metrics = exported.metrics
            predictions = self.predictions[metrics["name"], metrics["precision"]]
            metrics.update(bootstrap.compute_scores(predictions))
            save_predictions(self.output_directory, metrics["name"], metrics["precision"], predictions)
        report = Report(
            metric=self.dev_set.metric_name,
            metrics={split: eval_set.metric_name for split, eval_set in self.eval_sets.items()},
            teacher=self.fp32_metrics[TEACHER],
            students={name: self.fp32_metrics[name] for name in self.spec.students},
            task=self.dev_set.kind.pipeline_tag,
            task_kind=self.dev_set.base_kind_name,
            rows={split: len(eval_set) for split, eval_set in self.eval_sets.items()},
            overlap=analysis.count_training_overlap(list(self.eval_sets), *load_input_shards(self.spec)),
            truncation=analysis.count_truncated_examples(self.task_shards),
            chosen=None,
            verdict="",
        )
        if self.dev_set.documents is not None:
            report["index"] = self.dev_set.kind.task.index or "teacher"
        if self.suspects is not None:
            report["annotator"] = build_annotator_report(self.spec, bootstrap, self.suspects)
        return report


def _measure_with_task(spec: MeasureSpec, cache_directory: Path, output_directory: Path) -> Report | None:
    """Score the models on the task's dev and test splits. Only rank 0 returns a report."""
    evaluator = _TaskEvaluator(spec, cache_directory, output_directory)
    for name in (TEACHER, *spec.students):
        evaluator.evaluate_model(name)
    if not evaluator.distributed.is_rank_zero:
        return None
    return evaluator.build_report()


@torch.no_grad()
def run(spec: MeasureSpec, output_directory: Path) -> JsonDict:
    """Write report.json, without a selection, and each model's predictions if there is a task."""
    cache_directory = output_directory / "cache"
    cache_directory.mkdir(exist_ok=True)
    if "shard-task" in spec.steps:
        report = _measure_with_task(spec, cache_directory, output_directory)
    else:
        report = _measure_without_task(spec, cache_directory)
    if report is not None:
        report["serving"] = spec.serving.model_dump() | {"processor": get_processor_name()}
        write_record(output_directory / "report.json", report)
    return {}
