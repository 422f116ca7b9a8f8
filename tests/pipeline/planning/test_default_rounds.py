from dataclasses import replace

import pytest

from pipeline.planning.default_rounds import build_requested_rounds
from pipeline.planning.rounds import resolve_rounds
from stages.config import Params
from stages.model_config import ModelConfig
from stages.training.recipes import apply_teacher_defaults


def resolve_default_rounds(base_model, layer_count, hidden_size, task):
    teacher = replace(
        ModelConfig.from_directory(base_model), num_layers=layer_count, hidden_size=hidden_size, num_heads=12
    )
    params = Params.model_validate({"task": task | {"train": "train.csv"}})
    return resolve_rounds(build_requested_rounds(params, teacher), teacher, True, None)


@pytest.mark.parametrize(
    ("layer_count", "hidden_size", "kind", "expected_student", "expected_layers", "expected_hidden"),
    [
        (6, 384, "classification", "4x384", (3, 2), (256, 192, 128)),
        (6, 384, "tagging", "4x384", (6, 4), (192, 128)),
        (6, 768, "classification", "4x384", (4, 3, 2), (256, 192, 128)),
        (6, 768, "extractive_qa", "4x384", (6, 4), (256, 192)),
        (12, 768, "classification", "6x384", (4, 3, 2), (256, 192, 128)),
        (12, 768, "tagging", "6x384", (6, 4), (256, 192)),
        (1, 384, "tagging", "1x384", (1,), (192, 128)),
        (1, 384, "classification", "1x384", (1,), (256, 192, 128)),
    ],
)
def test_default_shapes(base_model, layer_count, hidden_size, kind, expected_student, expected_layers, expected_hidden):
    minilm, supernet = resolve_default_rounds(base_model, layer_count, hidden_size, {"kind": kind})
    assert [str(shape) for shape in minilm.shapes] == [expected_student]
    assert (supernet.layers, supernet.hidden) == (expected_layers, expected_hidden)


@pytest.mark.parametrize(
    ("layer_count", "hidden_size", "kind", "expected_layers", "expected_hidden"),
    [
        (6, 384, "classification", (4, 3), (192, 128)),
        (6, 384, "regression", (4, 3), (192, 128)),
        (12, 768, "classification", (4, 3), (256, 192, 128)),
        (2, 384, "classification", (2,), (192, 128)),
        (6, 384, "embedding", (3, 2), (256, 192, 128)),
    ],
)
def test_text_pairs_get_deeper_subnets_unless_encoded_separately(
    base_model, layer_count, hidden_size, kind, expected_layers, expected_hidden
):
    _minilm, supernet = resolve_default_rounds(base_model, layer_count, hidden_size, {"kind": kind, "text": ["a", "b"]})
    assert (supernet.layers, supernet.hidden) == (expected_layers, expected_hidden)


def test_batch_scale_multiplies_default_batch_sizes_and_scales_default_learning_rates(project):
    def plan_settings(batch_scale):
        project.params["batch_scale"] = batch_scale
        steps = project.create_plan().steps
        model = ModelConfig.from_directory(steps["teacher"].spec.model.path)
        teacher_settings = apply_teacher_defaults(steps["teacher"].spec.training, model, row_count=100_000)
        return teacher_settings, steps["distill-1"].spec.round, steps["distill-2"].spec.round

    project.params["teacher"] = {"model": project.params["teacher"]["model"]}
    project.params["distill"] = [{"method": "minilm", "batch_size": 8}, {"method": "ofa"}]
    default_teacher, default_minilm, _supernet = plan_settings(batch_scale=1)
    teacher, minilm, supernet = plan_settings(batch_scale=4)
    assert (teacher.batch_size, teacher.lr) == (128, 2 * default_teacher.lr)
    assert teacher.steps == pytest.approx(default_teacher.steps / 4, abs=1)
    assert minilm == default_minilm
    assert (supernet.batch_size, supernet.lr_scale) == (128, 2)
