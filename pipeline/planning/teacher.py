"""Locating a project's teacher, and rejecting settings that the teacher does not support."""

import json
from pathlib import Path

from pipeline.planning.adapter import merge_adapter
from pipeline.planning.images import DEFAULT_VISION_TEACHER
from pipeline.planning.inputs import InputResolver
from stages.config import KIND_SCHEMAS, Params, TaskConfig
from stages.config.sentence_model import SENTENCE_TRANSFORMERS_CONFIG_FILE, read_cross_encoder_activation
from stages.config.teacher import DEFAULT_RERANKING_TEACHER
from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.core.specs import ArtifactRef
from stages.model_config import (
    GENERATION_FILE,
    REGRESSION_PROBLEM_TYPE,
    SENTENCE_TRANSFORMERS_FILE_PATTERNS,
    ModelConfig,
    read_model_class_name,
)
from stages.model_config.adapter import is_adapter
from stages.model_config.files import read_raw_config


def _requires_frozen_teacher(params: Params) -> bool:
    """Return whether the task forbids training the teacher, as when students must keep its embedding space."""
    return params.task is not None and params.task.has_frozen_teacher


def should_train_teacher(params: Params) -> bool:
    """Return True unless `teacher.train` is false or the task requires a frozen teacher."""
    return params.teacher.train and not _requires_frozen_teacher(params)


def _get_teacher_name(params: Params) -> str:
    is_model_set = "model" in params.teacher.model_fields_set
    if params.task and params.task.has_images and not is_model_set:
        return DEFAULT_VISION_TEACHER
    if params.task and params.task.declared_capabilities.has_candidate_lists and not is_model_set:
        return DEFAULT_RERANKING_TEACHER
    return params.teacher.model


def resolve_teacher_files(params: Params, inputs: InputResolver) -> tuple[ArtifactRef, ArtifactRef]:
    """Return the teacher's weights and its tokenizer. An unsuitable teacher is rejected before its weights download."""
    name = _get_teacher_name(params)
    extra_files: tuple[str, ...] = ()
    if _requires_frozen_teacher(params):
        extra_files = SENTENCE_TRANSFORMERS_FILE_PATTERNS
    optional_files: tuple[str, ...] = ()
    if params.task and params.task.is_generative:
        optional_files = (GENERATION_FILE,)
    elif not params.teacher.train:
        optional_files = (SENTENCE_TRANSFORMERS_CONFIG_FILE,)

    def check_config(directory: Path) -> None:
        try:
            _check_architecture(params, name, directory)
        except StillhouseError as error:
            raise StillhouseError(f"{inputs.params_file}: {error}") from None

    directory = inputs.locate_model(name, "teacher.model", extra_files, optional_files, check_config)
    if is_adapter(directory):
        fixed_head_task = None if params.teacher.train else params.task
        directory = merge_adapter(directory, inputs, extra_files, fixed_head_task)
    weights, tokenizer = inputs.resolve_model(
        str(directory.absolute()),
        "teacher.model",
        extra_files=extra_files,
        require_weights=not params.teacher.pretrain,
        optional_files=optional_files,
        validate_config=check_config,
    )
    key_fields = _get_inherited_settings(params, weights.path) | _get_family_key_fields(params, weights.path)
    if key_fields:
        digest = f"{tokenizer.digest} {json.dumps(key_fields, sort_keys=True)}"
        tokenizer = ArtifactRef(path=tokenizer.path, digest=digest)
    return weights, tokenizer


def _get_inherited_settings(params: Params, directory: Path) -> JsonDict:
    """Return the sentence-transformers settings that this project's shards and students take from the teacher.

    They are part of the tokenizer's digest, on which every step depends. Most teachers have none.
    """
    head = ModelConfig.from_directory(directory).head
    if head is None:
        return {}
    if head.type == "embedding" and _requires_frozen_teacher(params):
        settings = head.encoding_settings
        if not head.include_prompt:
            settings["include_prompt"] = False
        if read_model_class_name(directory).endswith("ForMaskedLM"):
            # This entry only changes the digest. It invalidates steps cached by versions of stillhouse that ignored
            # the sentence-transformers modules of a masked language model.
            settings["modules"] = True
        return settings
    is_reranker = params.task is not None and params.task.declared_capabilities.has_candidate_lists
    if head.problem_type == REGRESSION_PROBLEM_TYPE and (is_reranker or not params.teacher.train):
        activation = read_cross_encoder_activation(directory)
        if activation:
            return {"activation_fn": activation}
    return {}


def _get_family_key_fields(params: Params, directory: Path) -> JsonDict:
    """Return entries that invalidate the steps which earlier versions computed differently for this teacher.

    Raising `TeacherSpec.version` instead would retrain the projects of every family.
    """
    config = ModelConfig.from_directory(directory)
    key_fields: JsonDict = {}
    trains_with_dropout = params.task and should_train_teacher(params) and params.teacher.dropout > 0
    if trains_with_dropout and config.family in ("mpnet", "electra", "deberta-v2"):
        key_fields["attention_dropout"] = 0
    if config.family in ("modernbert", "deberta-v2"):
        earlier_norm_eps = read_raw_config(directory).get("layer_norm_eps", 1e-12)
        if config.norm_eps != earlier_norm_eps:
            key_fields["norm_eps"] = config.norm_eps
    return key_fields


