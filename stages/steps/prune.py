"""The prune step: extract every subnet as a Hugging Face model directory, and verify it against its supernet."""

import logging
from functools import cache
from pathlib import Path

from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.core.specs import PruneSpec
from stages.core.step_files import delete_checkpoints
from stages.model_config import infer_task_from_head

# Verification needs transformers. Importing it with this module counts the import as start-up time.
from stages.models import huggingface_loader, serialization  # noqa: F401
from stages.models.architectures.registry import get_elastic_architecture
from stages.models.base import Model

logger = logging.getLogger(__name__)

SUBNET_TOLERANCE = 1e-3  # The bound on the relative difference of a reloaded subnet's outputs from its supernet's.


def _get_task_settings(spec: PruneSpec, supernet_directory: Path) -> JsonDict | None:
    """Return the task settings that the supernet was saved with, updated with `spec.task`."""
    if not spec.task:
        return spec.task
    stored_task = infer_task_from_head(supernet_directory) or {}
    return stored_task | spec.task


def run(spec: PruneSpec, directory: Path) -> JsonDict:
    """Write each of `spec.students` to a subdirectory of `directory`, and delete the training checkpoints.

    Returns:
        Under "differences", each student's largest relative difference from its supernet.
    """

    @cache
    def load_supernet(supernet_directory: Path) -> Model:
        return serialization.load_supernet(supernet_directory).eval()

    differences = {}
    for name, student in spec.students.items():
        supernet_directory = student.step.path / "model"
        student_directory = directory / name
        supernet = load_supernet(supernet_directory)
        task = _get_task_settings(spec, supernet_directory)
        serialization.save_pretrained_model(
            supernet,
            student.shape,
            student_directory,
            source=supernet_directory,
            tokenizer=supernet_directory,
            task=task,
        )
        architecture = get_elastic_architecture(supernet.config)
        difference = architecture.measure_subnet_difference(supernet, student.shape, student_directory)
        if not difference < SUBNET_TOLERANCE:  # This also rejects NaN.
            raise StillhouseError(
                f"The saved {name} differs from its supernet by {difference:.2g}. Please report this."
            )
        differences[name] = difference

    distill_steps = [student.step for student in spec.students.values()]
    delete_checkpoints([spec.teacher, *distill_steps])
    max_difference = max(differences.values())
    logger.info(f"Extracted {len(differences)} models. Reloaded, they differ by at most {max_difference:.1g}.")
    return {"differences": differences}
