"""Time the whole command, from a CSV file to evaluated students, against another checkout of stillhouse.

The data is a sample of the STS Benchmark, on which no default was tuned. This checkout runs at `effort: quick`, and
the other with its defaults. Neither reuses a step.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import yaml

from benchmarks.suite.splits import sample_in_order
from pipeline.console.summary import format_table
from stages.core.io import JsonDict, read_record

ROW_COUNTS = {"train": 500, "dev": 300, "test": 1000}
STEPS = ("teacher", "distill-1", "distill-2")


def write_task(data_directory: Path, output_directory: Path) -> JsonDict:
    """Write the splits, and return the `task` section for them."""
    task: JsonDict = {"kind": "regression", "text": ["first", "second"], "label": "score"}
    for split, row_count in ROW_COUNTS.items():
        with (data_directory / f"stsb/stsb-en-{split}.csv").open(newline="") as file:
            rows = sample_in_order(list(csv.reader(file)), row_count)
        path = output_directory / f"{split}.csv"
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([["first", "second", "score"], *rows])
        task[split] = str(path)
    return task


def measure_checkout(checkout: Path, data_directory: Path, params: JsonDict) -> list[str]:
    """Run Evaluate with the code in `checkout`, and return its row of the table."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        task = write_task(data_directory, directory)
        (directory / "job.yaml").write_text(yaml.safe_dump(params | {"task": task}))
        command = [sys.executable, "-m", "luigi", "--module", "pipeline", "Evaluate", "--params", "job.yaml"]
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        start_time = time.perf_counter()
        subprocess.run([*command, "--local-scheduler"], cwd=directory, env=environment, check=True)
        seconds = time.perf_counter() - start_time
        step_seconds = [read_record(directory / "runs/job" / step / "result.json")["seconds"] for step in STEPS]
        report = read_record(directory / "runs/job/evaluate/report.json")
    student_scores = {shape: student["test"]["pearson"] for shape, student in report["students"].items()}
    print(student_scores)
    scores = [report["teacher"]["test"]["pearson"], fmean(student_scores.values())]
    durations = [f"{duration:.0f}" for duration in (seconds, *step_seconds)]
    return [checkout.name, *durations, *(f"{100 * score:.1f}" for score in scores)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda name: Path(name).resolve(), help="see docs/benchmarks.md")
    parser.add_argument("baseline", type=lambda name: Path(name).resolve(), help="the other checkout")
    options = parser.parse_args()
    rows = [["checkout", "seconds", *STEPS, "teacher on test", "mean student on test"]]
    rows.append(measure_checkout(options.baseline, options.data, {}))
    rows.append(measure_checkout(Path(__file__).parents[1], options.data, {"effort": "quick"}))
    print(format_table(rows))


if __name__ == "__main__":
    main()
