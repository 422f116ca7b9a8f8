"""The files in a step's directory that a later step reads or deletes."""

import shutil
from collections.abc import Iterable

from stages.core.specs import ArtifactRef

PROJECTIONS_FILE = "projections.safetensors"
TRAINING_TEXT_HASHES_FILE = "trained_on.npy"


def delete_checkpoints(finished_steps: Iterable[ArtifactRef]) -> None:
    """Delete the training checkpoints of steps that will not be resumed."""
    for step in finished_steps:
        shutil.rmtree(step.path / "checkpoints", ignore_errors=True)
