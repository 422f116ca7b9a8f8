"""Projects for the benchmarks' data sets. Their steps are cached, so benchmarks share teachers and can resume."""

import argparse
import datetime
from collections.abc import Callable
from pathlib import Path

import yaml

from pipeline.console.summary import format_export_summary
from pipeline.planning.plan import Plan
from pipeline.runner import run_step
from stages.core.io import read_record


def create_benchmark_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "data", type=lambda name: Path(name).resolve(), help="the data directory: see docs/benchmarks.md"
    )
    parser.add_argument("--workdir", type=lambda name: Path(name).resolve(), default="runs")
    return parser


def create_plan_from_params(options: argparse.Namespace, name: str, **params: object) -> Plan:
    """Plan a project. Its `effort` is `quick` unless `params` sets it, so that a benchmark stays short."""
    params_path = options.workdir / "params" / f"{name}.yaml"
    params_path.parent.mkdir(parents=True, exist_ok=True)
    params_path.write_text(yaml.safe_dump({"effort": "quick"} | params))
    return Plan(str(params_path), str(options.workdir), str(datetime.date.today()))


def create_banking77_plan(options: argparse.Namespace, name: str, **params: object) -> Plan:
    task = {split: f"{options.data}/banking77/{split}.csv" for split in ("train", "test")} | {"label": "category"}
    return create_plan_from_params(options, f"banking77-{name}", task=task, **params)


def run_cases(description: str, *cases: Callable[[argparse.Namespace], None]) -> None:
    """Run the cases that `--only` selects. A case's name is its function's name without the prefix `run_`."""
    cases_by_name = {case.__name__.removeprefix("run_"): case for case in cases}
    parser = create_benchmark_parser(description)
    parser.add_argument("--only", nargs="+", choices=cases_by_name, default=cases_by_name)
    options = parser.parse_args()
    for name in options.only:
        cases_by_name[name](options)


def run_step_and_read_result(plan: Plan, step: str, record: str = "result.json") -> dict:
    run_step(plan, plan.steps[step])
    return read_record(plan.steps[step].directory / record)


def print_export_summary(plan: Plan) -> None:
    """Run the steps up to `export`, and print their summary or the reason why the goal is not met."""
    goal_violation = run_step_and_read_result(plan, "evaluate")["unmet"]
    if not goal_violation:
        plan.add_export_steps()
        goal_violation = run_step_and_read_result(plan, "export")["unmet"]
    print(goal_violation or format_export_summary(plan))
