"""Distilling T5 on E2E, and a T0-style mixture: `python -m benchmarks.text2text DATA`."""

import datetime

from benchmarks import jobs
from pipeline.console.summary import format_score_summary
from pipeline.planning.plan import Plan
from pipeline.planning.score_plan import ScorePlan
from pipeline.runner import run_standalone_step

MODEL = "google-t5/t5-small"


def run_e2e(options) -> None:
    """Train on E2E's dev file, because the data directory lacks its training file."""
    files = {"train": f"{options.data}/e2e_nlg/devset.csv", "test": f"{options.data}/e2e_nlg/testset_w_refs.csv"}
    plan = jobs.create_plan_from_params(
        options, "e2e-nlg", task={"kind": "text2text", **files, "input": "describe: {{ mr }}", "target": "ref"},
        teacher={"model": MODEL, "epochs": 1, "batch_size": 16, "lr": 1e-3},
        distill=[{"method": "kd", "student": "6+2x512", "steps": 240, "batch_size": 16, "transfer_set": True}],
        goal={"min_speedup": 2.5}, export={"finish": {"steps": 0}},
    )  # fmt: skip
    jobs.print_export_summary(plan)


def _create_templates(target: str, choices: list[str], *inputs: str) -> list[dict]:
    return [{"input": template, "target": target, "choices": choices} for template in inputs]


def create_mixture_plan(options) -> Plan:
    data = options.data
    entailment = _create_templates(
        "{{ choices[['ENTAILMENT', 'NEUTRAL', 'CONTRADICTION'].index(entailment_judgment)] }}", ["yes", "maybe", "no"],
        "{{ sentence_A }}. Does it follow that {{ sentence_B }}?",
        "Given: {{ sentence_A }}. Is it true that {{ sentence_B }}?",
    )  # fmt: skip
    sentiment = _create_templates(
        "{{ choices[label | int] }}",
        ["negative", "positive"],
        "{{ text }} Is this review negative or positive?",
        "Mood of: {{ text }}",
    )
    similarity = _create_templates(
        "{{ choices[(score | float > 2.5) | int] }}", ["no", "yes"], "{{ a }} Does it follow that {{ b }}?",
        "{{ a }} {{ b }} Do these mean the same?", "Is '{{ a }}' a paraphrase of '{{ b }}'?",
    )  # fmt: skip
    review_path = f"{data}/sentiment_sentences/%s_labelled.txt"
    subtasks = [
        {"name": "sick", "train": f"{data}/sick/SICK_train.txt", "dev": f"{data}/sick/SICK_trial.txt[:60]",
         "test": f"{data}/sick/SICK_test_annotated.txt[:300]", "templates": entailment},
        {"name": "sentiment", "train": review_path % "amazon_cells", "dev": review_path % "yelp" + "[:60]",
         "test": review_path % "yelp" + "[-300:]", "columns": ["text", "label"], "templates": sentiment},
        {"name": "e2e", "train": f"{data}/e2e_nlg/devset.csv", "dev": f"{data}/e2e_nlg/testset_w_refs.csv[:100]",
         "test": f"{data}/e2e_nlg/testset_w_refs.csv[-600:]", "input": "describe: {{ mr }}", "target": "ref"},
        {"name": "stsb", "test": f"{data}/stsb/stsb-en-test.csv[:300]", "columns": ["a", "b", "score"],
         "templates": similarity, "held_out": True},
    ]  # fmt: skip
    return jobs.create_plan_from_params(
        options, "mixture", task={"mixture": subtasks, "sampling": {"cap": 2000}, "generation": {"max_length": 64}},
        teacher={"model": MODEL, "steps": 150, "batch_size": 24, "lr": 1e-3},
    )  # fmt: skip


def run_mixture(options) -> None:
    plan = create_mixture_plan(options)
    jobs.run_step_and_read_result(plan, "teacher")
    for title, model in {"Before": MODEL, "After": str(plan.steps["teacher"].directory / "model")}.items():
        step = ScorePlan(
            str(plan.params_file), str(options.workdir), str(datetime.date.today()), "serving.batch_size=16", model
        ).step
        run_standalone_step(step)
        print(title, format_score_summary(step))


if __name__ == "__main__":
    jobs.run_cases(__doc__, run_e2e, run_mixture)
