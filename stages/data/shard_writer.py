"""Writes WebDataset shards, each with an index of its members for random access."""

import io
import json
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from stages.core.io import compute_file_digest, read_record, write_record
from stages.data.manifest import BlockEntry, Counts, ShardEntry, ShardVariant
from stages.data.sequences import Array

MAX_BLOCK_CHARACTERS = 2**19  # The item that reaches this count is the last of its block.

T = TypeVar("T")


@dataclass(frozen=True)
class ShardBlock:
    """One WebDataset sample, which holds many sequences.

    Attributes:
        fields: Values by name. Arrays are stored as `.npy`, bytes as `.png` and everything else as `.json`.
        counts: The block's size, for the manifest.
        task_index: The index of the task that the examples belong to. None for corpus text and images.
    """

    fields: dict[str, Any]
    counts: Counts
    task_index: int | None = None


class WrittenShard(NamedTuple):
    """The manifest entry of a shard, and the sorted IDs of the tokens that occur in it."""

    entry: ShardEntry
    token_ids: Array


def iterate_chunks(items: Iterable[T], max_items: int, count_characters: Callable[[T], int]) -> Iterator[list[T]]:
    """Group `items` into lists. A list ends when it reaches `max_items` items or MAX_BLOCK_CHARACTERS characters."""
    chunk = []
    character_count = 0
    for item in items:
        chunk.append(item)
        character_count += count_characters(item)
        if len(chunk) == max_items or character_count >= MAX_BLOCK_CHARACTERS:
            yield chunk
            chunk = []
            character_count = 0
    if chunk:
        yield chunk


def _serialize_field(value: Any) -> tuple[str, bytes]:
    """Return a field's file extension and content. WebDataset's default encoder is avoided because it can pickle."""
    if isinstance(value, np.ndarray):
        buffer = io.BytesIO()
        np.save(buffer, value, allow_pickle=False)
        return "npy", buffer.getvalue()
    if isinstance(value, bytes):
        return "png", value
    return "json", json.dumps(value).encode()


def _write_block(writer: Any, sample_key: str, block: ShardBlock) -> BlockEntry:
    """Append `block` to a `webdataset.TarWriter`, and return its manifest entry, with the members' offsets."""
    members = {}
    for field_name, value in block.fields.items():
        extension, content = _serialize_field(value)
        member_name = f"{field_name}.{extension}"
        data_offset = writer.tarstream.offset + tarfile.BLOCKSIZE  # The data follows a header of one tar block.
        members[member_name] = [data_offset, len(content), zlib.crc32(content)]
        # One call per member, because `write` sorts the members that it is given and does not report their offsets.
        writer.write({"__key__": sample_key, member_name: content})
    if block.task_index is None:
        return {**block.counts, "members": members}
    return {**block.counts, "task": block.task_index, "members": members}


def write_shard(path: Path, blocks: Iterable[ShardBlock], variant: ShardVariant | None = None) -> WrittenShard:
    """Write `blocks` to the tar file `path` atomically, and then its index to a `.json` file with the same stem.

    Args:
        path: The tar file. Its stem is the prefix of the sample keys.
        blocks: The WebDataset samples, in order.
        variant: Settings that affect the content but not the step's key. `find_completed_shard` compares them.
    """
    from webdataset.writer import TarWriter  # It imports torch, which reading a shard does not need.

    block_entries = []
    token_ids: Array = np.empty(0, np.int64)
    partial_path = path.with_suffix(".partial")
    # TarWriter would parse a path as a URL, so it gets an open file. `mtime`, `user`, `group` and `mode` must not
    # change, so that a rebuilt shard matches the checksum and the offsets that were recorded for it.
    with (
        partial_path.open("wb") as file,
        TarWriter(file, encoder=False, compress=False, mtime=0, user="", group="", mode=0o644) as writer,
    ):
        for block_index, block in enumerate(blocks):
            block_entries.append(_write_block(writer, f"{path.stem}-{block_index:04d}", block))
            if "tokens" in block.fields:
                counts_by_token_id = np.bincount(block.fields["tokens"])
                block_token_ids = np.flatnonzero(counts_by_token_id)
                token_ids = np.union1d(token_ids, block_token_ids)
    partial_path.replace(path)

    entry = ShardEntry(
        file=path.name, bytes=path.stat().st_size, sha256=compute_file_digest(path), blocks=block_entries
    )
    if variant:
        entry["variant"] = variant
    write_record(path.with_suffix(".json"), {**entry, "token_ids": token_ids.tolist()})
    return WrittenShard(entry, token_ids)


def find_completed_shard(path: Path, variant: ShardVariant | None = None) -> WrittenShard | None:
    """Return the shard that an earlier attempt wrote to `path`, if it is intact and has the same `variant`."""
    index_path = path.with_suffix(".json")
    if not index_path.exists() or not path.exists():
        return None
    record = read_record(index_path)
    if record.get("variant", {}) != (variant or {}):
        return None
    if compute_file_digest(path) != record["sha256"]:
        return None
    del record["format"]  # The version that `write_record` adds is not a field of ShardEntry.
    token_ids = np.array(record.pop("token_ids"), np.int64)
    return WrittenShard(cast(ShardEntry, record), token_ids)
