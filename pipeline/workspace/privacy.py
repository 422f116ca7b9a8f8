"""Restricting each step of a workdir to the accounts that may read the data files from which it derives."""

import os
import stat
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

from pipeline.params_loader import ANSWER_STORE_DIRECTORY_NAME
from pipeline.planning.plan import Plan
from pipeline.planning.url_cache import URL_CACHE_DIRECTORY_NAME
from pipeline.workspace.integrity import read_json_or_empty
from pipeline.workspace.permissions import (
    FILES_WITH_PATHS,
    GROUP_BITS,
    OTHER_BITS,
    PUBLIC,
    ReadAccess,
    extend_umask,
    get_path_readers,
    get_source_readers,
    get_url_readers,
    list_private_paths,
    reset_mode,
    restrict_modes,
)
from pipeline.workspace.steps import STEP_DIRECTORY_PATTERN, Step, print_message
from pipeline.workspace.stored_specs import find_source_paths
from stages.core.io import JsonDict

# The stages that read users' files. The others read only steps' outputs.
DATA_STAGES = ("annotate", "merge", "index", "mine", "shard", "score")
# The plans that `restrict_workdir` has handled. A strong reference would keep a plan's URL cache lock held.
_restricted_plans: WeakSet[Plan] = WeakSet()


def _find_input_step_names(serialized_spec: JsonDict) -> set[str]:
    """Return the directory names of the steps that a spec reads."""
    step_names: set[str] = set()
    for path in find_source_paths(serialized_spec):
        step_names.update(part for part in path.parts if STEP_DIRECTORY_PATTERN.fullmatch(part))
    return step_names


class ReadAccessResolver:
    """Computes the accounts that may read a step. Results are cached, so each data file is examined once."""

    def __init__(self, workdir: Path) -> None:
        self.workdir = workdir
        self.source_readers: dict[Path, ReadAccess] = {}
        self.step_readers: dict[Step, ReadAccess] = {}

    def get_data_readers(self, path: Path) -> ReadAccess:
        """Return the readers of a data file or directory. Raises `OSError` if it does not exist."""
        if path not in self.source_readers:
            readers = get_source_readers(path, self.workdir)
            if path.is_relative_to(self.workdir / URL_CACHE_DIRECTORY_NAME):
                readers = readers.intersect(get_url_readers(path, self.workdir))
            self.source_readers[path] = readers
        return self.source_readers[path]

    def get_spec_readers(
        self, stage: str, serialized_spec: JsonDict, missing_source_readers: ReadAccess = PUBLIC
    ) -> ReadAccess:
        """Return the accounts that may read both the data files and the steps that a spec names.

        Args:
            stage: The stage of the spec.
            serialized_spec: The spec in JSON form, as in settings.json.
            missing_source_readers: The readers to assume for a data file that no longer exists.
        """
        readers = PUBLIC
        if stage in DATA_STAGES:
            for path in find_source_paths([serialized_spec.get("task"), serialized_spec.get("corpus")]):
                try:
                    readers = readers.intersect(self.get_data_readers(path))
                except OSError:
                    readers = readers.intersect(missing_source_readers)
        if stage != "score":  # `score` reads only a step's model files, which are not restricted.
            for name in _find_input_step_names(serialized_spec):
                # result.json is as restricted as the step's data was, even if that data has been deleted.
                with suppress(OSError):
                    readers = readers.intersect(get_path_readers(self.workdir / "steps" / name / "result.json"))
        return readers

    def get_step_readers(self, *steps: Step) -> ReadAccess:
        """Return the accounts that may read all the data from which `steps` and their dependencies derive."""
        readers = PUBLIC
        for step in steps:
            if step not in self.step_readers:
                spec_readers = self.get_spec_readers(step.spec.stage, step.spec.model_dump(mode="json"))
                dependency_readers = self.get_step_readers(*step.dependencies)
                self.step_readers[step] = spec_readers.intersect(dependency_readers)
            readers = readers.intersect(self.step_readers[step])
        return readers


def _is_restricted(directory: Path, readers: ReadAccess) -> bool:
    """Return True if the step is already restricted to `readers`.

    Only two files are checked, to keep this fast for large steps. That suffices because result.json is restricted last.
    """
    try:
        result_stat = (directory / "result.json").stat()
        settings_stat = (directory / "settings.json").stat()
    except OSError:
        return False
    excess_bits = result_stat.st_mode & readers.get_denied_bits(result_stat.st_gid)
    settings_other_bits = settings_stat.st_mode & stat.S_IRWXO  # It has absolute paths, so it is never public.
    return not excess_bits and not settings_other_bits


