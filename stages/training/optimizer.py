"""AdamW, SOAP or Adafactor over a flat gradient buffer, with clipping, loss scaling and learning rate schedules."""

import importlib
import math
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypedDict

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stages.config import TrainingConfig
from stages.core.errors import StillhouseError
from stages.core.timing import loading_timer
from stages.distributed.context import DistributedContext
from stages.models.layers.tensor_parallel import is_distributed, to_local_tensor
from stages.training import soap

RESTART_CYCLES = 3  # The number of cosine decays in the `cosine_with_restarts` schedule.
MAX_DOT_LENGTH = 2**30  # On CUDA, `torch.dot` rejects more than 2**31 - 1 elements.
CLIP_EPSILON = 1e-6
SOAP_MATRIX_LR_FACTOR = 2.5  # Preconditioned updates tolerate larger steps than those of embeddings and norms.


class OptimizerMetadata(TypedDict):
    """The part of the optimizer's state that a checkpoint stores as JSON."""

    updates: int  # `FlatGradientOptimizer.update_count`.
    scaler: dict[str, Any]  # Empty unless the precision is fp16.


class _GradientSegment(NamedTuple):
    """A range of the flat buffer whose parameters all have the same number of distinct shards."""

    shard_count: int
    gradients: Tensor


def preload_optimizer_imports() -> None:
    """Import torch's compiler, which the first `torch.optim.Optimizer` imports. A fork server can do this once."""
    importlib.import_module("torch._dynamo")


def compute_lr_factor(settings: TrainingConfig, update_index: int, total_steps: int) -> float:
    """Return the fraction of the peak learning rate for the zero-based `update_index`."""
    warmup_steps = int(settings.warmup)
    if settings.warmup < 1:  # A fraction of `total_steps`, rather than a step count.
        warmup_steps = int(settings.warmup * total_steps)
    if update_index < warmup_steps:
        warmup_progress = (update_index + 1) / warmup_steps
        if settings.schedule == "one_cycle":  # A cosine from 1/25 of the peak.
            # 0.48 is (1 - 0.04) / 2, so the factor rises from 0.04 to 1.
            return 0.04 + 0.48 * (1 - math.cos(math.pi * warmup_progress))
        return warmup_progress

    decay_progress = (update_index - warmup_steps) / max(1, total_steps - warmup_steps)
    if settings.schedule == "constant":
        return 1.0
    if settings.schedule == "linear":
        return 1 - decay_progress
    if settings.schedule == "polynomial":
        return (1 - decay_progress) ** 2
    if settings.schedule == "cosine_with_restarts":
        decay_progress = (decay_progress * RESTART_CYCLES) % 1
    return (1 + math.cos(math.pi * decay_progress)) / 2


def sum_squares(vector: Tensor) -> Tensor:
    """Return the squared L2 norm of a vector of any length, without a temporary copy."""
    return torch.stack([torch.dot(chunk, chunk) for chunk in vector.split(MAX_DOT_LENGTH)]).sum()


def distribute_like(parameter: Any, local_tensor: Tensor) -> Tensor:
    """Wrap `local_tensor` in a DTensor with the layout of `parameter`.

    It is returned unchanged if it is a scalar, or if `parameter` is not a DTensor.
    """
    if not is_distributed(parameter) or local_tensor.ndim == 0:
        return local_tensor
    return type(parameter).from_local(
        local_tensor, parameter.device_mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
    )


def _get_local_parameter(parameter: Tensor) -> Tensor:
    """Return this rank's shard as a plain tensor with the same storage, or an unsharded parameter itself."""
    if is_distributed(parameter):
        return to_local_tensor(parameter.detach())
    return parameter


def _count_shards(parameter: Any) -> int:
    """Return the number of distinct shards of `parameter` over all ranks."""
    shard_count = 1
    if is_distributed(parameter):
        for mesh_dimension, placement in enumerate(parameter.placements):
            if placement.is_shard():
                shard_count *= parameter.device_mesh.size(mesh_dimension)
    return shard_count


def _is_fsdp_sharded(parameter: Any) -> bool:
    """Return whether the device mesh of `parameter` has FSDP's dimension, which is named "dp_shard"."""
    return is_distributed(parameter) and "dp_shard" in parameter.device_mesh.mesh_dim_names


