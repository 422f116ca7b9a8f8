"""Configure a tiny project for text-to-text and image tasks."""

import json

import torch
import transformers
from PIL import Image

from benchmarks.scenes import generate_scenes
from tests.helpers import tiny

TOPIC_TEMPLATE = {"input": "is {{ text }}", "target": "{{ label }}", "choices": list(tiny.TOPICS)}
BIRD_TEMPLATE = {
    "input": "{{ text }} is there",
    "target": "{{ choices[0] if label == 'birds' else choices[1] }}",
    "choices": ["old", "new"],
}
COLOUR_TO_WORD = {"red": "apple", "green": "lime", "blue": "plum"}  # The tiny vocabulary has no colours.
VIT_CONFIG = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8, "image_size": 16}
IMAGE_ENCODER_CONFIGS = {
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 24], "depths": [1, 1], "layer_type": "basic"},
    "vit": VIT_CONFIG | {"intermediate_size": 32},
    "dinov2": VIT_CONFIG,
}


def configure_text2text_task(project, family="t5", steps=150):
    project.params["teacher"] |= {
        "model": str(tiny.save_seq2seq_model(project.directory / "base", family)),
        "steps": steps,
        "dropout": 0,
        "lr": 1e-2 if "t5" in family else 3e-3,
    }
    project.params["task"] |= {
        "kind": "text2text",
        "input": "{{ text }}",
        "target": "{{ label[:2] }} is here",
        "generation": {"max_length": 8},
    }
    defaults = {"precision": "fp32", "batch_size": 16, "lr": 2e-3}
    project.params["distill"] = [
        defaults | {"method": "minilm", "layers": 2, "decoder_layers": 2, "hidden": 48, "steps": 30},
        defaults | {"method": "ofa", "layers": [2, 1], "decoder_layers": [2, 1], "hidden": [48, 32], "steps": 40},
    ]
    project.params["goal"] = {"max_drop": 15}
    return project


def configure_mixture_task(project, **settings):
    configure_text2text_task(project)
    tiny.write_csv(project.directory / "small.csv", tiny.generate_examples(100, seed=3))
    topic_task = {
        "name": "topic",
        "train": "train.csv",
        "dev": "test.csv",
        "test": "test.csv",
        "templates": [TOPIC_TEMPLATE, TOPIC_TEMPLATE | {"input": "a {{ text }}"}],
    }
    echo_task = {
        "name": "echo",
        "train": "small.csv",
        "dev": "test.csv",
        "input": "my {{ text }}",
        "target": "{{ label[:1] }}",
        "metric": "exact_match",
    }
    held_out_task = {
        "name": "bird",
        "test": "test.csv",
        "held_out": True,
        "templates": [BIRD_TEMPLATE, BIRD_TEMPLATE | {"input": "very {{ text }}"}],
    }
    project.params["task"] = settings | {"mixture": [topic_task, echo_task, held_out_task]}
    return project


def save_image_encoder(directory, family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **IMAGE_ENCODER_CONFIGS[family])
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained(directory)
    preprocessor_config = {"image_mean": [0.9] * 3, "image_std": [0.2] * 3}
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor_config))
    return str(directory)


def tint_image(path, colour):
    image = Image.open(path)
    Image.blend(image, Image.new("RGB", image.size, colour), 0.5).save(path)


def write_vision_task(project, kind):
    """Write images and data files that suit every vision-language kind, and return the task's settings."""
    image_directory = project.directory / "images"
    for split, image_count in {"train": 120, "dev": 16}.items():
        # The generator is exhausted first, because it saves an image after it yields the scene.
        scenes = list(generate_scenes(image_directory, split, image_count, 1, tuple(COLOUR_TO_WORD)))
        lines = []
        for scene in scenes:
            # A small shape alone is too weak a signal for an untrained image encoder.
            tint_image(image_directory / scene["image"], scene["colour"])
            word = COLOUR_TO_WORD[scene["colour"]]
            texts = {
                "text": "fig",
                "question": "is it a",
                "answer": word,
                "caption": f"a {word} is here",
                "label": word,
            }
            lines.append(json.dumps(scene | texts) + "\n")
        (project.directory / f"{split}.jsonl").write_text("".join(lines * 2))
    return {"kind": kind, "train": "train.jsonl", "dev": "dev.jsonl", "images": "images"}


def configure_vision_task(project, kind, text_family="t5", image_family="vit", steps=100):
    project.params |= {"task": write_vision_task(project, kind), "image_size": 32, "goal": {"max_drop": 1000}}
    project.params["task"]["generation"] = {"max_length": 7}
    project.params["teacher"] |= {
        "model": str(tiny.save_seq2seq_model(project.directory / "base", text_family)),
        "steps": steps,
        "dropout": 0,
        "image_encoder": save_image_encoder(project.directory / "image_encoder", image_family),
        "image_grid": 3,
        "lr": 1e-2 if "t5" in text_family else 3e-3,
    }
    project.params["distill"] = [
        {"method": "kd", "student": "2+1x48", "steps": 2, "precision": "fp32", "batch_size": 16}
    ]
    project.params["export"] = {"finish": {"steps": 0}, "int8": False}
    return project
