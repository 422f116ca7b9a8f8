"""The distill step: one round of distillation from a teacher to a student or a supernet."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from stages.config import DistillationConfig
from stages.core.errors import StillhouseError
from stages.core.io import RECORD_FORMAT_VERSION, JsonDict
from stages.core.phases import report_phase
from stages.core.specs import DistillSpec
from stages.core.step_files import PROJECTIONS_FILE
from stages.data.loader import BatchLoader
from stages.data.sequences import PackedSequences
from stages.data.tokenizer import read_vocabulary_prefix
from stages.data.transfer_set import REPLAY_WINDOW_TOKENS, TransferLoader
from stages.distributed.context import DistributedContext, init_distributed
from stages.distributed.hardware import select_initialization_dtype
from stages.model_config import ModelConfig
from stages.models import serialization
from stages.models.architectures.bert import ElasticEncoder, initialize_random_weights
from stages.models.architectures.interface import InitializationContext, StudentRequest
from stages.models.architectures.registry import get_architecture, get_elastic_architecture
from stages.models.architectures.seq2seq import ElasticSeq2Seq
from stages.models.base import EncoderModel, Model
from stages.models.weight_files import write_tensors
from stages.objectives.distillation import DistillationObjective
from stages.objectives.image_features import cache_image_features
from stages.objectives.teacher import FrozenTeacher
from stages.steps.augmenters import create_token_augmenter, create_transfer_augmenters
from stages.steps.generated_data import add_generated_targets, create_generated_transfer_loader, needs_generated_targets
from stages.tasks.evaluation_set import EvaluationSet
from stages.training.recipes import (
    apply_distillation_defaults,
    get_cycle_lengths,
    has_generated_transfer_set,
    plan_transfer_schedule,
)
from stages.training.trainer import Trainer
from stages.training.training_data import TrainingData

logger = logging.getLogger(__name__)

INT8_SAMPLE_ROWS = 64
INT8_SAMPLE_TOKENS = 2048


def _get_teacher_directory(spec: DistillSpec) -> Path:
    return spec.teacher.path / "model"


def _get_source_directory(spec: DistillSpec) -> Path:
    """Return the directory of the model that the student continues from, or else of the teacher."""
    if spec.start:
        return spec.start.path
    return _get_teacher_directory(spec)


def _load_source_model(spec: DistillSpec) -> Model:
    if spec.start:
        return serialization.load_supernet(spec.start.path)
    return serialization.load_model(_get_teacher_directory(spec))


def _initialize_weights(spec: DistillSpec, objective: DistillationObjective) -> None:
    """Initialize the student and the projections of the losses."""
    student = objective.student
    teacher = objective.teacher.model
    distributed = objective.distributed
    dtype = select_initialization_dtype(objective.dtype, distributed.device, distributed.staging_device)
    context = InitializationContext(
        spec=spec,
        teacher=teacher,
        load_source=partial(_load_source_model, spec),
        sample_rows=objective.loader.sample_rows,
        device=distributed.staging_device,
        dtype=dtype,
        kind=objective.kind,
        compares_logits=objective.compares_logits,
        relation_layer=objective.relation_layer,
        relation_projections=objective.projections,
    )
    teacher.freeze(dtype)
    torch.manual_seed(spec.seed)
    initialize_random_weights(objective)
    get_elastic_architecture(student.config).initialize_student(student, context)
    if objective.matches.projections:
        objective.matches.fit_projections(student.eval(), teacher, context.sample_batches(student))
    if objective.last_state_loss:
        student.eval()
        objective.initialize_last_state_loss(context.sample_batches(student))
    teacher.freeze(objective.dtype)


def _check_same_vocabulary(start_directory: Path, teacher_directory: Path) -> None:
    start_vocabulary = read_vocabulary_prefix(start_directory)
    teacher_vocabulary = read_vocabulary_prefix(teacher_directory)
    if start_vocabulary and teacher_vocabulary and start_vocabulary != teacher_vocabulary:
        raise StillhouseError(
            f"The token IDs of the model at {start_directory} differ from those of the teacher. "
            "Use a model with the teacher's vocabulary."
        )


def _resolve_source_config(spec: DistillSpec, teacher_config: ModelConfig, max_length: int) -> ModelConfig:
    """Return the configuration of the model that the student continues from, or else the teacher's."""
    if not spec.start:
        return teacher_config
    start_config = get_architecture(teacher_config).read_warm_start_config(spec.start.path)
    _check_same_vocabulary(spec.start.path, _get_teacher_directory(spec))
    # A warm start may have fewer token types or positions than the new data needs.
    return replace(
        start_config,
        type_vocab_size=max(start_config.type_vocab_size, teacher_config.type_vocab_size),
        max_position_embeddings=max(start_config.max_position_embeddings, max_length),
    )


