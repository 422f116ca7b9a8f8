"""The estimate for the unfinished training steps of a plan whose shards are complete."""

from collections.abc import Collection
from dataclasses import replace

from pipeline.estimation.message import describe_workload
from pipeline.estimation.workload import (
    DatasetSize,
    RoundEstimator,
    WorkloadRange,
    estimate_teacher_workload,
    resize_model,
    sum_workloads,
)
from pipeline.planning.export_rounds import MAX_FINAL_FINETUNING_STEPS, build_export_rounds
from pipeline.planning.plan import Plan
from pipeline.workspace.integrity import read_cached_json
from pipeline.workspace.steps import Step, has_result_file, list_partial_outputs, parse_checkpoint_step
from stages.core.io import read_record
from stages.core.specs import ArtifactRef, DistillSpec, TeacherSpec
from stages.model_config import ModelConfig


def _read_count(shards: ArtifactRef, split: str, *keys: str) -> int:
    """Return the value of the first of `keys` that the manifest's entry for `split` has, or 0 if it has none."""
    counts = read_cached_json(shards.path / "manifest.json")["splits"].get(split, {})
    return next((counts[key] for key in keys if key in counts), 0)


def read_dataset_size(task: ArtifactRef | None, corpus: ArtifactRef | None) -> DatasetSize:
    """Return the size of the data that `TrainingData` assembles from these shards."""
    row_count = 0
    token_count = 0
    dev_token_count = 0
    if task:
        row_count = _read_count(task, "train", "sequences")
        token_count = _read_count(task, "train", "tokens")
        dev_token_count = _read_count(task, "dev", "tokens")
    if corpus and task:  # Each text is a row, and the held-out text is trained on unless it is the task's dev split.
        splits = ["corpus"]
        if not read_cached_json(task.path / "manifest.json").get("dev_is_held_out_text"):
            splits.append("corpus_dev")
        for split in splits:
            # "pieces" is the number of texts, after those that exceed the maximum length are split into chunks.
            row_count += _read_count(corpus, split, "pieces", "sequences")
            token_count += _read_count(corpus, split, "tokens")
    elif corpus:
        row_count = _read_count(corpus, "corpus", "sequences")
        token_count = _read_count(corpus, "corpus", "tokens")
        dev_token_count = _read_count(corpus, "corpus_dev", "tokens")
    return DatasetSize(row_count, token_count, dev_token_count)


def _count_completed_steps(step: Step) -> int:
    checkpoints, _shards = list_partial_outputs(step.directory)
    if not checkpoints:
        return 0
    return parse_checkpoint_step(checkpoints[-1])


def _find_round_teacher(plan: Plan, spec: DistillSpec) -> ModelConfig:
    """Return the architecture of the model that a round learns from."""
    source_spec = next(step.spec for step in plan.steps.values() if step.directory == spec.teacher.path)
    if isinstance(source_spec, DistillSpec):
        return resize_model(plan.teacher_config, source_spec.round.shapes[0])
    return plan.teacher_config


def estimate_step_workload(plan: Plan, step: Step) -> WorkloadRange:
    """Return the remaining work of an unfinished training step."""
    spec = step.spec
    completed_steps = _count_completed_steps(step)
    if isinstance(spec, TeacherSpec):
        assert spec.training
        data = read_dataset_size(spec.shards, spec.corpus)
        return estimate_teacher_workload(spec.training, plan.teacher_config, data, completed_steps)
    assert isinstance(spec, DistillSpec)
    capabilities = None
    task = plan.params.task
    if task:
        capabilities = replace(task.declared_capabilities, supports_augmentation=task.supports_transfer_set)
    data = read_dataset_size(spec.task, spec.corpus)
    estimator = RoundEstimator(spec.round, _find_round_teacher(plan, spec), data, capabilities)
    return estimator.estimate_workload(completed_steps)


def is_unfinished_training(step: Step) -> bool:
    """Return whether `step` trains a model and has no result yet."""
    trains_teacher = isinstance(step.spec, TeacherSpec) and step.spec.training is not None
    return (trains_teacher or isinstance(step.spec, DistillSpec)) and not has_result_file(step.directory)


def _count_round_steps(plan: Plan, step: Step) -> int:
    """Return the optimizer steps that a finished round ran, or the fewest after which an unfinished one can stop."""
    if has_result_file(step.directory):
        return int(read_record(step.directory / "result.json")["steps"])
    return _count_completed_steps(step) + estimate_step_workload(plan, step).minimum.steps


def _predict_export_steps(plan: Plan) -> list[Step]:
    """Return the final fine-tuning and the baselines, assuming that Evaluate selects the last round's largest shape."""
    export = plan.params.export
    largest_name = str(plan.rounds[-1].shapes[0])
    specs = build_export_rounds(plan.steps, largest_name, export, plan.teacher_config, plan.teacher_weights)
    round_steps = [step for name, step in plan.steps.items() if name.startswith("distill-")]
    max_step_count = max(_count_round_steps(plan, step) for step in round_steps)
    if max_step_count and not export.finish.has_duration:  # The default is no longer than the longest round.
        finish_round = specs["finish"].round
        finish_round = finish_round.model_copy(update={"steps": min(max_step_count, MAX_FINAL_FINETUNING_STEPS)})
        specs["finish"] = specs["finish"].model_copy(update={"round": finish_round})
    return [Step(name, spec, plan.workdir) for name, spec in specs.items()]


def estimate_remaining_workload(plan: Plan, step_names: Collection[str]) -> WorkloadRange:
    """Return the work of the unfinished training steps among `step_names`, and of those that `export` will add."""
    steps = [step for name, step in plan.steps.items() if name in step_names]
    if "export" in step_names and "export" not in plan.steps:
        steps += _predict_export_steps(plan)
    return sum_workloads([estimate_step_workload(plan, step) for step in steps if is_unfinished_training(step)])


def describe_remaining_training(plan: Plan, step_names: Collection[str]) -> str:
    """Return the estimate for a command that runs the steps `step_names`."""
    workloads = estimate_remaining_workload(plan, step_names)
    effort = plan.rounds[-1].effort or plan.params.resolved_effort
    return describe_workload(workloads, effort, plan.params.launch, plan.teacher_config)
