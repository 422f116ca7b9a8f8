"""Garbage collection of unreferenced step directories and URL cache entries.

Anything that a project still references, and any directory that contains a user's own file, is kept.
"""

import os
import re
import shutil
import time
from collections import Counter
from pathlib import Path

from pipeline.params_loader import ANSWER_STORE_DIRECTORY_NAME
from pipeline.planning.url_cache import URL_CACHE_DIRECTORY_NAME, URL_CACHE_ENTRY_PATTERN, get_url_cache_lock_path
from pipeline.workspace.integrity import read_json_or_empty
from pipeline.workspace.permissions import SUBNET_NAME_PATTERN
from pipeline.workspace.releases import ReleaseRegistry
from pipeline.workspace.steps import (
    STEP_DIRECTORY_PATTERN,
    acquire_file_lock,
    get_lock_path,
    get_staging_directory,
    is_locked,
    print_message,
    translate_os_errors,
)
from pipeline.workspace.stored_specs import find_source_paths, read_stored_spec
from stages.core.errors import StillhouseError

DEFAULT_RETENTION_DAYS = 14
SECONDS_PER_DAY = 86400
# `lost+found` exists if the workdir is a volume's root directory, and only root may list it.
NON_PROJECT_DIRECTORY_NAMES = ("steps", "locks", "lost+found", ANSWER_STORE_DIRECTORY_NAME, URL_CACHE_DIRECTORY_NAME)
# The files that stillhouse writes in a step directory but does not list in result.json.
MANAGED_FILE_PATTERN = re.compile(r"result\.json|log\.txt|checkpoints/(step-.*(\.safetensors|checkpoint\.json)|\..*)")
# The files that an unfinished step can contain. It has no result.json to list them.
PARTIAL_OUTPUT_PATTERN = re.compile(
    r"(cache|features|predictions|tensorboard|tokenizer|model)/.*"
    rf"|{SUBNET_NAME_PATTERN}/.*"
    r"|(settings|schedule|curves|manifest|report|candidates)\.json"
    r"|\w+-\d{5}\.(tar|json)"  # Numbered shard files.
    r"|vectors-\d{5,}\.npy"
    r"|.*\.partial"
    r"|report\.html"
    r"|(train|dev|test)\.jsonl"
    r"|model(-encoder|-image)?\.onnx(\.data)?"
    r"|(token_ids|trained_on)\.npy"
    r"|teacher_outputs\.npz"
    r"|projections\.safetensors"
)


def _find_linked_names(project_directory: Path) -> set[str]:
    """Return the path components of the steps that the project links to, and of those steps' inputs.

    An input may be a file inside a step or a URL cache entry, so any component may be the name of one.
    """
    names: set[str] = set()
    for link in project_directory.iterdir():
        if not link.is_symlink():
            continue
        serialized_spec = read_stored_spec(link)
        for path in (link, *find_source_paths(serialized_spec)):
            names.update(path.resolve().parts)
    return names


def _find_released_names(project_directory: Path) -> set[str]:
    """Return the step directory names of the live release, its rollback targets and its pinned releases."""
    registry = ReleaseRegistry(project_directory)
    if not registry.live_export:
        return set()
    live_record = registry.records[registry.live_export]
    rollback_targets = registry.list_rollback_targets()[: live_record["rollbacks"]]

    names: set[str] = set()
    for export_name in (registry.live_export, *rollback_targets):
        names.update(registry.records[export_name]["steps"].values())
    for export_name in live_record.get("pinned", ()):
        names.add(export_name)
        shards_name = registry.get_task_shards_name(export_name)
        if shards_name:
            names.add(shards_name)
    return names


def _find_referenced_names(workdir: Path) -> set[str]:
    """Return the names of the steps and URL cache entries that any project in `workdir` references."""
    names: set[str] = set()
    for directory in workdir.iterdir():
        if directory.is_dir() and directory.name not in NON_PROJECT_DIRECTORY_NAMES:
            names |= _find_linked_names(directory)
            names |= _find_released_names(directory)
    return names


def _find_unmanaged_file(step_directory: Path) -> str | None:
    """Return the relative path of a file in `step_directory` that stillhouse did not write, or None."""
    result = read_json_or_empty(step_directory / "result.json")
    is_finished = "files" in result
    output_names = set(result.get("files", ()))
    for path in step_directory.rglob("*"):
        if path.is_dir() and not path.is_symlink():
            continue
        name = str(path.relative_to(step_directory))
        if name in output_names or MANAGED_FILE_PATTERN.fullmatch(name):
            continue
        if is_finished or not PARTIAL_OUTPUT_PATTERN.fullmatch(name):
            return name
    return None


def _is_removable_step(directory: Path) -> bool:
    """Return True if stillhouse wrote `directory`, and this account may read its records."""
    if not STEP_DIRECTORY_PATTERN.fullmatch(directory.name):
        return False
    return any(os.access(directory / name, os.R_OK) for name in ("settings.json", "result.json"))


def _get_modification_time(step_directory: Path) -> float:
    """Return the latest modification time of the step's top-level entries, other than `checkpoints`."""
    return max(path.lstat().st_mtime for path in step_directory.iterdir() if path.name != "checkpoints")


def _is_recent(modification_time: float, days: float) -> bool:
    return time.time() - modification_time < days * SECONDS_PER_DAY


