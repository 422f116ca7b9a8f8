"""Reading the serialized spec that a step stores in its settings.json."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline.workspace.integrity import read_json_or_empty
from stages.core.io import JsonDict

# A plugin chooses the keys of this mapping. All are hashed, even one in `CACHE_KEY_EXCLUDED_FIELDS`.
PLUGIN_OPTIONS_SUFFIX = ".options"


def read_stored_spec(step_directory: Path) -> JsonDict:
    """Return the step's serialized spec, or an empty dict if settings.json is missing, corrupt or unreadable."""
    settings = read_json_or_empty(step_directory / "settings.json")
    return settings.get("job", {})


def is_serialized_artifact(value: Any) -> bool:
    """Return True if `value` is a serialized `ArtifactRef`. A user's plugin or option may also be named `digest`."""
    if not isinstance(value, dict):
        return False
    return isinstance(value.get("path"), str) and isinstance(value.get("digest"), str)


def find_source_paths(value: Any) -> Iterator[Path]:
    """Yield the path of every `ArtifactRef` in a serialized spec, except Hub datasets, which have no local path."""
    if is_serialized_artifact(value):
        if not value.get("revision"):
            yield Path(value["path"])
    elif isinstance(value, dict):
        yield from find_source_paths(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from find_source_paths(item)
