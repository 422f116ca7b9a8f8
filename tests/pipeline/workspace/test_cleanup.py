import errno
from pathlib import Path

import pytest

from pipeline.workspace.cleanup import clean_workdir
from stages.core.errors import StillhouseError
from stages.core.io import write_record


def create_step_directory(workdir, stage, serialized_spec=None):
    step_directory = workdir / "steps" / f"{stage}-0123456789ab"
    step_directory.mkdir(parents=True)
    write_record(step_directory / "settings.json", {"job": serialized_spec or {}})
    return step_directory


def create_unreadable_directory(directory, monkeypatch):
    """Make listing `directory` fail. A file mode would not, if the tests run as root."""
    directory.mkdir()
    list_directory = Path.iterdir

    def list_readable_directory(path):
        if path == directory:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return list_directory(path)

    monkeypatch.setattr(Path, "iterdir", list_readable_directory)


@pytest.mark.parametrize(
    ("stage", "file_name", "is_kept"),
    [("index", "vectors-00000.npy", False), ("mine", "candidates.json", False), ("index", "vectors-copy.npy", True)],
)
def test_clean_removes_an_interrupted_search_step(tmp_path, stage, file_name, is_kept):
    step_directory = create_step_directory(tmp_path, stage)
    (step_directory / file_name).touch()
    clean_workdir(tmp_path, days=0, keep=None, dry_run=False)
    assert step_directory.exists() == is_kept


def test_clean_keeps_an_input_of_a_spec_with_user_defined_digest_keys(tmp_path):
    index_directory = create_step_directory(tmp_path, "index")
    unused_directory = create_step_directory(tmp_path, "mine")
    serialized_spec = {
        "task": {"options": {"digest": "sha256"}},
        "plugins": {"digest": {"path": str(tmp_path / "digest.py"), "digest": "1"}},
        "index": {"path": str(index_directory), "digest": "2"},
    }
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "shard-task").symlink_to(create_step_directory(tmp_path, "shard", serialized_spec))
    clean_workdir(tmp_path, days=0, keep=None, dry_run=False)
    assert index_directory.exists()
    assert not unused_directory.exists()


def test_clean_works_in_the_root_directory_of_a_volume(tmp_path, monkeypatch):
    step_directory = create_step_directory(tmp_path, "index")
    create_unreadable_directory(tmp_path / "lost+found", monkeypatch)
    clean_workdir(tmp_path, days=0, keep=None, dry_run=False)
    assert not step_directory.exists()


def test_clean_removes_nothing_if_a_project_is_unreadable(tmp_path, monkeypatch):
    step_directory = create_step_directory(tmp_path, "index")
    create_unreadable_directory(tmp_path / "private-project", monkeypatch)
    with pytest.raises(StillhouseError, match="private-project: Permission denied"):
        clean_workdir(tmp_path, days=0, keep=None, dry_run=False)
    assert step_directory.exists()
