"""Exports the export step's candidates, and scores them as they are deployed."""

from functools import partial
from pathlib import Path
from typing import Any

from stages.core.phases import report_phase
from stages.core.specs import ExportSpec
from stages.data.sequences import Array
from stages.data.tokenizer import TextBatch, TextTokenizer
from stages.data.vector_search import iterate_stored_documents
from stages.export.backend import create_export_backend
from stages.export.inputs import load_input_shards
from stages.export.latency import ExportedModel, LatencyBenchmark
from stages.gate.evidence import measure_split
from stages.gate.records import ModelMetrics, Precision, SplitEvidence
from stages.gate.rules import TEACHER
from stages.models import serialization
from stages.report import analysis
from stages.tasks.evaluation_set import EvaluationSet, load_evaluation_sets
from stages.tasks.stored_predictions import load_predictions
from stages.tasks.student_index import add_student_index_rankings


class CandidateEvaluator:
    """Exports model directories, and scores each export on the dev and test splits, encoded with its own tokenizer.

    Attributes:
        cache_directory: Holds the exported files, and the students' model directories.
        model_directories: The Hugging Face model directory from which each export was made.
    """

    def __init__(self, spec: ExportSpec, cache_directory: Path) -> None:
        self.spec = spec
        self.cache_directory = cache_directory
        self.shards = load_input_shards(spec)[0]
        self.eval_sets = load_evaluation_sets(self.shards, spec.steps["measure"].path)
        self.dev_set = self.eval_sets["dev"]
        self.backend = create_export_backend()
        self.benchmark = LatencyBenchmark(spec, self.backend, self.dev_set.timed_rows, self.dev_set.kind)
        self.bootstrap = analysis.PairedBootstrap(self.eval_sets)
        self.model_directories: dict[ExportedModel, Path] = {}
        self._retokenized_sets: dict[tuple[Path, str], EvaluationSet] = {}
        self._predictions: dict[tuple[ExportedModel, str], list[Any]] = {}
        self._exports_with_own_index: set[ExportedModel] = set()

    def _get_eval_set(self, model_directory: Path, split: str) -> EvaluationSet:
        """Return `split`, tokenized again if the model in `model_directory` has a trimmed vocabulary."""
        eval_set = self.eval_sets[split]
        is_trimmed = self.spec.packing.trim_vocabulary and model_directory.is_relative_to(self.cache_directory)
        if not is_trimmed:
            return eval_set
        key = (model_directory, split)
        if key not in self._retokenized_sets:
            tokenizer = TextTokenizer(model_directory)
            self._retokenized_sets[key] = EvaluationSet(
                eval_set.kind, tokenizer, eval_set.texts, eval_set.targets, eval_set.documents
            )
        return self._retokenized_sets[key]

    def export_model(self, name: str, model_directory: Path, precision: Precision) -> ExportedModel:
        """Export a model to a new subdirectory of the cache, and add it to the latency benchmark."""
        path = self.cache_directory / str(len(self.model_directories)) / "model.onnx"
        path.parent.mkdir()
        with report_phase(f"Writing the {precision} graph of {name}"):
            model = serialization.load_model(model_directory).eval()
            dev_rows = self._get_eval_set(model_directory, "dev").timed_rows
            exported = self.benchmark.add_model(name, model, precision, path, dev_rows)
        self.model_directories[exported] = model_directory
        return exported

    def find_export_by_metrics(self, metrics: ModelMetrics) -> ExportedModel:
        """Return the export whose `metrics` attribute is the object `metrics`."""
        return next(exported for exported in self.model_directories if exported.metrics is metrics)

    def find_fp32_export(self, model_directory: Path) -> ExportedModel:
        """Return the fp32 export of `model_directory`."""
        return next(
            exported
            for exported, directory in self.model_directories.items()
            if directory == model_directory and exported.metrics["precision"] == "fp32"
        )

    def _run_export(self, exported: ExportedModel, eval_set: EvaluationSet) -> list[Array]:
        assert exported.head
        batch_size = self.spec.serving.batch_size
        return exported.session.compute_outputs(eval_set.rows, batch_size, eval_set.kind, exported.head)

    def _predict_once(self, exported: ExportedModel, split: str) -> list[Any]:
        key = (exported, split)
        if key not in self._predictions:
            with report_phase(f"Scoring {exported.metrics['name']} in {exported.metrics['precision']} on {split}"):
                eval_set = self._get_eval_set(self.model_directories[exported], split)
                self._predictions[key] = eval_set.decode_predictions(self._run_export(exported, eval_set))
        return self._predictions[key]

    def load_teacher_predictions(self, exported: ExportedModel, step_directory: Path) -> None:
        """Use the predictions of the `score-teacher` step in `step_directory` for the teacher's export."""
        stored_predictions = load_predictions(step_directory, TEACHER, exported.metrics["precision"])
        for split, predictions in stored_predictions.items():
            self._predictions[exported, split] = predictions
        self._exports_with_own_index.add(exported)

    def search_own_index(self, exported: ExportedModel) -> None:
        """Add the rankings of the export's own document vectors to its predictions, once, if the task has an index."""
        if self.dev_set.documents is None or exported in self._exports_with_own_index:
            return
        self._exports_with_own_index.add(exported)
        predictions = {split: self._predict_once(exported, split) for split in self.eval_sets}
        dev_set = self._get_eval_set(self.model_directories[exported], "dev")
        documents = iterate_stored_documents(self.dev_set.documents)
        add_student_index_rankings(dev_set, predictions, documents, partial(self._run_export, exported))

    def predict_split(self, exported: ExportedModel, split: str) -> list[Any]:
        """Return the predictions of `exported` on `split`, which are computed once."""
        if self.dev_set.kind.task.index == "student":
            self.search_own_index(exported)
        return self._predict_once(exported, split)

    def predict_texts(self, exported: ExportedModel, texts: TextBatch) -> list[Any]:
        """Return the predictions on `texts` of an export that has the teacher's vocabulary."""
        examples = EvaluationSet(self.dev_set.kind, self.shards.tokenizer, texts, targets=None)
        return examples.decode_predictions(self._run_export(exported, examples))

    def score_dev_split(self, exported: ExportedModel) -> float:
        """Add the dev scores to `exported.metrics`, and return the primary one."""
        scores = self.bootstrap.compute_scores({"dev": self.predict_split(exported, "dev")})
        exported.metrics.update(scores)
        return scores["dev"][self.dev_set.metric_name]

    def score_all_splits(self, exported: ExportedModel) -> dict[str, list[Any]]:
        """Add the dev and test scores to `exported.metrics`, and return the predictions by split."""
        predictions = {split: self.predict_split(exported, split) for split in self.eval_sets}
        exported.metrics.update(self.bootstrap.compute_scores(predictions))
        return predictions

    def measure_dev_evidence(self, metrics: ModelMetrics) -> SplitEvidence:
        """Return the evidence for the gate's dev rules, for the export that `metrics` belongs to."""
        predictions = self.predict_split(self.find_export_by_metrics(metrics), "dev")
        return measure_split(self.dev_set, predictions)
