"""Steps on disk: their directories, their file locks, and the symlinks that name them."""

import errno
import fcntl
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pipeline.workspace.integrity import compute_fingerprints, find_corrupt_files, is_live_export, read_json_or_empty
from stages.core.errors import StillhouseError, create_disk_full_error, is_disk_full
from stages.core.specs import SPEC_CLASSES_BY_STAGE, ArtifactRef, DistillSpec, StepSpec, TeacherSpec

_STAGE_NAME_PATTERN = "|".join(SPEC_CLASSES_BY_STAGE)
STEP_DIRECTORY_PATTERN = re.compile(rf"({_STAGE_NAME_PATTERN})-[0-9a-f]{{12}}")  # <stage>-<key>
READ_ONLY_ERRORS = (errno.EACCES, errno.EROFS)


@dataclass(frozen=True, eq=False)
class Step:
    """A node of the step graph, with a content-addressed output directory.

    Attributes:
        name: The step's name within a project, such as `distill-1`.
        spec: The step's settings and inputs, which determine its cache key.
        workdir: The directory that contains `steps/` and `locks/`.
        dependencies: The steps that must be complete before this one runs.
    """

    name: str
    spec: StepSpec
    workdir: Path
    dependencies: tuple["Step", ...] = ()

    @cached_property
    def key(self) -> str:
        """The cache key of `spec`."""
        return self.spec.compute_cache_key()

    @property
    def directory(self) -> Path:
        """The output directory, `<workdir>/steps/<stage>-<key>`."""
        return self.workdir / "steps" / f"{self.spec.stage}-{self.key}"

    @property
    def artifact_ref(self) -> ArtifactRef:
        """The reference by which another step's spec names this step's outputs."""
        return get_step_artifact_ref(self.directory)

    @property
    def is_complete_with_dependencies(self) -> bool:
        """Whether this step and all its transitive dependencies are complete."""
        return all(step.is_complete() for step in self.get_dependency_order())

    def is_complete(self) -> bool:
        """Return True if this step's outputs are intact and up to date. Its dependencies may be incomplete."""
        with translate_os_errors(self.workdir):
            return not find_corrupt_files(self.directory) and not self.find_changed_inputs()

    def find_changed_inputs(self) -> list[str]:
        """Return the names of the dependencies that were rebuilt with different outputs after this step read them.

        The list is always empty for a training step, whose weights stay valid if its teacher is rebuilt, and for the
        export that `live` points at, which must stay as it was published.
        """
        if isinstance(self.spec, TeacherSpec | DistillSpec):
            return []
        settings = read_json_or_empty(self.directory / "settings.json")
        # A fingerprint identifies a step's outputs, whereas its key identifies its spec.
        recorded_fingerprints = settings.get("input_fingerprints", {})
        input_steps = [
            step
            for step in self.get_dependency_order()
            if step.directory.name in recorded_fingerprints and has_result_file(step.directory)
        ]
        current_fingerprints = compute_fingerprints(step.directory for step in input_steps)
        changed_names = [
            step.name
            for step in input_steps
            if current_fingerprints[step.directory.name] != recorded_fingerprints[step.directory.name]
        ]
        if changed_names and is_live_export(self.directory):
            return []
        return changed_names

    def get_dependency_order(self) -> list["Step"]:
        """Return the transitive dependencies in topological order, followed by this step."""
        steps: list[Step] = []
        for dependency in self.dependencies:
            steps += dependency.get_dependency_order()
        steps.append(self)
        return list(dict.fromkeys(steps))


def has_result_file(directory: Path) -> bool:
    """Return True if a worker has finished the step in `directory`. `Step.is_complete` also checks the outputs."""
    return (directory / "result.json").exists()


def get_staging_directory(directory: Path) -> Path:
    """Return the directory in which a step is rebuilt, so that readers can keep using `directory` meanwhile."""
    return directory.with_name(f".{directory.name}.rebuild")


def wait_for_result(directory: Path, timeout_seconds: float = 60) -> None:
    """Wait until the result.json that another machine has written is visible here, or until the timeout.

    This polls the directory listing, because NFS caches a failed lookup of the file itself.
    """
    deadline = time.monotonic() + timeout_seconds
    while "result.json" not in os.listdir(directory) and time.monotonic() < deadline:
        time.sleep(0.5)


