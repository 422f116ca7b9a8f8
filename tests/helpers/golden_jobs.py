"""A tiny job of each kind, for `tests/integration/test_golden.py`."""

import json
import random
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import transformers
from PIL import Image
from safetensors.numpy import load_file, save_file

from tests.helpers import task_data, tiny
from tests.helpers.project import TinyProject

ROW_COUNTS = {"train": 96, "dev": 24, "test": 12}
# A higher `lr` makes the loss diverge from the fitted head, which amplifies rounding differences between CPUs.
TRAINING = {"batch_size": 8, "precision": "fp32", "steps": 4, "lr": 1e-4}
COLOR_BY_ANSWER = {"apple": (220, 30, 30), "lime": (30, 220, 30), "plum": (30, 30, 220)}


def save_image_encoder(directory: Path) -> None:
    config = transformers.ViTConfig(
        hidden_size=24, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32, patch_size=8, image_size=16
    )
    transformers.ViTForImageClassification(config).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.3] * 3}))


MODEL_WRITERS = {
    "bert": tiny.save_model,
    "modernbert": partial(tiny.save_model, family="modernbert"),
    "t5": partial(tiny.save_seq2seq_model, family="t5"),
    "bart": partial(tiny.save_seq2seq_model, family="bart"),
    "vit": save_image_encoder,
}


def save_base_model(name: str, directory: Path) -> None:
    """Save a model whose weights come from NumPy's frozen `RandomState`, not from transformers' initialization."""
    MODEL_WRITERS[name](directory)
    weights = {}
    for tensor_name, initial in load_file(directory / "model.safetensors").items():
        generator = np.random.RandomState(zlib.crc32(tensor_name.encode()))
        is_norm_scale = initial.mean() > 0.5
        mean = 1.0 if is_norm_scale else 0.0
        weights[tensor_name] = generator.normal(mean, 0.1, initial.shape).astype(np.float32)
    save_file(weights, directory / "model.safetensors", {"format": "pt"})


def write_splits(project: TinyProject, create_rows: Callable[[int, str], list[dict]]) -> dict[str, str]:
    """Write `create_rows(row_count, split)` for each split, and return the file names by split."""
    file_names = {}
    for split, row_count in ROW_COUNTS.items():
        file_names[split] = f"{split}.jsonl"
        lines = [json.dumps(row) + "\n" for row in create_rows(row_count, split)]
        (project.directory / file_names[split]).write_text("".join(lines))
    return file_names


def configure_encoder_task(project: TinyProject, data_name: str, **task_settings: object) -> None:
    file_names = write_splits(project, partial(task_data.generate_task_rows, data_name))
    project.params["task"] = {"kind": data_name} | task_settings | file_names
    project.params["distill"] = [TRAINING | {"method": "ofa", "layers": [2, 1], "hidden": 32}]


def configure_classification(project: TinyProject) -> None:
    configure_encoder_task(project, "classification")
    project.params["corpus"] = "corpus.txt"
    project.params["distill"] = [
        TRAINING | {"method": "minilm", "layers": 2, "hidden": 48},
        TRAINING | {"method": "ofa", "layers": [2, 1], "hidden": [48, 32], "augment": 0.4},
    ]


def configure_corpus_only(project: TinyProject) -> None:
    project.params["corpus"] = "corpus.txt"
    project.params["distill"] = [TRAINING | {"method": "ofa", "layers": [2, 1], "hidden": 32}]
    project.params["teacher"] = {"model": "bert"}


def configure_text2text(project: TinyProject) -> None:
    file_names = write_splits(project, partial(task_data.generate_task_rows, "classification"))
    template = {"input": "{{ text }}", "target": "{{ label[:2] }} is here"}
    project.params["task"] = {"kind": "text2text", "generation": {"max_length": 6}} | template | file_names
    project.params["distill"] = [
        TRAINING | {"method": "minilm", "layers": 2, "decoder_layers": 2, "hidden": 48},
        TRAINING | {"method": "ofa", "layers": 2, "decoder_layers": [2, 1], "hidden": 32},
    ]


def configure_mixture(project: TinyProject) -> None:
    file_names = write_splits(project, partial(task_data.generate_task_rows, "classification"))
    topic = {"name": "topic", "input": "is {{ text }}", "target": "{{ label }}", "choices": list(tiny.TOPICS)}
    initial = {"name": "initial", "input": "my {{ text }}", "target": "{{ label[:1] }}", "metric": "exact_match"}
    project.params["task"] = {"generation": {"max_length": 4}, "mixture": [topic | file_names, initial | file_names]}
    project.params["distill"] = [TRAINING | {"method": "kd", "student": "1+1x32", "generations": True}]