def _compute_size(path: Path) -> int:
    if path.is_dir():
        return sum(entry.lstat().st_size for entry in path.rglob("*"))
    return path.lstat().st_size


def _report_removal(path: Path, dry_run: bool) -> int:
    """Print that `path` is about to be removed, and return its size in bytes."""
    byte_count = _compute_size(path)
    action = "Would remove" if dry_run else "Removing"
    print_message(f"{action} {path} ({byte_count / 1e6:,.1f} MB)")
    return byte_count


def _report_total(removed_sizes: list[int], total_count: int, unit: str, dry_run: bool) -> None:
    action = "Would free" if dry_run else "Freed"
    print_message(f"{action} {sum(removed_sizes) / 1e6:,.1f} MB in {len(removed_sizes)} of {total_count} {unit}.")


def _mark_step_for_deletion(step_directory: Path, workdir: Path, dry_run: bool) -> int | None:
    """Rename the step to a hidden name for deletion. Return its size in bytes, or None if it is in use."""
    try:
        with acquire_file_lock(get_lock_path(step_directory, "use"), blocking=False):
            if is_locked(get_lock_path(step_directory, "workers")):
                return None
            # A project may have started to reference the step since the candidates were listed.
            if step_directory.name in _find_referenced_names(workdir):
                return None
            byte_count = _report_removal(step_directory, dry_run)
            if not dry_run:
                # The rename is atomic, so a partly deleted step never exists under its own name.
                step_directory.rename(step_directory.with_name(f".{step_directory.name}.removed"))
                shutil.rmtree(get_staging_directory(step_directory), ignore_errors=True)
            return byte_count
    except BlockingIOError:
        return None


def _delete_renamed_steps(workdir: Path) -> None:
    """Delete the directories that `_mark_step_for_deletion` renamed, including those of an interrupted command."""
    for directory in workdir.glob("steps/.*.removed"):
        if STEP_DIRECTORY_PATTERN.fullmatch(directory.stem.removeprefix(".")):
            shutil.rmtree(directory, ignore_errors=True)


def _clean_steps(workdir: Path, days: float, keep_count: int, dry_run: bool) -> None:
    """Remove unreferenced steps older than `days`, except the newest `keep_count` of each stage."""
    step_directories = [path for path in workdir.glob("steps/*") if _is_removable_step(path)]
    referenced_names: set[str] = set()
    if step_directories:
        referenced_names = _find_referenced_names(workdir)
    candidates = [path for path in step_directories if path.name not in referenced_names and not path.is_symlink()]

    candidate_counts_by_stage: Counter[str] = Counter()
    removed_sizes = []
    for directory in sorted(candidates, key=_get_modification_time, reverse=True):
        stage = directory.name.rpartition("-")[0]
        candidate_counts_by_stage[stage] += 1
        if candidate_counts_by_stage[stage] <= keep_count:
            continue
        if days and _is_recent(_get_modification_time(directory), days):
            continue
        unmanaged_file = _find_unmanaged_file(directory)
        if unmanaged_file:
            print_message(f"Keeping {directory}: stillhouse did not write its {unmanaged_file}.")
            continue
        byte_count = _mark_step_for_deletion(directory, workdir, dry_run)
        if byte_count is None:
            print_message(f"Keeping {directory}: it is in use.")
        else:
            removed_sizes.append(byte_count)

    if not dry_run:
        _delete_renamed_steps(workdir)
    _report_total(removed_sizes, len(step_directories), "steps", dry_run)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def _clean_url_cache(workdir: Path, days: float, dry_run: bool) -> None:
    """Remove the unreferenced URL cache entries that have not been used for `days`."""
    cache_directory = workdir / URL_CACHE_DIRECTORY_NAME
    entries = [path for path in cache_directory.glob("*") if URL_CACHE_ENTRY_PATTERN.fullmatch(path.name)]
    if not entries:
        return
    removed_sizes = []
    try:
        with acquire_file_lock(get_url_cache_lock_path(workdir), blocking=False):
            referenced_names = _find_referenced_names(workdir)
            for path in entries:
                if not path.exists() or path.name in referenced_names or path.is_symlink():
                    continue
                if _is_recent(path.stat().st_mtime, days):
                    continue
                removed_sizes.append(_report_removal(path, dry_run))
                if not dry_run:
                    _remove_path(path)
    except BlockingIOError:
        print_message(f"Keeping {cache_directory}: a command that reads URLs is running.")
    _report_total(removed_sizes, len(entries), "cached downloads", dry_run)


def clean_workdir(workdir: Path, days: float | None, keep: int | None, dry_run: bool) -> None:
    """Remove the steps and URL cache entries that no project references.

    A step is kept if either `days` or `keep` retains it.

    Args:
        workdir: The directory to clean.
        days: Keep what was modified within this many days. If `keep` is also None, `DEFAULT_RETENTION_DAYS`.
        keep: Keep this many of the newest unreferenced steps of each stage.
        dry_run: Print what would be removed, and remove nothing.
    """
    if days is None and keep is None:
        days = DEFAULT_RETENTION_DAYS
    retention_days = days or 0
    keep_count = keep or 0
    if retention_days < 0 or keep_count < 0:
        raise StillhouseError("`--days` and `--keep` cannot be negative.")
    with translate_os_errors(workdir):
        _clean_steps(workdir, retention_days, keep_count, dry_run)
        _clean_url_cache(workdir, retention_days, dry_run)
