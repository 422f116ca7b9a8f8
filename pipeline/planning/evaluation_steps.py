"""The steps that follow training: `prune`, `measure`, `evaluate` and `export`."""

from typing import Any

from pipeline.planning.default_rounds import find_next_effort
from pipeline.planning.export_rounds import build_export_rounds, collect_input_files
from pipeline.planning.partial_plan import PartialPlan
from pipeline.planning.search import (
    build_score_teacher_step,
)
from pipeline.workspace.steps import Step
from stages.config import ExportOptions
from stages.core.process import get_processor_name
from stages.core.specs import (
    ArtifactRef,
    EvaluateSpec,
    ExportSpec,
    MeasureSpec,
    PruneSpec,
    StudentRef,
)
from stages.gate.rules import TEACHER


def _collect_students(plan: PartialPlan) -> dict[str, StudentRef]:
    """Return every trained shape by name. If several rounds train one, all but the last add `-roundN` to it."""
    students: dict[str, StudentRef] = {}
    for round_number in range(len(plan.rounds), 0, -1):
        for shape in plan.rounds[round_number - 1].shapes:
            name = str(shape)
            if name in students:
                name = f"{shape}-round{round_number}"
            students[name] = StudentRef(step=plan.steps[f"distill-{round_number}"].artifact_ref, shape=shape)
    return students


def add_prune_and_evaluate_steps(plan: PartialPlan) -> None:
    """Add the steps that extract the students, measure them and select one."""
    students = _collect_students(plan)
    task_fields = None
    if plan.params.task:
        task_fields = plan.params.task.model_dump(include={"kind", "text"})
    prune_spec = PruneSpec(students=students, teacher=plan.steps["teacher"].artifact_ref, task=task_fields)
    prune_step = plan.add_step("prune", prune_spec, plan.steps[f"distill-{len(plan.rounds)}"])
    measure_dependencies = [prune_step]
    if plan.params.task and plan.params.task.declared_capabilities.is_search:
        plan.steps["score-teacher"] = build_score_teacher_step(plan.steps, plan.params.serving, plan.plugins)
        measure_dependencies.insert(0, plan.steps["score-teacher"])
    annotate_spec = plan.get_annotate_spec()
    measure_spec = MeasureSpec(
        students=students,
        annotator=annotate_spec.annotator if annotate_spec else None,
        relation_layer=plan.rounds[0].relation_layer,
        **_get_measurement_fields(plan, measure_dependencies),
    )
    measure_step = plan.add_step("measure", measure_spec, *measure_dependencies)
    evaluate_spec = EvaluateSpec(
        title=plan.params_file.stem,
        goal=plan.params.goal,
        students=students,
        next_effort=find_next_effort(plan.params),
        unused_corpora=_list_unused_corpora(plan),
        **_get_measurement_fields(plan, [measure_step]),
    )
    plan.add_step("evaluate", evaluate_spec, measure_step)


def _list_unused_corpora(plan: PartialPlan) -> tuple[str, ...]:
    """Return the keys of the unlabelled text that the task could use and that is not set."""
    keys = []
    reads_pairs_only = plan.params.task is not None and plan.params.task.declared_capabilities.has_candidate_lists
    if not (plan.params.corpus or reads_pairs_only):
        keys.append("corpus")
    if not plan.params.general_corpus and plan.params.task and plan.params.task.supports_transfer_set:
        keys.append("general_corpus")
    return tuple(keys)


def _get_measurement_fields(plan: PartialPlan, dependencies: list[Step]) -> dict[str, Any]:
    """Return the fields of `MeasurementInputs`, and `plugins`."""
    params = plan.params
    step_refs: dict[str, ArtifactRef] = {}
    for dependency in dependencies:
        step_refs |= {step.name: step.artifact_ref for step in dependency.get_dependency_order()}
    return {
        "steps": step_refs,
        "serving": params.serving,
        "processor": get_processor_name(),
        "plugins": plan.plugins,
        "packing": ExportOptions(int8=params.export.int8, trim_vocabulary=params.export.trim_vocabulary),
    }


def add_selected_model_steps(plan: PartialPlan, selected_name: str) -> None:
    """Add `finish`, the baselines and `export`, for the model `selected_name` that `evaluate` selected."""
    evaluate_step = plan.steps["evaluate"]
    dependencies = [evaluate_step]
    if selected_name != TEACHER:  # The teacher is exported as it is.
        round_specs = build_export_rounds(
            plan.steps, selected_name, plan.params.export, plan.teacher_config, plan.teacher_weights
        )
        dependencies = [plan.add_step(name, spec, evaluate_step) for name, spec in round_specs.items()]
    export_spec = ExportSpec(
        title=plan.params_file.stem,
        goal=plan.params.goal,
        inputs=collect_input_files(plan.steps, plan.teacher_weights),
        earlier=plan.warm_starts.origin_export,
        **_get_measurement_fields(plan, dependencies),
    )
    plan.add_step("export", export_spec, *dependencies)
