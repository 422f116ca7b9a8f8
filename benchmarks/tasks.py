"""Report teacher score, student score and speed-up for each task kind: `python -m benchmarks.tasks DATA`."""

import random

from benchmarks import jobs
from pipeline.console.summary import format_table
from pipeline.planning.plan import Plan

TEACHER_MODELS = (
    "google-t5/t5-small", "answerdotai/ModernBERT-base", "sentence-transformers/all-mpnet-base-v2",
    "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base",
)  # fmt: skip
MULTILINGUAL_TEACHER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def _print_scores(plan: Plan) -> None:
    report = jobs.run_step_and_read_result(plan, "evaluate", "report.json")
    split = list(report["rows"])[-1]
    metric = report["metrics"][split]
    teacher = report["teacher"]
    rows = [["job", "metric", "teacher", "student", "", "kept", "agreement", "FLOPs", "speed"]]
    for name, student in report["students"].items():
        teacher_score = teacher[split][metric]
        student_score = student[split][metric]
        retained_fraction = student_score / (teacher_score or 1)
        flop_ratio = teacher["flops_per_token"] / student["flops_per_token"]
        speedup = teacher["latency_ms"] / student["latency_ms"]
        rows.append([
            plan.params_file.stem, f"{split} {metric}", f"{teacher_score:.1%}", name, f"{student_score:.1%}",
            f"{retained_fraction:.1%}", f"{student[split]['agreement']:.1%}", f"{flop_ratio:.1f}x", f"{speedup:.1f}x",
        ])  # fmt: skip
    print(format_table(rows))


def _run_task(options, name: str, task: dict, student: dict | None = None, **params) -> None:
    round_settings = {"method": "kd", "student": "3x256"} | (student or {})
    plan = jobs.create_plan_from_params(
        options, name, task=task, distill=[round_settings], export={"int8": False}, **params
    )
    _print_scores(plan)


def _get_split_paths(options, directory: str, *names: str) -> dict:
    return {
        split: f"{options.data}/{directory}/{name}"
        for split, name in zip(("train", "dev", "test"), names, strict=False)
    }


def _get_sick_task(options) -> dict:
    files = _get_split_paths(options, "sick", "SICK_train.txt", "SICK_trial.txt", "SICK_test_annotated.txt")
    return files | {"text": ["sentence_A", "sentence_B"], "label": "entailment_judgment"}


def run_export(options) -> None:
    """Export a Banking77 student of the default teacher. `benchmarks.frontier` plots its report."""
    jobs.print_export_summary(jobs.create_banking77_plan(options, "export"))


def run_bert_base_export(options) -> None:
    teacher = {"model": "google-bert/bert-base-uncased", "epochs": 3}
    plan = jobs.create_banking77_plan(options, "bert-base", teacher=teacher, goal={"max_drop": 1.5})
    jobs.print_export_summary(plan)


def run_sick(options) -> None:
    _run_task(options, "sick", _get_sick_task(options), {"steps": 400})


def run_stsb(options) -> None:
    files = _get_split_paths(options, "stsb", "stsb-en-train.csv", "stsb-en-dev.csv", "stsb-en-test.csv")
    _run_task(options, "stsb", files | {"kind": "regression", "text": [0, 1], "label": 2}, {"steps": 400})


def run_wnut(options) -> None:
    files = _get_split_paths(options, "wnut17", "wnut17train.conll", "emerging.dev.conll", "emerging.test.annotated")
    student = {
        "student": "5x192",
        "steps": 900,
        "augment": 0.8,
        "lr": 5e-4,
        "matches": [{"feature": "hidden", "only": 1}],
    }
    _run_task(options, "wnut", files | {"kind": "tagging"}, student)


def run_xquad(options) -> None:
    files = _get_split_paths(
        options, "xquad_en", "xquad.en.json[:50%]", "xquad.en.json[-25%:-15%]", "xquad.en.json[-15%:]"
    )
    teacher = {"model": "distilbert/distilbert-base-cased-distilled-squad", "train": False}
    student = {"steps": 150, "batch_size": 16, "augment": 0, "losses": {"relation": 1}}
    _run_task(options, "xquad", files | {"kind": "extractive_qa"}, student, teacher=teacher, max_length=192)


