"""A project's published exports: publication, rollback and withdrawal.

The `live` symlink names the export that is served, and releases.json records the steps that produced each export.
A withdrawal is also encoded in the name of an empty marker file, which needs no disk space and survives the loss of
releases.json.
"""

import datetime
import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

from pipeline.workspace.integrity import describe_step_defect, list_outputs
from pipeline.workspace.steps import (
    Step,
    acquire_file_lock,
    get_step_artifact_ref,
    print_message,
    replace_symlink,
    translate_os_errors,
)
from pipeline.workspace.stored_specs import read_stored_spec
from stages.core.errors import CorruptRecordError, StillhouseError, is_disk_full
from stages.core.io import read_record, write_record
from stages.core.specs import ReleaseRef

LIVE_LOCK_FILE = ".live.lock"
WITHDRAWAL_PREFIX = ".withdrawn."
TRAINING_STEP_PATTERN = re.compile(r"teacher|distill-\d+")


class ReleaseRecord(TypedDict):
    """One entry of releases.json. Exports are identified by the names of their step directories.

    Attributes:
        published: The time of publication, in ISO 8601 format.
        previous: The export that was live before this one.
        rollbacks: The number of earlier releases that Clean keeps while this one is live.
        steps: The directory name of the export and of each of its dependencies, by step name.
        pinned: Earlier exports that Clean keeps, with their task shards, while this one is live.
        withdrawn: Whether a rollback has withdrawn this release.
    """

    published: str
    previous: str | None
    rollbacks: int
    steps: dict[str, str]
    pinned: NotRequired[list[str]]
    withdrawn: NotRequired[bool]


class Withdrawal(NamedTuple):
    """The identity of a rolled-back export, which prevents its model from being published again.

    Attributes:
        export: The export's directory name.
        training_run: The hash of its teacher and distillation steps, from `_identify_training_run`.
        finish_step: The directory name of the step that produced its final weights: `finish`, or else `teacher`.
    """

    export: str
    training_run: str
    finish_step: str


def lock_live_release(project_directory: Path) -> AbstractContextManager[None]:
    """Return the lock that must be held while a `ReleaseRegistry` is loaded and modified."""
    wait_message = "Another command is changing the live model. Waiting for it."
    return acquire_file_lock(project_directory / LIVE_LOCK_FILE, wait_message=wait_message)


def _get_directory_names(export: Step) -> dict[str, str]:
    """Map the step names of `export` and its dependencies to their directory names."""
    return {step.name: step.directory.name for step in export.get_dependency_order()}


def _identify_training_run(directory_names: dict[str, str]) -> str:
    """Hash the keys of the teacher and distillation steps, which `goal`, `export` and `serving` do not affect."""
    training_steps = sorted(
        directory_name
        for step_name, directory_name in directory_names.items()
        if TRAINING_STEP_PATTERN.fullmatch(step_name)
    )
    return hashlib.sha256(" ".join(training_steps).encode()).hexdigest()[:12]


def _build_withdrawal(directory_names: dict[str, str]) -> Withdrawal:
    return Withdrawal(
        export=directory_names["export"],
        training_run=_identify_training_run(directory_names),
        finish_step=directory_names.get("finish") or directory_names.get("teacher", "unknown"),
    )


def _describe_export_defect(directory: Path) -> str | None:
    """Return why the export in `directory` cannot be served, or None if it can."""
    if not directory.exists():
        return f"{directory} has been removed."
    defect = describe_step_defect(directory)
    if defect:
        return defect
    if "model.onnx" not in list_outputs(directory):
        return f"{directory} has no model.onnx, since Export rejected its model."
    return None


def _format_timestamp(timestamp: datetime.datetime) -> str:
    return timestamp.astimezone().isoformat(timespec="seconds")


