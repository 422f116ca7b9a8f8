"""Every teacher family, on a tiny configuration."""

import itertools
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from stages.core.errors import StillhouseError
from stages.export.onnx.graph_writers import write_graph
from stages.export.onnx.session import OnnxSession
from stages.model_config import ENCODER_FAMILIES, ModelConfig
from stages.models import serialization
from stages.models.architectures.huggingface_families import HUGGINGFACE_FAMILIES
from stages.models.batch import Batch
from stages.models.huggingface_loader import build_transformers_inputs, load_transformers_model
from tests.helpers import task_data, tiny

FAMILY_HEAD_PAIRS = [
    (family, head)
    for family, head in itertools.product(ENCODER_FAMILIES, tiny.AUTO_MODEL_SUFFIXES)
    if family != "t5" or head == "token"
]


def compute_reference_logits(reference, rows, head):
    """Return the logits of the transformers model `reference`, without padding."""
    outputs = reference(**build_transformers_inputs(rows, reference))
    if head == "sequence":
        return outputs.logits
    if head == "span":
        return torch.stack([outputs.start_logits, outputs.end_logits], -1)[rows.build_attention_mask()]
    return outputs.logits[rows.build_attention_mask()]


@pytest.mark.parametrize(("family", "head"), FAMILY_HEAD_PAIRS)
def test_a_fine_tuned_head_matches_transformers_before_and_after_saving(tmp_path, family, head):
    labels = ["z", "B-x", "y"] if head in ("sequence", "token") else None
    source_directory = tiny.save_model(tmp_path / "source", family, labels, head=head)
    saved_directory = tmp_path / "saved"
    model = serialization.load_model(source_directory).eval()
    rows = tiny.generate_random_sequences([3, 19, 7])
    rows.tags[:] = 0
    batch = Batch.from_sequences(rows, torch.device("cpu"), torch.float32)
    logits = model(batch).logits[model.shapes[0]]
    if head in ("token", "span"):
        logits = batch.remove_padding(logits)
    serialization.save_pretrained_model(model, model.shapes[0], saved_directory, source_directory, source_directory)

    for directory in (source_directory, saved_directory):
        reference = load_transformers_model(directory)
        expected = compute_reference_logits(reference, rows, head)
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
        if labels:
            assert list(reference.config.id2label.values()) == labels

    if family == "bert" or head == "token":
        write_graph(model, tmp_path / "model.onnx", False, model.config.type_vocab_size > 1)
        session = OnnxSession(tmp_path / "model.onnx")
        onnx_logits = session.run(session.build_input_feed(rows))
        if head != "sequence":
            onnx_logits = onnx_logits[rows.build_attention_mask()]
        np.testing.assert_allclose(onnx_logits, expected.detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "task_name", "settings"),
    [
        ("xlm-roberta", "tagging", {}),
        ("mpnet", "embedding", {}),
        ("electra", "extractive_qa", {}),
        ("deberta-v2", "classification", {"precision": "bf16"}),
        ("modernbert", "classification", {}),
        ("modernbert", "mlm", {"steps": 150}),
        ("t5", "classification", {"pooling": "first"}),
        ("t5", "regression", {"pooling": "mean", "steps": 150}),
        ("t5", "tagging", {"crf": True}),
        ("t5", "relation", {"pooling": "span"}),
    ],
)
def test_a_teacher_of_any_family_distills_into_an_accurate_bert_student(project, family, task_name, settings):
    task_data.configure_task(project, task_name)
    teacher_directory = tiny.save_model(project.directory / family, family)
    project.params["teacher"] |= {"model": str(teacher_directory), "steps": 80, **settings}
    supernet_round = project.params["distill"][1]
    step_count = 120 if task_name in ("mlm", "regression") else 40  # These two converge more slowly.
    project.params["distill"] = [supernet_round | {"hidden": 48, "steps": step_count, "losses": {"relation": 0.1}}]
    project.params["corpus"] = "corpus.txt" if task_name == "classification" else []
    project.run()
    report = project.read_json("evaluate/report.json")
    for model_report in (report["teacher"], report["teacher"]["int8"], report["students"]["2x48"]):
        assert model_report["test"][report["metric"]] > 0.65
    assert load_transformers_model(project.output_directory / "prune" / "2x48").config.model_type == "bert"


@pytest.mark.parametrize("family", ["mpnet", "t5"])
def test_a_transformers_backed_teacher_with_a_missing_weight_is_rejected(project, family):
    path = tiny.save_model(project.directory / family, family) / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items() if ".1." not in name}
    save_file(weights, path, {"format": "pt"})
    project.params["teacher"]["model"] = family
    with pytest.raises(StillhouseError, match=r"has no weight .*\.1\."):
        project.run()


@pytest.mark.parametrize("family", ENCODER_FAMILIES)
def test_a_model_without_its_tokenizer_is_rejected(project, family):
    for path in tiny.save_model(project.directory / "no_tokenizer", family).glob("token*"):
        path.unlink()
    project.params["teacher"]["model"] = "no_tokenizer"
    with pytest.raises(StillhouseError, match="has no vocabulary|does not load"):
        project.run()


@pytest.mark.parametrize("family", HUGGINGFACE_FAMILIES)
def test_training_applies_no_dropout_to_attention_probabilities(tmp_path, family):
    directory = tiny.save_model(tmp_path, family, ["a", "b"], head="token")
    tiny.update_json(directory / "config.json", attention_dropout=0.1)  # ModernBERT's default is 0.
    model = serialization.load_model(directory)
    model.dropout = 0.5
    model.train()
    attention_name, _, _ = model.family.qkv[0].rpartition(".")
    attention = model.backbone.get_submodule(f"{model.family.layers}.0.{attention_name}")
    for name, module in model.named_modules():
        # DeBERTa's `pos_dropout` applies to its relative position embeddings.
        is_hidden_dropout = module not in attention.modules() or name.endswith("pos_dropout")
        if isinstance(module, torch.nn.Dropout) and is_hidden_dropout:
            assert module.p == 0.5
            module.p = 0.0  # Makes the input of `attention` deterministic.

    batch = Batch.from_sequences(tiny.generate_random_sequences([9]), torch.device("cpu"), torch.float32)
    first_traces, _ = model.trace_layers(batch)
    second_traces, _ = model.trace_layers(batch)
    torch.testing.assert_close(first_traces[0].attention_context, second_traces[0].attention_context)


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [("modernbert", {"norm_eps": 1e-3}, 1e-3), ("modernbert", {}, 1e-5), ("deberta-v2", {}, 1e-7)],
)
def test_norm_eps_is_read_as_transformers_reads_it(tmp_path, family, settings, expected):
    sizes = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
    raw_config = {"model_type": family, "vocab_size": 8, "max_position_embeddings": 8} | sizes | settings
    (tmp_path / "config.json").write_text(json.dumps(raw_config))
    assert ModelConfig.from_directory(tmp_path).norm_eps == expected
