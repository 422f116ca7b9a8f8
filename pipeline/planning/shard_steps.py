"""The steps that prepare the data: the shards, and the annotations or search index that they store."""

from typing import Any

from pipeline.planning.base_plan import resolve_task_files
from pipeline.planning.max_length import (
    add_length_limit,
    cap_to_saved_length,
    is_max_length_set,
)
from pipeline.planning.partial_plan import PartialPlan
from pipeline.planning.search import (
    build_search_steps,
)
from pipeline.planning.stale_shards import add_reader_version
from pipeline.workspace.steps import Step
from stages.config import TaskConfig
from stages.core.specs import (
    ArtifactRef,
    ResolvedTaskConfig,
    ShardSpec,
    SoftLabelSpec,
)

GENERAL_CORPUS_SEQUENCE_LENGTH = 512  # It only sets the layout of the shards: a transfer set cuts its own spans.


def add_shard_steps(plan: PartialPlan) -> None:
    """Add a shard step for each of `task`, `corpus` and `general_corpus`, after the steps that it depends on."""
    corpus_step = None
    if plan.params.corpus:
        corpus_step = Step("shard-corpus", _build_corpus_shard_spec(plan), plan.workdir)
    if plan.params.task:
        _add_task_shard_step(plan, plan.params.task, corpus_step)
    if corpus_step:
        plan.steps[corpus_step.name] = corpus_step
    if plan.params.general_corpus:
        # Its key omits the task, so all projects with this tokenizer share it.
        files = _resolve_corpus_files(plan, plan.params.general_corpus, "general_corpus")
        spec = ShardSpec(tokenizer=plan.tokenizer, max_length=GENERAL_CORPUS_SEQUENCE_LENGTH, corpus=files)
        plan.add_step("shard-general", spec)


def _resolve_corpus_files(plan: PartialPlan, patterns: tuple[str, ...], params_key: str) -> tuple[ArtifactRef, ...]:
    """Return each distinct file that `patterns` match."""
    files_by_path = {}
    for pattern in patterns:
        for file in plan.input_resolver.resolve_glob(pattern, params_key):
            files_by_path[file.path.resolve()] = file
    return tuple(files_by_path.values())


def _build_corpus_shard_spec(plan: PartialPlan) -> ShardSpec:
    task = plan.params.task
    text_column = None
    # A corpus table without a `text` column is read from the task's first text column, if that has a name.
    if task and isinstance(task.text[0], str) and task.text[0] != "text":
        text_column = task.text[0]
    prompt = None
    head = plan.teacher_config.head
    if task and task.prompts:  # A retrieval task's corpus is encoded as queries are.
        prompt = task.prompts.query or None
    elif task and task.has_frozen_teacher and head and head.prompt:
        prompt = head.prompt
    return ShardSpec(
        tokenizer=plan.tokenizer,
        max_length=plan.max_length,
        corpus=_resolve_corpus_files(plan, plan.params.corpus, "corpus"),
        text=text_column,
        prompt=prompt,
    )


def _add_task_shard_step(plan: PartialPlan, task: TaskConfig, corpus_step: Step | None) -> None:
    resolved_task = resolve_task_files(
        task,
        plan.input_resolver,
        plan.params.seed,
        head_labels=plan.teacher_config.labels,
        head_is_fixed=not plan.trains_teacher,
    )
    search_steps = _add_search_steps(plan, resolved_task)
    dependencies = list(search_steps.values())
    held_out = None
    has_dev_source = task.train or task.dev or task.mixture or task.documents
    if corpus_step and not has_dev_source:  # Dev is the corpus's held-out text.
        dependencies.append(corpus_step)
        held_out = corpus_step.artifact_ref
    image_size = None
    if plan.teacher_config.vision and task.has_images:
        image_size = plan.teacher_config.vision.size
    soft_labels = None
    if plan.params.has_soft_labels:
        soft_labels = _plan_soft_labels(plan, task, resolved_task)
    if "annotate" in plan.steps:
        dependencies.append(plan.steps["annotate"])
    spec = ShardSpec(
        tokenizer=plan.tokenizer,
        max_length=plan.max_length,
        task=resolved_task,
        soft_labels=soft_labels,
        plugins=plan.plugins,
        image_size=image_size,
        held_out=held_out,
    )
    if task.declared_capabilities.is_search:
        spec = spec.model_copy(update={name: step.artifact_ref for name, step in search_steps.items()})
        plan.add_step("shard-task", spec, *dependencies)
        return
    spec = add_reader_version(spec, plan.workdir)
    if not is_max_length_set(plan.params):
        length_limit = plan.position_limit
        # With longer inputs, the embeddings would differ from those in a search index built with the teacher.
        if task.has_frozen_teacher:
            length_limit = cap_to_saved_length(plan.teacher_weights.path, length_limit)
        spec = add_length_limit(spec, length_limit, plan.workdir)
    plan.add_step("shard-task", spec, *dependencies)


def _add_search_steps(plan: PartialPlan, task: ResolvedTaskConfig) -> dict[str, Step]:
    """Add the steps that encode the task's documents. Return the last, by its field of `ShardSpec`."""
    if plan.embedder is None:
        return {}
    search_steps = build_search_steps(task, plan.embedder, plan.plugins, plan.workdir)
    plan.steps |= {step.name: step for step in search_steps}
    field_name = "index" if task.declared_capabilities.has_document_index else "mined_candidates"
    return {field_name: search_steps[-1]}


def _plan_soft_labels(plan: PartialPlan, task: TaskConfig, resolved_task: ResolvedTaskConfig) -> SoftLabelSpec:
    """Return the source of the task's soft labels, and add the `annotate` step if that is an annotator."""
    classes = task.classes
    fields: dict[str, Any] = {"probabilities": task.probabilities}
    if task.label_weight is not None:
        fields["label_weight"] = task.label_weight
    if plan.params.annotator:
        from pipeline.planning.annotator import build_annotate_spec  # Other projects need not import it.

        spec = build_annotate_spec(plan, resolved_task)
        classes = spec.annotator.classes
        fields["annotations"] = plan.add_step("annotate", spec).artifact_ref
    class_names = tuple(entry.name for entry in classes) if classes else None
    return SoftLabelSpec(classes=class_names, **fields)
