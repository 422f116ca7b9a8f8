"""Checking a step directory against the sizes and digests in its result.json."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from pipeline.workspace.permissions import OTHER_BITS, extend_umask
from stages.core.errors import CorruptRecordError
from stages.core.io import JsonDict, read_record

if TYPE_CHECKING:
    from pipeline.planning.inputs import DigestCache

# Logs and temporary files. No later step reads them, so a step is not rerun if they are missing.
AUXILIARY_FILE_PATTERN = re.compile(r"log\.txt|(result|settings|schedule)\.json|tensorboard/.*|.*\.partial")
JSON_OUTPUT_NAMES = ("manifest.json", "report.json", "curves.json")
MAX_LISTED_FILE_COUNT = 5


class FileChecksum(TypedDict, total=False):
    """The recorded size in bytes and digest of an output file. It is empty if only the file's name was recorded."""

    size: int
    sha256: str


@lru_cache(128)
def _parse_record(path: Path, *file_version: int) -> JsonDict:
    """Parse `path`. `file_version` is only part of the cache key."""
    return read_record(path)


def read_cached_json(path: Path) -> JsonDict:
    """Parse `path` once for each version of the file. The caller must not modify the result."""
    file_stat = path.stat()
    return _parse_record(path, file_stat.st_ctime_ns, file_stat.st_ino, file_stat.st_size)


def read_json_or_empty(path: Path) -> JsonDict:
    """Return the record at `path`, or an empty dict if it is missing, corrupt or private to another account."""
    try:
        return read_cached_json(path)
    except (FileNotFoundError, NotADirectoryError, PermissionError, CorruptRecordError):
        return {}


@cache
def _get_digest_cache(workdir: Path) -> "DigestCache":
    """Return the digest cache for outputs. It has a separate file, since a plan overwrites the cache for inputs."""
    # Imported here to avoid a cycle: `inputs` imports this module through `url_cache` and `steps`.
    from pipeline.planning.inputs import DigestCache

    return DigestCache(workdir / "locks")


def list_outputs(directory: Path) -> dict[str, FileChecksum]:
    """Map the relative path of each output of the step in `directory` to its recorded checksum.

    Older versions recorded only names in result.json. The checksums of their shards are read from manifest.json.
    """
    result = read_json_or_empty(directory / "result.json")
    checksums = result.get("checksums", {})
    names = [name for name in result.get("files", ()) if not AUXILIARY_FILE_PATTERN.fullmatch(name)]
    outputs = {name: checksums.get(name, {}) for name in names}
    if not checksums:
        manifest = read_json_or_empty(directory / "manifest.json")
        for split in manifest.get("splits", {}).values():
            for shard in split["shards"]:
                outputs[shard["file"]] = FileChecksum(size=shard["bytes"], sha256=shard["sha256"])
    return outputs


def _is_intact(path: Path, expected: FileChecksum, digest_cache: "DigestCache") -> bool:
    """Compare `path` with `expected`. Without a checksum, it must be non-empty, and parse if it is a JSON output."""
    try:
        size = path.stat().st_size
        if expected:
            return size == expected["size"] and digest_cache.get_digest(path) == expected["sha256"]
        if path.name in JSON_OUTPUT_NAMES:
            read_cached_json(path)
        return size > 0
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, CorruptRecordError):
        return False


def find_corrupt_files(directory: Path) -> list[str]:
    """Return the names of the missing or corrupt outputs. For an unfinished step that is result.json."""
    try:
        read_cached_json(directory / "result.json")
    except (FileNotFoundError, NotADirectoryError, CorruptRecordError):
        return ["result.json"]
    workdir = directory.parent.parent
    digest_cache = _get_digest_cache(workdir)
    outputs = list_outputs(directory)
    corrupt_names = [
        name for name, expected in outputs.items() if not _is_intact(directory / name, expected, digest_cache)
    ]
    with extend_umask(OTHER_BITS):
        digest_cache.save()
    return corrupt_names


def describe_corrupt_files(directory: Path, names: list[str]) -> str:
    """Return a sentence that lists the first `MAX_LISTED_FILE_COUNT` of the corrupt files in `names`."""
    listing = ", ".join(names[:MAX_LISTED_FILE_COUNT])
    if len(names) > MAX_LISTED_FILE_COUNT:
        listing += f" and {len(names) - MAX_LISTED_FILE_COUNT} more"
    return f"Missing or corrupt in {directory}: {listing}."


def describe_step_defect(directory: Path) -> str | None:
    """Return a message that names the missing or corrupt outputs in `directory`, or None if there are none."""
    corrupt_names = find_corrupt_files(directory)
    if corrupt_names:
        return describe_corrupt_files(directory, corrupt_names)
    return None


def compute_fingerprints(directories: Iterable[Path]) -> dict[str, str]:
    """Map each step directory's name to a hash of its outputs' recorded digests."""
    fingerprints = {}
    for directory in directories:
        outputs = list_outputs(directory)
        outputs.pop("curves.json", None)  # Its wall-clock times differ even if the weights are equal.
        serialized_outputs = json.dumps(outputs, sort_keys=True)
        fingerprints[directory.name] = hashlib.sha256(serialized_outputs.encode()).hexdigest()
    return fingerprints


def is_live_export(directory: Path) -> bool:
    """Return True if the `live` link of any project in the workdir points at `directory`."""
    workdir = directory.parent.parent
    for project_directory in workdir.iterdir():
        with suppress(OSError):
            if Path(os.readlink(project_directory / "live")).name == directory.name:
                return True
    return False
