"""Visual question answering (VQA) data about images of shapes, from Victor Zhou's easy-vqa package (MIT licence)."""

import json
from importlib.util import find_spec
from pathlib import Path

from stages.core.errors import StillhouseError

VQA_SPLIT_FILES = ("train.jsonl", "dev.jsonl", "test.jsonl")
VQA_FILES = (*VQA_SPLIT_FILES, "images")
DEV_IMAGE_COUNT = 100  # Taken from the package's 4,000 training images.


def find_vqa_image_directory() -> Path:
    """Return the data directory of the installed easy-vqa package, without importing it."""
    package_spec = find_spec("easy_vqa")
    if package_spec is None or not package_spec.origin:
        raise StillhouseError("This example needs the easy-vqa package. Install stillhouse with its `demo` extra.")
    return Path(package_spec.origin).parent / "data"


def generate_vqa_files() -> dict[str, str]:
    """Return the content of each split's JSON Lines file, by file name."""
    data_directory = find_vqa_image_directory()
    lines_by_file: dict[str, list[str]] = {file_name: [] for file_name in VQA_SPLIT_FILES}
    for source_split in ("train", "test"):
        questions = json.loads((data_directory / source_split / "questions.json").read_bytes())
        for question, answer, image_id in questions:
            split = source_split
            if source_split == "train" and image_id < DEV_IMAGE_COUNT:
                split = "dev"
            row = {"image": f"{source_split}/images/{image_id}.png", "question": question, "answer": answer}
            lines_by_file[f"{split}.jsonl"].append(json.dumps(row))
    return {file_name: "\n".join(lines) + "\n" for file_name, lines in lines_by_file.items()}
