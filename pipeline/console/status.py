"""The output of `stillhouse status`: each step's state, and what makes it run again."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.console.params_keys import find_params_key
from pipeline.launchers.output_parser import LOG_FILE
from pipeline.launchers.slurm import find_active_slurm_job
from pipeline.params_loader import Project
from pipeline.planning.plan import Plan
from pipeline.planning.step_names import list_step_names
from pipeline.workspace.integrity import describe_step_defect
from pipeline.workspace.releases import ReleaseRegistry
from pipeline.workspace.steps import (
    Step,
    has_result_file,
    is_step_running,
    list_partial_outputs,
    parse_checkpoint_step,
    translate_os_errors,
)
from pipeline.workspace.stored_specs import PLUGIN_OPTIONS_SUFFIX, is_serialized_artifact, read_stored_spec
from stages.config import CACHE_KEY_EXCLUDED_FIELDS
from stages.core.io import JsonDict, read_record

MAX_LISTED_CHANGES = 5
MIN_NAME_COLUMN_WIDTH = 16
# `students` and `inputs` repeat information that is reported for an earlier step.
IGNORED_SPEC_FIELDS = CACHE_KEY_EXCLUDED_FIELDS | {"students", "inputs"}
ARTIFACT_IDENTITY_FIELDS = ("digest", "split", "subset", "part")


class StepStatus(NamedTuple):
    """A step's state (done, running, resumable or to do), and the explanation shown next to it."""

    state: str
    detail: str


def _describe_artifact_change(old: Any, new: Any, workdir: Path) -> Iterator[str]:
    """Yield how an input file changed. A change in an earlier step is reported in that step's line instead."""
    both_are_artifacts = is_serialized_artifact(old) and is_serialized_artifact(new)
    if both_are_artifacts and all(old.get(field) == new.get(field) for field in ARTIFACT_IDENTITY_FIELDS):
        return
    artifact = new if is_serialized_artifact(new) else old
    path = Path(artifact["path"])
    if path.is_relative_to(workdir / "steps"):
        return
    if old is None:
        yield f"{path} is new"
    elif new is None:
        yield f"{path} was removed"
    else:
        yield f"{path} changed"


def _find_unmatched_files(files: list[JsonDict], other_files: list[JsonDict]) -> dict[str, JsonDict]:
    """Return, by path, the entries of `files` whose digest is not in `other_files`."""
    other_digests = {file["digest"] for file in other_files}
    files_by_digest = {file["digest"]: file for file in files}
    return {file["path"]: file for digest, file in files_by_digest.items() if digest not in other_digests}


def _describe_changes(old: Any, new: Any, key: str, step: Step) -> Iterator[str]:
    """Yield the differences between two serialized specs of `step`, or between their values at the dotted `key`."""
    if is_serialized_artifact(old) or is_serialized_artifact(new):
        yield from _describe_artifact_change(old, new, step.workdir)
    elif isinstance(old, dict) and isinstance(new, dict):
        for field in old | new:
            if key.endswith(PLUGIN_OPTIONS_SUFFIX) or field not in IGNORED_SPEC_FIELDS:
                field_key = f"{key}.{field}".lstrip(".")
                yield from _describe_changes(old.get(field), new.get(field), field_key, step)
    elif key == "corpus" and isinstance(old, list):
        old_files = _find_unmatched_files(old, new)
        new_files = _find_unmatched_files(new, old)
        for path in sorted(old_files | new_files):
            yield from _describe_artifact_change(old_files.get(path), new_files.get(path), step.workdir)
    elif old != new:
        params_key = find_params_key(step.name, key)
        if params_key:
            yield f"`{params_key}` was {json.dumps(old)}, is {json.dumps(new)}"


