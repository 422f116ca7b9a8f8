"""A workdir that commit 2f41dc3 wrote, used through the real commands. `make_upgrade_archive.py` describes it."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.helpers.paths import REPOSITORY_ROOT
from tests.make_upgrade_archive import ARCHIVE_PATH, SECOND_DATE, TIMEOUT_SECONDS, build_nightly_command

STILLHOUSE = str(Path(sys.executable).with_name("stillhouse"))
FINISHED_STEPS = ("shard-task", "teacher", "distill-1")
SCORE_TOLERANCE = 0.02  # int8 kernels differ between instruction sets.


def run_command(command: list[str], project_directory: Path) -> str:
    """Run `command`, assert that it succeeds, and return its standard output."""
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
    process = subprocess.run(
        command, cwd=project_directory, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def read_result_records(job_directory: Path) -> dict[str, bytes]:
    return {name: (job_directory / name / "result.json").read_bytes() for name in FINISHED_STEPS}


def assert_live_predictions_match(project_directory: Path, expected_predictions: list[dict]) -> None:
    output = run_command([STILLHOUSE, "predict", "runs/job/live", "test.csv"], project_directory)
    predictions = [json.loads(line) for line in output.splitlines()]
    for actual, expected in zip(predictions, expected_predictions, strict=True):
        assert (actual["text"], actual["label"]) == (expected["text"], expected["label"])
        assert abs(actual["score"] - expected["score"]) <= SCORE_TOLERANCE


def test_released_workdir_resumes_publishes_and_rolls_back(tmp_path):
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(tmp_path, filter="tar")
    project_directory = tmp_path / "project"
    job_directory = project_directory / "runs" / "job"
    live_link = job_directory / "live"
    expected = json.loads((project_directory / "expected.json").read_text())
    old_release = expected["links"]["live"]
    old_result_records = read_result_records(job_directory)
    assert not (job_directory / "distill-2" / "result.json").exists()
    assert_live_predictions_match(project_directory, expected["predictions"])

    output = run_command(build_nightly_command(SECOND_DATE), project_directory)
    assert f"[distill-2] Resuming from step {expected['checkpoint_step']}." in output
    for step_name in (*FINISHED_STEPS, "distill-2"):
        assert (job_directory / step_name).resolve().name == expected["links"][step_name]
    assert read_result_records(job_directory) == old_result_records  # A rerun would record another duration.
    assert live_link.resolve().name != old_release
    assert live_link.resolve() == (job_directory / "export").resolve()
    comparisons = json.loads((job_directory / "compare" / "result.json").read_text())
    assert comparisons["live"]["dev_sets"]

    run_command([STILLHOUSE, "rollback", "--params", "job.yaml"], project_directory)
    assert live_link.resolve().name == old_release
    assert_live_predictions_match(project_directory, expected["predictions"])

    run_command(build_nightly_command(SECOND_DATE), project_directory)
    assert live_link.resolve().name == old_release  # The withdrawn export is not published again.
