"""Parses tag sequences in the IOB1, BIO, BIOES, BMES and BILOU schemes."""

import re
from collections.abc import Iterator, Sequence

from stages.tasks.errors import InvalidRowError

OUTSIDE_TAG = "O"
DEFAULT_ENTITY_TYPE = "entity"  # The entity type of the tags `B` and `I`, which have no type suffix.
_TAG_PATTERN = re.compile(r"(?:([BIESLUM])[-_])?(.+)", re.DOTALL | re.IGNORECASE)


def split_tag(tag: str) -> tuple[str, str]:
    """Return a tag's upper-case prefix, which may be empty, and its entity type. The prefix M is returned as I."""
    if tag in ("B", "I"):
        return tag, DEFAULT_ENTITY_TYPE
    match = _TAG_PATTERN.fullmatch(tag)
    assert match
    prefix = (match[1] or "").upper().replace("M", "I")
    return prefix, match[2]


def decode_entities(tags: Sequence[str]) -> Iterator[tuple[int, int, str]]:
    """Yield the first index, the last index and the type of each entity in `tags`, as conlleval determines them.

    A tag without a prefix, such as a part of speech, is an entity of length one.
    """
    first_index = 0
    previous_prefix = ""
    previous_type = OUTSIDE_TAG
    for index, tag in enumerate([*tags, OUTSIDE_TAG]):  # The sentinel ends the last entity.
        prefix, entity_type = split_tag(tag)
        continues_entity = prefix in ("I", "E", "L") and previous_prefix in ("B", "I") and entity_type == previous_type
        if not continues_entity:
            previous_is_entity = bool(previous_prefix) or previous_type.upper() != OUTSIDE_TAG
            if previous_is_entity:
                yield first_index, index - 1, previous_type
            first_index = index
        previous_prefix = prefix
        previous_type = entity_type


def check_tags(tags: Sequence[str]) -> None:
    """Raise `InvalidRowError` if an item of `tags` holds several tags, as `B-PER O` does, or if all are numbers."""
    for tag in tags:
        after_prefix = tag[len("B-") :]
        if len(tag.split()) > 1 and re.search(r"(^|\s)(O|[BI]-\S+)(\s|$)", after_prefix):
            raise InvalidRowError(
                f"{tag!r} is several tags. For a table with a sentence in each row, set `task.format: tsv`."
            )
    if all(tag.isdecimal() for tag in tags):
        raise InvalidRowError("the tags are numbers. Write their names, such as O and B-person.")
