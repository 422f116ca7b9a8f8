"""A task whose files have been located and digested, as specs hold it."""

from stages.config import (
    BaseTaskConfig,
)
from stages.core.specs.base import ArtifactRef

SEARCH_FILE_KEYS = ("documents", "queries", "candidates")  # The files that a search task has besides its splits.


class SplitRef(ArtifactRef):
    """The rows of one split of a task. For a hub dataset, `path` is the dataset's name.

    Attributes:
        split: The split's name in a Hugging Face dataset.
        subset: The configuration name of that dataset.
        revision: The commit that a hub dataset is pinned to, or None for local data.
        part: A slice of the rows, such as `:90%`.
    """

    split: str | None = None
    subset: str | None = None
    revision: str | None = None
    part: str | None = None


class ResolvedTaskConfig(BaseTaskConfig):
    """A task whose files have been located and digested.

    Attributes:
        split_seed: The seed for splitting dev from train, or None if the task has a dev split.
        head_labels: The labels of the teacher's existing head, if it has any.
        head_is_fixed: True if the teacher is not trained, so its head cannot be replaced.
    """

    train: SplitRef | None
    dev: SplitRef | None
    test: SplitRef | None
    documents: SplitRef | None = None
    queries: SplitRef | None = None
    candidates: SplitRef | None = None
    images: ArtifactRef | None = None
    mixture: "tuple[ResolvedTaskConfig, ...] | None" = None
    split_seed: int | None
    head_labels: tuple[str, ...] | None
    head_is_fixed: bool

    @property
    def split_refs(self) -> dict[str, SplitRef]:
        """The splits and `SEARCH_FILE_KEYS` by name. Those of a mixture's tasks are prefixed with the task's name."""
        split_refs = {}
        for split_name in ("train", "dev", "test", *SEARCH_FILE_KEYS):
            split_ref = getattr(self, split_name)
            if split_ref is None:
                continue
            if self.name:
                split_refs[f"{self.name} {split_name}"] = split_ref
            else:
                split_refs[split_name] = split_ref
        for subtask in self.mixture or ():
            split_refs.update(subtask.split_refs)
        return split_refs

    def remove_test_split(self) -> "ResolvedTaskConfig":
        """Return a copy without the test data, for the cache key of a step that never reads it."""
        if self.held_out:  # Only its index in the mixture affects training.
            cleared_fields = dict.fromkeys(type(self).model_fields, None)
            return self.model_copy(update=cleared_fields)
        mixture = self.mixture
        if mixture:
            mixture = tuple(subtask.remove_test_split() for subtask in mixture)
        return self.model_copy(update={"test": None, "mixture": mixture})
