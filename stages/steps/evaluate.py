"""The evaluate step: select a model by `goal` from the `measure` step's results, and write the report."""

from pathlib import Path

from stages.core.io import JsonDict, read_record
from stages.core.specs import EvaluateSpec
from stages.data.shards import ShardSet
from stages.gate.advice import TrainingEvidence, advise_setting
from stages.gate.evidence import measure_split, measure_test_split
from stages.gate.records import ModelMetrics, Shortfall, SplitEvidence
from stages.gate.rules import TEACHER
from stages.gate.selection import ModelSelector
from stages.report import analysis
from stages.report.page import read_report, write_report
from stages.report.records import Report, SelectedModel, list_student_variants
from stages.tasks.evaluation_set import load_evaluation_sets
from stages.tasks.stored_predictions import PredictionsBySplit, load_predictions


class _ReportBuilder:
    """Adds the selection and its evidence to the `measure` step's report."""

    def __init__(self, spec: EvaluateSpec, report: Report) -> None:
        self.spec = spec
        self.report = report
        self.shards = ShardSet(spec.steps["shard-task"].path)
        self.eval_sets = load_evaluation_sets(self.shards, spec.steps["measure"].path)
        self.dev_set = self.eval_sets["dev"]
        self.students = list_student_variants(report)
        self.selector = ModelSelector(spec.goal, report["teacher"], report["metric"], report.get("annotator"))

    def _load_predictions(self, model: ModelMetrics) -> PredictionsBySplit:
        return load_predictions(self.spec.steps["measure"].path, model["name"], model["precision"])

    def _measure_dev_evidence(self, model: ModelMetrics) -> SplitEvidence:
        return measure_split(self.dev_set, self._load_predictions(model)["dev"])

    def _add_test_evidence(self, selected: ModelMetrics) -> ModelMetrics:
        """Return a copy of `selected` with test results. An int8 student has none yet, and gets its fp32 model's."""
        tested_model = self.report["students"].get(selected["name"], selected)
        test_evidence = measure_test_split(self.eval_sets, self._load_predictions(tested_model))
        extended = selected.copy()
        extended["evidence"] = selected["evidence"] | test_evidence
        extended["against_teacher"] = tested_model["against_teacher"] | selected["against_teacher"]
        return extended

    def _collect_training_evidence(self) -> TrainingEvidence:
        round_count = sum(name.startswith("distill-") for name in self.spec.steps)
        result = read_record(self.spec.steps[f"distill-{round_count}"].path / "result.json")
        unused_corpora = self.spec.unused_corpora if self.dev_set.kind.supports_unlabelled_text else ()
        return TrainingEvidence(
            train_row_count=len(self.shards.get_split("train")),
            dev_row_count=len(self.dev_set),
            best_step_fraction=result.get("best_step", 0) / max(1, result["steps"]),
            next_effort=self.spec.next_effort,
            unused_corpora=unused_corpora,
        )

    def _add_disagreements(self, selected: ModelMetrics | None) -> None:
        """Analyze the selected student or, if there is none, the most accurate one."""
        student = selected
        if student is None or student["name"] == TEACHER:
            student = max(self.students, key=lambda model: model["dev"][self.report["metric"]])
        predictions = self._load_predictions(student)["dev"]
        self.report["differences"] = analysis.analyze_disagreements(student["name"], predictions, self.dev_set)

    def add_selection(self) -> None:
        """Select a student or else the int8 teacher, and add the verdict to the report."""
        report = self.report
        selected = self.selector.select_student(self.students, self._measure_dev_evidence)
        if selected is None:
            advice = advise_setting(self.selector, self.students, self._collect_training_evidence())
            report["shortfall"] = Shortfall(nearest=self.selector.describe_nearest_model(self.students), advice=advice)
            if self.spec.packing.int8:
                selected = self.selector.select_teacher(report["teacher"].get("int8"), self._measure_dev_evidence)
        if selected is not None:
            selected = self._add_test_evidence(selected)
            report["chosen"] = SelectedModel(name=selected["name"], precision=selected["precision"])
        report["verdict"] = self.selector.format_selection_summary(selected, self.students, report.get("shortfall"))
        report["violations"] = self.selector.list_violations(selected)
        self._add_disagreements(selected)


def run(spec: EvaluateSpec, output_directory: Path) -> JsonDict:
    """Write the report. Without a task, it has the measurements and no selection.

    Returns:
        The selected model's name as `chosen`, or the reason why there is none as `unmet`.
    """
    report = read_report(spec.steps["measure"].path)
    if "shard-task" in spec.steps:
        _ReportBuilder(spec, report).add_selection()
    write_report(output_directory, report, spec)
    if report["chosen"] is None:
        return {"chosen": None, "unmet": report["verdict"]}
    return {"chosen": report["chosen"]["name"], "unmet": None}
