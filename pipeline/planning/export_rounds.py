"""The training steps that precede an export: the final fine-tuning and the baselines.

Each is planned as a distillation round that learns from the `teacher` step, never from an earlier round:

- `finish` fine-tunes the selected subnet.
- `dropped_layers` is a baseline: the fine-tuned teacher at half its depth, trained on the labels.
- `labels_only` is a baseline: the pretrained teacher sliced to the selected shape, trained on the labels.
"""

from typing import Any

from pipeline.workspace.steps import Step
from stages.config import DistillationConfig, ExportConfig, LossWeightsConfig, ModelShape, TrainingConfig
from stages.core.io import read_record
from stages.core.specs import AnnotateSpec, ArtifactRef, DistillSpec, PruneSpec, ShardSpec
from stages.model_config import ModelConfig
from stages.training.recipes import has_generated_transfer_set

BASELINE_SETTINGS: dict[str, Any] = {
    "losses": LossWeightsConfig(relation=0, logits=0, labels=1),
    "augment": 0,
    "dropout": 0.1,
}
LABELS_ONLY_LR = 5e-4
MAX_FINAL_FINETUNING_STEPS = 1000


def _build_round(
    template: DistillSpec, shape: ModelShape, initial_model: ArtifactRef, overrides: dict[str, Any]
) -> DistillSpec:
    """Return a copy of `template` that trains one student of `shape`, sliced from `initial_model`.

    `overrides` are fields of `DistillationConfig`. They take precedence over those from `template` and `shape`.
    """
    settings: dict[str, Any] = {
        "precision": template.round.precision,
        "layers": shape.num_layers,
        "hidden": shape.hidden_size,
    }
    if shape.num_decoder_layers:
        settings["decoder_layers"] = shape.num_decoder_layers
        settings["temperature"] = template.round.temperature
        settings["generations"] = template.round.generations
    settings.update(overrides)
    round_config = DistillationConfig(method="ofa", init="model", **settings)
    return template.model_copy(update={"start": initial_model, "round": round_config})


def _resolve_finish_settings(finish: TrainingConfig, prune_spec: PruneSpec) -> dict[str, Any]:
    """Return the user's `export.finish` settings, with a default duration.

    The default is no longer than the longest round, so that a small dataset is not repeated a hundred times.
    """
    settings = finish.model_dump(exclude_unset=True)
    if finish.has_duration:
        return settings
    result_paths = {student.step.path / "result.json" for student in prune_spec.students.values()}
    step_counts = [read_record(path)["steps"] for path in result_paths if path.exists()]
    max_step_count = max(step_counts, default=MAX_FINAL_FINETUNING_STEPS)
    return {"steps": min(MAX_FINAL_FINETUNING_STEPS, max_step_count)} | settings


def _halve_depth(model: ModelConfig) -> ModelShape:
    num_decoder_layers = 0
    if model.decoder:
        num_decoder_layers = max(1, model.decoder.num_layers // 2)
    return ModelShape(max(1, model.num_layers // 2), model.hidden_size, num_decoder_layers)


def build_export_rounds(
    steps: dict[str, Step], chosen: str, settings: ExportConfig, model: ModelConfig, pretrained: ArtifactRef
) -> dict[str, DistillSpec]:
    """Return the specs of the final fine-tuning and of the requested baselines, by step name.

    Args:
        steps: The steps up to Evaluate, by name.
        chosen: The name of the student that Evaluate selected, such as `3x256` or `3x256-round1`.
        settings: The `export` section.
        model: The teacher's architecture.
        pretrained: The teacher's weights before fine-tuning.
    """
    first_round = steps["distill-1"].spec
    prune_spec = steps["prune"].spec
    assert isinstance(first_round, DistillSpec)
    assert isinstance(prune_spec, PruneSpec)
    prune_output = steps["prune"].artifact_ref
    teacher = steps["teacher"].artifact_ref
    template = first_round.model_copy(update={"teacher": teacher, "image_encoder": None, "general_corpus": None})

    shape_name = chosen.partition("-")[0]  # Without the `-roundN` suffix.
    shape = ModelShape.from_string(shape_name)
    subnet = ArtifactRef(path=prune_output.path / chosen, digest=f"{prune_output.digest} {chosen}")
    finish_settings = _resolve_finish_settings(settings.finish, prune_spec)
    finish_template = template
    student_key = prune_spec.students[chosen].step.digest
    student_round = next(step.spec for step in steps.values() if step.key == student_key)
    assert isinstance(student_round, DistillSpec)
    if student_round.round.transfer_set:  # Without synthetic rows, fine-tuning would lose their gain in accuracy.
        finish_settings["transfer_set"] = True
        finish_settings.setdefault("optimizer", student_round.round.optimizer)
        data_fields = {"task": student_round.task, "general_corpus": student_round.general_corpus}
        finish_template = template.model_copy(update=data_fields)
    if has_generated_transfer_set(student_round.round):
        finish_settings["augment"] = student_round.round.augment
        finish_settings["matches"] = student_round.round.matches
    rounds = {"finish": _build_round(finish_template, shape, subnet, finish_settings)}

    baseline_template = template.model_copy(update={"corpus": None})
    baseline_settings = dict(BASELINE_SETTINGS)
    if model.decoder:
        baseline_settings["generations"] = False
    if "dropped_layers" in settings.baselines:
        finetuned = ArtifactRef(path=teacher.path / "model", digest=teacher.digest)
        rounds["dropped_layers"] = _build_round(baseline_template, _halve_depth(model), finetuned, baseline_settings)
    if "labels_only" in settings.baselines:
        labels_only_settings = baseline_settings | {"lr": LABELS_ONLY_LR}
        rounds["labels_only"] = _build_round(baseline_template, shape, pretrained, labels_only_settings)
    return rounds


def collect_input_files(steps: dict[str, Step], teacher: ArtifactRef) -> dict[str, ArtifactRef]:
    """Return the teacher and every data file by role, such as `train` or `corpus 1`, for the model card."""
    files = {"teacher": teacher}
    for step in steps.values():
        if isinstance(step.spec, AnnotateSpec) and step.spec.annotator.model:
            files["annotator"] = step.spec.annotator.model
        if not isinstance(step.spec, ShardSpec):
            continue
        if step.spec.task:
            files.update(step.spec.task.split_refs)
        corpus_role = "general corpus" if step.name == "shard-general" else "corpus"
        for index, corpus_file in enumerate(step.spec.corpus, start=1):
            files[f"{corpus_role} {index}"] = corpus_file
    # Drop the additional fields of each SplitRef.
    return {role: ArtifactRef(path=file.path, digest=file.digest) for role, file in files.items()}