def _create_student(spec: DistillSpec, teacher_config: ModelConfig, data: TrainingData) -> Model:
    max_length = data.shard_sets[0].manifest["max_length"]
    source_config = _resolve_source_config(spec, teacher_config, max_length)
    head = None
    if data.kind and teacher_config.head:
        head = teacher_config.head.to_student_head(teacher_config.hidden_size)
    request = StudentRequest(spec, _get_source_directory(spec), source_config, head, max_length)
    return get_architecture(source_config).create_student(request)


def _create_loader(
    spec: DistillSpec, settings: DistillationConfig, data: TrainingData, teacher: Model, distributed: DistributedContext
) -> BatchLoader:
    """Create the loader for `settings`, which are those of `spec` with their defaults applied. It is a collective."""
    if not settings.augment:
        return data.create_loader(settings.batch_size, spec.seed)
    if not settings.transfer_set:
        augmenter = create_token_augmenter(data, teacher, distributed)
        return data.create_loader(settings.batch_size, spec.seed, settings.augment, augmenter)
    has_default_augment = spec.round.augment is None
    schedule = plan_transfer_schedule(settings, has_default_augment, data.rows_per_epoch, teacher.config)
    augmenters = create_transfer_augmenters(data, teacher, distributed)
    return data.create_transfer_loader(settings.batch_size, spec.seed, augmenters, schedule)


def _has_teacher_encoder(spec: DistillSpec, student: ElasticSeq2Seq, teacher: ElasticSeq2Seq) -> bool:
    """Return whether the encoder of every subnet is initialized as an exact copy of the teacher's."""
    encoder_sizes = {(shape.num_layers, shape.hidden_size) for shape in student.shapes}
    if encoder_sizes != {(teacher.config.num_layers, teacher.config.hidden_size)}:
        return False
    if not spec.start:
        return spec.round.init != "random"
    source = _load_source_model(spec)
    assert isinstance(source, ElasticSeq2Seq)
    source_weights = source.encoder.state_dict()
    teacher_weights = teacher.encoder.state_dict()
    if source_weights.keys() != teacher_weights.keys():
        return False
    # Generation has cast the teacher's matrices to the round's precision.
    return all(weight.equal(source_weights[name].to(weight)) for name, weight in teacher_weights.items())


def _select_trainable_seq2seq_weights(
    spec: DistillSpec, student: ElasticSeq2Seq, teacher: ElasticSeq2Seq, data: TrainingData
) -> None:
    """In a round with a transfer set, freeze a copy of the teacher's encoder, with the embeddings and output layer."""
    if not _has_teacher_encoder(spec, student, teacher):
        student.set_trainable_tokens(data.get_trained_token_ids(teacher.config.vocab_size))
        return
    student.encoder.requires_grad_(False)
    if student.output:
        student.output.requires_grad_(False)


def _select_trainable_embeddings(
    student: Model, teacher: Model, settings: DistillationConfig, data: TrainingData
) -> None:
    """Select the trainable token embeddings. With `transfer_set`, add a projection of the teacher's embedding table."""
    # With an open vocabulary, augmentation inserts arbitrary token IDs, so all embedding rows stay frozen.
    freezes_embedding_rows = settings.augment and data.has_open_vocabulary and settings.init != "random"
    if not freezes_embedding_rows:
        student.set_trainable_tokens(data.get_trained_token_ids(teacher.config.vocab_size))
    if settings.transfer_set:
        assert isinstance(student, ElasticEncoder) and isinstance(teacher, EncoderModel)
        teacher_table, _positions, _token_types = teacher.get_embedding_tables()
        student.words.add_projection(teacher_table)


def _reduce_teacher_cost(teacher: FrozenTeacher, settings: DistillationConfig, loader: BatchLoader) -> None:
    """Run the teacher in int8, and keep its outputs for the batches that `loader` replays. It is a collective."""
    if settings.precision == "auto":
        teacher.quantize(loader.sample_rows(INT8_SAMPLE_ROWS, INT8_SAMPLE_TOKENS))
    # A sharded teacher's pass is a collective, which one rank must not skip while another runs it.
    if isinstance(loader, TransferLoader) and loader.use_count > 1 and not teacher.distributed.is_model_parallel:
        teacher.replay_capacity = 2 * REPLAY_WINDOW_TOKENS  # Leaves room for padding, and for longer batches.


