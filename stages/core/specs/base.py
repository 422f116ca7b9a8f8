"""The base class of step specs, and the computation of a cache key."""

import hashlib
import json
from pathlib import Path
from typing import Any, ClassVar

from stages.config import (
    CACHE_KEY_EXCLUDED_FIELDS,
    BaseConfig,
)
from stages.core.io import JsonDict

CACHE_KEY_LENGTH = 12  # Hexadecimal digits.


class ArtifactRef(BaseConfig):
    """A file, a model or the output of an earlier step. `digest` is part of a cache key and `path` is not."""

    path: Path
    digest: str


def _remove_excluded_fields(value: Any) -> Any:
    """Recursively drop CACHE_KEY_EXCLUDED_FIELDS and None values from a JSON value."""
    if isinstance(value, list):
        return [_remove_excluded_fields(item) for item in value]
    if not isinstance(value, dict):
        return value
    key_fields = {}
    for name, item in value.items():
        if name in CACHE_KEY_EXCLUDED_FIELDS or item is None:
            continue
        if name == "options":  # A plugin chooses these names, so even one called `path` is hashed.
            key_fields[name] = item
        else:
            key_fields[name] = _remove_excluded_fields(item)
    return key_fields


class StepSpec(BaseConfig):
    """All inputs of one step. Fields that are None are omitted from the cache key, so adding one keeps existing keys.

    Attributes:
        stage: The name of the module in `stages.steps` that runs the step.
        version: Increase it when the stored outputs of the same spec must not be reused.
        plugins: The files of user-defined modules, by module name.
    """

    stage: ClassVar[str]
    version: ClassVar[int] = 1
    plugins: dict[str, ArtifactRef] | None = None

    def get_version(self) -> int:
        """Return the version in the cache key.

        A subclass overrides this to version one variant separately, so that a change to that variant does not
        invalidate the cached steps of the others. A change to all variants must then increase all of their versions.
        """
        return self.version

    def get_key_fields(self) -> JsonDict:
        """Return the values that the cache key is computed from."""
        fields = _remove_excluded_fields(self.model_dump(mode="json"))
        return {"stage": self.stage, "version": self.get_version(), **fields}

    def compute_cache_key(self) -> str:
        """Return the hash that names the step's output directory."""
        serialized = json.dumps(self.get_key_fields(), sort_keys=True)
        return hashlib.sha256(serialized.encode()).hexdigest()[:CACHE_KEY_LENGTH]
