"""Compare default students with their targets, with papers and with alternatives: `python -m benchmarks.suite DATA`.

Every step and every alternative is cached in the workdir, so the same command resumes.
"""

import argparse
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from benchmarks import jobs
from benchmarks.suite.alternatives import Alternatives
from benchmarks.suite.rows import ROWS_BY_NAME
from benchmarks.suite.runs import SEEDS, RowProjects, list_round_steps, read_run_result
from benchmarks.suite.tables import RowResults, format_curve, format_results
from pipeline.planning.plan import Plan
from pipeline.workspace.steps import has_result_file
from stages.config import CYCLE_LENGTHS_BY_EFFORT, Params

DEFAULT_EFFORT = Params.model_validate({"task": {"train": "train.csv"}}).resolved_effort  # That of every row's kind.
ALTERNATIVE_TUNERS = {
    "model2vec": Alternatives.tune_model2vec,
    "setfit": Alternatives.tune_setfit,
    "fine-tuning": Alternatives.tune_fine_tuning,
}

ResultT = TypeVar("ResultT")


def parse_options() -> argparse.Namespace:
    parser = jobs.create_benchmark_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS_BY_NAME, default=list(ROWS_BY_NAME), help="the rows to run")
    parser.add_argument("--effort", choices=CYCLE_LENGTHS_BY_EFFORT, default=DEFAULT_EFFORT)
    parser.add_argument("--seeds", type=int, choices=range(1, len(SEEDS) + 1), help="default: 3 for small sets, or 1")
    parser.add_argument(
        "--alternatives",
        nargs="*",
        choices=ALTERNATIVE_TUNERS,
        default=list(ALTERNATIVE_TUNERS),
        help="those to train besides TF-IDF (default: all). Cached results are always printed",
    )
    parser.add_argument("--no-alternatives", dest="alternatives", action="store_const", const=[], help="only TF-IDF")
    parser.add_argument("--finished-only", action="store_true", help="print what is finished, and train nothing")
    parser.add_argument("--short", action="store_true", help="on the large sets, train one student briefly on a sample")
    parser.add_argument("--curves", action="store_true", help="also print dev scores against training tokens")
    return parser.parse_args()


class Suite:
    """Runs rows and their alternatives. A failure is recorded in `failures`, and the other work continues."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.failures: list[str] = []

    def _attempt(self, description: str, action: Callable[[], ResultT]) -> ResultT | None:
        try:
            return action()
        except Exception as error:
            traceback.print_exc()
            self.failures.append(f"{description}: {error}")
            return None

    def _print_curve(self, description: str, plan: Plan) -> None:
        *_, last_round = list_round_steps(plan)
        if has_result_file(last_round.directory):
            print(f"\nDev scores of {description}:\n{format_curve(last_round)}", flush=True)

    def run_row(self, projects: RowProjects) -> tuple[RowResults, list[Plan]]:
        """Run each seed through Evaluate. Return the results, and the plans of the finished seeds."""
        options = self.options
        row = projects.row
        label = projects.name
        results = RowResults(row, label, options.seeds or row.seed_count)
        finished_plans = []
        for seed in SEEDS[: results.seed_count]:
            description = f"{label}, seed {seed}"
            project = projects.create_distillation_project(options.effort, seed)
            if not options.finished_only:
                self._attempt(description, partial(project.run_task, "Evaluate"))
            plan = self._attempt(description, project.find_plan)
            if plan is None:
                continue
            if options.curves:
                self._print_curve(description, plan)
            run = read_run_result(row, plan)
            if run:
                results.runs.append(run)
                finished_plans.append(plan)
        return results, finished_plans

    def add_alternatives(self, projects: RowProjects, results: RowResults, plans: list[Plan]) -> None:
        """Add TF-IDF for each of `plans`, and the other alternatives for the first."""
        if not plans:
            return
        may_train = not self.options.finished_only
        names = ["fine-tuning"]
        if projects.row.is_classification:
            names = list(ALTERNATIVE_TUNERS)
            for plan in plans:
                tfidf = self._attempt(f"{results.label}, TF-IDF", Alternatives(projects, plan, may_train).tune_tfidf)
                if tfidf:
                    results.tfidf_scores.append(tfidf.best.test_score)
                if tfidf and plan is plans[0]:
                    results.alternatives.append(tfidf)
        for name in names:
            alternatives = Alternatives(projects, plans[0], may_train and name in self.options.alternatives)
            tuned = self._attempt(f"{results.label}, {name}", partial(ALTERNATIVE_TUNERS[name], alternatives))
            if tuned:
                results.alternatives.append(tuned)


def main() -> None:
    options = parse_options()
    suite = Suite(options)
    completed_rows = []
    for name in options.only:
        projects = RowProjects(ROWS_BY_NAME[name], options.data, options.workdir, options.short)
        results, plans = suite.run_row(projects)
        completed_rows.append((projects, results, plans))
    for projects, results, plans in completed_rows:  # Last, so that they delay no row.
        suite.add_alternatives(projects, results, plans)
    short_note = ", but `--short` on the large sets" if options.short else ""
    print(f"\n`effort: {options.effort}`{short_note}. {format_results([results for _, results, _ in completed_rows])}")
    if suite.failures:
        sys.exit("\n".join(["Failed:", *suite.failures]))


if __name__ == "__main__":
    main()
