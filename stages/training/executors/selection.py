"""The choice of a run's step executor."""

import logging

import torch

from stages.config import TrainingConfig
from stages.distributed.parallelize import FsdpRoot
from stages.models.architectures.bert import ElasticEncoder
from stages.models.base import Model
from stages.training.executors.base import StepExecutor
from stages.training.executors.eager import EagerStepExecutor
from stages.training.executors.graph_cache import CudaGraphRecorder
from stages.training.executors.graphed import GraphedStepExecutor
from stages.training.objective import Objective

logger = logging.getLogger(__name__)

# A vocabulary head's output, and a span head's softmax, have a size that depends on the batch's rows.
STATIC_SHAPE_HEAD_TYPES = ("sequence", "token", "embedding")


def _find_model_obstacle(model: Model) -> str | None:
    config = model.config
    if config.vision:
        return "images"
    if config.decoder:
        return "encoder-decoders"
    if not isinstance(model, ElasticEncoder):
        return f"{config.family} models"
    if model.crf:
        return "a CRF"
    if config.head and config.head.type not in STATIC_SHAPE_HEAD_TYPES:
        return f"a {config.head.type} head"
    return None


def find_graph_obstacle(objective: Objective, settings: TrainingConfig) -> str | None:
    """Return the first property of a run, apart from its device, that `GraphedStepExecutor` does not support."""
    distributed = objective.distributed
    if distributed.world_size > 1 or distributed.is_model_parallel:
        return "several processes"
    if distributed.parallelism.activation_checkpointing:
        return "`activation_checkpointing`"
    if objective.dtype == torch.float16:  # The loss scaler reads its state on the host.
        return "`precision: fp16`"
    if settings.optimizer == "adafactor":
        return f"`optimizer: {settings.optimizer}`"
    if settings.compile is True:
        return "`compile: true`"
    if settings.micro_batch_size and settings.micro_batch_size < settings.batch_size:
        return "`micro_batch_size`"
    for model in objective.models:
        obstacle = _find_model_obstacle(model)
        if obstacle:
            return obstacle
    return objective.find_graph_obstacle()


def create_executor(objective: Objective, settings: TrainingConfig, seed: int, fsdp_root: FsdpRoot) -> StepExecutor:
    """Return the graphed executor on a GPU, unless it is disabled or does not support the run."""
    distributed = objective.distributed
    if not distributed.parallelism.cuda_graphs or distributed.device.type != "cuda":
        return EagerStepExecutor(objective, settings, seed, fsdp_root)
    obstacle = find_graph_obstacle(objective, settings)
    if obstacle:
        logger.info(f"Training eagerly, because `launch.cuda_graphs` does not support {obstacle}.")
        return EagerStepExecutor(objective, settings, seed, fsdp_root)
    logger.info("Training with CUDA graphs.")
    return GraphedStepExecutor(objective, settings, seed, fsdp_root, CudaGraphRecorder())
