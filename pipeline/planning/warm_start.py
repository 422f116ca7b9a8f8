"""Initializing a training step from the weights that the same step had in the live release.

A step's origin is the earlier step that provides its initial weights. Its cold spec is its spec without those weights.
The origin is chosen once, and recorded in warm_starts.json under the cold spec's cache key.
Otherwise each publication would change every key, and a scheduled run with no new data would train again.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict, TypeVar

from pipeline.params_loader import Project
from pipeline.workspace.integrity import find_corrupt_files, read_json_or_empty
from pipeline.workspace.releases import ReleaseRegistry
from pipeline.workspace.steps import Step, get_step_artifact_ref, print_message
from pipeline.workspace.stored_specs import read_stored_spec
from stages.core.io import JsonDict, write_record
from stages.core.specs import ArtifactRef, DistillSpec, TeacherSpec

TrainingSpecT = TypeVar("TrainingSpecT", TeacherSpec, DistillSpec)

_STUDENT_SIZE_KEYS = ("layers", "hidden", "decoder_layers", "image_layers")


class WarmStartOrigin(TypedDict):
    """An entry of warm_starts.json: the directory names of the step that provides the weights, and of its export."""

    step: str
    export: str | None


class WarmStartResolver:
    """Chooses the initial weights of each training step, if `publish.warm_start` is set.

    Attributes:
        saved_origins: The origins in warm_starts.json, by cold-start cache key. None records a cold start.
        used_origins: The origins of the steps that have been planned so far, in the same form.
        origin_export: The export that provided the most recent warm start in this plan.
        frozen_teacher_weights: The teacher's weights, if it is not trained. The plan sets it.
    """

    def __init__(self, project: Project) -> None:
        self.project = project
        self.path = project.directory / "warm_starts.json"
        self.steps_directory = project.workdir / "steps"
        self.is_enabled = project.params.publish.warm_start
        self.saved_origins: dict[str, WarmStartOrigin | None] = {}
        if self.is_enabled:
            self.saved_origins = read_json_or_empty(self.path).get("starts", {})
        self.used_origins: dict[str, WarmStartOrigin | None] = {}
        self.origin_export: ArtifactRef | None = None
        self.frozen_teacher_weights: ArtifactRef | None = None

    def apply_warm_start(self, name: str, cold_spec: TrainingSpecT) -> TrainingSpecT:
        """Return the spec of the step `name` with its initial weights set, or `cold_spec` if it has no warm start."""
        if not self.is_enabled or cold_spec.start:
            return cold_spec
        origin = self._choose_origin(name, cold_spec)
        self.used_origins[cold_spec.compute_cache_key()] = origin
        if origin is None:
            return cold_spec
        export_name = origin["export"] or origin["step"]
        self.origin_export = get_step_artifact_ref(self.steps_directory / export_name)
        return self._build_warm_spec(cold_spec, origin["step"])

    def save(self) -> None:
        """Record the origins that this plan chose, if any of them is new."""
        merged_origins = self.saved_origins | self.used_origins
        if merged_origins == self.saved_origins:
            return
        self.saved_origins = merged_origins
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_record(self.path, {"starts": self.saved_origins})

    def _choose_origin(self, name: str, cold_spec: TrainingSpecT) -> WarmStartOrigin | None:
        """Return the step's recorded origin, or choose one. None means a cold start."""
        cold_key = cold_spec.compute_cache_key()
        if cold_key in self.saved_origins:
            origin = self.saved_origins[cold_key]
        elif Step(name, cold_spec, self.project.workdir).directory.exists():
            origin = None  # The step has already been started without a warm start.
        else:
            origin = self._recover_origin(cold_spec) or self._find_origin_in_live_release(name, cold_spec)
        if origin and find_corrupt_files(self.steps_directory / origin["step"]):
            # Clean may have deleted the origin since. A step that is complete no longer needs it.
            warm_step = Step(name, self._build_warm_spec(cold_spec, origin["step"]), self.project.workdir)
            if not warm_step.is_complete_with_dependencies:
                return self._find_origin_in_live_release(name, cold_spec)
        return origin

    def _build_warm_spec(self, cold_spec: TrainingSpecT, origin_step_name: str) -> TrainingSpecT:
        origin_step = get_step_artifact_ref(self.steps_directory / origin_step_name)
        initial_model = ArtifactRef(path=origin_step.path / "model", digest=origin_step.digest)
        return cold_spec.model_copy(update={"start": initial_model})

    def _recover_origin(self, cold_spec: TrainingSpecT) -> WarmStartOrigin | None:
        """If warm_starts.json was lost, find the origin in the settings of the steps that the project links to."""
        for link in self.project.directory.glob("*"):
            if not link.is_symlink():
                continue
            linked_spec = read_stored_spec(link)
            if not linked_spec.get("start"):
                continue
            origin_step_name = Path(linked_spec["start"]["path"]).parent.name
            warm_key = self._build_warm_spec(cold_spec, origin_step_name).compute_cache_key()
            if warm_key == get_step_artifact_ref(link.resolve()).digest:
                return WarmStartOrigin(step=origin_step_name, export=self._find_origin_export(origin_step_name))
        return None

    def _find_origin_export(self, step_name: str) -> str | None:
        """Return the directory name of the latest released export that depends on the step directory `step_name`.

        The fallbacks are the export that warm-started the project's current export, and then the live export.
        """
        linked_export_spec = read_stored_spec(self.project.directory / "export")
        releases = ReleaseRegistry(self.project.directory)
        export_names = [name for name, release in releases.records.items() if step_name in release["steps"].values()]
        if export_names:
            return export_names[-1]
        if linked_export_spec.get("earlier"):
            return Path(linked_export_spec["earlier"]["path"]).name
        return releases.live_export

    def _find_origin_in_live_release(self, name: str, cold_spec: TrainingSpecT) -> WarmStartOrigin | None:
        """Return the live release's step of the same name, if it is intact and has the same architecture."""
        releases = ReleaseRegistry(self.project.directory)
        live_release = releases.records.get(releases.live_export or "")
        if not live_release or name not in live_release.get("steps", {}):
            return None
        live_steps = live_release["steps"]
        directory = self.steps_directory / live_steps[name]
        live_key_fields = read_json_or_empty(directory / "settings.json").get("identity")
        if live_key_fields is None or find_corrupt_files(directory):
            print_message(f"[{name}] No warm start: the live release's {directory} is missing or broken.")
            return None
        if not self._has_same_architecture(cold_spec, live_key_fields, live_steps):
            return None
        return WarmStartOrigin(step=live_steps[name], export=releases.live_export)

    def _has_same_architecture(
        self, cold_spec: TrainingSpecT, live_key_fields: JsonDict, live_steps: Mapping[str, str]
    ) -> bool:
        """Return True if the weights of the live release's step fit the model that `cold_spec` trains.

        Args:
            cold_spec: The spec of the step to train.
            live_key_fields: The result of `get_key_fields` for the live release's step of the same name.
            live_steps: The directory names of the live release's steps, by step name.
        """
        new_key_fields = cold_spec.get_key_fields()
        if live_key_fields.get("image_encoder") != new_key_fields.get("image_encoder"):
            return False
        if isinstance(cold_spec, TeacherSpec):
            return live_key_fields["model"] == new_key_fields["model"]
        # `origin_export` is set if an earlier step of this plan has a warm start, which implies that the vocabulary
        # and the head size are unchanged.
        has_same_teacher = (
            self.origin_export is not None
            or live_key_fields["teacher"] == new_key_fields["teacher"]
            or self._has_same_frozen_teacher(live_steps)
        )
        if not has_same_teacher:
            return False
        return all(live_key_fields["round"].get(key) == new_key_fields["round"].get(key) for key in _STUDENT_SIZE_KEYS)

    def _has_same_frozen_teacher(self, live_steps: Mapping[str, str]) -> bool:
        """Compare weights, not cache keys: new rows can change a frozen teacher's tokenizer length, and so its key."""
        if self.frozen_teacher_weights is None:
            return False
        settings = read_json_or_empty(self.steps_directory / live_steps["teacher"] / "settings.json")
        if not settings:
            return False
        return settings["identity"]["model"]["digest"] == self.frozen_teacher_weights.digest
