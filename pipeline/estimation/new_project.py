"""The estimate for the params file that `stillhouse init` writes, which has neither shards nor a downloaded teacher."""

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
from pipeline.planning.default_rounds import build_requested_rounds
from pipeline.planning.export_rounds import MAX_FINAL_FINETUNING_STEPS
from pipeline.planning.rounds import ConfigWithShapes, resolve_rounds
from pipeline.planning.teacher import should_train_teacher
from stages.config import DistillationConfig, Params
from stages.config.teacher import DEFAULT_RERANKING_TEACHER
from stages.core.errors import StillhouseError
from stages.model_config import ModelConfig

# The values in the config.json of the encoders that `init` chooses, so that `init` needs no network.
MINILM_L6_CONFIG = ModelConfig(
    family="bert",
    num_layers=6,
    hidden_size=384,
    num_heads=12,
    head_size=32,
    intermediate_size=1536,
    vocab_size=30522,
    max_position_embeddings=512,
    position_offset=0,
    type_vocab_size=2,
    activation="gelu",
    norm_eps=1e-12,
    head=None,
)
TEACHER_CONFIGS = {
    "sentence-transformers/all-MiniLM-L6-v2": MINILM_L6_CONFIG,
    DEFAULT_RERANKING_TEACHER: MINILM_L6_CONFIG,
}


def _reject_initial_model(name: str) -> ConfigWithShapes:
    raise StillhouseError(f"The training time of a round that starts from {name} needs that model's files.")


def estimate_default_workload(params: Params, teacher: ModelConfig, data: DatasetSize) -> WorkloadRange:
    """Return the work of Export for `params`, which has a task and the default rounds."""
    assert params.task
    capabilities = replace(params.task.declared_capabilities, supports_augmentation=params.task.supports_transfer_set)
    requested_rounds = build_requested_rounds(params, teacher)
    rounds = resolve_rounds(requested_rounds, teacher, has_task=True, load_init_config=_reject_initial_model)
    workloads = []
    previous_model = teacher
    for round_config in rounds:
        round_teacher = teacher if round_config.learn_from == "teacher" else previous_model
        workloads.append(RoundEstimator(round_config, round_teacher, data, capabilities).estimate_workload())
        previous_model = resize_model(teacher, round_config.shapes[0])

    longest_round_steps = max(workload.minimum.steps for workload in workloads)
    finetuning_round = DistillationConfig(
        method="ofa",
        init="model",
        layers=(previous_model.num_layers,),
        hidden=(previous_model.hidden_size,),
        steps=min(MAX_FINAL_FINETUNING_STEPS, longest_round_steps),
        transfer_set=rounds[-1].transfer_set,
        optimizer=rounds[-1].optimizer,
    )
    workloads.append(RoundEstimator(finetuning_round, teacher, data, capabilities).estimate_workload())
    if should_train_teacher(params):
        teacher_settings = params.teacher.scale_default_batch(params.batch_scale)
        workloads.append(estimate_teacher_workload(teacher_settings, teacher, data))
    return sum_workloads(workloads)


def describe_new_project(params: Params, row_count: int, token_count: float, dev_token_count: float) -> str | None:
    """Return the estimate for `params` and data of this size, or None if the teacher's architecture is not known."""
    teacher = TEACHER_CONFIGS.get(params.teacher.model)
    if teacher is None:
        return None
    workloads = estimate_default_workload(params, teacher, DatasetSize(row_count, token_count, dev_token_count))
    return describe_workload(workloads, params.resolved_effort, params.launch, teacher)
