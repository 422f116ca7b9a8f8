"""Publishing an export: collecting the evidence, applying the rules of `stages.gate.rules`, and switching `live`."""

from contextlib import suppress
from pathlib import Path

from pipeline.planning.plan import Plan
from pipeline.runner import has_linked_shards, is_step_linked, run_step
from pipeline.workspace.releases import ReleaseRegistry, lock_live_release
from pipeline.workspace.steps import Step, print_message
from stages.core.errors import StillhouseError
from stages.core.io import JsonDict, read_record
from stages.core.specs import CompareSpec, ReleaseRef
from stages.gate.rules import (
    Violation,
    describe_dev_set,
    filter_export_violations,
    find_drift_violations,
    find_fallback_violations,
    find_live_violations,
    is_new_best,
)


def is_export_built(plan: Plan) -> bool:
    """Return True if the plan's export is complete, linked, and within the goal's limits."""
    if not plan.add_export_steps():
        return False
    export = plan.steps["export"]
    if not is_step_linked(plan, export) or not has_linked_shards(plan):
        return False
    return not read_record(export.directory / "result.json")["unmet"]


def read_violations(export: Step) -> list[Violation]:
    """Return the rules that a finished export breaks on its own dev and test rows."""
    result = read_record(export.directory / "result.json")
    return [Violation(*violation) for violation in result["violations"]]


def _is_teacher_export(directory: Path) -> bool:
    """Return True if the finished export in `directory` is the int8 teacher."""
    return bool(read_record(directory / "result.json").get("is_teacher"))


def find_export_violations(plan: Plan) -> list[Violation]:
    """Return the violations for which the Export task rejects the plan's export."""
    export = plan.steps["export"]
    violations = filter_export_violations(plan.params.goal, read_violations(export))
    if violations and export.directory.name in ReleaseRegistry(plan.directory).records:
        return []  # The export is already a release, so the user has accepted these violations with `--confirm`.
    return violations


def _find_best_release(registry: ReleaseRegistry) -> ReleaseRef | None:
    """Return the best earlier release, which the `drift` rule compares with so that small losses cannot accumulate.

    It is stored in the live record's `pinned`. The result is None if the live release is the best, or if the pinned
    release is missing or corrupt.
    """
    assert registry.live_export is not None
    for name in registry.records[registry.live_export].get("pinned", ()):
        with suppress(StillhouseError):
            return registry.get_release(name)
    return None


def _run_comparison(plan: Plan, live: ReleaseRef, best: ReleaseRef | None) -> JsonDict:
    """Run the `compare` step. It is not a Luigi task, because its inputs are valid only while `live` is locked."""
    export = plan.steps["export"]
    spec = CompareSpec(
        candidate=ReleaseRef(export=export.artifact_ref, shards=plan.steps["shard-task"].artifact_ref),
        live=live,
        best=best,
        serving=plan.params.serving,
        reference=plan.steps["measure"].artifact_ref,
        plugins=plan.plugins,
    )
    step = Step("compare", spec, plan.workdir, (export,))
    run_step(plan, step)
    return read_record(step.directory / "result.json")


def _check_against_releases(plan: Plan, registry: ReleaseRegistry) -> tuple[list[Violation], list[str]]:
    """Compare the plan's export with the live release and the best earlier release.

    Returns:
        The violations, and the `pinned` list for the export's release record: the best release's directory name, or
        nothing if the export itself becomes the best.
    """
    if registry.live_export is None:
        return [], []
    try:
        live = registry.get_release(registry.live_export)
    except StillhouseError as error:
        return [Violation("no_loss", f"It cannot be compared with the live model. {error}")], []
    best = _find_best_release(registry)
    comparisons = _run_comparison(plan, live, best)
    violations = find_live_violations(comparisons["live"], plan.params.publish)
    if best and not violations:
        violations = find_drift_violations(comparisons["best"], plan.params.publish)
    is_candidate_teacher = _is_teacher_export(plan.steps["export"].directory)
    violations += find_fallback_violations(is_candidate_teacher, _is_teacher_export(live.export.path))
    if not violations:
        for dev_set_name in comparisons["live"]["dev_sets"]:
            print_message(describe_dev_set(comparisons["live"], dev_set_name, "the live model"))
    comparison_with_best = comparisons["best" if best else "live"]
    if is_new_best(comparison_with_best):
        return violations, []
    pinned_release = best or live
    return violations, [pinned_release.export.path.name]


def publish_export(plan: Plan, is_confirmed: bool = False) -> list[Violation]:
    """Make the plan's export live, unless it breaks a rule.

    Args:
        plan: A plan whose export is complete.
        is_confirmed: Publish regardless of the rules. The export then becomes the best release.

    Returns:
        The violations if the export is rejected, and otherwise an empty list.
    """
    export = plan.steps["export"]
    with lock_live_release(plan.directory):
        registry = ReleaseRegistry(plan.directory)
        if registry.is_up_to_date(export):
            return []
        if registry.is_withdrawn(export) and registry.live_export:
            # `is_up_to_date` is False for a withdrawn export only if the live export is corrupt. This call raises
            # the StillhouseError that describes the corruption.
            registry.get_release(registry.live_export)
        pinned_exports: list[str] = []
        if not is_confirmed:
            release_violations, pinned_exports = _check_against_releases(plan, registry)
            violations = read_violations(export) + release_violations
            if violations:
                return violations
        registry.add_release(export, plan.params.publish.rollbacks, pinned_exports)
        suffix = ", as confirmed" if is_confirmed else ""
        if _is_teacher_export(export.directory):
            suffix += ". It is the int8 teacher, because no student meets the goal"
        print_message(f"Published {export.directory.name}{suffix}.")
    return []