def create_vqa_rows(image_directory: Path, row_count: int, split: str) -> list[dict]:
    """Write one image per row, with a rectangle in the answer's color, and return the rows."""
    generator = random.Random(split)
    rows = []
    for index in range(row_count):
        answer = generator.choice(list(COLOR_BY_ANSWER))
        left, top = generator.randrange(20), generator.randrange(12)
        image = Image.new("RGB", (40, 32), "white")
        image.paste(COLOR_BY_ANSWER[answer], (left, top, left + 20, top + 20))
        image.save(image_directory / f"{split}-{index}.png")
        rows.append({"image": f"{split}-{index}.png", "question": "is it a", "answer": answer})
    return rows


def configure_vqa(project: TinyProject) -> None:
    image_directory = project.directory / "images"
    image_directory.mkdir()
    file_names = write_splits(project, partial(create_vqa_rows, image_directory))
    project.params["task"] = {"kind": "vqa", "images": "images", "generation": {"max_length": 4}} | file_names
    project.params["image_size"] = 32
    project.params["teacher"] |= {"image_encoder": "vit", "image_grid": 3}
    project.params["distill"] = [TRAINING | {"method": "kd", "student": "1+1x32", "image_layers": 1}]


@dataclass(frozen=True)
class GoldenJob:
    """A job's inputs and settings.

    Attributes:
        configure: Writes the data files and sets `task` and `distill`.
        max_size_mb: A goal that exactly one student meets, in one precision, so that latency breaks no tie.
        int8: The value of `export.int8`.
        model_names: Keys of `MODEL_WRITERS`. The first is the teacher.
    """

    configure: Callable[[TinyProject], None]
    max_size_mb: float
    int8: bool = False
    model_names: tuple[str, ...] = ("bert",)


def define_encoder_job(data_name: str, model_name: str = "bert", **task_settings: object) -> GoldenJob:
    """Return a job with one `ofa` round on the rows of `data_name`, which exports the 1x32 subnet in fp32."""
    configure = partial(configure_encoder_task, data_name=data_name, **task_settings)
    return GoldenJob(configure, max_size_mb=0.11, model_names=(model_name,))


GOLDEN_JOBS = {
    "classification": GoldenJob(configure_classification, max_size_mb=0.042, int8=True),
    "multi_label": define_encoder_job("multi_label", kind="classification", multi_label=True),
    "regression": define_encoder_job("regression"),
    "relation": define_encoder_job("relation"),
    "tagging": GoldenJob(partial(configure_encoder_task, data_name="tagging"), max_size_mb=0.038, int8=True),
    "extractive_qa": define_encoder_job("extractive_qa"),
    "embedding": define_encoder_job("embedding"),
    "mlm": define_encoder_job("mlm"),
    "text2text_t5": GoldenJob(configure_text2text, max_size_mb=0.061, int8=True, model_names=("t5",)),
    "mixture_bart": GoldenJob(configure_mixture, max_size_mb=1, model_names=("bart",)),
    "vqa": GoldenJob(configure_vqa, max_size_mb=1, model_names=("t5", "vit")),
    "corpus_only": GoldenJob(configure_corpus_only, max_size_mb=0.11),
    "hosted_teacher": define_encoder_job("classification", model_name="modernbert"),
}


def create_project(
    job_name: str,
    directory: Path,
    save_model: Callable[[str, Path], None] = save_base_model,
) -> TinyProject:
    """Write the inputs of one of `GOLDEN_JOBS` to `directory`.

    Args:
        save_model: Called with each model's name and output directory.
    """
    job = GOLDEN_JOBS[job_name]
    teacher_name = job.model_names[0]
    project = TinyProject(directory, teacher_name)
    project.params = {
        "max_length": 32,
        "teacher": TRAINING | {"model": teacher_name, "steps": 8, "dropout": 0.0},  # Masks depend on torch's build.
        "goal": {"max_size_mb": job.max_size_mb},
        "export": {"int8": job.int8, "finish": TRAINING | {"steps": 2}},
    }
    for model_name in job.model_names:
        save_model(model_name, directory / model_name)
    job.configure(project)
    return project


def read_curves(step_directory: Path) -> dict[str, list[float]]:
    """Return a training step's logged values by tag, without the throughput."""
    curves: dict[str, list[float]] = {}
    for _step, _wall_time, values in json.loads((step_directory / "curves.json").read_text())["points"]:
        for tag, value in values.items():
            if tag != "tokens_per_second":
                curves.setdefault(tag, []).append(value)
    return curves
