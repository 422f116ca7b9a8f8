"""The validation of the Luigi tasks' parameters."""

import pytest

from pipeline.tasks import RunStep
from stages.core.errors import StillhouseError


def test_run_step_lists_the_valid_names_for_an_unknown_step(project):
    project.create_plan()
    task = RunStep(params=str(project.params_path), step_name="mesure")
    assert not task.complete()
    with pytest.raises(StillhouseError, match="no step `mesure`.* one of shard-task, teacher, .*, measure, evaluate"):
        task.deps()
