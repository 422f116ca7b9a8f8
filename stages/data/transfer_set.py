"""The transfer set: the training rows, interleaved with a stream of synthetic rows for the teacher to label."""

from collections.abc import Sequence

import numpy as np
from typing_extensions import override

from stages.core.transfer_schedule import TransferSchedule
from stages.data.loader import Augmenter, BatchLoader
from stages.data.sequences import Array, PackedSequences
from stages.data.shards import BlockDataset

REPLAY_WINDOW_TOKENS = 2**17  # Synthetic batches are replayed in windows of this size, whose targets stay in memory.
MIN_REPLAY_WINDOW_BATCHES = 16  # With fewer, a batch would recur too soon to teach anything, so none is replayed.
_AUGMENTATION_SEED = 5  # The second entry of the seed sequence, as in `stages.data.loader`.


class TransferLoader(BatchLoader):
    """Derives each synthetic batch from a batch of training rows, with each of `augmenters` in turn.

    A window of synthetic batches is played `schedule.use_count` times before the next one begins (data echoing,
    arXiv 1907.05550). `BatchLoader` documents the other arguments.

    Attributes:
        use_count: `schedule.use_count`, or 1 if the batches are too large to replay.
    """

    def __init__(
        self,
        dataset: BlockDataset,
        batch_size: int,
        seed: int,
        augmenters: Sequence[Augmenter],
        schedule: TransferSchedule,
        excluded_fingerprints: Array | None = None,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            seed,
            excluded_fingerprints=excluded_fingerprints,
            augment_fraction=schedule.first_fraction,
        )
        self.augmenters = augmenters
        self.schedule = schedule
        self._replay_window_batches = int(REPLAY_WINDOW_TOKENS / self.mean_batch_tokens)
        self.use_count = schedule.use_count
        if self._replay_window_batches < MIN_REPLAY_WINDOW_BATCHES:
            self._replay_window_batches = 1
            self.use_count = 1

    @override
    def _count_augmented_steps(self, step_count: int) -> int:
        schedule = self.schedule
        first_step_count = min(step_count, schedule.first_cycle_steps)
        later_step_count = step_count - first_step_count
        return int(first_step_count * schedule.first_fraction) + int(later_step_count * schedule.later_fraction)

    @override
    def _get_augmented_batch(self, step: int, step_in_pass: int) -> PackedSequences:
        window_batches = self._replay_window_batches
        window_index, step_in_window = divmod(step_in_pass, window_batches * self.use_count)
        batch_index = window_index * window_batches + step_in_window % window_batches
        rows = self._read_batch(is_augmented=True, step_in_pass=batch_index)
        if len(rows) == 0:
            return rows
        augmenter = self.augmenters[batch_index % len(self.augmenters)]
        return augmenter(rows, np.random.default_rng([self.seed, _AUGMENTATION_SEED, batch_index]))


class GeneratedTransferLoader(BatchLoader):
    """Reads the synthetic batches from `synthetic_dataset`, whose targets a teacher generated before training.

    `synthetic_fraction` is the fraction of steps that do so. `BatchLoader` documents the other arguments.
    """

    def __init__(
        self,
        dataset: BlockDataset,
        batch_size: int,
        seed: int,
        synthetic_dataset: BlockDataset,
        synthetic_fraction: float,
        excluded_fingerprints: Array | None = None,
    ) -> None:
        super().__init__(
            dataset, batch_size, seed, excluded_fingerprints=excluded_fingerprints, augment_fraction=synthetic_fraction
        )
        self._synthetic_loader = BatchLoader(synthetic_dataset, batch_size, seed)

    @override
    def _get_augmented_batch(self, step: int, step_in_pass: int) -> PackedSequences:
        return self._synthetic_loader.get_batch(step_in_pass)
