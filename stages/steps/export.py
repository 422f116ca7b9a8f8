"""Export: the selected model as a Hugging Face model directory and an ONNX file, scored and timed as deployed."""

import logging
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from stages.core.errors import RetryableError
from stages.core.io import JsonDict
from stages.core.phases import report_phase
from stages.core.specs import ExportSpec
from stages.core.step_files import TRAINING_TEXT_HASHES_FILE, delete_checkpoints
from stages.core.timing import loading_timer
from stages.data.sequences import Array, compute_text_hash
from stages.data.shards import ShardSet
from stages.data.tokenizer import TextTokenizer
from stages.export.inputs import compute_trimmed_vocabulary
from stages.export.latency import ExportedModel
from stages.export.vocabulary import trim_tokenizer
from stages.gate.evidence import measure_test_split
from stages.gate.records import Advice, ModelMetrics, Precision, Shortfall
from stages.gate.rules import TEACHER, Violation, build_reference_metrics, filter_export_violations, find_dev_violations
from stages.gate.selection import ModelSelector
from stages.model_config import HeadConfig
from stages.models import serialization
from stages.report import analysis
from stages.report.page import read_report, write_model_card, write_report
from stages.report.records import BaselineVerdict, Report, SelectedModel
from stages.steps.export_evaluator import CandidateEvaluator
from stages.tasks import Kind, create_task_kind
from stages.tasks.stored_predictions import save_predictions

logger = logging.getLogger(__name__)

BASELINES = ("dropped_layers", "labels_only")  # Optional keys of `ExportSpec.steps`.


def _save_deployable_model(
    source_directory: Path, model_directory: Path, retained_token_ids: Array | None, shards: ShardSet
) -> None:
    """Save a model with its task settings and a truncating tokenizer, trimmed to `retained_token_ids` if given."""
    if retained_token_ids is None:
        model = serialization.load_model(source_directory)
    else:
        model = serialization.load_elastic_model(source_directory)
        model.words.table = model.words.table[retained_token_ids]  # The token embeddings.
        model.config = replace(model.config, vocab_size=len(retained_token_ids))
        model.trim_output_vocabulary(torch.from_numpy(retained_token_ids))
    serialization.save_pretrained_model(
        model, model.shapes[0], model_directory, source_directory, source_directory, shards.task_settings
    )
    if retained_token_ids is not None:
        trim_tokenizer(model_directory, retained_token_ids)
    TextTokenizer(model_directory).save_with_truncation(model_directory)


def _export_candidates(spec: ExportSpec, evaluator: CandidateEvaluator, student_name: str) -> list[ExportedModel]:
    """Export the student after and before the final fine-tuning, and return the exports in order of preference.

    int8 precedes fp32. In each precision the fine-tuned weights come first, and are omitted unless better on dev.
    """
    precisions = list(reversed(evaluator.backend.precisions))
    if not spec.packing.int8:
        precisions = [precision for precision in precisions if precision != "int8"]
    # Keyed by `is_fine_tuned`. The `finish` step is the final fine-tuning.
    source_directories = {True: spec.steps["finish"].path / "model", False: spec.steps["prune"].path / student_name}
    retained_token_ids = compute_trimmed_vocabulary(spec)

    # Both are keyed by (precision, is_fine_tuned).
    exports: dict[tuple[Precision, bool], ExportedModel] = {}
    dev_scores: dict[tuple[Precision, bool], float] = {}
    with report_phase("Exporting candidates", len(source_directories) * len(precisions), "models") as phase:
        for is_fine_tuned, source_directory in source_directories.items():
            model_directory = evaluator.cache_directory / f"finished-{is_fine_tuned}"
            _save_deployable_model(source_directory, model_directory, retained_token_ids, evaluator.shards)
            for precision in precisions:
                exported = evaluator.export_model(student_name, model_directory, precision)
                exported.metrics["finished"] = is_fine_tuned
                exports[precision, is_fine_tuned] = exported
                dev_scores[precision, is_fine_tuned] = evaluator.score_dev_split(exported)
                phase.advance()
    score_before = dev_scores["fp32", False]
    score_after = dev_scores["fp32", True]
    logger.info(f"The final fine-tuning changed the dev score from {score_before:.4f} to {score_after:.4f}.")

    candidates = []
    for precision in precisions:
        if dev_scores[precision, True] > dev_scores[precision, False]:
            candidates.append(exports[precision, True])
        candidates.append(exports[precision, False])
    return candidates


def _export_baselines(
    spec: ExportSpec, evaluator: CandidateEvaluator, precision: Precision
) -> dict[str, ExportedModel]:
    baselines = {}
    for name in BASELINES:
        if name in spec.steps:
            baselines[name] = evaluator.export_model(name, spec.steps[name].path / "model", precision)
    return baselines