def _restrict_step(directory: Path, readers: ReadAccess) -> list[Path]:
    """Restrict the step in `directory` to `readers`, and return the files that could not be restricted."""
    try:
        return restrict_modes(list_private_paths(directory), readers)
    except OSError:  # The step has not run, or this account may not list its directory.
        return []


def _restrict_stored_steps(resolver: ReadAccessResolver, plan_readers: ReadAccess) -> list[Path]:
    """Restrict all steps by the sources in their settings.json, and return the files that could not be restricted."""
    directories = [path for path in resolver.workdir.glob("steps/*") if STEP_DIRECTORY_PATTERN.fullmatch(path.name)]
    settings = {directory: read_json_or_empty(directory / "settings.json") for directory in directories}
    configured_directories = [directory for directory in directories if "job" in settings[directory]]
    applied_readers: dict[Path, ReadAccess] = {}
    unchanged_paths = []
    has_changed = True
    while has_changed:  # Iterate to a fixed point: restricting a step also restricts the steps that read it.
        has_changed = False
        for directory in configured_directories:
            record = settings[directory]
            missing_source_readers = PUBLIC
            if "input_fingerprints" not in record:
                # Older versions did not restrict a step when they wrote it, and its data may have been deleted since.
                missing_source_readers = plan_readers
            readers = resolver.get_spec_readers(record["stage"], record["job"], missing_source_readers)
            if applied_readers.get(directory) != readers and not _is_restricted(directory, readers):
                unchanged_paths += _restrict_step(directory, readers)
                applied_readers[directory] = readers
                has_changed = True
    return unchanged_paths


def _restrict_url_cache(resolver: ReadAccessResolver) -> list[Path]:
    """Restrict the cached downloads, and return the files that could not be restricted."""
    unchanged_paths = []
    for parent, _, names in os.walk(resolver.workdir / URL_CACHE_DIRECTORY_NAME):
        for name in names:
            if name.endswith(".partial"):
                continue
            path = Path(parent, name)
            with suppress(OSError):
                unchanged_paths += restrict_modes([path], resolver.get_data_readers(path))
    return unchanged_paths


def create_answer_file(path: Path, readers: ReadAccess) -> None:
    """Create a file of the answer store, unless it exists, for at most `readers`. It is never world-readable."""
    path.parent.mkdir(exist_ok=True)
    if path.exists():
        restrict_modes([path], readers)
        return
    with extend_umask(GROUP_BITS | OTHER_BITS):
        path.touch()
    with extend_umask(OTHER_BITS):
        reset_mode(path, readers)


def _list_answer_files(plan: Plan) -> list[Path]:
    """Return the project's files in the answer store, those of its earlier annotators included."""
    # A file's name is <annotator>-<user ID>-<project>.jsonl.
    paths = plan.workdir.glob(f"{ANSWER_STORE_DIRECTORY_NAME}/*-*-*.jsonl")
    return [path for path in paths if path.stem.split("-", 2)[2] == plan.directory.name]


def restrict_workdir(plan: Plan) -> None:
    """Remove the permissions that the data files no longer grant. This runs once per plan, and never adds any."""
    if plan in _restricted_plans or not plan.workdir.is_dir():
        return
    _restricted_plans.add(plan)
    resolver = ReadAccessResolver(plan.workdir)
    unchanged_paths = _restrict_url_cache(resolver)
    for step in plan.steps.values():
        unchanged_paths += _restrict_step(step.directory, resolver.get_step_readers(step))
    plan_readers = resolver.get_step_readers(*plan.shard_steps)
    unchanged_paths += _restrict_stored_steps(resolver, plan_readers)
    unchanged_paths += restrict_modes([plan.directory / "shards" / "manifest.json"], plan_readers)
    unchanged_paths += restrict_modes(_list_answer_files(plan), plan_readers)
    # With `PUBLIC`, this only clears the bits for other accounts. Failures are not reported: any account may have
    # rewritten these files, and that account's next command restricts them.
    for directory in (plan.workdir, plan.directory):
        restrict_modes([directory / name for name in FILES_WITH_PATHS], PUBLIC)
    if unchanged_paths:
        print_message(
            f"{len(set(unchanged_paths)):,} files, such as {unchanged_paths[0]}, are more readable than the data "
            "that they derive from, and this account cannot change their modes. Run this command as their owner."
        )
