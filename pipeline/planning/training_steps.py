"""The steps that train models: the teacher and the distillation rounds."""

from pipeline.planning.images import (
    build_self_critical_spec,
    resolve_image_encoder,
)
from pipeline.planning.partial_plan import PartialPlan
from pipeline.planning.rounds import INITIALIZATION_METHODS, ROUND_NAME_PATTERN
from pipeline.workspace.steps import Step
from stages.config import DistillationConfig, TaskConfig, TrainingConfig
from stages.core.specs import (
    ArtifactRef,
    DistillSpec,
    ShardSpec,
    TeacherSpec,
)


def _get_training_shards_ref(plan: PartialPlan) -> ArtifactRef:
    """Return the task's shards with a digest that excludes the test file, which training never reads."""
    step = plan.steps["shard-task"]
    assert isinstance(step.spec, ShardSpec) and step.spec.task
    spec_without_test = step.spec.model_copy(update={"task": step.spec.task.remove_test_split()})
    annotate_spec = plan.get_annotate_spec()
    if annotate_spec and step.spec.soft_labels:
        annotate_spec = annotate_spec.model_copy(update={"task": annotate_spec.task.remove_test_split()})
        annotations = Step("annotate", annotate_spec, plan.workdir).artifact_ref
        soft_labels = step.spec.soft_labels.model_copy(update={"annotations": annotations})
        spec_without_test = spec_without_test.model_copy(update={"soft_labels": soft_labels})
    return ArtifactRef(path=step.directory, digest=spec_without_test.compute_cache_key())


def add_teacher_steps(plan: PartialPlan) -> None:
    """Add the `teacher` step. With `teacher.self_critical`, it follows the step `teacher-likelihood`."""
    task = plan.params.task
    if not (task and plan.trains_teacher):
        plan.add_step("teacher", _build_frozen_teacher_spec(plan), *plan.shard_steps)
        plan.warm_starts.frozen_teacher_weights = plan.teacher_weights
        return
    spec = plan.warm_starts.apply_warm_start("teacher", _build_teacher_training_spec(plan, task))
    self_critical = plan.params.teacher.self_critical
    if self_critical:
        likelihood_step = plan.add_step("teacher-likelihood", spec, *plan.shard_steps)
        plan.add_step("teacher", build_self_critical_spec(likelihood_step, self_critical), likelihood_step)
    else:
        plan.add_step("teacher", spec, *plan.shard_steps)


def _build_teacher_training_spec(plan: PartialPlan, task: TaskConfig) -> TeacherSpec:
    teacher = plan.params.teacher.scale_default_batch(plan.params.batch_scale)
    if task.is_self_supervised and plan.params.corpus:
        corpus = plan.steps["shard-corpus"].artifact_ref
        shards = plan.steps["shard-task"].artifact_ref
    else:
        corpus = None
        shards = _get_training_shards_ref(plan)
    return TeacherSpec(
        model=plan.teacher_weights,
        shards=shards,
        corpus=corpus,
        seed=plan.params.seed,
        training=TrainingConfig(**teacher.model_dump(include=set(TrainingConfig.model_fields))),
        plugins=plan.plugins,
        # None, unlike False, is left out of the cache key.
        pretrain=teacher.pretrain or None,
        crf=teacher.crf or None,
        train_images=teacher.train_images or None,
        pooling=teacher.pooling,
        image_encoder=plan.image_encoder,
    )


def _build_frozen_teacher_spec(plan: PartialPlan) -> TeacherSpec:
    """Return the spec for a teacher that is not trained.

    The digest of its `shards` covers only the tokenizer, the maximum length and the task kind (unless that is
    classification). New rows therefore change its cache key only if they can change the maximum length.
    """
    task = plan.params.task
    shard_step = plan.shard_steps[0]
    assert isinstance(shard_step.spec, ShardSpec)
    # The tokenizer stores the maximum length, which depends on the rows if the shard step may raise it.
    length_key = str(shard_step.spec.max_length)
    if shard_step.spec.max_length_limit:
        length_key = _get_training_shards_ref(plan).digest
    digest = f"{shard_step.spec.tokenizer.digest} {length_key}"
    if task and task.kind != "classification":
        digest += f" {task.kind}"
    if task and task.has_frozen_teacher:  # Checkpoints that were ranked by another metric must not be resumed.
        digest += " by nearest neighbours"
    shards = ArtifactRef(path=shard_step.directory, digest=digest)
    return TeacherSpec(model=plan.teacher_weights, shards=shards, seed=None, training=None, plugins=plan.plugins)