class ReleaseRegistry:
    """The releases of one project, as they were on disk when this object was created.

    Attributes:
        live_export: The directory name of the export that `live` points at, or None if there is no such link.
        records: The releases, by the directory name of their export. It always contains `live_export`.
        is_rebuilt: Whether releases.json was corrupt or lacked the live export, and has not been saved since.
        withdrawals: The withdrawals in the marker files and in `records`.
    """

    def __init__(self, project_directory: Path) -> None:
        self.project_directory = project_directory
        self.live_link = project_directory / "live"
        self.path = project_directory / "releases.json"
        self.steps_directory = project_directory.parent / "steps"

        self.live_export: str | None = None
        if self.live_link.is_symlink():
            self.live_export = Path(os.readlink(self.live_link)).name

        self.records: dict[str, ReleaseRecord] = {}
        self.is_rebuilt = False
        try:
            self.records = read_record(self.path).get("releases", {})
        except FileNotFoundError:
            pass
        except CorruptRecordError:
            self.is_rebuilt = True
        if self.live_export and self.live_export not in self.records:
            self.records[self.live_export] = self._rebuild_record(self.live_export)
            self.is_rebuilt = True
        self.withdrawals = self._load_withdrawals()

    def _rebuild_record(self, export_name: str) -> ReleaseRecord:
        """Reconstruct the live export's record from its settings.json and the `live` link's modification time."""
        serialized_spec = read_stored_spec(self.steps_directory / export_name)
        directory_names = {}
        for step_name, artifact_ref in serialized_spec.get("steps", {}).items():
            directory_names[step_name] = Path(artifact_ref["path"]).name
        directory_names["export"] = export_name
        link_time = datetime.datetime.fromtimestamp(self.live_link.lstat().st_mtime)
        return ReleaseRecord(published=_format_timestamp(link_time), previous=None, rollbacks=0, steps=directory_names)

    def _load_withdrawals(self) -> set[Withdrawal]:
        """Merge the marker files with the `withdrawn` flags of `records`, and set the flags that are missing."""
        withdrawals = set()
        for marker in self.project_directory.glob(f"{WITHDRAWAL_PREFIX}*"):
            fields = marker.name.removeprefix(WITHDRAWAL_PREFIX).split(".")
            if len(fields) == len(Withdrawal._fields):
                withdrawals.add(Withdrawal(*fields))
        withdrawn_exports = {withdrawal.export for withdrawal in withdrawals}
        for export_name, record in self.records.items():
            if export_name in withdrawn_exports:
                record["withdrawn"] = True
            elif record.get("withdrawn"):
                withdrawals.add(_build_withdrawal(record["steps"]))
        return withdrawals

    def _has_withdrawn_flag(self, export_name: str) -> bool:
        return export_name in self.records and self.records[export_name].get("withdrawn", False)

    def save_if_rebuilt(self) -> None:
        """Save a rebuilt releases.json, if the lock is available."""
        if self.is_rebuilt:
            # If another command holds the lock, that command or the next one saves the file.
            with suppress(OSError), acquire_file_lock(self.project_directory / LIVE_LOCK_FILE, blocking=False):
                # Load the registry again under the lock, since this object may be stale.
                ReleaseRegistry(self.project_directory)._save()
                self.is_rebuilt = False

    def is_up_to_date(self, export: Step) -> bool:
        """Return True if `export` needs no publication: it is live or withdrawn, and the live export is intact."""
        if export.directory.name != self.live_export and not self.is_withdrawn(export):
            return False
        if self.live_export is None:
            return True
        return _describe_export_defect(self.steps_directory / self.live_export) is None

    def is_withdrawn(self, export: Step) -> bool:
        """Return True if a rollback has withdrawn `export` or its training run.

        A release that the rollback did not withdraw stays valid, even if it comes from the same training run.
        """
        candidate = _build_withdrawal(_get_directory_names(export))  # Only for comparison: nothing is withdrawn here.
        if candidate.export in self.records:
            return self._has_withdrawn_flag(candidate.export)
        return any(
            withdrawal.training_run == candidate.training_run or withdrawal.finish_step == candidate.finish_step
            for withdrawal in self.withdrawals
        )

    def get_task_shards_name(self, export_name: str) -> str | None:
        """Return the directory name of a release's `shard-task` step, or None if it is not recorded."""
        if export_name not in self.records:
            return None
        return self.records[export_name]["steps"].get("shard-task")

    def get_release(self, export_name: str) -> ReleaseRef:
        """Return references to a release's export and task shards, which a comparison reads.

        Raises:
            StillhouseError: If either step is missing or corrupt.
        """
        export_directory = self.steps_directory / export_name
        defect = _describe_export_defect(export_directory)
        if defect:
            raise self._create_broken_release_error(export_name, defect)

        shards_name = self.get_task_shards_name(export_name)
        if not shards_name:
            defect = f"Neither {self.path} nor its settings.json names its shards."
            raise self._create_broken_release_error(export_name, defect)
        shards_directory = self.steps_directory / shards_name
        defect = describe_step_defect(shards_directory)
        if defect:
            raise self._create_broken_release_error(export_name, defect)

        return ReleaseRef(
            export=get_step_artifact_ref(export_directory),
            shards=get_step_artifact_ref(shards_directory),
        )

    def _create_broken_release_error(self, export_name: str, defect: str) -> StillhouseError:
        role = "live" if export_name == self.live_export else "earlier"
        return StillhouseError(f"The {role} release {export_name} is broken. {defect} {self.describe_remedies()}")

    def describe_remedies(self) -> str:
        """Return a sentence that tells the user how to recover from a corrupt live release."""
        remedies = ["Restore the files"]
        if self.list_rollback_targets():
            remedies.append("run `stillhouse rollback`")
        remedies.append(f"or delete {self.live_link} and run again to publish without a comparison.")
        return ", ".join(remedies)

    def list_rollback_targets(self) -> list[str]:
        """Return the exports that were live before the current one and are not withdrawn, most recent first."""
        history: list[str] = []
        export_name = self.live_export
        while export_name and export_name not in history:
            history.append(export_name)
            if export_name not in self.records:
                break
            export_name = self.records[export_name]["previous"]
        return [name for name in history[1:] if not self._has_withdrawn_flag(name)]

    def add_release(self, export: Step, rollbacks: int, pinned: Sequence[str] = ()) -> None:
        """Record `export` as a release, and point `live` at it.

        Args:
            export: A finished export step.
            rollbacks: The number of earlier releases that Clean keeps while `export` is live.
            pinned: Earlier exports that Clean keeps, with their task shards, while `export` is live.

        Raises:
            StillhouseError: If `export` is corrupt or withdrawn.
        """
        export_name = export.directory.name
        defect = _describe_export_defect(export.directory)
        if defect:
            raise StillhouseError(f"The export {export_name} cannot be published. {defect} Run Export again.")
        if self.is_withdrawn(export):
            raise StillhouseError(
                f"The training run of {export_name} was rolled back. Change the data or `seed` to train another."
            )
        self.records[export_name] = ReleaseRecord(
            published=_format_timestamp(datetime.datetime.now()),
            previous=self.live_export,
            rollbacks=rollbacks,
            steps=_get_directory_names(export),
            pinned=list(pinned),
        )
        with translate_os_errors(self.steps_directory.parent):
            self._save()  # First, so that the link never points at an export that has no record.
            replace_symlink(self.live_link, export.directory)
        self.live_export = export_name

    def roll_back(self) -> str:
        """Restore the previous release, and withdraw the live one and its training run.

        Returns:
            The directory name of the restored export.

        Raises:
            StillhouseError: If there is no earlier release, or its files are missing or corrupt.
        """
        targets = self.list_rollback_targets()
        if not self.live_export or not targets:
            raise StillhouseError(f"There is nothing to roll back to: {self.path} lists no earlier release.")
        target = targets[0]
        defect = _describe_export_defect(self.steps_directory / target)
        if defect:
            raise StillhouseError(
                f"The previous release, {target}, cannot be restored. {defect} Nothing was changed. "
                "Restore its files, or run Export with its params and data, and roll back again."
            )

        for export_name in self._list_exports_to_withdraw(self.live_export, target):
            record = self.records[export_name]
            record["withdrawn"] = True
            self.withdrawals.add(_build_withdrawal(record["steps"]))
        with translate_os_errors(self.steps_directory.parent):
            self._write_withdrawal_markers()
            replace_symlink(self.live_link, self.steps_directory / target)
            self.live_export = target
            try:
                self._save()
            except OSError as error:
                if not is_disk_full(error):  # The markers and the link already record every change.
                    raise
        return target

    def _list_exports_to_withdraw(self, live_export: str, target: str) -> list[str]:
        """Return every release of the live export's training run, or only `live_export` if `target` is one of them."""
        runs_by_export = {name: _identify_training_run(record["steps"]) for name, record in self.records.items()}
        live_run = runs_by_export[live_export]
        if runs_by_export.get(target) == live_run:
            return [live_export]
        return [name for name, run in runs_by_export.items() if run == live_run]

    def _write_withdrawal_markers(self) -> None:
        for withdrawal in self.withdrawals:
            marker = self.project_directory / (WITHDRAWAL_PREFIX + ".".join(withdrawal))
            if not marker.exists():
                marker.touch()

    def _save(self) -> None:
        self._write_withdrawal_markers()
        write_record(self.path, {"releases": self.records})
        if self.is_rebuilt:
            print_message(
                f"{self.path} was missing or corrupt, and has been rebuilt from the `live` link. Earlier releases can "
                f"no longer be rolled back to. Withdrawn exports that are still recorded: {len(self.withdrawals)}. "
                "An export that an older version of stillhouse withdrew may be published again."
            )
            self.is_rebuilt = False
