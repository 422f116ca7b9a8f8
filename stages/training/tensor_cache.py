"""An on-disk cache of tensors, which all ranks compute together once and then memory-map."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from stages.core.io import write_record
from stages.core.phases import Phase
from stages.data.sequences import Array
from stages.distributed.context import DistributedContext

Item = TypeVar("Item")
TensorSpecs = dict[str, tuple[tuple[int, ...], torch.dtype]]  # Each tensor's shape and dtype, by name.
TensorChunk = tuple[str, Array, Tensor]  # A tensor's name, indices along its first dimension, and the values at those.


def compute_byte_sizes(tensor_specs: TensorSpecs) -> dict[str, int]:
    """Return the size of each tensor in bytes, by name."""
    return {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in tensor_specs.items()}


def load_or_compute_tensors(
    marker_path: Path,
    tensor_specs: TensorSpecs,
    distributed: DistributedContext,
    item_groups: Iterable[Sequence[Item]],
    compute_chunks: Callable[[Item], list[TensorChunk]],
    phase: Phase,
) -> dict[str, Tensor]:
    """Return read-only memory-mapped tensors, computing them first unless they are cached. Every rank calls this.

    Args:
        marker_path: The JSON file that marks the cache as complete. The tensor files are in the same directory.
        tensor_specs: The tensors to cache.
        distributed: The process group.
        item_groups: The inputs of `compute_chunks`, in groups that are loaded one at a time. Each item is one batch
            for one replica.
        compute_chunks: Computes the values for one item.
        phase: Reports progress along the first dimension of the first tensor.
    """
    directory = marker_path.parent
    purpose = f"writing {directory}"
    progress_tensor_name = next(iter(tensor_specs))
    progress_tensor_shape, _dtype = tensor_specs[progress_tensor_name]
    phase.total = progress_tensor_shape[0]
    if distributed.run_on_rank_zero(marker_path.exists, purpose):
        return _memory_map_files(directory, tensor_specs, "r")

    distributed.run_on_rank_zero(partial(_allocate_files, directory, tensor_specs), purpose)
    # Only rank 0 writes, because mappings on several nodes would overwrite each other's pages.
    writable_tensors = {}
    if distributed.is_rank_zero:
        writable_tensors = _memory_map_files(directory, tensor_specs, "r+")
    for items in _split_groups(item_groups, distributed.replica_count):
        local_chunks = []
        for item in distributed.iterate_local_batches(items):
            local_chunks.extend(compute_chunks(item))
        chunks_by_rank = distributed.gather_object(local_chunks, purpose)
        # The ranks of a replica all have the same chunks.
        chunks_by_replica = chunks_by_rank[:: distributed.parallelism.tensor_parallel]
        for name, indices, values in chain.from_iterable(chunks_by_replica):
            writable_tensors[name].index_copy_(0, torch.from_numpy(indices), values)
            if name == progress_tensor_name:
                phase.advance(len(indices))
    distributed.run_on_rank_zero(partial(_mark_cache_complete, marker_path, tensor_specs), purpose)
    return _memory_map_files(directory, tensor_specs, "r")


def _split_groups(item_groups: Iterable[Sequence[Item]], max_size: int) -> Iterator[Sequence[Item]]:
    """Yield consecutive slices of each group, with at most `max_size` items each."""
    for group in item_groups:
        for start in range(0, len(group), max_size):
            yield group[start : start + max_size]


def _allocate_files(directory: Path, tensor_specs: TensorSpecs) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for stale_marker in directory.glob("*.json"):
        stale_marker.unlink()
    for name, byte_size in compute_byte_sizes(tensor_specs).items():
        with (directory / name).open("wb") as file:
            # Reserve the blocks now, because a write through a mapping to a full disk kills the process.
            os.posix_fallocate(file.fileno(), 0, byte_size)


def _mark_cache_complete(marker_path: Path, tensor_specs: TensorSpecs) -> None:
    for name in tensor_specs:
        with (marker_path.parent / name).open("rb") as file:
            os.fsync(file.fileno())
    write_record(marker_path, {})


def _memory_map_files(directory: Path, tensor_specs: TensorSpecs, mode: Literal["r+", "r"]) -> dict[str, Tensor]:
    """Return a tensor for each of `tensor_specs`, backed by a shared memory mapping of its file in `directory`.

    Linux would count a copy-on-write mapping as committed memory, and reject one that is larger than RAM.
    """
    tensors = {}
    for name, (shape, dtype) in tensor_specs.items():
        mapping = np.memmap(directory / name, np.uint8, mode)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            tensors[name] = torch.from_numpy(mapping).view(dtype).view(shape)
    return tensors
