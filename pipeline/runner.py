"""Running a step exactly once, and keeping the links in a project's directory pointed at its current steps."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.console.progress import ProgressReporter
from pipeline.launchers.launch_spec import build_launch_spec
from pipeline.launchers.local import run_locally
from pipeline.launchers.output_parser import LOG_FILE
from pipeline.launchers.signals import SignalInterrupt, get_worker_lock_timeout
from pipeline.launchers.slurm import find_active_slurm_job, run_in_slurm
from pipeline.launchers.ssh import run_on_hosts
from pipeline.planning.plan import Plan
from pipeline.planning.step_names import STEP_NAME_PATTERN
from pipeline.workspace.integrity import (
    compute_fingerprints,
    describe_corrupt_files,
    find_corrupt_files,
    is_live_export,
    read_cached_json,
    read_json_or_empty,
)
from pipeline.workspace.permissions import (
    GROUP_BITS,
    OTHER_BITS,
    extend_umask,
    finalize_step_permissions,
    reset_mode,
    restrict_step_directory,
)
from pipeline.workspace.privacy import ReadAccessResolver, create_answer_file, restrict_workdir
from pipeline.workspace.repair import StagedStep, discard_outputs, install_outputs, is_same_model
from pipeline.workspace.steps import (
    Step,
    acquire_file_lock,
    get_lock_path,
    has_result_file,
    is_symlink_to,
    replace_symlink,
    translate_os_errors,
    wait_for_previous_workers,
)
from pipeline.workspace.stored_specs import read_stored_spec
from stages.config import LaunchConfig
from stages.core.errors import RetryableError, StillhouseError
from stages.core.io import JsonDict, read_record, write_record
from stages.core.specs import AnnotateSpec

RETRY_DELAY_SECONDS = 2
# A plan lacks these until `evaluate` is complete, so their links are kept. Export removes them if they are stale.
EXPORT_MANAGED_STEP_NAMES = ("finish", "export")


def _get_pending_permissions_marker(step: Step) -> Path:
    """Return the file that exists from before a step runs until its model files have been made readable."""
    return get_lock_path(step.directory, "closed")


def _has_settings(step: Step) -> bool:
    """Return True if the step's settings.json is readable and contains its spec."""
    return bool(read_stored_spec(step.directory))


def is_step_finalized(step: Step) -> bool:
    """Return True if the step is complete, has its settings.json, and has its final file permissions."""
    return step.is_complete() and _has_settings(step) and not _get_pending_permissions_marker(step).exists()


def is_step_linked(plan: Plan, step: Step) -> bool:
    """Return True if `step` and its transitive dependencies are finalized and linked in the project's directory."""
    for required_step in step.get_dependency_order():
        if not is_step_finalized(required_step):
            return False
        if not is_symlink_to(plan.get_link_path(required_step.name), required_step.directory):
            return False
    return True


@contextmanager
def _protect_from_cleanup(step: Step) -> Iterator[None]:
    """Hold the shared locks that keep Clean from removing `step` and its transitive dependencies."""
    with translate_os_errors(step.workdir), ExitStack() as locks:
        for required_step in step.get_dependency_order():
            locks.enter_context(acquire_file_lock(get_lock_path(required_step.directory, "use"), shared=True))
        yield


def run_single_step(plan: Plan, step: Step, task: Any = None) -> None:
    """Make one attempt at `step`, whose dependencies must be complete, and link it in the project's directory.

    Args:
        plan: The plan that `step` belongs to.
        step: The step to run. It is not launched if its outputs are intact.
        task: The Luigi task that receives progress updates, if any.
    """
    with _protect_from_cleanup(step):
        plan.warm_starts.save()
        restrict_workdir(plan)
        progress = ProgressReporter(step.name, task)
        _ensure_outputs(step, plan.params.launch, progress, on_start=partial(_link_step, plan, step))
        _link_step(plan, step)


def wait_before_retry(step: Step, error: RetryableError, retries_left: int) -> None:
    """Report a failed attempt at `step`, and sleep until the next is due."""
    ProgressReporter(step.name).print_message(f"{error}\nTrying again; attempts left: {retries_left}.")
    time.sleep(RETRY_DELAY_SECONDS)


def run_step(plan: Plan, step: Step) -> None:
    """Run `step` and its transitive dependencies without Luigi. A retry checks the dependencies again."""
    retries_left = plan.params.launch.retries
    with _protect_from_cleanup(step):
        while True:
            try:
                for required_step in step.get_dependency_order():
                    run_single_step(plan, required_step)
                return
            except RetryableError as error:
                if retries_left <= 0:
                    raise
                wait_before_retry(step, error, retries_left)
                retries_left -= 1