def _run_klue(options, name: str, extension: str, **task) -> None:
    files = _get_split_paths(options, f"klue_{name}", f"train.{extension}", f"dev.{extension}")
    teacher = {"model": MULTILINGUAL_TEACHER, "epochs": 3, "batch_size": 16}
    _run_task(options, f"klue-{name}", files | task, {"steps": 100, "batch_size": 16, "augment": 0}, teacher=teacher)


def run_klue_ynat(options) -> None:
    _run_klue(options, "ynat", "csv", text="title", label="topic_idx")


def run_klue_nli(options) -> None:
    _run_klue(options, "nli", "json", text=["premise", "hypothesis"], label="gold_label")


def run_klue_re(options) -> None:
    _run_klue(options, "re", "json", kind="relation", text="sentence", subject="subject_entity", object="object_entity")


def run_klue_ner(options) -> None:
    _run_klue(options, "ner", "tsv", kind="tagging", metric="character_f1")


def run_unlabelled(options) -> None:
    """Distil on 1,800 unlabelled sentences, with another 450 as dev and 750 as test."""
    directory = options.workdir / "params"
    directory.mkdir(parents=True, exist_ok=True)
    lines = []
    for path in sorted(options.data.glob("sentiment_sentences/*_labelled.txt")):
        lines.extend(path.open("rb"))
    random.Random(0).shuffle(lines)
    (directory / "reviews-test.tsv").write_bytes(b"text\tlabel\n" + b"".join(lines[:750]))
    for name, part in {"dev": lines[750:1200], "train": lines[1200:]}.items():
        unlabelled_lines = [line.rpartition(b"\t")[0].strip() + b"\n" for line in part]
        (directory / f"reviews-{name}.txt").write_bytes(b"".join(unlabelled_lines))
    task = {"train": "reviews-train.txt", "dev": "reviews-dev.txt", "test": "reviews-test.tsv", "format": "text"}
    teacher = {"model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "train": False}
    _run_task(options, "unlabelled", task, teacher=teacher, max_length=64)


def run_agnostic(options) -> None:
    corpus = [f"{options.data}/wiki_*/*.jsonl.gz", f"{options.data}/wikitext2/*.txt.gz"]
    round_settings = {"method": "ofa", "layers": 4, "hidden": 256, "epochs": 1}
    general_plan = jobs.create_plan_from_params(
        options, "general", corpus=corpus, max_length=64, distill=[round_settings]
    )
    jobs.run_step_and_read_result(general_plan, "distill-1")
    for name, init in {"agnostic": str(general_plan.directory / "distill-1" / "model"), "random": "random"}.items():
        student = {"method": "finetune", "student": "4x256", "init": init, "epochs": 3, "lr": 1e-4}
        _run_task(options, f"sick-{name}", _get_sick_task(options), student)


def run_teachers(options) -> None:
    """Train a few steps from each family's pretrained weights. This is a smoke test, and does not measure quality."""
    files = _get_split_paths(options, "sentiment_sentences", "yelp_labelled.txt[:400]", "yelp_labelled.txt[400:500]")
    for model in TEACHER_MODELS:
        teacher = {"model": model, "steps": 20, "batch_size": 16}
        student = {"steps": 40, "batch_size": 16}
        _run_task(options, model.split("/")[1], files | {"text": 0, "label": 1}, student, teacher=teacher)


if __name__ == "__main__":
    jobs.run_cases(
        __doc__,
        run_sick,
        run_stsb,
        run_wnut,
        run_xquad,
        run_klue_ynat,
        run_klue_nli,
        run_klue_re,
        run_klue_ner,
        run_unlabelled,
        run_agnostic,
        run_teachers,
        run_export,
        run_bert_base_export,
    )
