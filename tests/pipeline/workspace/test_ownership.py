"""A project directory belongs to one params file, wherever that file and the workdir are moved."""

import shutil
import subprocess
import sys

import pytest

from pipeline.params_loader import Project
from pipeline.workspace.ownership import OWNER_FILE, check_owner, claim_project_directory
from stages.core.errors import StillhouseError

CLI_COMMAND = (sys.executable, "-c", "from pipeline.cli import main; main()")


def claim_directory(params_file, workdir=""):
    if not params_file.exists():
        params_file.parent.mkdir(exist_ok=True)
        params_file.write_text("corpus: a.txt\n")
    project = Project(str(params_file), str(workdir))
    project.directory.mkdir(parents=True, exist_ok=True)
    claim_project_directory(project)
    assert check_owner(project)


def test_a_params_file_with_the_same_name_is_rejected_until_the_owner_record_is_deleted(projects):
    owner = projects("first")
    other = projects("second")
    other.params["workdir"] = str(owner.directory / "runs")
    owner.run("shard-task")
    # The task is then incomplete, but needs no torchrun launch.
    (owner.output_directory / "shard-task").unlink()
    assert owner.run_luigi("Shard").returncode == 0
    rejected_process = other.run_luigi("Shard")
    assert rejected_process.returncode == 2
    assert f"belongs to {owner.params_path}" in rejected_process.stdout
    for command in ("status", "rollback"):
        arguments = [*CLI_COMMAND, command, "--params", other.params_path]
        process = subprocess.run(arguments, capture_output=True, text=True)
        assert "belongs to" in process.stderr
    (owner.output_directory / OWNER_FILE).unlink()
    assert other.run_luigi("Shard").returncode == 0


@pytest.mark.parametrize("transfer_tree", [shutil.move, shutil.copytree])
def test_a_project_is_moved_or_copied_with_its_workdir(tmp_path, transfer_tree):
    claim_directory(tmp_path / "a" / "job.yaml")
    transfer_tree(tmp_path / "a", tmp_path / "b")
    claim_directory(tmp_path / "b" / "job.yaml")


def test_a_moved_params_file_keeps_its_project_directory(tmp_path):
    claim_directory(tmp_path / "a" / "job.yaml", tmp_path / "runs")
    shutil.move(tmp_path / "a", tmp_path / "b")
    claim_directory(tmp_path / "b" / "job.yaml", tmp_path / "runs")
    for conflicting_path in ("a/job.yaml", "b/job.yml"):
        with pytest.raises(StillhouseError, match="belongs to .*b/job.yaml"):
            claim_directory(tmp_path / conflicting_path, tmp_path / "runs")


def test_a_retargeted_symlink_keeps_its_project_directory(tmp_path):
    for release in ("1", "2"):
        (tmp_path / release).mkdir()
        (tmp_path / "current").unlink(missing_ok=True)
        (tmp_path / "current").symlink_to(release)
        claim_directory(tmp_path / "current" / "job.yaml", tmp_path / "runs")
    claim_directory(tmp_path / "2" / "job.yaml", tmp_path / "runs")


@pytest.mark.parametrize("content", ["", '{"format": 1, "par', "{}"])
def test_deleting_a_corrupt_owner_record_resolves_the_error(tmp_path, content):
    claim_directory(tmp_path / "job.yaml")
    record_path = tmp_path / "runs" / "job" / OWNER_FILE
    record_path.write_text(content)
    with pytest.raises(StillhouseError, match="owner.json is corrupt.*Delete it"):
        claim_directory(tmp_path / "job.yaml")
    record_path.unlink()
    claim_directory(tmp_path / "job.yaml")
