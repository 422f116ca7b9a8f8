"""Annotators on SST-2: an export against Flan-T5, zero-shot models on a sample, and a server that you started."""

import argparse
import json
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.jobs import create_benchmark_parser, create_plan_from_params, run_step_and_read_result
from benchmarks.suite.splits import SplitWriter, read_unquoted_tsv, split_treebank
from pipeline.planning.plan import Plan
from stages.annotation.annotator import Query, create_annotator
from stages.annotation.calibration import remove_class_prior
from stages.core.io import JsonDict
from stages.inference.predictor import Predictor

CLASSES = ["negative", "positive"]  # SST-2's labels are their indices.
PROMPT = "Review: {{ text }}\nIs this review positive or negative?"
ZERO_SHOT_PROMPTS = {
    "facebook/bart-large-mnli": "This review is {{ choice }}.",
    "HuggingFaceTB/SmolLM2-135M-Instruct": PROMPT,
}
ENDPOINT_PROMPT = """Label the review as positive or negative. Answer with one word.

Review: a dull , tedious mess .
Label: negative

Review: a warm and wonderful film .
Label: positive

Review: {{ text }}
Label:"""
DEV_ROW_COUNT = 300
MIN_SPEEDUP = 100
TIMED_SENTENCE_COUNT = 30


class Sst2Rows(NamedTuple):
    """Rows of SST-2's training file: whole sentences for train and dev, and all rows that are no phrase of dev."""

    train: list[JsonDict]
    dev: list[JsonDict]
    corpus: list[JsonDict]


def load_rows(options: argparse.Namespace) -> Sst2Rows:
    corpus, dev = split_treebank(read_unquoted_tsv(options.data / "sst2" / "train.tsv.gz"), DEV_ROW_COUNT)
    _, train = split_treebank(corpus, options.rows)
    return Sst2Rows(train, dev, corpus)


def write_texts(options: argparse.Namespace, name: str, records: list[JsonDict]) -> str:
    """Write the sentences without their labels."""
    writer = SplitWriter(options.workdir / "annotate")
    return writer.write_records(name, [{"sentence": record["sentence"]} for record in records])


def read_probabilities(path: Path) -> np.ndarray:
    """Return [rows, classes] from an output of Annotate, with NaN for a row without an answer."""
    rows = [json.loads(line)["probabilities"] for line in path.read_bytes().splitlines()]
    return np.array([list(row.values()) if row else [np.nan] * len(CLASSES) for row in rows])


def print_annotator_accuracy(plan: Plan, split: str, records: list[JsonDict]) -> None:
    """Score the annotations on the labels that the project has not seen, with and without the class prior."""
    directory = plan.steps["annotate"].directory
    probabilities = read_probabilities(directory / f"{split}.jsonl")
    prior = np.nanmean(read_probabilities(directory / "train.jsonl"), axis=0)
    labels = np.array([int(record["label"]) for record in records])
    is_answered = ~np.isnan(probabilities[:, 0])
    for name, values in (("as it is", probabilities), ("calibrated", remove_class_prior(probabilities, prior, False))):
        accuracy = np.mean(is_answered & (values.argmax(1) == labels))
        print(f"Annotator on {len(records):,} {split} rows, {name}: {accuracy:.2%}")


def run_sst2(options: argparse.Namespace) -> None:
    """No label is used before the final score: dev is scored by agreement, and SST-2's dev file is the test split."""
    rows = load_rows(options)
    task = {
        "train": write_texts(options, f"train-{options.rows}", rows.train),
        "dev": write_texts(options, "dev", rows.dev),
        "test": str(options.data / "sst2" / "dev.tsv"),
        "text": "sentence",
        "classes": CLASSES,
    }
    params: JsonDict = {
        "task": task,
        "corpus": write_texts(options, "corpus", rows.corpus),
        "annotator": {"model": "google/flan-t5-base", "prompt": PROMPT},
        "teacher": {"model": options.teacher},
        "effort": "standard",
        "goal": {"min_speedup": MIN_SPEEDUP},
    }
    if options.short:
        params["teacher"]["epochs"] = 1
        params["distill"] = [{"method": "kd", "student": "4x384", "epochs": 0.5, "transfer_set": True, "augment": 0}]
        params["export"] = {"finish": {"steps": 0}}
    plan = create_plan_from_params(options, "annotate-sst2", **params)
    run_step_and_read_result(plan, "annotate")
    print_annotator_accuracy(plan, "dev", rows.dev)
    if options.annotate_only:
        return
    print(run_step_and_read_result(plan, "evaluate", "report.json")["verdict"])
    if plan.add_export_steps():
        print_export(run_step_and_read_result(plan, "export", "report.json"), rows)
        print_cpu_times(plan, [record["sentence"].strip() for record in rows.dev[:TIMED_SENTENCE_COUNT]])