def _describe_rerun_reason(plan: Plan, step: Step) -> str:
    """Compare `step` with the step of the same name that the project's directory links to."""
    old_spec = read_stored_spec(plan.directory / step.name)
    if not old_spec:
        return "it has not run yet"
    new_spec = step.spec.model_dump(mode="json")
    changes = list(dict.fromkeys(_describe_changes(old_spec, new_spec, "", step)))
    if not changes:
        cause = step.dependencies[-1].name if step.dependencies else "an upgrade"
        return f"it follows {cause}"
    reason = "; ".join(changes[:MAX_LISTED_CHANGES])
    if len(changes) > MAX_LISTED_CHANGES:
        reason += f"; and {len(changes) - MAX_LISTED_CHANGES} more"
    return reason


def _get_finished_step_status(step: Step) -> StepStatus:
    defect = describe_step_defect(step.directory)
    if defect:
        return StepStatus("to do", defect)
    changed_inputs = step.find_changed_inputs()
    if changed_inputs:
        return StepStatus("to do", f"its inputs have been rebuilt: {', '.join(changed_inputs)}")
    result = read_record(step.directory / "result.json")
    detail = f"{result['seconds']:.0f} s"
    if result.get("unmet"):  # The reason why no model meets the goal.
        detail += f". {result['unmet'].splitlines()[0]}"
    return StepStatus("done", detail)


def _get_step_status(plan: Plan, step: Step) -> StepStatus:
    log_path = step.directory / LOG_FILE
    slurm_job = find_active_slurm_job(step.directory)
    if slurm_job:
        return StepStatus("running", f"{slurm_job}: see {log_path}")
    if step.directory.exists() and is_step_running(step.directory):
        return StepStatus("running", f"see {log_path}")
    if has_result_file(step.directory):
        return _get_finished_step_status(step)
    checkpoints, shards = list_partial_outputs(step.directory)
    if checkpoints:
        global_step = parse_checkpoint_step(checkpoints[-1])
        return StepStatus("resumable", f"from step {global_step:,}")
    if shards:
        return StepStatus("resumable", f"{len(shards)} shards are finished")
    if step.directory.exists():
        return StepStatus("to do", f"an attempt stopped early: see {log_path}")
    return StepStatus("to do", _describe_rerun_reason(plan, step))


def _describe_live_release(registry: ReleaseRegistry) -> str:
    if not registry.live_export:
        return "none"
    release = registry.records[registry.live_export]
    description = f"{registry.live_export}, published {release['published']}"
    defect = describe_step_defect(registry.steps_directory / registry.live_export)
    if defect:
        description += f". {defect}"
    return description


def _format_statuses(project: Project, statuses: dict[str, StepStatus]) -> str:
    name_width = max(MIN_NAME_COLUMN_WIDTH, *(len(name) + 2 for name in statuses))
    lines = [f"{name:{name_width}}{status.state:11}{status.detail}" for name, status in statuses.items()]
    lines.append(f"{'live':{name_width}}{_describe_live_release(ReleaseRegistry(project.directory))}")
    return "\n".join(lines)


def format_unplanned_status(project: Project, reason: str) -> str:
    """Return the status of a project whose cache keys are unknown until a model is prepared, followed by `reason`."""
    statuses = {}
    with translate_os_errors(project.workdir):
        for name in list_step_names(project.params):
            if (project.directory / name).exists():
                statuses[name] = StepStatus("unknown", "it has run, possibly with other weights")
            else:
                statuses[name] = StepStatus("to do", "it has not run yet")
        table = _format_statuses(project, statuses)
    return f"{table}\n{reason}"


def format_status(plan: Plan) -> str:
    """Return a line for each step of `plan`, and one for the live release."""
    with translate_os_errors(plan.workdir):
        statuses = {name: _get_step_status(plan, step) for name, step in plan.steps.items()}
        # The plan has no export step until Evaluate has selected a student.
        if plan.params.task and "export" not in plan.steps:
            if plan.steps["evaluate"].is_complete_with_dependencies:
                statuses["export"] = StepStatus("to do", "no model meets the goal")
            else:
                statuses["export"] = StepStatus("to do", "it follows evaluate")
        return _format_statuses(plan, statuses)
