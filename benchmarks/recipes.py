"""Ablate the default recipe, one setting at a time, on the dev rows of the suite's small sets."""

import argparse
from statistics import fmean

from benchmarks import jobs
from benchmarks.suite.rows import MINILM_L6, ROWS_BY_NAME
from benchmarks.suite.runs import GENERAL_CORPUS, SEEDS, RowProjects, list_round_steps, read_step_result
from pipeline.console.summary import format_table

DATASETS = ("sentiment_sentences", "banking77", "uner_ewt")
STUDENT = {"method": "kd", "student": "3x128", "steps": 400}
VARIANTS = {
    "default": [STUDENT],
    "adamw": [STUDENT | {"optimizer": "adamw"}],
    "low-hidden-loss": [STUDENT | {"losses": {"hidden": 2}}],
    "no-synthetic-rows": [STUDENT | {"augment": 0}],
    "no-transfer-set": [STUDENT | {"transfer_set": False}],
    "sliced": [STUDENT | {"init": "sliced"}],
    "after-minilm": [{"method": "minilm", "effort": "quick"}, STUDENT],
    "after-general-stage": [STUDENT],
}
GENERAL_ROUND = {"method": "minilm", "student": STUDENT["student"], "steps": 400, "batch_size": 8}


def train_general_student(options: argparse.Namespace) -> str:
    """Distil the pretrained model on the general corpus, once for all sets, and return the student's directory."""
    params = {"corpus": str(options.data / GENERAL_CORPUS), "teacher": {"model": MINILM_L6}, "distill": [GENERAL_ROUND]}
    plan = jobs.create_plan_from_params(options, "general-stage", **params)
    jobs.run_step_and_read_result(plan, "distill-1")
    return str(plan.steps["distill-1"].directory / "model")


def main() -> None:
    parser = jobs.create_benchmark_parser(__doc__)
    parser.add_argument("--sets", nargs="+", choices=DATASETS, default=DATASETS)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    options = parser.parse_args()
    rows = [["set", "variant", "teacher", "student", "seconds"]]
    for dataset in options.sets:
        projects = RowProjects(ROWS_BY_NAME[dataset], options.data, options.workdir, is_short=False)
        for name in options.variants:
            rounds = VARIANTS[name]
            if name == "after-general-stage":
                rounds = [STUDENT | {"init": train_general_student(options)}]
            project = projects.create_project(name, projects.build_params(SEEDS[0]) | {"distill": rounds})
            project.run_task("Distill", f"--iteration={len(rounds)}")
            plan = project.find_plan()
            results = [read_step_result(step) for step in list_round_steps(plan)]
            teacher_score = read_step_result(plan.steps["teacher"])["best_score"]
            student_score = fmean(results[-1]["dev"].values())
            seconds = sum(result["seconds"] for result in results)
            rows.append([dataset, name, f"{teacher_score:.1%}", f"{student_score:.1%}", f"{seconds:.0f}"])
    print(format_table(rows))


if __name__ == "__main__":
    main()
