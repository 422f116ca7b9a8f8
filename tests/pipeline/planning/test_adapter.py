"""A PEFT adapter as the teacher."""

import json
import shutil
import sys

import peft
import pytest
import torch
import transformers

from pipeline import cli, runner
from stages.core.errors import StillhouseError
from stages.models.peft_merge import load_merged_model
from tests.helpers import tiny

OUTPUT_NAMES = ["tools", "birds", "fruit"]  # Neither sorted, nor in the order of their first rows.


def encode_rows(base_model, row_count):
    texts, labels = zip(*tiny.generate_examples(row_count), strict=True)
    inputs = transformers.AutoTokenizer.from_pretrained(base_model)(list(texts), padding=True, return_tensors="pt")
    return inputs, torch.tensor([OUTPUT_NAMES.index(label) for label in labels])


@pytest.fixture(scope="module")
def trained_adapter(tmp_path_factory, base_model):
    """The directory of a LoRA classifier, and its logits before merging."""
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base_model, num_labels=3)
    model = peft.get_peft_model(
        model, peft.LoraConfig(task_type="SEQ_CLS", target_modules=["value", "word_embeddings"])
    )
    inputs, labels = encode_rows(base_model, 48)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
    for _ in range(20):
        model(**inputs, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    directory = tmp_path_factory.mktemp("adapter")
    model.save_pretrained(directory, save_embedding_layers=False)
    return directory, model.eval()(**inputs).logits


@pytest.fixture
def adapter(project, trained_adapter, monkeypatch):
    monkeypatch.setattr(runner, "launch_step", project.launch_step)
    project.params["teacher"] = {"model": "adapter", "train": False}
    return shutil.copytree(trained_adapter[0], project.directory / "adapter")


def test_the_teacher_has_the_adapters_logits_and_matched_class_names(project, adapter, trained_adapter, base_model):
    project.run("teacher")
    teacher = transformers.AutoModelForSequenceClassification.from_pretrained(
        project.output_directory / "teacher/model"
    )
    inputs, _ = encode_rows(base_model, 48)
    torch.testing.assert_close(teacher(**inputs).logits, trained_adapter[1], atol=1e-4, rtol=1e-4)
    assert project.read_json("shards/manifest.json")["labels"] == OUTPUT_NAMES

    project.launched_steps.clear()
    project.create_plan()
    assert project.launched_steps == []


def test_status_does_not_merge_an_adapter(project, adapter, monkeypatch, capsys):
    (adapter / "config.json").write_text(json.dumps({"id2label": dict(enumerate(OUTPUT_NAMES))}))
    project.create_plan()
    monkeypatch.setattr(sys, "argv", ["stillhouse", "status", "--params", str(project.params_path)])
    cli.main()
    assert "PEFT adapter" not in capsys.readouterr().out

    project.launched_steps.clear()
    tiny.update_json(adapter / "adapter_config.json", lora_alpha=16)
    cli.main()
    assert "is a PEFT adapter, so the next run merges it first" in capsys.readouterr().out
    assert project.launched_steps == []


def test_class_names_in_the_adapters_directory_take_precedence(project, adapter):
    (adapter / "config.json").write_text(json.dumps({"id2label": dict(enumerate(["a", "b", "c"]))}))
    assert project.create_plan().teacher_config.labels == ("a", "b", "c")


def test_an_adapter_with_another_class_count_is_rejected(project, adapter):
    tiny.write_csv(project.directory / "train.csv", [("a", "x"), ("b", "y")])
    with pytest.raises(StillhouseError, match="PEFT adapter .* its 3 outputs.* 2 labels.*id2label"):
        project.create_plan()


def test_pickled_adapter_weights_are_not_opened(project, adapter):
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(StillhouseError, match="has no adapter_model.safetensors. Pickled weights are never opened"):
        project.create_plan()


def test_an_adapter_of_another_base_model_is_rejected(project, adapter):
    tiny.save_model(project.directory / "other", "distilbert")
    tiny.update_json(adapter / "adapter_config.json", base_model_name_or_path="other")
    with pytest.raises(StillhouseError, match="does not load into .*other.*merge_and_unload"):
        project.create_plan()


def test_corrupt_base_weights_are_not_attributed_to_the_adapter(trained_adapter, base_model, tmp_path):
    base_directory = shutil.copytree(base_model, tmp_path / "base")
    weights_path = base_directory / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-100])
    with pytest.raises(StillhouseError, match="^The weights in .*base are corrupt"):
        load_merged_model(trained_adapter[0], base_directory)
