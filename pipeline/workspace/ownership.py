"""Records which params file owns a project directory.

Two params files with the same name and workdir would otherwise share one set of step links and one `live` link.
"""

import os
from pathlib import Path
from typing import TypedDict

from pipeline.params_loader import EXAMPLES_DIRECTORY, Project
from pipeline.workspace.permissions import OTHER_BITS, extend_umask
from stages.core.errors import StillhouseError
from stages.core.io import read_record, write_record

OWNER_FILE = "owner.json"


class OwnerRecord(TypedDict):
    """The contents of owner.json: three ways to recognize the same params file.

    Attributes:
        params: The file's path relative to the project directory. If a project is copied with its workdir, this
            names the copied file.
        typed: The path with symlinks unresolved. It stays the same when a deployment points a symlink in the path,
            such as `current`, at a new checkout.
        built_in: Whether the file is a built-in example. Every installation has its own copy of these.
    """

    params: str
    typed: str
    built_in: bool


def _resolve_parent(params_file: Path) -> Path:
    """Resolve only the directory. If the file is a symlink, the paths in it are relative to the link's location."""
    return params_file.parent.resolve() / params_file.name


def _build_owner_record(project: Project) -> OwnerRecord:
    return OwnerRecord(
        params=os.path.relpath(_resolve_parent(project.params_file), project.directory),
        typed=str(project.params_file),
        built_in=project.params_file.is_relative_to(EXAMPLES_DIRECTORY),
    )


def check_owner(project: Project) -> bool:
    """Check that no other params file owns the project directory.

    If the recorded params file no longer exists, it is assumed to have been moved, and the directory has no owner.

    Returns:
        True if owner.json exists and is up to date.

    Raises:
        StillhouseError: If another params file owns the directory, or this account can write to the directory but
            cannot read owner.json.
    """
    owner_path = project.directory / OWNER_FILE
    if not owner_path.exists():
        return False
    try:
        stored_record = read_record(owner_path)
    except PermissionError:
        if os.access(project.directory, os.W_OK):
            raise StillhouseError(
                f"{owner_path} is private to another account. Have its owner make it group-readable, "
                "or use another workdir."
            ) from None
        return False  # An account with read-only access cannot take ownership, so there is no conflict.

    current_record = _build_owner_record(project)
    owner_params_file = Path(os.path.normpath(project.directory / stored_record["params"]))
    is_same_file = (
        _resolve_parent(owner_params_file) == _resolve_parent(project.params_file)
        or stored_record["typed"] == current_record["typed"]
        or (stored_record["built_in"] and current_record["built_in"])
    )
    if not is_same_file and os.path.exists(owner_params_file):
        raise StillhouseError(
            f"{project.params_file}: {project.directory} belongs to {owner_params_file}, and the two would share one "
            f"live model. Rename this file or set another workdir. If it replaces the other file, delete {owner_path}."
        )
    return current_record.items() <= stored_record.items()  # A subset test: extra stored keys are ignored.


def claim_project_directory(project: Project) -> None:
    """Record the project's params file as the owner of its directory.

    The caller must hold the project lock, so that only one of two concurrent commands becomes the owner.
    """
    if not check_owner(project):
        with extend_umask(OTHER_BITS):
            write_record(project.directory / OWNER_FILE, dict(_build_owner_record(project)))
