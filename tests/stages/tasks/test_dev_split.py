"""The dev split that is taken from a training file."""

import itertools
import random

import numpy as np
import pytest

from stages.data.near_duplicates import compute_near_duplicate_fingerprint
from stages.data.shards import ShardSet
from stages.tasks import Example, create_task_kind, dev_split
from stages.tasks.dev_split import compute_dev_split, is_hashed_to_dev
from tests.helpers import tiny

SEED = 776
TEXTS = [f"ticket number {index}" for index in range(1000)]


def select_dev_texts(examples, settings=None):
    kind = create_task_kind(settings or {"labels": ["a", "b"]})
    is_dev = compute_dev_split(examples, kind, SEED).is_dev
    return {example.texts[0] for example in itertools.compress(examples, is_dev)}


def read_split_texts(project, split):
    shards = ShardSet(project.output_directory / "shard-task")
    return {text for (text,) in shards.get_split(split).iterate_texts()}


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (["Where is my card?"], ["where is  my card"], True),
        (["It\u2019s an e-mail..."], ["its an email!"], True),
        (["\u4f60\u597d\u3002"], ["\u4f60\u597d\uff01"], True),
        (["caf\u00e9"], ["cafe\u0301"], True),
        (["\u0915\u093f"], ["\u0915\u0941"], False),
        ([":)"], [":("], False),
        (["a b", "c"], ["a", "b c"], False),
    ],
)
def test_fingerprint_ignores_only_case_spacing_and_punctuation(first, second, expected):
    assert (compute_near_duplicate_fingerprint(first) == compute_near_duplicate_fingerprint(second)) == expected


def test_rows_without_near_duplicates_keep_the_split_of_release_0_4():
    dev_texts = select_dev_texts([Example((f"{text}!",), "a") for text in TEXTS[:60]])
    assert sorted(TEXTS.index(text[:-1]) for text in dev_texts) == [7, 8, 17, 23, 45, 46]


def test_near_duplicates_are_in_the_same_split_in_any_row_order():
    suffixes = ("", ".", "!", " ?")
    examples = [Example((text + suffix,), "a") for text, suffix in itertools.product(TEXTS, suffixes)]
    dev_texts = select_dev_texts(examples)
    dev_groups = {text.rstrip(" .!?") for text in dev_texts}
    assert len(dev_texts) == 4 * len(dev_groups)
    assert 70 < len(dev_groups) < 130
    random.Random(0).shuffle(examples)
    assert select_dev_texts(examples) == dev_texts


@pytest.mark.parametrize(
    ("settings", "create_target"),
    [
        ({}, str),
        ({"multi_label": True}, lambda name: ["common", name]),
        ({"kind": "tagging"}, lambda name: [{"label": name}]),
    ],
)
def test_a_class_whose_rows_all_hash_into_dev_gets_one_training_row(settings, create_target):
    hashed_to_dev = [text for text in TEXTS if is_hashed_to_dev([text], SEED)]
    rare_texts = set(hashed_to_dev[:2])
    examples = [Example((text,), create_target("rare" if text in rare_texts else "common")) for text in TEXTS]
    moved_texts = set(hashed_to_dev) - select_dev_texts(examples, settings)
    assert len(moved_texts) == 1
    assert moved_texts < rare_texts
    assert set(hashed_to_dev) - select_dev_texts(examples[::-1], settings) == moved_texts


def test_shard_trains_every_class_and_rewrites_shards_of_an_earlier_split(project, monkeypatch):
    rare_text = next(text for text in TEXTS if is_hashed_to_dev([text], SEED))
    tiny.write_csv(project.directory / "train.csv", [*tiny.generate_examples(200), (rare_text, "rare")])

    def split_by_hash(examples, kind, seed):
        return dev_split.DevSplit(np.array([is_hashed_to_dev(example.texts, seed) for example in examples]), 0)

    with monkeypatch.context() as patch:
        patch.setattr("stages.tasks.splits.compute_dev_split", split_by_hash)
        project.run("shard-task")
    assert rare_text in read_split_texts(project, "dev")
    (project.output_directory / "shard-task" / "result.json").unlink()
    project.run("shard-task")
    assert rare_text in read_split_texts(project, "train") - read_split_texts(project, "dev")