def _update_teacher_latency(teacher_metrics: ModelMetrics, teacher_exports: list[ExportedModel]) -> None:
    """Replace the evaluate step's teacher latencies with those from the same benchmark run as the candidates."""
    for exported in teacher_exports:
        if exported.metrics["precision"] == "int8":
            teacher_metrics["int8"]["latency_ms"] = exported.metrics["latency_ms"]
        else:
            teacher_metrics["latency_ms"] = exported.metrics["latency_ms"]


def _collect_training_text_hashes(spec: ExportSpec, shards: ShardSet) -> Array:
    """Return the sorted hashes of the training texts, including those of the export that this run started from."""
    kind = create_task_kind(shards.task_settings)
    texts = map(kind.get_identifying_texts, shards.get_split("train").iterate_texts())
    hashes = [np.fromiter(map(compute_text_hash, texts), np.uint64)]
    if spec.earlier:
        earlier_path = spec.earlier.path / TRAINING_TEXT_HASHES_FILE
        if earlier_path.exists():  # Workdir cleanup may have deleted that export.
            hashes.append(np.load(earlier_path))
    return np.unique(np.concatenate(hashes))


def _supports_tfidf_baseline(kind: Kind, head: HeadConfig | None) -> bool:
    """Return whether the task maps whole texts to classes or to a number."""
    return head is not None and head.type == "sequence" and not (kind.has_entity_spans or kind.is_search)


def _add_tfidf_baseline(report: Report, evaluator: CandidateEvaluator, teacher: ExportedModel) -> None:
    """Add the baseline and its verdict to `report`, if the task has one. `teacher` labels unlabelled training rows."""
    if not _supports_tfidf_baseline(evaluator.dev_set.kind, teacher.head):
        return
    with loading_timer():
        from stages.report import linear_baseline  # Importing scikit-learn takes seconds.

    assert teacher.head
    spec = evaluator.spec
    label_texts = partial(evaluator.predict_texts, teacher)
    corpus = None
    if "shard-corpus" in spec.steps:
        corpus = ShardSet(spec.steps["shard-corpus"].path, chunk_length=evaluator.shards.manifest["max_length"])
    try:
        with report_phase("Training the TF-IDF baseline"):
            metrics = linear_baseline.measure_tfidf_baseline(
                evaluator.shards, teacher.head, evaluator.bootstrap, spec.serving, label_texts, corpus
            )
    except RetryableError:  # A corrupt shard, which a retry rebuilds.
        raise
    except Exception as error:  # The baseline is only a comparison, so it must not prevent the export.
        message = f"The TF-IDF baseline could not be trained: {error}"
        logger.warning(message)
        report["tfidf_verdict"] = BaselineVerdict(is_enough=False, message=message)
        return
    report["baselines"][linear_baseline.TFIDF_BASELINE] = metrics
    reference = build_reference_metrics(report["teacher"], report.get("annotator"))
    report["tfidf_verdict"] = linear_baseline.assess_tfidf_baseline(
        metrics, report["export"], reference, spec.goal, report["metric"]
    )


def _describe_rejected_student(student: ModelMetrics, violation: Violation) -> Shortfall:
    """Return the shortfall of a `student` that is within the goal's limits, but has a `violation` of a dev rule."""
    nearest = f"{student['name']} in {student['precision']}, which breaks the `{violation.rule}` rule"
    message = "Train longer, or raise `layers` or `hidden` in `distill`. Evaluate's report has the student's results."
    return Shortfall(nearest=nearest, advice=Advice(setting="distill", message=message))


def _select_export(
    report: Report, evaluator: CandidateEvaluator, candidates: list[ExportedModel], int8_teacher: ExportedModel | None
) -> ExportedModel | None:
    """Select one of a student's `candidates` or else `int8_teacher`, and record the selection in `report`."""
    selector = ModelSelector(evaluator.spec.goal, report["teacher"], report["metric"], report.get("annotator"))
    candidate_metrics = [candidate.metrics for candidate in candidates]
    metrics = selector.select_file(candidate_metrics, evaluator.measure_dev_evidence)
    if metrics is None and candidates:
        advice = Advice(setting="goal", message="Loosen `goal` slightly: this student met it before it was exported.")
        report["shortfall"] = Shortfall(nearest=selector.describe_nearest_model(candidate_metrics), advice=advice)
    student_violations = []
    if metrics is not None:
        student_violations = filter_export_violations(selector.goal, find_dev_violations(metrics))
    needs_fallback = metrics is None or bool(student_violations)
    if needs_fallback and int8_teacher is not None:
        evaluator.score_dev_split(int8_teacher)
        teacher_metrics = selector.select_teacher(int8_teacher.metrics, evaluator.measure_dev_evidence)
        if teacher_metrics is not None:  # Otherwise a rejected student is still written, for inspection.
            if metrics is not None:
                report["shortfall"] = _describe_rejected_student(metrics, student_violations[0])
            metrics = teacher_metrics

    selected = None
    if metrics is None:
        report["chosen"] = None
    else:
        selected = evaluator.find_export_by_metrics(metrics)
        if selected is not int8_teacher:
            evaluator.search_own_index(selected)
        metrics["evidence"].update(measure_test_split(evaluator.eval_sets, evaluator.score_all_splits(selected)))
        if selected is int8_teacher:
            report["chosen"] = SelectedModel(name=TEACHER, precision="int8")
    if int8_teacher is not None and not candidates:  # Evaluate selected the teacher.
        candidate_metrics = [int8_teacher.metrics]
    report["verdict"] = selector.format_selection_summary(metrics, candidate_metrics, report.get("shortfall"))
    report["violations"] = selector.list_violations(metrics)
    report["export"] = metrics
    return selected