def run_standalone_step(step: Step, settings: LaunchConfig | None = None) -> None:
    """Run a step and its dependencies without links in the project's directory, by default in one process."""
    with _protect_from_cleanup(step):
        for required_step in step.get_dependency_order():
            _ensure_outputs(required_step, settings or LaunchConfig(processes=1), ProgressReporter(required_step.name))


def launch_step(step: Step, settings: LaunchConfig, progress: ProgressReporter) -> None:
    """Start the step's workers with the launcher that `settings` selects, and wait for them."""
    launch_spec = build_launch_spec(step, settings)
    try:
        if launch_spec.launch.slurm or find_active_slurm_job(step.directory):
            # The launch spec and the Slurm output are written outside the step, and contain paths and log lines.
            denied_bits = 0o777 & ~step.directory.stat().st_mode
            with extend_umask(OTHER_BITS | denied_bits):
                run_in_slurm(launch_spec, progress)
        elif launch_spec.launch.hosts:
            run_on_hosts(launch_spec, progress)
        else:
            run_locally(launch_spec, progress)
    except SignalInterrupt:
        progress.print_message("Stopped. Run the same command to resume.")
        raise
    finally:
        progress.close()


@contextmanager
def _acquire_run_lock(step: Step, settings: LaunchConfig, progress: ProgressReporter) -> Iterator[None]:
    """Exclude other commands, and the workers of earlier attempts, from the step's directory."""
    wait_message = f"[{step.name}] Another command is running this step. Waiting for it."
    with acquire_file_lock(get_lock_path(step.directory, "run"), wait_message=wait_message):
        if not find_active_slurm_job(step.directory):  # The launcher reattaches to an active Slurm job instead.
            wait_for_previous_workers(step.directory, get_worker_lock_timeout(settings), progress.print_message)
        yield


def _write_settings(step: Step) -> None:
    """Write settings.json: `job` is the spec, and `identity` is the part of it that the cache key hashes.

    `input_fingerprints` identifies the dependencies' outputs, so that a rebuilt dependency can be detected.
    """
    dependencies = step.get_dependency_order()[:-1]  # The last element is `step` itself.
    record = {
        "stage": step.spec.stage,
        "job": step.spec.model_dump(mode="json"),
        "identity": step.spec.get_key_fields(),
        "input_fingerprints": compute_fingerprints(dependency.directory for dependency in dependencies),
    }
    write_record(step.directory / "settings.json", record)


def _restore_settings(step: Step) -> None:
    """Rewrite a complete step's settings.json. The file is private to its owner until its mode has been set."""
    with extend_umask(GROUP_BITS | OTHER_BITS):
        _write_settings(step)
    readers = ReadAccessResolver(step.workdir).get_step_readers(step)
    reset_mode(step.directory / "settings.json", readers)


def _prepare_and_launch(
    step: Step, settings: LaunchConfig, progress: ProgressReporter, on_start: Callable[[], None] | None = None
) -> None:
    """Create the step's directory with restricted permissions, call `on_start`, and run the workers."""
    _get_pending_permissions_marker(step).touch()
    readers = ReadAccessResolver(step.workdir).get_step_readers(step)
    denied_bits = restrict_step_directory(step.directory, readers)
    with extend_umask(denied_bits | OTHER_BITS):
        _write_settings(step)
        (step.directory / LOG_FILE).touch()
    if isinstance(step.spec, AnnotateSpec):
        create_answer_file(step.spec.answer_file, readers)
    if on_start is not None:
        on_start()
    progress.print_message(f"Running in {step.directory}")
    launch_step(step, settings, progress)
    seconds = read_record(step.directory / "result.json")["seconds"]
    progress.print_message(f"Done in {seconds:.1f} s.")


def _finalize_permissions(step: Step) -> None:
    marker = _get_pending_permissions_marker(step)
    if marker.exists():
        readers = ReadAccessResolver(step.workdir).get_step_readers(step)
        finalize_step_permissions(step.directory, readers)
        marker.unlink()