def list_partial_outputs(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the checkpoints and the shards from which a later attempt can resume."""
    checkpoints = sorted(directory.glob("checkpoints/step-*"))
    shards = sorted(directory.glob("*.tar"))
    return checkpoints, shards


def parse_checkpoint_step(checkpoint_directory: Path) -> int:
    """Return the number of optimizer steps that the checkpoint `step-N` has completed."""
    return int(checkpoint_directory.name.removeprefix("step-"))


def print_message(text: str) -> None:
    """Print a line to standard output. After a write error, all further output is discarded."""
    try:
        # One write, so that the lines of concurrent steps do not interleave.
        print(f"{text}\n", end="", flush=True)
    except OSError:
        # A closed pipe or a full disk under the log must not abort training.
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115


def get_lock_path(directory: Path, purpose: str) -> Path:
    """Return `<workdir>/locks/<directory name>.<purpose>`, and create its parent.

    Lock files are outside the step's `directory`, so that they stay valid while it is removed.

    Args:
        directory: The step's directory.
        purpose: The file's suffix. The command that runs the step locks `run`, and its workers lock `workers`.
    """
    lock_directory = directory.parent.parent / "locks"
    with suppress(OSError):  # A read-only workdir can still be inspected. Acquiring the lock reports the error.
        lock_directory.mkdir(parents=True, exist_ok=True)
    return lock_directory / f"{directory.name}.{purpose}"


@contextmanager
def acquire_file_lock(
    path: Path, shared: bool = False, wait_message: str | None = None, blocking: bool = True
) -> Iterator[None]:
    """Hold an `flock` on `path` inside the block.

    Args:
        path: The lock file. It is created if it does not exist.
        shared: Acquire a shared lock instead of an exclusive one.
        wait_message: A line to print if the lock is not available immediately.
        blocking: Wait for the lock. If False, raise `BlockingIOError` instead.
    """
    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        file = path.open("a+")
    except OSError as error:
        if error.errno not in READ_ONLY_ERRORS or not path.exists():
            raise
        file = path.open()  # The file system is read-only, or another account created the file.
    with file:
        try:
            fcntl.flock(file, operation | fcntl.LOCK_NB)
        except BlockingIOError:
            if not blocking:
                raise
            if wait_message:
                print_message(wait_message)
            fcntl.flock(file, operation)
        yield


@contextmanager
def translate_os_errors(workdir: Path) -> Iterator[None]:
    """Convert an `OSError` inside the block to a `StillhouseError` that names the file, or else `workdir`."""
    try:
        yield
    except OSError as error:
        if is_disk_full(error):
            raise create_disk_full_error(workdir) from error
        path = error.filename or workdir
        raise StillhouseError(f"{path}: {error.strerror}. Check the workdir and run again.") from error


def is_locked(path: Path) -> bool:
    """Return True if a shared or exclusive lock is held on `path`. The test briefly locks the file itself."""
    try:
        with acquire_file_lock(path, blocking=False):
            return False
    except BlockingIOError:
        return True


def is_step_running(directory: Path) -> bool:
    """Return True if a command holds the step's `run` lock. The workdir may be read-only."""
    try:
        with get_lock_path(directory, "run").open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def wait_for_previous_workers(directory: Path, timeout_seconds: float, report_message: Callable[[str], None]) -> None:
    """Wait until the workers of an earlier attempt have exited, so that two attempts never write to one step.

    Raises:
        StillhouseError: After `timeout_seconds`. A frozen node can hold its lock indefinitely.
    """
    lock_path = get_lock_path(directory, "workers")
    deadline = time.monotonic() + timeout_seconds
    if is_locked(lock_path):
        report_message("Waiting for the workers of an earlier attempt to exit.")
    while is_locked(lock_path):
        if time.monotonic() > deadline:
            raise StillhouseError(
                f"Workers of an earlier attempt still hold {lock_path} after {timeout_seconds:g} s. Kill them, or "
                "make sure that their node is off and delete that file. Then run again."
            )
        time.sleep(0.1)


def get_step_artifact_ref(directory: Path) -> ArtifactRef:
    """Return a reference to the step in `directory`. Its digest is the cache key in the directory's name."""
    return ArtifactRef(path=directory, digest=directory.name.rpartition("-")[2])


def is_symlink_to(link: Path, target: Path) -> bool:
    """Return True if `link` is the relative symlink to `target` that `replace_symlink` creates."""
    return link.is_symlink() and os.readlink(link) == os.path.relpath(target, link.parent)


def replace_symlink(link: Path, target: Path) -> None:
    """Point `link` at `target` atomically. The symlink is relative, so that the workdir can be moved."""
    if link.exists() and not link.is_symlink():
        raise StillhouseError(f"{link} is not a symlink, and stillhouse needs that path for one. Move it elsewhere.")
    link.parent.mkdir(parents=True, exist_ok=True)
    temporary_link = link.with_name(f".{link.name}.{os.getpid()}")
    temporary_link.unlink(missing_ok=True)
    temporary_link.symlink_to(os.path.relpath(target, link.parent))
    temporary_link.replace(link)
