"""The `Architecture` registry, the family tables and subnet verification."""

import pytest
from safetensors.torch import load_file, save_file

from stages.core.errors import StillhouseError
from stages.model_config import ENCODER_FAMILIES, NATIVE_FAMILIES, HeadConfig, ModelConfig
from stages.models import serialization
from stages.models.architectures.bert_families import BERT_FAMILIES
from stages.models.architectures.huggingface_families import HUGGINGFACE_FAMILIES
from stages.models.architectures.registry import ARCHITECTURES, get_elastic_architecture
from stages.steps.prune import SUBNET_TOLERANCE
from tests.helpers import tiny


def save_tiny_model(directory, family):
    if family in ("t5", "bart"):
        return tiny.save_seq2seq_model(directory, family)
    return tiny.save_model(directory, family)


def test_the_family_tables_cover_the_families_that_planning_accepts():
    assert set(BERT_FAMILIES) == set(NATIVE_FAMILIES)
    assert set(HUGGINGFACE_FAMILIES) == set(ENCODER_FAMILIES) - set(NATIVE_FAMILIES)


@pytest.mark.parametrize("family", ["bert", "mpnet", "t5", "bart"])
def test_exactly_one_architecture_supports_a_model_with_or_without_its_head(tmp_path, family):
    stored_config = ModelConfig.from_directory(save_tiny_model(tmp_path, family))
    for config in (stored_config, stored_config.replace_head(None)):
        assert sum(architecture.supports(config) for architecture in ARCHITECTURES) == 1


def test_bart_is_rejected_as_an_encoder(tmp_path):
    with pytest.raises(StillhouseError, match="serves `text2text` only"):
        serialization.load_model(save_tiny_model(tmp_path, "bart"), HeadConfig("sequence", ("a", "b")))


@pytest.mark.parametrize("family", ["bert", "t5", "bart"])
def test_verification_accepts_a_saved_subnet_and_detects_changed_weights(tmp_path, family):
    source_directory = save_tiny_model(tmp_path / "source", family)
    saved_directory = tmp_path / "saved"
    model = serialization.load_supernet(source_directory).eval()
    shape = model.shapes[0]
    architecture = get_elastic_architecture(model.config)
    serialization.save_pretrained_model(model, shape, saved_directory, source_directory, source_directory)
    assert architecture.measure_subnet_difference(model, shape, saved_directory) < SUBNET_TOLERANCE

    weights_path = saved_directory / "model.safetensors"
    changed_weights = {name: 2 * weight for name, weight in load_file(weights_path).items()}
    save_file(changed_weights, weights_path, {"format": "pt"})
    assert architecture.measure_subnet_difference(model, shape, saved_directory) > SUBNET_TOLERANCE