def _repair_live_export(step: Step, settings: LaunchConfig, progress: ProgressReporter, defect: str) -> None:
    """Rebuild the export in a staging directory, and install its files only if the model is the one published."""
    progress.print_message(f"{defect} It is live, so it is rebuilt in another directory.")
    staged_step = StagedStep(step.name, step.spec, step.workdir, step.dependencies)
    with _acquire_run_lock(staged_step, settings, progress):
        if not find_active_slurm_job(staged_step.directory):
            shutil.rmtree(staged_step.directory, ignore_errors=True)
        _prepare_and_launch(staged_step, settings, progress)
        _finalize_permissions(staged_step)
        is_reproduced = is_same_model(step.directory, staged_step.directory)
        if is_reproduced:
            install_outputs(staged_step.directory, step.directory)
        shutil.rmtree(staged_step.directory, ignore_errors=True)
    if not is_reproduced:
        raise StillhouseError(
            f"The live export is broken. {defect} Rebuilding it did not give the published model, so nothing was "
            "changed. Restore the files, run `stillhouse rollback`, or delete the `live` link and run again to "
            "publish the rebuilt model without a comparison."
        )


def _ensure_outputs(
    step: Step, settings: LaunchConfig, progress: ProgressReporter, on_start: Callable[[], None] | None = None
) -> None:
    """Finalize the step: run it if it is unfinished, and rebuild it if its outputs are corrupt or out of date.

    `on_start` is called just before workers are launched in the step's directory.
    """
    if is_step_finalized(step):
        return
    with _acquire_run_lock(step, settings, progress):
        corrupt_files = find_corrupt_files(step.directory)
        defect = describe_corrupt_files(step.directory, corrupt_files)
        if corrupt_files and is_live_export(step.directory):
            _repair_live_export(step, settings, progress, defect)
        elif not has_result_file(step.directory):
            _prepare_and_launch(step, settings, progress, on_start)
        elif not step.is_complete():
            if not corrupt_files:
                defect = f"Its inputs have been rebuilt since it ran: {', '.join(step.find_changed_inputs())}."
            progress.print_message(f"{defect} Rebuilding.")
            discard_outputs(step, corrupt_files)
            _prepare_and_launch(step, settings, progress, on_start)
        elif not _has_settings(step):
            _restore_settings(step)
        _finalize_permissions(step)


def _link_step(plan: Plan, step: Step) -> None:
    """Point the project's link for `step` at its directory, and remove the links of steps that left the plan."""
    step_link = plan.get_link_path(step.name)
    if is_symlink_to(step_link, step.directory):
        return
    replace_symlink(step_link, step.directory)
    for path in plan.directory.iterdir():  # A step that was removed from the params file must not look current.
        if path.name in plan.steps or path.name in EXPORT_MANAGED_STEP_NAMES:
            continue
        if STEP_NAME_PATTERN.fullmatch(path.name) and path.is_symlink():
            path.unlink(missing_ok=True)


def _merge_manifests(shard_steps: list[Step]) -> JsonDict:
    """Combine the steps' splits into one manifest. For every other key, the first step's value is kept."""
    merged: JsonDict = {"splits": {}}
    for step in shard_steps:
        manifest = read_cached_json(step.directory / "manifest.json")
        splits = merged["splits"] | manifest["splits"]
        merged = manifest | merged  # The right operand takes precedence.
        merged["splits"] = splits
    merged["steps"] = [step.directory.name for step in shard_steps]
    return merged


def link_shards(plan: Plan) -> None:
    """Symlink the task's and the corpus's shards into the project's `shards/`, and write a merged manifest."""
    if has_linked_shards(plan):
        return
    shards_directory = plan.directory / "shards"
    shards_directory.mkdir(exist_ok=True)
    manifest = _merge_manifests(plan.shard_steps)
    shard_paths: dict[str, Path] = {}
    for step in plan.shard_steps:
        shard_paths |= {path.name: path for path in step.directory.glob("*.tar")}
    for link in shards_directory.glob("*.tar"):
        if link.name not in shard_paths and link.is_symlink():
            link.unlink(missing_ok=True)
    for name, path in shard_paths.items():
        replace_symlink(shards_directory / name, path)
    manifest_path = shards_directory / "manifest.json"
    with extend_umask(GROUP_BITS | OTHER_BITS):
        write_record(manifest_path, manifest)
    reset_mode(manifest_path, ReadAccessResolver(plan.workdir).get_step_readers(*plan.shard_steps))


def has_linked_shards(plan: Plan) -> bool:
    """Return True if the manifest in `shards/` lists exactly the plan's shard steps."""
    manifest = read_json_or_empty(plan.directory / "shards" / "manifest.json")
    return manifest.get("steps") == [step.directory.name for step in plan.shard_steps]
