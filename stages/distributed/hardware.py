"""Which device a rank uses, and what the hardware of all ranks has in common."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch

from stages.core.errors import StillhouseError
from stages.core.process import get_processor_name

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = {dtype: precision for precision, dtype in DTYPES.items()}


class Hardware(NamedTuple):
    """The description of one rank's device that it exchanges with the other ranks."""

    device_type: str
    name: str
    supports_bf16: bool


def select_device() -> torch.device:
    """Make this rank's GPU current, or else use the CPU. An empty CUDA_VISIBLE_DEVICES leaves CUDA uninitialized."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or not torch.cuda.is_available():
        return torch.device("cpu")
    gpu_count = torch.cuda.device_count()
    process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if process_count > gpu_count:
        raise StillhouseError(f"There are {gpu_count} GPUs for {process_count} processes. Lower `launch.processes`.")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def detect_hardware(device: torch.device) -> Hardware:
    """Describe the CPU or the current GPU. Emulated bf16 does not count as supported."""
    if device.type == "cuda":
        supports_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return Hardware("cuda", torch.cuda.get_device_name(device), supports_bf16)
    return Hardware("cpu", get_processor_name(), torch.cpu._is_avx512_bf16_supported())


def check_compatibility(hardware_by_rank: Sequence[Hardware], tensor_parallel: int) -> None:
    """Reject hardware on which ranks would call different collectives, or pass them tensors of different shapes."""
    for rank, hardware in enumerate(hardware_by_rank):
        if hardware.device_type != hardware_by_rank[0].device_type:
            raise StillhouseError(
                f"Rank 0 uses {hardware_by_rank[0].device_type} and rank {rank} uses {hardware.device_type}. "
                "Use nodes that all have a usable GPU, or set CUDA_VISIBLE_DEVICES to be empty on all of them."
            )
        # GPUs with bf16 get packed batches and older ones get padded batches, so their tensors' shapes differ.
        first_rank = rank - rank % tensor_parallel  # The first rank of this rank's tensor-parallel group.
        first_hardware = hardware_by_rank[first_rank]
        if hardware.device_type == "cuda" and hardware.supports_bf16 != first_hardware.supports_bf16:
            raise StillhouseError(
                f"`launch.tensor_parallel` groups rank {first_rank} ({first_hardware.name}) with rank {rank} "
                f"({hardware.name}), and only one of them supports bf16. Use GPUs of one generation in each group."
            )


def select_initialization_dtype(
    training_dtype: torch.dtype, training_device: torch.device, initialization_device: torch.device
) -> torch.dtype:
    """Return the dtype in which rank 0 computes a model's initial weights on `initialization_device`.

    It represents every value of `training_dtype` exactly. A model that will be sharded over GPUs is initialized on the
    CPU, where emulated half precision is many times slower than fp32.
    """
    if initialization_device.type == training_device.type:
        return training_dtype
    if training_dtype == torch.bfloat16 and detect_hardware(initialization_device).supports_bf16:
        return torch.bfloat16
    return torch.float32
