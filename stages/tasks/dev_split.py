"""Holds out a dev split from the training file of a task that has no dev file."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from stages.data.near_duplicates import compute_near_duplicate_fingerprint
from stages.data.sequences import Array, compute_text_hash
from stages.tasks.examples import Example
from stages.tasks.kind import Kind

DEV_FRACTION = 0.1


class DevSplit(NamedTuple):
    """The assignment of a training file's examples to train and dev.

    Attributes:
        is_dev: A boolean mask, [examples].
        moved_count: The number of examples whose split differs from the result of `is_hashed_to_dev`.
    """

    is_dev: Array
    moved_count: int


def is_hashed_to_dev(texts: Iterable[str], seed: int) -> bool:
    """Return whether the hash of `texts` selects dev.

    Only the text is hashed, so new rows do not reassign existing ones, and duplicates are in the same split.
    """
    return compute_text_hash(texts, seed) < DEV_FRACTION * 2**64


def compute_dev_split(examples: Iterable[Example], kind: Kind, seed: int) -> DevSplit:
    """Assign each example to train or dev, independently of the order of `examples`.

    A group of near-duplicates is assigned by `is_hashed_to_dev` of its representative, so an example without
    near-duplicates depends on its hash alone. If all groups of a class are in dev, one is moved to train.

    Args:
        examples: The examples of the training file. They are iterated once.
        kind: The task kind, which defines each example's split key and classes.
        seed: The seed of the hashes.
    """
    # One unsigned integer per example, of 64 bits ("Q") or 8 bits ("B"), which takes less memory than a list.
    fingerprints = array("Q")
    priorities = array("Q")
    hashed_to_dev = array("B")
    indices_by_class: dict[str, array[int]] = defaultdict(lambda: array("Q"))
    for index, example in enumerate(examples):
        split_key = example.split_key or kind.get_split_key(example.texts)
        fingerprints.append(compute_near_duplicate_fingerprint(split_key))
        # A second hash selects the representative. The minimum of the first hash would bias large groups towards dev.
        priorities.append(compute_text_hash(split_key, seed + 1))
        hashed_to_dev.append(is_hashed_to_dev(split_key, seed))
        if example.target is not None:
            for class_name in kind.get_target_classes(example.target):
                indices_by_class[class_name.casefold()].append(index)

    fingerprint_array = np.asarray(fingerprints)
    is_dev_by_hash = np.asarray(hashed_to_dev, bool)
    # A group is the examples with one fingerprint. Its representative is the one with the lowest priority value.
    priority_order = np.argsort(priorities)
    group_fingerprints, first_indices = np.unique(fingerprint_array[priority_order], return_index=True)  # [groups]
    representative_indices = priority_order[first_indices]  # [groups]
    group_indices = np.searchsorted(group_fingerprints, fingerprint_array)  # [examples]
    group_is_dev = is_dev_by_hash[representative_indices]
    for class_name in sorted(indices_by_class):
        class_groups = group_indices[np.asarray(indices_by_class[class_name])]
        if group_is_dev[class_groups].all():
            group_is_dev[class_groups.min()] = False

    is_dev = group_is_dev[group_indices]
    moved_count = int((is_dev != is_dev_by_hash).sum())
    return DevSplit(is_dev, moved_count)