def _resolve_initial_model(plan: PartialPlan, round_number: int, init: str) -> ArtifactRef | None:
    """Return the earlier round or the model that `init` names, or None if it names an initialization method."""
    if ROUND_NAME_PATTERN.fullmatch(init):
        return ArtifactRef(path=plan.steps[init].directory / "model", digest=plan.steps[init].key)
    if init in INITIALIZATION_METHODS:
        return None
    weights, _ = plan.input_resolver.resolve_model(init, f"distill[{round_number}].init")
    return weights


def _get_distillation_shards_ref(plan: PartialPlan, round_config: DistillationConfig) -> ArtifactRef | None:
    """Return the task's shards, or None without a task. The digest covers test only if the round reads it."""
    task = plan.params.task
    if not task:
        return None
    if task.declared_capabilities.is_search:
        # Test queries are removed from the training data, so the digest covers them. Training ignores `index`.
        step = plan.steps["shard-task"]
        assert isinstance(step.spec, ShardSpec) and step.spec.task
        training_task = step.spec.task.model_copy(update={"index": None})
        training_spec = step.spec.model_copy(update={"task": training_task})
        return ArtifactRef(path=step.directory, digest=training_spec.compute_cache_key())
    requests_generations = round_config.generations or round_config.transfer_set
    uses_generations = task.is_generative and (requests_generations or not plan.trains_teacher)
    uses_general_corpus = round_config.transfer_set and "shard-general" in plan.steps
    if "shard-corpus" in plan.steps or uses_general_corpus or uses_generations:
        # Duplicates of test rows are removed from the training data, so the digest must cover the test split.
        return plan.steps["shard-task"].artifact_ref
    return _get_training_shards_ref(plan)


def add_distill_step(plan: PartialPlan, round_number: int, round_config: DistillationConfig) -> None:
    """Add the step `distill-N` for the round `round_number`, which is counted from 1."""
    previous_name = f"distill-{round_number - 1}" if round_number > 1 else "teacher"
    teacher_name = "teacher" if round_config.learn_from == "teacher" else previous_name
    corpus_step = plan.steps.get("shard-corpus")
    initial_model = _resolve_initial_model(plan, round_number, round_config.init)
    loss_plugins = plan.input_resolver.resolve_plugins(round_config.losses.own or ())
    plugins = (plan.plugins or {}) | (loss_plugins or {})
    image_encoder = None
    if round_config.image_encoder:
        params_key = f"distill[{round_number}]"
        image_encoder = resolve_image_encoder(round_config.image_encoder, params_key, plan.input_resolver)

    # Models enter the cache key by digest, so their names are removed from the round's settings.
    round_config = round_config.model_copy(update={"image_encoder": None})
    if initial_model:
        round_config = round_config.model_copy(update={"init": "model"})
    dependencies = [plan.steps[previous_name]]
    general_corpus = None
    if round_config.transfer_set and "shard-general" in plan.steps:
        dependencies.append(plan.steps["shard-general"])
        general_corpus = plan.steps["shard-general"].artifact_ref
    is_search = plan.params.task is not None and plan.params.task.declared_capabilities.is_search
    spec = DistillSpec(
        teacher=plan.steps[teacher_name].artifact_ref,
        start=initial_model,
        task=_get_distillation_shards_ref(plan, round_config),
        corpus=corpus_step.artifact_ref if corpus_step else None,
        seed=plan.params.seed,
        general_corpus=general_corpus,
        query_filter_version=1 if is_search and corpus_step else None,
        round=round_config,
        plugins=plugins or None,
        image_encoder=image_encoder,
    )
    name = f"distill-{round_number}"
    spec = plan.warm_starts.apply_warm_start(name, spec)
    plan.add_step(name, spec, *dependencies)
