"""The train_teacher step: fine-tune the user's model on the task, or save it unchanged."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.core.phases import report_phase
from stages.core.specs import TeacherSpec
from stages.data.shards import ShardSet
from stages.distributed.context import DistributedContext, init_distributed
from stages.distributed.hardware import select_initialization_dtype
from stages.model_config import HeadConfig, ModelConfig
from stages.models import serialization
from stages.models.architectures.registry import get_architecture
from stages.models.architectures.seq2seq import ElasticSeq2Seq
from stages.models.base import Model
from stages.objectives.image_features import cache_image_features
from stages.objectives.self_critical import SelfCriticalObjective
from stages.objectives.supervised import SupervisedObjective
from stages.tasks import create_task_kind
from stages.tasks.evaluation_set import EvaluationSet
from stages.training.recipes import apply_teacher_defaults
from stages.training.trainer import Trainer
from stages.training.training_data import TrainingData

logger = logging.getLogger(__name__)


def _resolve_head(spec: TeacherSpec, shards: ShardSet, config: ModelConfig) -> HeadConfig | None:
    """Return the head that the task requires of the stored model `config`."""
    stored_head = config.head
    if "kind" not in shards.manifest:
        # The shards have no task. A sequence head is kept, because a classification project with
        # `teacher.train: false` may reuse this step's output.
        if stored_head and stored_head.type == "sequence":
            return stored_head
        return None

    kind = create_task_kind(shards.task_settings)
    head = kind.head(stored_head)
    if spec.crf and head.type != "token":
        raise StillhouseError("`teacher.crf` applies only to tagging tasks. Remove it.")
    architecture = get_architecture(config.replace_head(head))
    head = architecture.configure_head(config, kind, head, spec.pooling)

    has_crf = bool(spec.crf)
    if stored_head and stored_head.type == head.type and stored_head.labels == head.labels:
        has_crf = has_crf or bool(stored_head.crf)
    return replace(head, crf=has_crf)


def _is_pretrained(spec: TeacherSpec) -> bool:
    """Return whether training begins from stored weights instead of random ones."""
    # `spec.pretrain` requests training from random weights, unless `spec.start` supplies the initial ones.
    return bool(spec.start or not spec.pretrain)


def _fine_tune(
    spec: TeacherSpec,
    model: Model,
    has_new_head: bool,
    shards: ShardSet,
    distributed: DistributedContext,
    directory: Path,
) -> JsonDict:
    """Train `model` in place, and return the trainer's result with the learning rate."""
    assert spec.training
    is_pretrained = _is_pretrained(spec)
    with report_phase("Loading the data"):
        data = TrainingData(spec.shards, spec.corpus)
        dev_set = EvaluationSet.from_shards(shards, "dev")
    is_from_scratch = not is_pretrained
    settings = apply_teacher_defaults(spec.training, model.config, data.rows_per_epoch, is_from_scratch)
    model.dropout = settings.dropout
    model.set_trainable_tokens(data.get_trained_token_ids(model.config.vocab_size))
    loader = data.create_loader(settings.batch_size, spec.seed or 0)
    dtype = distributed.resolve_dtype(settings.precision)

    def initialize_head() -> None:
        if is_pretrained and has_new_head:
            initialization_dtype = select_initialization_dtype(dtype, distributed.device, distributed.staging_device)
            architecture = get_architecture(model.config)
            architecture.initialize_new_head(model, dev_set.kind, loader.sample_rows, initialization_dtype)

    if model.vision:
        model.vision.encoder.requires_grad_(bool(spec.train_images))
        cache_directories = [directory]
        if spec.self_critical and spec.start:  # Reuse the features that the maximum-likelihood step cached.
            cache_directories.append(spec.start.path.parent)
        cache_image_features(model, shards.list_images("train", "dev"), cache_directories, distributed, dtype)

    objective = SupervisedObjective(model, dev_set, distributed, dtype, initialize_head)
    if spec.self_critical and model.config.decoder:
        with report_phase("Indexing the reference captions"):
            objective = SelfCriticalObjective(cast(ElasticSeq2Seq, model), dev_set, data.dataset, distributed, dtype)
    trainer = Trainer(objective.to(distributed.staging_device), loader, settings, directory)
    result = trainer.run()
    logger.info(f"Best dev {dev_set.primary_metric} {result['best_score']:.4f}, at step {result['best_step']:,}.")
    return {**result, "lr": settings.lr}


def run(spec: TeacherSpec, directory: Path) -> JsonDict:
    """Write the teacher to `directory / "model"`, after fine-tuning it if `spec.training` is set.

    Returns:
        The training statistics, which are zero for a model that was not trained.
    """
    distributed = init_distributed()
    shards = ShardSet(spec.shards.path)
    torch.manual_seed(spec.seed or 0)
    source_directory = (spec.start or spec.model).path
    stored_config = ModelConfig.from_directory(source_directory)
    head = _resolve_head(spec, shards, stored_config)
    with report_phase("Loading the model"):
        model = serialization.load_model(source_directory, head, _is_pretrained(spec))
    if spec.image_encoder and not model.vision:
        get_architecture(model.config).attach_image_encoder(model, spec.image_encoder, shards)

    result: JsonDict = {"steps": 0, "tokens": 0, "train_seconds": 0.0}
    task_settings = None
    if spec.training and head:
        has_new_head = not head.is_compatible_with(stored_config.head)
        task_settings = shards.task_settings
        result = _fine_tune(spec, model, has_new_head, shards, distributed, directory)

    if distributed.is_rank_zero:
        with report_phase("Saving the model"):
            tokenizer_directory = shards.directory / "tokenizer"
            serialization.save_pretrained_model(
                model, model.shapes[0], directory / "model", spec.model.path, tokenizer_directory, task_settings
            )
    return result