def _write_model_files(evaluator: CandidateEvaluator, selected: ExportedModel, output_directory: Path) -> None:
    """Write the selected export's model directory and graphs, and the hashes of its training texts."""
    model_directory = evaluator.model_directories[selected]
    if selected.metrics["name"] == TEACHER:
        _save_deployable_model(model_directory, output_directory / "model", None, evaluator.shards)
    else:
        shutil.copytree(model_directory, output_directory / "model", dirs_exist_ok=True)
    shutil.copytree(selected.path.parent, output_directory, dirs_exist_ok=True)
    with report_phase("Writing the graphs for other libraries"):
        model = serialization.load_model(model_directory).eval()
        precisions: list[Precision] = ["fp32", selected.metrics["precision"]]
        for precision in dict.fromkeys(precisions):
            evaluator.backend.add_hub_files(
                model, output_directory / "model", precision, evaluator.benchmark.uses_token_type_ids
            )
    text_hashes = _collect_training_text_hashes(evaluator.spec, evaluator.shards)
    np.save(output_directory / TRAINING_TEXT_HASHES_FILE, text_hashes)
    dev_set = evaluator.dev_set
    if dev_set.documents is not None and dev_set.targets is None:  # The `index` rule's reference, once this is live.
        save_predictions(output_directory, TEACHER, "fp32", {"dev": list(dev_set.teacher_predictions or ())})


@torch.no_grad()
def run(spec: ExportSpec, output_directory: Path) -> JsonDict:
    """Write the report and, if a candidate is within the goal's limits, the model files and the model card.

    Returns:
        Under "unmet", the reason why no model was written, or None. In the latter case, also the selected export's
        "violations" of the gate's rules, and whether it "is_teacher".
    """
    # The prune step deleted the earlier checkpoints. The final fine-tuning and the baselines have written more.
    delete_checkpoints(spec.steps.values())
    cache_directory = output_directory / "cache"
    shutil.rmtree(cache_directory, ignore_errors=True)
    cache_directory.mkdir()
    report = read_report(spec.steps["evaluate"].path)
    chosen = report["chosen"]
    assert chosen is not None

    evaluator = CandidateEvaluator(spec, cache_directory)
    teacher_directory = spec.steps["teacher"].path / "model"
    teacher_exports = {
        precision: evaluator.export_model(TEACHER, teacher_directory, precision)
        for precision in evaluator.backend.precisions
    }
    if "score-teacher" in spec.steps:
        for teacher_export in teacher_exports.values():
            evaluator.load_teacher_predictions(teacher_export, spec.steps["score-teacher"].path)
    candidates = []
    if chosen["name"] != TEACHER:
        candidates = _export_candidates(spec, evaluator, chosen["name"])
    baselines = _export_baselines(spec, evaluator, chosen["precision"])
    evaluator.benchmark.measure_latency()
    _update_teacher_latency(report["teacher"], list(teacher_exports.values()))

    int8_teacher = teacher_exports.get("int8") if spec.packing.int8 else None
    selected = _select_export(report, evaluator, candidates, int8_teacher)
    for baseline in baselines.values():
        evaluator.score_all_splits(baseline)
    report["baselines"] = {name: baseline.metrics for name, baseline in baselines.items()}
    _add_tfidf_baseline(report, evaluator, int8_teacher or teacher_exports["fp32"])
    if selected is None:
        write_report(output_directory, report, spec)
        return {"unmet": f"Measured on the exported files: {report['verdict']}"}

    _write_model_files(evaluator, selected, output_directory)
    fp32_export = evaluator.find_fp32_export(evaluator.model_directories[selected])
    if fp32_export is not selected:
        evaluator.score_all_splits(fp32_export)
    report["folder"] = fp32_export.metrics  # The metrics of the fp32 Hugging Face directory, `model/`.
    is_teacher = selected is int8_teacher
    if not is_teacher:  # Otherwise the report keeps Evaluate's analysis of the best student.
        dev_predictions = evaluator.predict_split(selected, "dev")
        report["differences"] = analysis.analyze_disagreements(chosen["name"], dev_predictions, evaluator.dev_set)
    write_model_card(output_directory / "model" / "README.md", report, spec)
    write_report(output_directory, report, spec)
    return {"unmet": None, "violations": report["violations"], "is_teacher": is_teacher}
