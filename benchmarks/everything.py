"""Time each stage, each kind of task, `predict`, `status` and a no-op `Nightly`, through the real commands.

The data is generated here, at two sizes, and nothing was tuned on it. Training takes a step for every 50 rows, so the
large run has ten times the work. Start-up is launching, importing and loading models. Work is weight initialization
and the training loop or, in a stage that trains nothing, everything after start-up. Waste is the remaining overhead:
scoring dev, saving, and Luigi.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

ROW_COUNT = 250
ROWS_PER_STEP = 50
STAGES = ("Shard", "TrainTeacher", "Distill", "Prune", "Evaluate", "Export")
WORDS = str.split(
    "river bridge market engine garden letter window doctor winter silver harbour village teacher mountain "
    "crosses repairs follows carries watches paints opens measures old quiet bright heavy early northern"
)
# Each is (the teacher's settings, the distillation round's settings).
ENCODER_MODELS = {}, {"method": "kd", "student": "2x128"}
SEQ2SEQ_MODELS = {"model": "google-t5/t5-small"}, {"method": "kd", "student": "2+1x256"}
VISION_MODELS = SEQ2SEQ_MODELS[0] | {"image_layers": 2}, SEQ2SEQ_MODELS[1]
SHORT_GENERATION = {"generation": {"max_length": 6}}
TASK_SETTINGS_BY_KIND = {
    "classification": {},
    "multi_label": {"kind": "classification", "multi_label": True, "label": "labels"},
    "regression": {"label": "score"},
    "tagging": {},
    "relation": {"subject": "first", "object": "last"},
    "extractive_qa": {"text": ["question", "text"], "label": "first"},
    "embedding": {},
    "retrieval": {},
    "reranking": {},
    "mlm": {},
    "text2text": {"input": "text", "target": "label", **SHORT_GENERATION},
    "caption": {"label": "label", **SHORT_GENERATION},
    "vqa": {"label": "label", **SHORT_GENERATION},
    "visual_entailment": {},
    "grounding": {},
}
SEARCH_KINDS = ("retrieval", "reranking")
IMAGE_KINDS = ("caption", "vqa", "visual_entailment", "grounding")


def write_rows(directory: Path, row_count: int, has_images: bool) -> None:
    rng = random.Random(row_count)
    scenes = [{}] * row_count
    if has_images:
        from benchmarks.scenes import generate_scenes

        scenes = generate_scenes(directory / "images", "scene", row_count, max_shapes=1)
    with (directory / "rows.jsonl").open("w") as file:
        for scene in scenes:
            words = rng.sample(WORDS, rng.randint(6, 20))
            label = ("yes", "no", "perhaps")[WORDS.index(words[0]) % 3]
            row = {
                "text": " ".join(words),
                "tokens": words,
                "tags": ["B-X" if "r" in word else "O" for word in words],
                "label": label,
                "labels": [label, "long"] if len(words) > 12 else [label],
                "score": len(words),
                "question": "what is first?",
                "query": " ".join(words[:4]),
                "passage": " ".join(words),
                "first": words[0],
                "last": words[-1],
            }
            file.write(json.dumps(row | scene) + "\n")


def write_documents(directory: Path) -> None:
    rows = map(json.loads, (directory / "rows.jsonl").read_text().splitlines())
    (directory / "documents.txt").write_text("".join(f"{row['text']}\n" for row in rows))


def write_project(directory: Path, kind: str, row_count: int) -> None:
    write_rows(directory, row_count, kind in IMAGE_KINDS)
    training_settings = {"steps": row_count // ROWS_PER_STEP, "batch_size": 16}
    task = {"kind": kind, "train": "rows.jsonl"} | TASK_SETTINGS_BY_KIND[kind]
    params = {"task": task, "goal": {"min_speedup": 1}, "export": {"finish": training_settings}}
    teacher, student = ENCODER_MODELS
    if kind == "text2text":
        teacher, student = SEQ2SEQ_MODELS
    elif kind in IMAGE_KINDS:
        teacher, student = VISION_MODELS
        task["images"] = "images"
        params["image_size"] = 56
    params |= {"teacher": teacher | training_settings, "distill": [student | training_settings]}
    if kind in SEARCH_KINDS:  # The rows are the documents, and the teacher is not trained.
        write_documents(directory)
        params["task"] = {"kind": kind, "documents": "documents.txt"}
        del params["teacher"]
    (directory / "job.yaml").write_text(yaml.safe_dump(params))


def time_command(directory: Path, name: str, *arguments: str) -> tuple[float, float]:
    """Return the command's wall time in seconds, and the peak memory of its largest process in MB."""
    start_time = time.perf_counter()
    command = subprocess.Popen(
        [Path(sys.executable).with_name(name), *arguments], cwd=directory, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(command.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - start_time, usage.ru_maxrss / 1e3


def break_down_seconds(seconds: float, results: list[dict]) -> tuple[float, float, float]:
    """Split `seconds` into start-up, work and the remaining overhead, using the steps' result records."""
    startup_seconds = sum(result["loading_seconds"] for result in results)
    work_seconds = 0
    for result in results:
        if result.get("steps"):
            work_seconds += result["train_seconds"] + result["start_seconds"]
        else:
            work_seconds += result["seconds"] - result["loading_seconds"]
    return startup_seconds, work_seconds, max(0, seconds - startup_seconds - work_seconds)


def time_task(directory: Path, name: str, *options: str) -> list[float]:
    """Return start-up, work and overhead in seconds, and peak memory in MB."""
    earlier_result_paths = set(directory.glob("runs/steps/*/result.json"))
    seconds, peak_mb = time_command(directory, "luigi", "--module", "pipeline", name, "--params", "job.yaml", *options)
    new_result_paths = set(directory.glob("runs/steps/*/result.json")) - earlier_result_paths
    results = [json.loads(path.read_text()) for path in new_result_paths]
    if not results:
        return [seconds, 0, 0, peak_mb]
    worker_peak_mb = max(result["peak_mb"] for result in results)
    return [*break_down_seconds(seconds, results), max(peak_mb, worker_peak_mb)]


def time_predict(directory: Path, kind: str) -> list[float]:
    """Return start-up, work and overhead in seconds, and peak memory in MB. Start-up is the time to predict one row."""
    first_line = (directory / "rows.jsonl").open().readline()
    (directory / "one.jsonl").write_text(first_line)
    command = ["stillhouse", "predict", "runs/job/export"]
    image_options = ["--images", "images"] if kind in IMAGE_KINDS else []
    startup_seconds, _ = time_command(directory, *command, "one.jsonl", *image_options)
    seconds, peak_mb = time_command(directory, *command, "rows.jsonl", *image_options)
    return [startup_seconds, max(0, seconds - startup_seconds), 0, peak_mb]


def measure_kind(kind: str, row_count: int) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_project(directory, kind, row_count)
        if kind != "classification":
            return {
                f"{kind}: Export, from nothing": time_task(directory, "Export"),
                f"{kind}: predict": time_predict(directory, kind),
            }
        timings = {stage: time_task(directory, stage) for stage in STAGES}
        # The models have had a few steps only, so the rules for publishing would reject them.
        export_name = (directory / "runs/job/export").resolve().name
        timings["Publish"] = time_task(directory, "Publish", "--confirm", export_name)
        timings["Nightly"] = time_task(directory, "Nightly")
        timings["predict"] = time_predict(directory, kind)
        seconds, peak_mb = time_command(directory, "stillhouse", "status", "--params", "job.yaml")
        return timings | {"status": [seconds, 0, 0, peak_mb]}


def time_demo() -> None:
    with tempfile.TemporaryDirectory() as name:
        seconds, _ = time_command(Path(name), "luigi", "--module", "pipeline", "Export")
        results = {
            path.parent.name: json.loads(path.read_text()) for path in Path(name).glob("runs/demo/*/result.json")
        }
    for step, result in results.items():
        print(step, *(f"{part:.1f}" for part in break_down_seconds(result["seconds"], [result])))
    startup, work, overhead = break_down_seconds(seconds, list(results.values()))
    breakdown = f"{startup:.0f} + {work:.0f} + {overhead:.0f}"
    print(f"The demo: {seconds:.0f} s = {breakdown}. Start-up is {startup / seconds:.1%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=["demo", *TASK_SETTINGS_BY_KIND], default=["demo", *TASK_SETTINGS_BY_KIND]
    )
    kinds = parser.parse_args().only
    if "demo" in kinds:
        time_demo()
    print(f"| Command | {ROW_COUNT:,} rows: start-up + work + waste, s | MB | {10 * ROW_COUNT:,} rows | MB |")
    print("|---|--:|--:|--:|--:|")
    for kind in kinds:
        if kind not in TASK_SETTINGS_BY_KIND:
            continue
        small_timings = measure_kind(kind, ROW_COUNT)
        large_timings = measure_kind(kind, 10 * ROW_COUNT)
        cell_format = "{:.1f} + {:.1f} + {:.1f} | {:,.0f} |"
        for name in small_timings:
            small_cells = cell_format.format(*small_timings[name])
            large_cells = cell_format.format(*large_timings[name])
            print(f"| {name} |", small_cells, large_cells, flush=True)


if __name__ == "__main__":
    main()
