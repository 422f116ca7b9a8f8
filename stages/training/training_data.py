"""The training set of a step, assembled from a task's shards, a corpus's shards or both."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from stages.config import PromptsConfig
from stages.core.specs import ArtifactRef
from stages.core.transfer_schedule import TransferSchedule
from stages.data.held_out_queries import find_held_out_lines
from stages.data.loader import Augmenter, BatchLoader, MixtureBatchLoader
from stages.data.sequences import Array
from stages.data.shards import BlockDataset, ShardSet
from stages.data.transfer_set import GeneratedTransferLoader, TransferLoader
from stages.tasks import Kind, create_task_kind


class TrainingData:
    """Combines the rows that a step trains on, and creates their loader.

    Args:
        task: The task's shards, if there is a task.
        corpus: The shards of unlabelled text, if there is a corpus.
        general_corpus: The shards of out-of-domain text, which only a transfer set uses.

    Attributes:
        shard_sets: Every set of shards in use, with the task's first.
        kind: The task's kind, or None without a task.
        dataset: The training rows.
    """

    def __init__(
        self, task: ArtifactRef | None, corpus: ArtifactRef | None, general_corpus: ArtifactRef | None = None
    ) -> None:
        self.general_corpus: BlockDataset | None = None
        if general_corpus:
            self.general_corpus = ShardSet(general_corpus.path).get_split("corpus")
        self.task_shards: ShardSet | None = None
        self.corpus_shards: ShardSet | None = None
        self.shard_sets: list[ShardSet] = []
        self.kind: Kind | None = None
        self.dataset = BlockDataset([])

        chunk_length = None
        if task:
            self.task_shards = ShardSet(task.path)
            self.shard_sets.append(self.task_shards)
            self.kind = create_task_kind(self.task_shards.task_settings)
            self.dataset = self.task_shards.get_split("train")
            chunk_length = self.task_shards.manifest["max_length"]  # The Shard step may have raised `max_length`.
        if corpus:
            self.corpus_shards = ShardSet(corpus.path, chunk_length=chunk_length)
            self.shard_sets.append(self.corpus_shards)

        if self.kind and not self.kind.supports_unlabelled_text:
            # Such a kind trains only on rows with targets. `add_shards` appends those that the teacher generates.
            if not self.has_labels:
                self.dataset = BlockDataset([])
        elif self.corpus_shards:
            # A task's inputs are single texts, so with a task each line of the corpus is one row.
            for split in self.corpus_splits:
                self.dataset += self.corpus_shards.get_split(split, as_lines=self.task_shards is not None)

    @property
    def corpus_splits(self) -> list[str]:
        """The corpus splits to train on. They include its held-out text if the task has a separate dev set."""
        if self.task_shards and not self.task_shards.manifest.get("dev_is_held_out_text"):
            return ["corpus", "corpus_dev"]
        return ["corpus"]

    @property
    def has_labels(self) -> bool:
        """Whether the task's training rows have a label loss, from stored labels or from masking."""
        if self.kind is None or self.task_shards is None:
            return False
        if self.kind.has_dynamic_masking:
            return True
        return bool(self.kind.has_label_loss and self.task_shards.has_labels("train"))

    @property
    def has_open_vocabulary(self) -> bool:
        """Whether there is a task, and any token may affect its predictions."""
        return bool(self.kind and self.kind.has_open_vocabulary)

    @property
    def rows_per_epoch(self) -> int:
        """The number of rows in one epoch. For a mixture it depends on the sampling, and may not be `len(dataset)`."""
        if self.kind and self.kind.subtask_names:
            _probabilities, row_count = self._compute_mixture_sampling(self.kind)
            return row_count
        return len(self.dataset)

    @cached_property
    def token_ids(self) -> Array:
        """The sorted IDs of the tokens that occur in any of the shards, or that `add_token_ids` added."""
        return np.unique(np.concatenate([shards.token_ids for shards in self.shard_sets]))

    def add_shards(self, shards: ShardSet) -> None:
        """Append the `train` split of `shards` to the dataset."""
        self.shard_sets.append(shards)
        self.dataset += shards.get_split("train")

    def add_token_ids(self, token_ids: Array) -> None:
        """Add the IDs of tokens that training reads from rows outside `shard_sets` to `self.token_ids`."""
        self.token_ids = np.union1d(self.token_ids, token_ids)

    def get_trained_token_ids(self, vocab_size: int) -> Array:
        """Return the IDs of the embedding rows that receive gradients. With a tied masked-LM head, all rows do."""
        if self.kind and self.kind.has_dynamic_masking:
            return np.arange(vocab_size)
        return self.token_ids

    def create_loader(
        self, batch_size: int, seed: int, augment_fraction: float = 0.0, augmenter: Augmenter | None = None
    ) -> BatchLoader:
        """Create the deterministic loader of global batches.

        Args:
            batch_size: The number of rows in a global batch.
            seed: Determines the order of the rows, their masking and their augmentation.
            augment_fraction: The fraction of each batch that `augmenter` generates. A mixture ignores it.
            augmenter: The source of augmented examples.
        """
        if self.kind and self.kind.subtask_names:
            probabilities, rows_per_epoch = self._compute_mixture_sampling(self.kind)
            return MixtureBatchLoader(self.dataset, probabilities, rows_per_epoch, batch_size, seed)

        corrupt_fn = None
        if self.task_shards and self.kind and self.kind.has_dynamic_masking:
            corrupt_fn = partial(self.kind.mask_tokens, tokenizer=self.task_shards.tokenizer)
        return BatchLoader(
            self.dataset,
            batch_size,
            seed,
            augment_fraction=augment_fraction,
            augmenter=augmenter,
            excluded_fingerprints=self._excluded_fingerprints,
            corrupt_fn=corrupt_fn,
        )

    def create_transfer_loader(
        self, batch_size: int, seed: int, augmenters: Sequence[Augmenter], schedule: TransferSchedule
    ) -> TransferLoader:
        """Create the loader of a transfer set."""
        return TransferLoader(self.dataset, batch_size, seed, augmenters, schedule, self._excluded_fingerprints)

    def create_generated_transfer_loader(
        self, batch_size: int, seed: int, synthetic_dataset: BlockDataset, synthetic_fraction: float
    ) -> GeneratedTransferLoader:
        """Create the loader of an encoder-decoder's transfer set."""
        return GeneratedTransferLoader(
            self.dataset, batch_size, seed, synthetic_dataset, synthetic_fraction, self._excluded_fingerprints
        )

    @cached_property
    def _excluded_fingerprints(self) -> Array | None:
        """The fingerprints of the task's dev and test rows, if there is a corpus, which may contain them.

        For a search task, they include those of the corpus lines that are near-duplicates of a dev or test query.
        """
        if not (self.task_shards and self.corpus_shards and self.kind):
            return None
        fingerprints = [self.task_shards.compute_held_out_fingerprints()]
        if self.kind.is_search:
            prompts = self.kind.task.prompts or PromptsConfig()
            for split in self.corpus_splits:
                lines = self.corpus_shards.get_split(split, as_lines=True)
                fingerprints.append(find_held_out_lines(self.task_shards, lines, prompts.query or ""))
        return np.concatenate(fingerprints)

    def _compute_mixture_sampling(self, kind: Kind) -> tuple[dict[int, float], int]:
        """Return each subtask's sampling probability by index, and the number of rows in an epoch."""
        row_counts = {task_index: len(dataset) for task_index, dataset in self.dataset.group_by_task().items()}
        return kind.compute_sampling_probabilities(row_counts)