def _check_architecture(params: Params, name: str, directory: Path) -> None:
    """Reject a teacher that cannot serve the task, from its configuration files alone."""
    task = params.task
    config = ModelConfig.from_directory(directory)
    head = config.head
    is_frozen_by_task = _requires_frozen_teacher(params)
    if head and head.unsupported_reason:
        uses_pretrained_head = is_frozen_by_task if head.type == "embedding" else not params.teacher.train
        if uses_pretrained_head:
            raise StillhouseError(f"{name} {head.unsupported_reason}")
    is_cross_encoder = head is not None and head.type == "sequence" and len(head.labels) == 1
    if task and task.declared_capabilities.has_candidate_lists and not is_cross_encoder:
        raise StillhouseError(
            f"{name} is not a cross-encoder with one output. Set `teacher.model` to one, such as "
            f"{DEFAULT_RERANKING_TEACHER}."
        )
    if task and task.declared_capabilities.has_document_index and is_cross_encoder:
        raise StillhouseError(f"{name} is a cross-encoder, which has no vectors to search. Use `kind: reranking`.")
    if config.family == "bart" and not (task and task.is_generative):
        raise StillhouseError(f"{name} is a BART model, which serves `text2text` only. Use an encoder.")
    config = adapt_config_to_task(task, config)
    config.check_decoder_activation()
    if task and not params.teacher.train and not is_frozen_by_task:
        _check_fixed_head(task, config, name, read_model_class_name(directory))


def _check_fixed_head(task: TaskConfig, config: ModelConfig, name: str, class_name: str) -> None:
    """Reject a teacher with `train: false` whose head cannot make predictions for `task`."""
    head = config.head
    hint = "Set `teacher.train: true`."
    declares_head = "For" in class_name  # As in `BertForMultipleChoice`, unlike `BertModel`.
    if head is None and declares_head:
        raise StillhouseError(f"{name} is a {class_name}, whose head is not supported for {task.kind}. {hint}")
    if head is None or head.type == "embedding":
        raise StillhouseError(f"{name} has no head to use as it is. {hint}")
    head_kind = head.task_settings["kind"]
    is_built_in_kind = task.kind in KIND_SCHEMAS
    if head.type in ("span", "vocabulary") and is_built_in_kind and task.kind != head_kind:
        raise StillhouseError(f"{name} has no head for {task.kind}: its head is for {head_kind}. {hint}")


def adapt_config_to_task(task: TaskConfig | None, model: ModelConfig) -> ModelConfig:
    """Return the part of `model` that the task uses. Only a generative task uses a decoder, and it requires one."""
    if task and task.is_generative:
        if not model.decoder:
            raise StillhouseError(f"`{task.kind}` needs an encoder-decoder. Set `teacher.model` to a T5 or a BART.")
        return model
    if model.decoder:
        return model.replace_head(None)
    return model


def _get_non_default_settings(task: TaskConfig | None) -> JsonDict:
    if task is None:
        return {}
    default_task = TaskConfig()
    return {name: value for name, value in dict(task).items() if value != getattr(default_task, name)}


def infer_task_from_teacher(model: ModelConfig, params: Params) -> Params:
    """Return `params` with the task settings that the teacher implies.

    A generative task takes its default decoding settings from the teacher. A teacher with `train: false` determines
    the task's kind, unless the user has set it.
    """
    task = params.task
    if task and task.is_generative and model.generation:
        adds_image_encoder = task.has_images and not model.vision
        if not adds_image_encoder:
            task = task.model_copy(update={"generation": model.resolve_generation(task.generation)})
            return params.model_copy(update={"task": task})
    head = model.head
    if params.teacher.train or not head or head.type not in ("sequence", "token"):
        return params
    is_kind_set = task is not None and not task.model_fields_set.isdisjoint({"kind", "multi_label"})
    if is_kind_set:
        return params
    task_settings = _get_non_default_settings(task) | head.task_settings
    inferred_task = TaskConfig.model_validate(task_settings)
    return params.model_copy(update={"task": inferred_task})


def check_teacher(params: Params, model: ModelConfig) -> None:
    """Reject settings that conflict with the teacher's architecture `model`, or with whether it is trained."""
    teacher = params.teacher
    task = params.task
    max_positions = model.max_position_embeddings
    if task and not (task.train or task.mixture or task.documents or params.corpus):
        raise StillhouseError("there is nothing to train on: set `task.train` or a `corpus`.")
    if params.max_length > max_positions:
        raise StillhouseError(f"`max_length` is {params.max_length}, but the teacher takes at most {max_positions}.")
    is_training_requested = teacher.train and "train" in teacher.model_fields_set
    if is_training_requested and _requires_frozen_teacher(params):
        assert task
        kept_property = "vector space" if task.declared_capabilities.is_bi_encoder else "scores"
        raise StillhouseError(
            f"Students keep the teacher's {kept_property}, so it is not trained. Remove `teacher.train`."
        )
    requires_training = teacher.pretrain or teacher.crf or teacher.pooling
    if requires_training and not (task and should_train_teacher(params)):
        raise StillhouseError(
            "`teacher.pretrain`, `crf` and `pooling` need a `task`, and a teacher that is trained on it."
        )
    if params.export.baselines and _requires_frozen_teacher(params):
        raise StillhouseError("`export.baselines` are trained on labels, which this kind never trains on. Remove them.")
    if params.export.baselines and not model.is_native:
        raise StillhouseError(f"`export.baselines` cannot be sliced from a {model.family} teacher. Remove them.")
    if task and task.generation:
        max_generated_length = task.generation.max_length or params.max_length
        if not task.generation.min_length <= max_generated_length < max_positions:
            raise StillhouseError(
                f"`task.generation.max_length` must lie between `min_length` and {max_positions - 1}."
            )
