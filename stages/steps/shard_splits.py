"""Writes one split as shards, in threads and across ranks, and reuses the shards of an earlier attempt."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

import numpy as np

from stages.core.phases import report_phase
from stages.core.threads import map_in_threads
from stages.data.manifest import Manifest, ShardEntry, ShardVariant, SplitEntry
from stages.data.sequences import Array
from stages.data.shard_writer import ShardBlock, find_completed_shard, write_shard

if TYPE_CHECKING:
    from stages.distributed.context import DistributedContext

BLOCKS_PER_SHARD = 64

ChunkT = TypeVar("ChunkT")


class WrittenSplit(NamedTuple):
    """The manifest entry of a split, and the sorted IDs of the tokens that occur in it."""

    entry: SplitEntry
    token_ids: Array


class ShardingResult(NamedTuple):
    """A manifest, and the IDs of the tokens in its training split."""

    manifest: Manifest
    training_token_ids: Array


def _encode_in_threads(
    chunks: Iterable[ChunkT],
    encode_block: Callable[[ChunkT], ShardBlock],
    thread_count: int,
    verify_inputs: Callable[[], None],
) -> Iterator[ShardBlock]:
    """Yield the encoded chunks in order. The tokenizer releases the GIL, so encoding overlaps this thread's I/O."""
    yield from map_in_threads(encode_block, chunks, thread_count, prefetch_count=thread_count)
    verify_inputs()


def _create_split_entry(shards: list[ShardEntry]) -> SplitEntry:
    """Return `shards` with the sums of their blocks' `Counts`."""
    totals: Counter[str] = Counter()
    for shard in shards:
        for block in shard["blocks"]:
            counts = {name: count for name, count in block.items() if name not in ("members", "task")}
            totals.update(counts)
    return cast(SplitEntry, {**totals, "shards": shards})


def write_split(
    directory: Path,
    split_name: str,
    chunks: Iterable[ChunkT],
    encode_block: Callable[[ChunkT], ShardBlock],
    thread_count: int,
    distributed: "DistributedContext | None" = None,
    verify_inputs: Callable[[], None] = lambda: None,
    variant: ShardVariant | None = None,
) -> WrittenSplit:
    """Write one split as shards of BLOCKS_PER_SHARD blocks.

    Shard boundaries depend only on the input, so the shards that an earlier attempt completed are reused.

    Args:
        directory: The output directory.
        split_name: The prefix of the shards' file names.
        chunks: The input of each block.
        encode_block: Converts a chunk to a block, in a worker thread.
        thread_count: The number of worker threads.
        distributed: If set, every rank must call this function with the same chunks. Shards are assigned round-robin.
        verify_inputs: Called before a shard is renamed to its final name. It raises if an input file has changed.
        variant: Only shards that were written with an equal variant are reused.

    Returns:
        The entire split, on every rank.
    """
    local_shards: dict[int, ShardEntry] = {}
    local_token_ids: Array = np.empty(0, np.int64)
    timeout_context: AbstractContextManager[object] = nullcontext()
    if distributed is not None:
        # One rank can have one more shard than another, which can take longer than the collective timeout.
        timeout_context = distributed.suspend_collective_timeout(f"tokenizing {split_name}")
    with report_phase(f"Writing {split_name}", unit="shards") as phase, timeout_context:
        chunks_by_shard = groupby(enumerate(chunks), key=lambda indexed_chunk: indexed_chunk[0] // BLOCKS_PER_SHARD)
        for shard_index, indexed_chunks in chunks_by_shard:
            if distributed is None or shard_index % distributed.world_size == distributed.rank:
                path = directory / f"{split_name}-{shard_index:05d}.tar"
                shard = find_completed_shard(path, variant)
                if shard is None:
                    shard_chunks = (chunk for _, chunk in indexed_chunks)
                    blocks = _encode_in_threads(shard_chunks, encode_block, thread_count, verify_inputs)
                    shard = write_shard(path, blocks, variant)
                local_shards[shard_index] = shard.entry
                # Merged immediately, so that memory use does not grow by one vocabulary per shard.
                local_token_ids = np.union1d(local_token_ids, shard.token_ids)
            phase.advance()

    rank_results = [(local_shards, local_token_ids)]
    if distributed is not None:
        # This is the only collective, and every rank reaches it, whether or not it was assigned a shard.
        rank_results = distributed.all_gather_object((local_shards, local_token_ids))
    shards_by_index: dict[int, ShardEntry] = {}
    token_ids: Array = np.empty(0, np.int64)
    for rank_shards, rank_token_ids in rank_results:
        shards_by_index.update(rank_shards)
        token_ids = np.union1d(token_ids, rank_token_ids)
    shards = [shards_by_index[index] for index in sorted(shards_by_index)]
    return WrittenSplit(_create_split_entry(shards), token_ids)