def _load_dev_data(data: TrainingData) -> EvaluationSet | PackedSequences:
    """Return the task's dev split, or the corpus's held-out rows if there is no task."""
    if data.task_shards:
        return EvaluationSet.from_shards(data.task_shards, "dev")
    return data.shard_sets[0].get_split("corpus_dev").rows


@report_phase("Preparing the data and the models")
def build_trainer(spec: DistillSpec, directory: Path) -> Trainer:
    """Load the data and the teacher, create the student, and return a trainer that writes to `directory`."""
    distributed = init_distributed()
    data = TrainingData(spec.task, spec.corpus, spec.general_corpus)
    dev_data = _load_dev_data(data)
    teacher = serialization.load_model(_get_teacher_directory(spec)).eval()
    dtype = distributed.resolve_dtype(spec.round.precision)
    images = data.task_shards.list_images("train", "dev") if data.task_shards else []
    cache_directories = [directory, spec.teacher.path]
    cache_image_features(teacher, images, cache_directories, distributed, dtype)

    has_labels = data.has_labels
    if needs_generated_targets(spec, teacher.config, data):
        add_generated_targets(data, teacher, directory, distributed, dtype)
        has_labels = True
    if not len(data.dataset):
        raise StillhouseError("There are no targets to train on. Set `task.target`, or remove `generations: false`.")

    settings = apply_distillation_defaults(spec.round, data.rows_per_epoch, data.kind, has_labels, teacher.config)
    generates_transfer_set = has_generated_transfer_set(settings)
    if generates_transfer_set:
        loader = create_generated_transfer_loader(spec, settings, data, teacher, directory, distributed)
    else:
        loader = _create_loader(spec, settings, data, teacher, distributed)
    loader.groups_candidate_lists = settings.losses.compares_candidates

    student = _create_student(spec, teacher.config, data)
    student.dropout = settings.dropout
    cache_image_features(student, images, cache_directories, distributed, dtype)
    if generates_transfer_set:
        assert isinstance(student, ElasticSeq2Seq) and isinstance(teacher, ElasticSeq2Seq)
        _select_trainable_seq2seq_weights(spec, student, teacher, data)
    else:
        _select_trainable_embeddings(student, teacher, settings, data)

    initialize_weights = partial(_initialize_weights, spec)
    objective = DistillationObjective(
        student, teacher, settings, loader, dev_data, distributed, directory / "cache", initialize_weights
    )
    if data.kind and (settings.transfer_set or settings.effort):
        _reduce_teacher_cost(objective.teacher, settings, loader)
    return Trainer(objective.to(distributed.staging_device), loader, settings, directory, get_cycle_lengths(settings))


@report_phase("Saving the model")
def _save_student(spec: DistillSpec, objective: DistillationObjective, directory: Path) -> None:
    task = objective.kind.serialized_config if objective.kind else None
    serialization.save_supernet(objective.student, directory / "model", _get_teacher_directory(spec), task)
    if task is None:  # The evaluate step needs the projections to measure a subnet's relation loss.
        state = objective.state_dict()
        projections = {name: tensor for name, tensor in state.items() if name.startswith("projections")}
        write_tensors(projections, directory / PROJECTIONS_FILE, {"format": str(RECORD_FORMAT_VERSION)})


def run(spec: DistillSpec, directory: Path) -> JsonDict:
    """Train the student, and write it to `directory / "model"`.

    Returns:
        The trainer's result, with the hyperparameters that defaults may have filled in.
    """
    trainer = build_trainer(spec, directory)
    result = trainer.run()
    objective = trainer.objective
    assert isinstance(objective, DistillationObjective)
    dev_scores = ", ".join(f"{shape} {score:.4f}" for shape, score in result["dev"].items())
    logger.info(f"On dev: {dev_scores}")
    if objective.distributed.is_rank_zero:
        _save_student(spec, objective, directory)
    settings = objective.settings
    return {
        **result,
        "lr": settings.lr,
        "augment": settings.augment,
        "losses": objective.loss_weights,
        "relation_heads": settings.relation_heads,
    }