def _is_tensor_parallel(parameter: Any) -> bool:
    """Return whether the device mesh of `parameter` has the tensor-parallel dimension, which is named "tp"."""
    return is_distributed(parameter) and "tp" in parameter.device_mesh.mesh_dim_names


class FlatGradientOptimizer:
    """Wraps a torch optimizer, and keeps all gradients and loss terms in one buffer that one collective reduces.

    It updates each rank's local shards as plain tensors, so that every kind of parallelism takes the same fused step.

    Args:
        module: Its trainable parameters get views of the buffer as their `.grad`.
        settings: The optimizer's name, the weight decay and the clipping threshold.
        dtype: The compute dtype. fp16 enables loss scaling.
        distributed: The process group.
        loss_term_count: The number of loss values to reduce along with the gradients.

    Attributes:
        buffer: [local parameter elements + loss terms], in fp32. FSDP's gradients come first.
        gradients: The view of `buffer` that holds the gradients.
        losses: [loss terms], the view of the end of `buffer`.
        unreduced_buffer: The view of `buffer` after FSDP's gradients, which `step` sums over the replicas.
        gradient_segments: The views of `gradients` by shard count, for the gradient norm.
        replicated_ranges: The views of `buffer` that tensor parallelism does not split.
        scaler: The loss scaler, which is disabled unless `dtype` is fp16.
        parameters: The trainable parameters, in the order of the indices in the optimizer's state.
        preconditioner: SOAP's state and hooks, or None for another optimizer.
        update_count: The number of updates that were not skipped.
    """

    def __init__(
        self,
        module: nn.Module,
        settings: TrainingConfig,
        dtype: torch.dtype,
        distributed: DistributedContext,
        loss_term_count: int,
    ) -> None:
        self.settings = settings
        self.distributed = distributed
        parameters = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        local_parameters = {name: _get_local_parameter(parameter) for name, parameter in parameters.items()}
        self._allocate_buffer(parameters, local_parameters, loss_term_count)

        decayed_names = []
        undecayed_names = []
        for name, parameter in parameters.items():
            is_matrix = name.endswith(".weight") and parameter.ndim > 1  # Not a bias, a norm or an embedding table.
            if is_matrix or (settings.optimizer == "soap" and name.endswith("words.projection")):
                decayed_names.append(name)
            else:
                undecayed_names.append(name)
        self.parameters = [parameters[name] for name in decayed_names + undecayed_names]
        parameter_groups = [
            {"params": [local_parameters[name] for name in decayed_names], "weight_decay": settings.weight_decay},
            {"params": [local_parameters[name] for name in undecayed_names], "weight_decay": 0.0},
        ]

        with loading_timer():
            preload_optimizer_imports()
        self.inner_optimizer: torch.optim.Optimizer
        self.preconditioner: soap.SoapPreconditioner | None = None
        if settings.optimizer == "adafactor":
            self.inner_optimizer = torch.optim.Adafactor(parameter_groups, lr=0.0)
        elif settings.optimizer == "soap":
            self.inner_optimizer = torch.optim.AdamW(parameter_groups, lr=0.0, betas=soap.BETAS, fused=True)
            self.preconditioner = soap.SoapPreconditioner(self.inner_optimizer, group_index=0)
        else:
            self.inner_optimizer = torch.optim.AdamW(parameter_groups, lr=0.0, fused=True)
        self.scaler = torch.amp.GradScaler(distributed.device.type, enabled=dtype == torch.float16)
        self.update_count = 0

    def _allocate_buffer(
        self, parameters: dict[str, nn.Parameter], local_parameters: dict[str, Tensor], loss_term_count: int
    ) -> None:
        """Allocate `buffer`, and create its views for each parameter and for each reduction."""
        # FSDP's parameters first, and within each of the two groups by descending shard count.
        names = sorted(
            parameters, key=lambda name: (not _is_fsdp_sharded(parameters[name]), -_count_shards(parameters[name]))
        )
        sizes = {name: local_parameters[name].numel() for name in names}
        gradient_size = sum(sizes.values())
        self.buffer = torch.zeros(gradient_size + loss_term_count, device=self.distributed.device)
        self.gradients, self.losses = self.buffer.split([gradient_size, loss_term_count])
        for name, flat_gradient in zip(names, self.gradients.split(list(sizes.values())), strict=True):
            gradient = flat_gradient.view_as(local_parameters[name])
            local_parameters[name].grad = gradient
            parameters[name].grad = distribute_like(parameters[name], gradient)

        # FSDP reduces its gradients itself. The losses follow the other gradients, so one collective carries both.
        fsdp_size = sum(sizes[name] for name in names if _is_fsdp_sharded(parameters[name]))
        self.unreduced_buffer = self.buffer[fsdp_size:]

        self.gradient_segments = []
        start = 0
        for shard_count, segment_names in groupby(names, key=lambda name: _count_shards(parameters[name])):
            end = start + sum(sizes[name] for name in segment_names)
            self.gradient_segments.append(_GradientSegment(shard_count, self.gradients[start:end]))
            start = end

        sorted_parameters = [parameters[name] for name in names]
        self.replicated_ranges = self._find_replicated_ranges(sorted_parameters, list(sizes.values()))

    def _find_replicated_ranges(self, parameters: list[nn.Parameter], sizes: list[int]) -> list[Tensor]:
        """Return the ranges of `buffer` that tensor parallelism does not split. The last one includes the losses.

        Args:
            parameters: The trainable parameters, in the order of their gradients in `buffer`.
            sizes: The number of elements of each parameter on this rank.
        """
        split_flags = [_is_tensor_parallel(parameter) for parameter in parameters]
        # (is_split, size) for each parameter's gradient, and then for the losses.
        entries = [*zip(split_flags, sizes, strict=True), (False, len(self.losses))]
        ranges = []
        start = 0
        for is_split, group in groupby(entries, key=lambda entry: entry[0]):
            end = start + sum(size for _, size in group)
            if not is_split:
                ranges.append(self.buffer[start:end])
            start = end
        return ranges

    def update_preconditioner(self) -> None:
        """Do the part of SOAP that no CUDA graph can capture, if it is due. Every rank calls this before a step."""
        if self.preconditioner and soap.is_eigenbasis_due(self.update_count):
            broadcast = partial(self.distributed.broadcast_tensor, purpose="sharing the optimizer's eigenbases")
            self.preconditioner.update_eigenbases(broadcast)
            if self.update_count == soap.FIRST_EIGENBASIS_UPDATE:
                self.preconditioner.reset_moments()

    def step(self, lr: float | Tensor) -> Tensor:
        """Reduce the gradients and the losses over the ranks, clip the gradients and update the parameters.

        Returns:
            A boolean scalar on the device, so that nothing synchronizes: whether the losses and the gradient norm were
            finite. With loss scaling only the losses count, because gradient overflows are expected.
        """
        self.distributed.all_reduce_sum(self.unreduced_buffer, "summing gradients")
        # GPU kernels round differently on each rank, and Adam would amplify that until the replicated weights differ.
        for replicated_range in self.replicated_ranges:
            self.distributed.average_within_replica(replicated_range, "averaging the gradients of replicated weights")
        # Fused AdamW runs the same kernel either way, but torch requires `capturable` in a capture and warns outside.
        is_capturing = self.buffer.is_cuda and torch.cuda.is_current_stream_capturing()
        for group in self.inner_optimizer.param_groups:
            group["lr"] = lr
            group["capturable"] = is_capturing
        if self.preconditioner:
            self.inner_optimizer.param_groups[self.preconditioner.group_index]["lr"] = lr * SOAP_MATRIX_LR_FACTOR

        if self.scaler.is_enabled():
            # The result is unused. `scale` initializes the scaler, which a rank that had no rows has not done yet.
            self.scaler.scale(self.losses)
            if self.distributed.is_model_parallel:
                # An overflow in one rank's shard must make every rank skip the update. 0 * inf is NaN.
                self.gradients[0] += 0 * self._compute_gradient_norm()
        self.scaler.unscale_(self.inner_optimizer)
        gradient_norm = self._compute_gradient_norm()
        if self.settings.max_grad_norm:
            clip_factor = self.settings.max_grad_norm / (gradient_norm + CLIP_EPSILON)
            self.gradients.mul_(clip_factor.clamp(max=1))
        if self.preconditioner and self.scaler.is_enabled():  # SOAP's hooks also run in a step that the scaler skips.
            self.gradients.nan_to_num_(0, 0, 0)

        previous_scale = self.scaler.get_scale()
        try:
            self.scaler.step(self.inner_optimizer)
        except torch.OutOfMemoryError as error:
            if is_capturing:  # No kernel has run, so the executor can continue eagerly.
                raise
            # The weights are partly updated, and SOAP has zeroed its matrices, so no executor may repeat the step.
            raise StillhouseError(
                "The GPU ran out of memory in the optimizer's update. The last checkpoint is kept. "
                "Lower `micro_batch_size`, or turn off `launch.cuda_graphs`, and run again."
            ) from error
        self.scaler.update()
        # An fp16 overflow skips the update and lowers the scale. The learning rate schedule then does not advance.
        if self.scaler.get_scale() >= previous_scale:
            self.update_count += 1

        checked_value = self.losses.sum()
        if not self.scaler.is_enabled():
            checked_value = checked_value + gradient_norm
        return checked_value.isfinite()

    def _compute_gradient_norm(self) -> Tensor:
        """Return the L2 norm of the whole model's gradients. With model parallelism, this is a collective."""
        if not self.distributed.is_model_parallel:
            return sum_squares(self.gradients).sqrt()
        local_squares = []
        for segment in self.gradient_segments:
            # Each shard is held by `world_size / shard_count` ranks, and must count once in the sum over all ranks.
            segment_weight = segment.shard_count / self.distributed.world_size
            local_squares.append(sum_squares(segment.gradients) * segment_weight)
        squared_norm = torch.stack(local_squares).sum()
        with self.distributed.annotate_collective_errors("all_reduce", "computing the gradient norm"):
            dist.all_reduce(squared_norm)
        return squared_norm.sqrt()

    def list_state_tensors(self) -> list[Tensor]:
        """Return this rank's moment estimates and step counters. The first update creates them."""
        return [tensor for state in self.inner_optimizer.state.values() for tensor in state.values()]

    def reset_state(self) -> None:
        """Zero the moment estimates, in place because graphs hold their addresses, and the update count.

        The loss scale is kept.
        """
        for tensor in self.list_state_tensors():
            tensor.zero_()
        self.update_count = 0

    def get_state(self) -> tuple[dict[str, Tensor], OptimizerMetadata]:
        """Return the state tensors, sharded like their parameters and keyed `INDEX.NAME`, and the other state."""
        tensors = {}
        for parameter_index, parameter_state in self.inner_optimizer.state_dict()["state"].items():
            for name, tensor in parameter_state.items():
                tensors[f"{parameter_index}.{name}"] = distribute_like(self.parameters[parameter_index], tensor)
        return tensors, {"updates": self.update_count, "scaler": self.scaler.state_dict()}

    def allocate_state_tensor(self, key: str, meta_tensor: Tensor) -> Tensor:
        """Return an empty tensor for the `get_state` entry `key`, whose full shape and dtype `meta_tensor` has."""
        parameter_index, _name = key.split(".")
        parameter = self.parameters[int(parameter_index)]
        if meta_tensor.shape == parameter.shape:  # Sharded like the parameter.
            return torch.empty_like(parameter, device=parameter.device)
        return torch.empty_like(meta_tensor, device=parameter.device)

    def load_state(self, tensors: dict[str, Tensor], metadata: OptimizerMetadata) -> None:
        """Restore what `get_state` returned."""
        state_by_parameter: dict[int, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            parameter_index, name = key.split(".")
            parameter_state = state_by_parameter.setdefault(int(parameter_index), {})
            parameter_state[name] = to_local_tensor(tensor)
        self.inner_optimizer.load_state_dict(self.inner_optimizer.state_dict() | {"state": state_by_parameter})
        self.update_count = metadata["updates"]
        if metadata["scaler"]:
            self.scaler.load_state_dict(metadata["scaler"])
