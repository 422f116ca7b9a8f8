"""The version that each variant of a step has in its cache key."""

import pytest

from stages.config import DistillationConfig
from stages.core.specs import ArtifactRef, DistillSpec

ARTIFACT = ArtifactRef(path="model", digest="0")


@pytest.mark.parametrize(
    ("task", "temperature_schedule", "expected_version"),
    [(None, None, 1), (ARTIFACT, None, 2), (ARTIFACT, {"kind": "flsw"}, 3)],
)
def test_each_distillation_variant_has_its_own_version(task, temperature_schedule, expected_version):
    config = DistillationConfig(method="kd", temperature_schedule=temperature_schedule)
    spec = DistillSpec(teacher=ARTIFACT, start=None, task=task, corpus=None, seed=0, round=config)
    assert spec.get_key_fields()["version"] == expected_version
