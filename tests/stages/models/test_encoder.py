"""The elastic encoder: supernet equivalences, serialization and dropout."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.plain import ReferenceSupernet
from stages.config import DistillationConfig, ModelShape
from stages.core.errors import StillhouseError
from stages.distributed.context import init_distributed
from stages.model_config import HeadConfig
from stages.models import serialization
from stages.models.architectures.bert import ElasticEncoder, initialize_random_weights
from stages.models.batch import Batch
from stages.models.huggingface_loader import build_transformers_inputs, load_transformers_model
from stages.models.layers.kernels import apply_dropout
from stages.objectives.distillation import DistillationObjective
from stages.objectives.subnet_sampling import sample_sandwich_shapes
from stages.training.state import StepContext
from tests.helpers import tiny

GRID = [ModelShape(layers, hidden) for layers in (3, 2, 1) for hidden in (48, 32, 16)]
ROWS = tiny.generate_random_sequences([3, 11, 7, 11])
BATCH = Batch.from_sequences(ROWS, torch.device("cpu"), torch.float32)


@pytest.fixture
def supernet(base_model):
    teacher_config = serialization.load_model(base_model).config
    model = ElasticEncoder.create_student(teacher_config, GRID, HeadConfig("sequence", ("a", "b", "c")))
    torch.manual_seed(0)
    initialize_random_weights(model)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def compute_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters() if parameter.grad is not None}


def sum_squared_logits(logits_by_shape):
    return sum(logits.square().sum() for logits in logits_by_shape.values())


def test_subnets_that_share_a_forward_pass_equal_separate_passes(supernet):
    shared_logits = supernet(BATCH).logits
    separate_logits = {shape: supernet(BATCH, [shape], states=True).logits[shape] for shape in GRID}
    torch.testing.assert_close(shared_logits, separate_logits)
    shared_gradients = compute_gradients(supernet, sum_squared_logits(shared_logits))
    separate_gradients = compute_gradients(supernet, sum_squared_logits(separate_logits))
    torch.testing.assert_close(shared_gradients, separate_gradients, atol=1e-4, rtol=1e-4)


def test_every_extracted_subnet_has_the_logits_it_has_in_the_supernet(supernet, base_model, tmp_path):
    serialization.save_supernet(supernet, tmp_path / "supernet", base_model)
    reloaded_supernet = serialization.load_supernet(tmp_path / "supernet")
    for shape, expected in supernet(BATCH).logits.items():
        subnet_directory = tmp_path / str(shape)
        serialization.save_pretrained_model(reloaded_supernet, shape, subnet_directory, base_model, base_model)
        model = load_transformers_model(subnet_directory)
        actual = model(**build_transformers_inputs(ROWS, model)).logits
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_the_supernet_step_equals_a_reference_step_on_transformers_layers(base_model):
    settings = DistillationConfig(method="ofa", layers=(2, 1), hidden=(48, 16), relation_heads=4, precision="fp32")
    teacher = serialization.load_model(base_model)
    student = ElasticEncoder.create_student(teacher.config, settings.shapes, None)
    objective = DistillationObjective(
        student, teacher, settings, SimpleNamespace(), ROWS, init_distributed(), Path(), initialize_random_weights
    )
    objective.initialize_weights()
    reference = ReferenceSupernet(teacher, student, objective.projections, 4)
    tokens = torch.from_numpy(ROWS.pad_values(ROWS.tokens))
    attention_mask = torch.from_numpy(ROWS.build_attention_mask())
    loss = objective(BATCH, StepContext(step=0, total_steps=1, lr=0.0))["relation"] / len(ROWS.tokens)
    torch.testing.assert_close(loss, reference.accumulate_gradients(tokens, attention_mask, torch.float32))

    gradients = compute_gradients(student, loss)
    reference_layer = reference.student.encoder.layer[0]
    torch.testing.assert_close(gradients["layers.0.qkv.weight"][2], reference_layer.attention.self.value.weight.grad)
    torch.testing.assert_close(gradients["layers.0.contract.weight"][0], reference_layer.output.dense.weight.grad)
    torch.testing.assert_close(gradients["positions"], reference.student.embeddings.position_embeddings.weight.grad)


def test_making_some_embedding_rows_trainable_changes_no_output(supernet):
    expected = supernet(BATCH).logits
    supernet.words.set_trainable_tokens(np.unique(ROWS.tokens)[::2].copy())
    torch.testing.assert_close(supernet(BATCH).logits, expected)


def test_sandwich_sampling_includes_both_extremes_and_covers_every_width():
    grid = [ModelShape(layers, hidden) for layers in (2, 1) for hidden in (80, 64, 48, 32, 16)]
    covered_widths = set()
    for step in range(40):
        widths = {shape.hidden_size for shape in sample_sandwich_shapes(grid, 0, step)}
        assert len(widths) == 3
        assert {16, 80} < widths
        covered_widths |= widths
    assert covered_widths == {16, 32, 48, 64, 80}


def test_dropout_zeroes_the_requested_fraction_and_preserves_the_mean():
    torch.manual_seed(0)
    outputs = apply_dropout(torch.ones(999, 301), 0.1)
    assert (outputs == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    assert outputs.mean() == pytest.approx(1, abs=0.005)


def test_a_missing_weight_is_rejected(tmp_path):
    path = tiny.save_model(tmp_path) / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items() if "layer.1.output" not in name}
    save_file(weights, path)
    with pytest.raises(StillhouseError, match="no weight bert.encoder.layer.1.output.dense.weight"):
        serialization.load_model(tmp_path)


def test_the_error_for_an_unsupported_family_names_it(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    with pytest.raises(StillhouseError, match="gpt2"):
        serialization.load_model(tmp_path)
