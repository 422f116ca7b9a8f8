"""Runs a row's projects through the `luigi` command, and reads their results."""

import datetime
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import yaml

from benchmarks.suite.rows import MINILM_L6, Row
from benchmarks.suite.splits import SplitWriter
from pipeline.planning.model_preparation import ModelNotPreparedError, forbid_model_preparation
from pipeline.planning.plan import Plan
from pipeline.planning.score_plan import ScorePlan
from pipeline.workspace.steps import Step, has_result_file
from stages.core.io import JsonDict, read_record

GENERAL_CORPUS = "wiki_enwik8/articles.jsonl.gz"
SEEDS = (776, 1, 2)  # The first is the pipeline's default.


class Project(NamedTuple):
    """A params file and its workdir."""

    params_path: Path
    workdir: Path

    def run_task(self, task_name: str, *options: str) -> None:
        """Raise `subprocess.CalledProcessError` if the command fails."""
        command = [sys.executable, "-m", "luigi", "--module", "pipeline", task_name, *options]
        subprocess.run([*command, "--params", self.params_path, "--workdir", self.workdir], check=True)

    def find_plan(self) -> Plan | None:
        """Return None if no run has downloaded the teacher yet."""
        try:
            with forbid_model_preparation():
                return Plan(str(self.params_path), str(self.workdir), str(datetime.date.today()))
        except ModelNotPreparedError:
            return None

    def plan_score_step(self, model_directory: Path) -> Step:
        """Return the step of `Evaluate --model`."""
        today = str(datetime.date.today())
        return ScorePlan(str(self.params_path), str(self.workdir), today, "", str(model_directory)).step


class RowProjects:
    """Writes a row's data and params files under `<workdir>/suite`.

    Attributes:
        name: The row's name, with a suffix for its `short_run`.
    """

    def __init__(self, row: Row, data_directory: Path, workdir: Path, is_short: bool) -> None:
        self.row = row
        self.data_directory = data_directory
        self.workdir = workdir
        self.short_run = row.short_run if is_short else None
        self.name = f"{row.name}-short" if self.short_run else row.name
        max_rows_by_split = self.short_run.max_rows_by_split if self.short_run else None
        self.writer = SplitWriter(workdir / "suite" / self.name, max_rows_by_split)
        self.task = row.prepare_task(data_directory / row.name, self.writer)

    def create_project(self, suffix: str, params: JsonDict) -> Project:
        params_path = self.writer.write_file(f"{self.name}-{suffix}.yaml", yaml.safe_dump(params).encode())
        return Project(Path(params_path), self.workdir)

    def build_params(self, seed: int) -> JsonDict:
        """Return the row's data and teacher, as the sections of a params file."""
        teacher: JsonDict = {"model": MINILM_L6}
        if self.row.fine_tuned_teacher:
            teacher = {"model": self.row.fine_tuned_teacher, "train": False}
        general_corpus = str(self.data_directory / GENERAL_CORPUS)
        return {"task": self.task.settings, "teacher": teacher, "general_corpus": general_corpus, "seed": seed}

    def create_distillation_project(self, effort: str, seed: int) -> Project:
        params = self.build_params(seed)
        if not self.short_run:
            return self.create_project(f"{effort}-seed{seed}", params | {"effort": effort})
        params["teacher"].update(self.short_run.teacher_settings)
        duration = {"steps": self.short_run.steps, "batch_size": self.short_run.batch_size}
        params["distill"] = [{"method": "kd", "student": self.short_run.student} | duration]
        return self.create_project(f"seed{seed}", params)


class RunResult(NamedTuple):
    """One seed of a row. Scores are on test, in the row's metric.

    Attributes:
        student_name: The student that `select_student` chose, or None if none is small enough.
        scores: Of every student, by name.
        flop_reduction: The chosen student's.
        teacher_seconds: The duration of the teacher step.
        distillation_seconds: The duration of all rounds.
    """

    metric: str
    teacher_score: float
    student_name: str | None
    scores: dict[str, float]
    flop_reduction: float | None
    teacher_seconds: float
    distillation_seconds: float


def compute_flop_reduction(report: JsonDict, student_name: str) -> float:
    return report["teacher"]["flops_per_token"] / report["students"][student_name]["flops_per_token"]


def select_student(report: JsonDict, min_flop_reduction: int) -> str | None:
    """Return the best student on dev among those that are small enough. A tie goes to the smaller one.

    The reduction is rounded, as the targets are: 3x192 has an eighth of the weights of 6x384, but a quarter of its
    attention products.
    """
    students = report["students"]
    names = [name for name in students if round(compute_flop_reduction(report, name)) >= min_flop_reduction]

    def get_rank(name: str) -> tuple[float, float]:
        return students[name]["dev"][report["metric"]], compute_flop_reduction(report, name)

    return max(names, key=get_rank, default=None)


def list_round_steps(plan: Plan) -> list[Step]:
    return [step for name, step in plan.steps.items() if name.startswith("distill-")]


def read_step_result(step: Step) -> JsonDict:
    return read_record(step.directory / "result.json")


def read_run_result(row: Row, plan: Plan) -> RunResult | None:
    """Return None unless Evaluate has finished."""
    evaluate_directory = plan.steps["evaluate"].directory
    if not has_result_file(evaluate_directory):
        return None
    report = read_record(evaluate_directory / "report.json")
    metric = report["metrics"]["test"]
    student_name = select_student(report, row.flop_reduction)
    return RunResult(
        metric=metric,
        teacher_score=report["teacher"]["test"][metric],
        student_name=student_name,
        scores={name: student["test"][metric] for name, student in report["students"].items()},
        flop_reduction=compute_flop_reduction(report, student_name) if student_name else None,
        teacher_seconds=read_step_result(plan.steps["teacher"])["seconds"],
        distillation_seconds=sum(read_step_result(step)["seconds"] for step in list_round_steps(plan)),
    )
