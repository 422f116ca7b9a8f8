"""The Shard step: converts a task's files or a corpus to WebDataset shards and a manifest.

Every rank reads the entire input and tokenizes every n-th shard, so the output does not depend on the world size.
"""

import json
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from stages.core.io import JsonDict, write_record
from stages.core.specs import ShardSpec
from stages.data.manifest import SplitEntry
from stages.data.tokenizer import TextTokenizer, save_tokenizer
from stages.model_config import LOCATION_TOKEN_COUNT
from stages.steps.shard_corpus import shard_corpus
from stages.steps.shard_task import MAX_LENGTH_SPLITS, measure_max_length, shard_task
from stages.tasks.boxes import format_location_token

if TYPE_CHECKING:
    from stages.distributed.context import DistributedContext

logger = logging.getLogger(__name__)


def run(spec: ShardSpec, directory: Path) -> JsonDict:
    """Write the tokenizer, the shards and the manifest to `directory`.

    The data is tokenized once if it fits the initial `max_length`. Otherwise it is measured and tokenized again.
    """
    distributed = _init_distributed_if_needed()
    tokenizer = _prepare_tokenizer(spec, _get_initial_max_length(spec, directory), directory, distributed)
    if spec.task:
        result = shard_task(spec, tokenizer, directory, distributed)
    else:
        result = shard_corpus(spec, tokenizer, directory, distributed)

    splits = result.manifest["splits"]
    is_truncated = any(splits[name]["truncated"] for name in MAX_LENGTH_SPLITS if name in splits)
    if is_truncated and tokenizer.max_length < (spec.max_length_limit or 0):
        max_length = measure_max_length(spec, tokenizer)
        logger.info(f"Raising max_length from {tokenizer.max_length} to {max_length} for the longest rows.")
        tokenizer = _prepare_tokenizer(spec, max_length, directory, distributed)
        result = shard_task(spec, tokenizer, directory, distributed)

    if distributed is None or distributed.is_rank_zero:
        for split_name, split in result.manifest["splits"].items():
            logger.info(f"{split_name}: {_format_split_summary(spec, split, tokenizer.max_length)}")
        for notice in result.manifest.get("notices", ()):
            logger.info(notice)
        np.save(directory / "token_ids.npy", np.union1d(tokenizer.boundary_token_ids, result.training_token_ids))
        write_record(directory / "manifest.json", dict(result.manifest))
    return {}


def _init_distributed_if_needed() -> "DistributedContext | None":
    """Return None for a single process, which needs neither a device nor a process group."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return None
    from stages.distributed.context import init_distributed

    return init_distributed()


def _prepare_tokenizer(
    spec: ShardSpec, max_length: int, directory: Path, distributed: "DistributedContext | None"
) -> TextTokenizer:
    """Save the tokenizer on rank 0, with that rank's `max_length`, and load it. Every rank must call this."""
    if distributed is None or distributed.is_rank_zero:
        location_tokens = []
        if spec.image_size:
            location_tokens = [format_location_token(index) for index in range(LOCATION_TOKEN_COUNT)]
        save_tokenizer(spec.tokenizer.path, max_length, directory / "tokenizer", location_tokens)
    if distributed is not None:
        distributed.barrier("saving the tokenizer")
    return TextTokenizer(directory / "tokenizer")


def _get_initial_max_length(spec: ShardSpec, directory: Path) -> int:
    """Return the length that an earlier attempt reached, so that its shards are reused, or else `spec.max_length`."""
    if spec.max_length_limit:
        with suppress(OSError, ValueError, KeyError):
            tokenizer_config = json.loads((directory / "tokenizer" / "tokenizer_config.json").read_bytes())
            return int(tokenizer_config["model_max_length"])
    return spec.max_length


def _format_split_summary(spec: ShardSpec, split: SplitEntry, max_length: int) -> str:
    if "images" in split:
        return f"{split['images']:,}, each stored once at {spec.image_size} by {spec.image_size}"
    if "documents" in split:
        return f"{split['documents']:,}, with the teacher's vectors"
    size = f"{split['sequences']:,} sequences, {split['tokens']:,} tokens"
    if not spec.task:
        return f"{size}, {split['continued']:,} longer texts split at {max_length}"
    row_description = "rows" if split["labelled"] else "unlabelled rows"
    return f"{split['examples']:,} {row_description}, {size}, {split['truncated']:,} truncated at {max_length}"
