"""Process groups and collectives: CUDA with NCCL when a GPU is present, and otherwise the CPU with gloo."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stages.config import PARALLELISM_ENV_VAR, ParallelismConfig
from stages.core.errors import StillhouseError
from stages.distributed.collectives import Heartbeat, explain_collective_errors
from stages.distributed.hardware import DTYPES, Hardware, check_compatibility, detect_hardware, select_device

Item = TypeVar("Item")


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank and device, and the collectives that connect it to the other ranks.

    A replica is a data-parallel worker. It is one rank or, under tensor parallelism, consecutive ranks that process
    the same rows.

    Every rank must call each collective method. Its `purpose` completes "while ..." in the error that it raises after
    waiting for `launch.collective_timeout` seconds.

    Attributes:
        rank: The global rank of this process.
        world_size: The number of ranks on all nodes.
        device: The device on which this rank computes.
        parallelism: The FSDP, tensor parallelism and timeout settings.
        data_parallel_group: The ranks that hold the same tensor-parallel slices. None is the default group.
        fsdp_modules: The modules that FSDP has sharded, in the same order on every rank.
        replica_group: The ranks of this replica. None is the default group.
        heartbeat_group: A gloo group that only `Heartbeat` uses.
        hardware: Every rank's hardware, indexed by rank.
    """

    rank: int
    world_size: int
    device: torch.device
    parallelism: ParallelismConfig = ParallelismConfig()
    data_parallel_group: Any = None
    fsdp_modules: list[Any] = field(default_factory=list)
    replica_group: Any = None
    heartbeat_group: Any = None
    hardware: tuple[Hardware, ...] = ()

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the one process that writes a step's files."""
        return self.rank == 0

    @property
    def replica_index(self) -> int:
        """The data-parallel rank."""
        return self.rank // self.parallelism.tensor_parallel

    @property
    def replica_count(self) -> int:
        """The data-parallel world size."""
        return self.world_size // self.parallelism.tensor_parallel

    @property
    def uses_fsdp(self) -> bool:
        """Whether FSDP is enabled and there are several replicas to shard over."""
        return self.parallelism.fsdp and self.replica_count > 1

    @property
    def is_model_parallel(self) -> bool:
        """Whether FSDP or tensor parallelism partitions the weights, so that a forward pass calls collectives."""
        return self.uses_fsdp or self.replica_count < self.world_size

    @property
    def staging_device(self) -> torch.device:
        """The device for unsharded models. A model that will be sharded may not fit on one GPU."""
        if self.is_model_parallel:
            return torch.device("cpu")
        return self.device

    def annotate_collective_errors(self, collective: str, purpose: str) -> AbstractContextManager[None]:
        """Return a context in which a timeout or a lost peer raises an error that names `collective` and `purpose`."""
        return explain_collective_errors(collective, purpose, self.rank, self.parallelism.collective_timeout)

    def annotate_model_collective_errors(self, purpose: str) -> AbstractContextManager[None]:
        """Annotate the errors of the collectives that FSDP and tensor parallelism call inside a model."""
        collectives = []
        if self.uses_fsdp:
            collectives.append("FSDP's all_gather or reduce_scatter")
        if self.parallelism.tensor_parallel > 1:
            collectives.append("tensor parallelism's all_reduce or all_gather")
        if not collectives:
            collectives.append("a collective")
        return self.annotate_collective_errors(" or ".join(collectives), purpose)

    @contextmanager
    def suspend_collective_timeout(self, purpose: str) -> Iterator[None]:
        """Run a block that may take longer than `collective_timeout`. All ranks must enter it. It ends in a barrier."""
        if self.world_size == 1:
            yield
            return
        heartbeat = Heartbeat(self.heartbeat_group, self.parallelism.collective_timeout)
        with self.annotate_collective_errors("the heartbeat's all_reduce", purpose), heartbeat.keep_alive():
            yield

    def barrier(self, purpose: str = "synchronizing the ranks") -> None:
        """Block until every rank has called this method. It does not synchronize the GPU."""
        self._reduce_max([0], purpose)

    def all_reduce_sum(self, tensor: Tensor, purpose: str = "summing a tensor over replicas") -> Tensor:
        """Sum `tensor` over the replicas in place, and return it."""
        if self.replica_count > 1:
            with self.annotate_collective_errors("all_reduce", purpose):
                dist.all_reduce(tensor, group=self.data_parallel_group)
        return tensor

    def average_within_replica(self, tensor: Tensor, purpose: str) -> None:
        """Average `tensor` in place over the ranks of this tensor-parallel group."""
        if self.parallelism.tensor_parallel > 1:
            with self.annotate_collective_errors("all_reduce", purpose):
                dist.all_reduce(tensor, group=self.replica_group)
            tensor.div_(self.parallelism.tensor_parallel)

    def all_reduce_max(self, value: float, purpose: str = "synchronizing the ranks") -> float:
        """Return the maximum of `value` over all ranks. A CPU tensor avoids synchronizing the GPU."""
        return self._reduce_max([value], purpose)[0]

    def all_reduce_min(self, value: float, purpose: str) -> float:
        """Return the minimum of `value` over all ranks."""
        return -self.all_reduce_max(-value, purpose)

    def reduce_flags(self, flags: Sequence[bool], purpose: str) -> list[bool]:
        """Return the logical OR of each flag over all ranks, in one collective.

        A flag from a rank's clock, signals or files can differ between ranks. Reduce it before branching on it, so that
        all ranks call the same collectives.
        """
        return [bool(flag) for flag in self._reduce_max(flags, purpose)]

    def _reduce_max(self, values: Sequence[float], purpose: str) -> list[float]:
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        with self.annotate_collective_errors("all_reduce", purpose):
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def all_gather_object(self, value: Item, purpose: str = "gathering the ranks' results") -> list[Item]:
        """Return every rank's `value`, indexed by rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            with self.annotate_collective_errors("all_gather_object", purpose):
                dist.all_gather_object(values, value)
        return values

    def gather_object(self, value: Item, purpose: str = "gathering the ranks' results") -> list[Item]:
        """Return every rank's `value` on rank 0, and an empty list on the other ranks."""
        values = None
        if self.is_rank_zero:
            values = [value] * self.world_size
        if self.world_size > 1:
            with self.annotate_collective_errors("gather_object", purpose):
                dist.gather_object(value, values)
        return values or []

    def run_on_rank_zero(self, function: Callable[[], Item], purpose: str = "waiting for rank 0's result") -> Item:
        """Call `function` on rank 0 and return its result on every rank. The others wait as long as rank 0 is alive."""
        result_buffer: list[Any] = [None]
        with self.suspend_collective_timeout(purpose):
            if self.is_rank_zero:
                result_buffer[0] = function()
        if self.world_size > 1:
            with self.annotate_collective_errors("broadcast_object_list", purpose):
                dist.broadcast_object_list(result_buffer, 0)
        return result_buffer[0]

    def broadcast_state(self, module: nn.Module) -> None:
        """Overwrite the parameters and buffers of `module` with those of rank 0."""
        for tensor in module.state_dict().values():
            self.broadcast_tensor(tensor, "sharing the initial weights")

    def broadcast_tensor(self, tensor: Tensor, purpose: str) -> None:
        """Overwrite `tensor` with that of rank 0."""
        if self.world_size > 1:
            with self.annotate_collective_errors("broadcast", purpose):
                dist.broadcast(tensor, 0)

    def iterate_local_batches(self, items: Sequence[Item]) -> Iterator[Item]:
        """Yield this replica's partition of `items`, for inference. The loop body must call no other collective.

        Under FSDP all ranks must gather a module's weights together, but replicas differ in their batches and in the
        length of what they generate. So before a module runs, the ranks all-reduce the minimum of their next modules'
        indices in `fsdp_modules`. A rank with a higher index joins that module's all-gather, and repeats the reduction.
        """
        end_of_pass_index = len(self.fsdp_modules)  # Waiting for this index ends when all ranks finish their pass.
        with ExitStack() as hooks:
            for module_index, module in enumerate(self.fsdp_modules):
                hook = partial(self._wait_for_module, module_index)
                hooks.enter_context(module.register_forward_pre_hook(hook, prepend=True))
            for first_index in range(0, len(items), self.replica_count):
                item_index = first_index + self.replica_index
                if item_index < len(items):
                    yield items[item_index]
                self._wait_for_module(end_of_pass_index)  # After every item, so that no wait is longer than one pass.

    def _wait_for_module(self, module_index: int, *_hook_arguments: object) -> None:
        """Join the other ranks' gathers until no rank requests an FSDP module before `module_index`."""
        while True:
            lowest_index = int(self.all_reduce_min(module_index, "waiting for the other ranks' inference passes"))
            if lowest_index == module_index:
                return
            # Join the all-gather that another rank needs, and discard the gathered weights.
            self.fsdp_modules[lowest_index].unshard()
            self.fsdp_modules[lowest_index].reshard()

    def resolve_dtype(self, precision: str) -> torch.dtype:
        """Return the dtype for a `precision` setting. `auto` is bf16 if every rank supports it natively, else fp32."""
        if precision != "auto":
            return DTYPES[precision]
        if self.hardware and all(hardware.supports_bf16 for hardware in self.hardware):
            return torch.bfloat16
        return torch.float32

    def measure_free_gpu_memory(self) -> float | None:
        """Return the minimum over all ranks of the allocatable GPU memory in bytes, or None on the CPU."""
        if self.device.type != "cuda":
            return None
        cached_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        unreserved_bytes, _total_bytes = torch.cuda.mem_get_info()
        free_bytes = unreserved_bytes + cached_bytes
        return self.all_reduce_min(free_bytes, "agreeing on the free GPU memory")

    def wait_for_device(self) -> None:
        """Block until this rank's GPU, if it has one, has run all queued kernels."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()


def _create_process_groups(distributed: DistributedContext) -> DistributedContext:
    """Initialize the default process group, and return a copy of `distributed` with its subgroups."""
    world_size = distributed.world_size
    replica_size = distributed.parallelism.tensor_parallel
    timeout = timedelta(seconds=distributed.parallelism.collective_timeout)

    # On one node the rendezvous uses a file, and so opens no port to other hosts. Several nodes use torchrun's store.
    store = None
    if int(os.environ["LOCAL_WORLD_SIZE"]) == world_size:
        store_path = Path(os.environ["STILLHOUSE_SCRATCH"]) / "group"
        store = dist.FileStore(str(store_path), world_size)
        store.set_timeout(timeout)
    backend = "cpu:gloo,cuda:nccl" if distributed.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=distributed.rank, world_size=world_size, timeout=timeout)
    distributed = replace(distributed, heartbeat_group=dist.new_group(backend="gloo", timeout=timeout))
    if not 1 < replica_size < world_size:  # The default group is the only group with several ranks.
        return distributed

    # With 4 ranks and a `replica_size` of 2, these are [[0, 2], [1, 3]] and [[0, 1], [2, 3]].
    data_parallel_ranks = [list(range(first, world_size, replica_size)) for first in range(replica_size)]
    tensor_parallel_ranks = [list(range(first, first + replica_size)) for first in range(0, world_size, replica_size)]
    data_parallel_group, _ = dist.new_subgroups_by_enumeration(data_parallel_ranks, timeout)
    replica_group, _ = dist.new_subgroups_by_enumeration(tensor_parallel_ranks, timeout)
    return replace(distributed, data_parallel_group=data_parallel_group, replica_group=replica_group)


@cache
def init_distributed() -> DistributedContext:
    """Select this rank's device, connect to the other ranks and exchange descriptions of the hardware."""
    rank = int(os.environ.get("RANK", 0))
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    parallelism = ParallelismConfig.model_validate_json(os.environ.get(PARALLELISM_ENV_VAR, "{}"))
    distributed = DistributedContext(rank, world_size, select_device(), parallelism)
    if world_size % parallelism.tensor_parallel != 0:
        raise StillhouseError(
            f"`launch.tensor_parallel` is {parallelism.tensor_parallel}, and there are {world_size} processes. "
            "The number of processes must be a multiple of it."
        )
    if world_size > 1:
        with distributed.annotate_collective_errors("init_process_group", "connecting to the other ranks"):
            distributed = _create_process_groups(distributed)
    local_hardware = detect_hardware(distributed.device)
    hardware_by_rank = distributed.all_gather_object(local_hardware, "comparing the ranks' hardware")
    check_compatibility(hardware_by_rank, parallelism.tensor_parallel)
    return replace(distributed, hardware=tuple(hardware_by_rank))