def print_cpu_times(plan: Plan, texts: list[str]) -> None:
    """Time one text at a time, with its tokenization. Unlike a latency, CPU time excludes waiting for other load."""
    torch.set_num_threads(1)
    annotator = create_annotator(plan.steps["annotate"].spec.annotator)
    predictor = Predictor(plan.steps["export"].directory)
    functions = {
        "annotator": lambda text: list(annotator.answer_queries({text: Query((text,))})),
        "export": lambda text: predictor.predict([[text]], batch_size=1),
    }
    for name, predict in functions.items():
        predict(texts[0])
        start_time = time.process_time()
        for text in texts:
            predict(text)
        print(f"{name}: {1000 * (time.process_time() - start_time) / len(texts):.2f} ms of CPU time per sentence")


def print_export(report: JsonDict, rows: Sst2Rows) -> None:
    annotator = report["annotator"]
    models = {"annotator": annotator, "teacher": report["teacher"], "TF-IDF": report["baselines"]["tfidf"]}
    if report["export"]:
        models[f"export ({report['export']['name']}, {report['export']['precision']})"] = report["export"]
    for name, model in models.items():
        accuracy = model["test"]["accuracy"]
        print(
            f"{name}: dev agreement {model['dev']['agreement']:.2%}, test accuracy {accuracy:.2%} "
            f"({accuracy / annotator['test']['accuracy']:.1%} of the annotator's), {model['latency_ms']:.2f} ms "
            f"({annotator['latency_ms'] / model['latency_ms']:.0f}x faster)"
        )
    labels_by_text = {record["sentence"].strip(): CLASSES[int(record["label"])] for record in rows.train + rows.dev}
    suspects = annotator["suspects"]
    wrong_count = sum(row["annotator"] != labels_by_text[row["text"][0]] for row in suspects)
    print(f"Of the {len(suspects)} annotations that the report lists as most likely wrong, {wrong_count} are.")


def annotate_sample(options: argparse.Namespace, name: str, annotator: JsonDict) -> None:
    records = load_rows(options).dev[: options.sample]
    path = write_texts(options, f"sample-{options.sample}", records)
    task = {"train": path, "dev": path, "text": "sentence", "label": None, "classes": CLASSES}
    plan = create_plan_from_params(options, f"annotate-{name}", task=task, annotator=annotator)
    result = run_step_and_read_result(plan, "annotate")
    print(annotator["model"], {key: value for key, value in result.items() if key not in ("files", "checksums")})
    print_annotator_accuracy(plan, "dev", records)


def run_zero_shot(options: argparse.Namespace) -> None:
    for model, prompt in ZERO_SHOT_PROMPTS.items():
        annotate_sample(options, Path(model).name, {"model": model, "prompt": prompt})


def run_endpoint(options: argparse.Namespace) -> None:
    annotator = {"endpoint": options.endpoint, "model": options.endpoint_model, "prompt": ENDPOINT_PROMPT}
    annotate_sample(options, "endpoint", annotator | {"concurrency": 1})


def main() -> None:
    cases = {"sst2": run_sst2, "zero_shot": run_zero_shot, "endpoint": run_endpoint}
    parser = create_benchmark_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=cases, default=["sst2", "zero_shot"])
    parser.add_argument("--rows", type=int, default=10_000 - DEV_ROW_COUNT, help="the most sentences to train on")
    parser.add_argument("--teacher", default="intfloat/e5-small-v2")
    parser.add_argument("--short", action="store_true", help="one teacher epoch and one short kd round")
    parser.add_argument("--annotate-only", action="store_true", help="train nothing")
    parser.add_argument("--sample", type=int, default=100, help="the sentences for zero_shot and endpoint")
    parser.add_argument("--endpoint", help="the base URL of the server for `--only endpoint`")
    parser.add_argument("--endpoint-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    if "endpoint" in options.only and not options.endpoint:
        parser.error("`--only endpoint` needs `--endpoint`")
    for name in options.only:
        cases[name](options)


if __name__ == "__main__":
    main()
