"""Formats the suite's results. Scores are percentages."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from benchmarks.suite.alternatives import TunedAlternative, format_settings
from benchmarks.suite.rows import Row
from benchmarks.suite.runs import RunResult, read_step_result
from pipeline.console.summary import format_table
from pipeline.workspace.steps import Step
from stages.core.io import read_record

RESULT_COLUMNS = (
    "data", "seeds", "metric", "teacher", "student", "score", "kept", "fewer FLOPs", "teacher training",
    "distillation", "target", "result",
)  # fmt: skip
ALTERNATIVE_COLUMNS = ("data", "model", "test", "training", "trials", "settings chosen on dev")


@dataclass
class RowResults:
    """What has finished of a row.

    Attributes:
        label: The row's name, with a suffix if it is the short run.
        seed_count: The number of seeds that were requested.
        runs: The finished seeds.
        tfidf_scores: TF-IDF's test scores, for those of `runs` that have one.
        alternatives: For the first of `runs`.
    """

    row: Row
    label: str
    seed_count: int
    runs: list[RunResult] = field(default_factory=list)
    tfidf_scores: list[float] = field(default_factory=list)
    alternatives: list[TunedAlternative] = field(default_factory=list)


def _format_minutes(seconds: float) -> str:
    return f"{seconds / 60:.1f} min"


def _format_verdict(results: RowResults, student_score: float, teacher_score: float) -> str:
    verdict = "met" if results.row.is_target_met(student_score, teacher_score) else "missed"
    shape = results.row.shape_above_tfidf
    if not shape:
        return verdict
    runs = results.runs
    if len(results.tfidf_scores) < len(runs) or any(shape not in run.scores for run in runs):
        return f"{verdict}; {shape} not compared with TF-IDF"
    shape_score = fmean(run.scores[shape] for run in runs)
    tfidf_score = fmean(results.tfidf_scores)
    comparison = "above" if shape_score > tfidf_score else "not above"
    return f"{verdict}; {shape} {100 * shape_score:.1f} is {comparison} TF-IDF {100 * tfidf_score:.1f}"


def _format_result_cells(results: RowResults) -> list[str]:
    runs = results.runs
    cells = {
        "data": results.label,
        "seeds": f"{len(runs)} of {results.seed_count}",
        "target": results.row.format_target(),
    }
    cells["result"] = "no student is small enough" if runs else "not finished"
    if runs:
        cells["metric"] = runs[0].metric
        teacher_score = fmean(run.teacher_score for run in runs)
        cells["teacher"] = f"{100 * teacher_score:.1f}"
        cells["distillation"] = _format_minutes(fmean(run.distillation_seconds for run in runs))
        if not results.row.fine_tuned_teacher:
            cells["teacher training"] = _format_minutes(fmean(run.teacher_seconds for run in runs))
        student_names = [run.student_name for run in runs if run.student_name]
        if len(student_names) == len(runs):
            student_score = fmean(run.scores[name] for run, name in zip(runs, student_names, strict=True))
            cells["student"] = "/".join(dict.fromkeys(student_names))
            cells["score"] = f"{100 * student_score:.1f}"
            cells["fewer FLOPs"] = f"{min(run.flop_reduction or 0 for run in runs):.1f}x"
            cells["result"] = _format_verdict(results, student_score, teacher_score)
            if teacher_score:
                cells["kept"] = f"{student_score / teacher_score:.1%}"
    return [cells.get(column, "-") for column in RESULT_COLUMNS]


def _format_alternative_rows(results: RowResults) -> list[list[str]]:
    if not results.alternatives:
        return []
    table_rows = []
    run = results.runs[0]
    if run.student_name:
        score = f"{100 * run.scores[run.student_name]:.1f}"
        minutes = _format_minutes(run.teacher_seconds + run.distillation_seconds)
        table_rows.append([results.label, "stillhouse", score, minutes, "1 of 1", run.student_name])
    for name, best, finished_count, trial_count in results.alternatives:
        cells = [results.label, name, f"{100 * best.test_score:.1f}", _format_minutes(best.seconds)]
        table_rows.append([*cells, f"{finished_count} of {trial_count}", format_settings(best.settings)])
    return table_rows


def format_results(all_results: Sequence[RowResults]) -> str:
    """Return the table of targets, the table of alternatives and the published figures."""
    table = format_table([RESULT_COLUMNS, *map(_format_result_cells, all_results)])
    sections = [f"Test scores and times, as means over the finished seeds:\n{table}"]
    alternative_rows = [cells for results in all_results for cells in _format_alternative_rows(results)]
    if alternative_rows:
        table = format_table([ALTERNATIVE_COLUMNS, *alternative_rows])
        sections.append(f"Alternatives, for the first finished seed. The time is that of the chosen trial:\n{table}")
    rows = [results.row for results in all_results]
    published_lines = [f"{row.name}: {'; '.join(row.published)}" for row in rows if row.published]
    if published_lines:
        sections.append("\n".join(["Published scores and speed-ups, with other teachers:", *published_lines]))
    return "\n\n".join(sections)


def format_curve(step: Step) -> str:
    """Return each subnet's dev score against training tokens, for a finished round.

    curves.json counts steps, so the tokens are interpolated from the round's total.
    """
    result = read_step_result(step)
    tokens_per_step = result["tokens"] / max(1, result["steps"])
    shapes = list(result["dev"])
    table_rows = [["step", "tokens", *shapes]]
    for step_number, _wall_time, scalars in read_record(step.directory / "curves.json")["points"]:
        if f"dev/{shapes[0]}" in scalars:
            scores = [f"{100 * scalars[f'dev/{shape}']:.1f}" for shape in shapes]
            table_rows.append([f"{step_number:,}", f"{step_number * tokens_per_step:,.0f}", *scores])
    return format_table(table_rows)
