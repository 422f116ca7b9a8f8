"""Bounding boxes as four location tokens: left, top, right and bottom, each a quantized fraction of the image size."""

import re
from collections.abc import Sequence

from stages.model_config import LOCATION_TOKEN_COUNT

Box = Sequence[float]  # Left, top, right, bottom.
_MAX_BIN_INDEX = LOCATION_TOKEN_COUNT - 1


def format_location_token(bin_index: int) -> str:
    """Return the token of a quantized coordinate."""
    return f"<loc_{bin_index}>"


def get_coordinate_extents(image_size: Sequence[int]) -> tuple[int, int, int, int]:
    """Return the image's extent along the axis of each box coordinate, from its (width, height)."""
    width, height = image_size
    return width, height, width, height


def format_box(box: Box, image_size: Sequence[int]) -> str:
    """Return the location tokens of a box that is in pixels of an image of `image_size`."""
    tokens = []
    for coordinate, extent in zip(box, get_coordinate_extents(image_size), strict=True):
        bin_index = round(_MAX_BIN_INDEX * coordinate / extent)
        tokens.append(format_location_token(bin_index))
    return "".join(tokens)


def parse_box(text: str, image_size: Sequence[int]) -> list[float] | None:
    """Return a box in pixels of an image of `image_size`, or None unless `text` is exactly four location tokens."""
    if not re.fullmatch(r"(\s*<loc_\d{1,3}>){4}\s*", text):
        return None
    bin_indices = map(int, re.findall(r"\d+", text))
    extents = get_coordinate_extents(image_size)
    return [round(index * extent / _MAX_BIN_INDEX, 1) for index, extent in zip(bin_indices, extents, strict=True)]


def _compute_area(left: float, top: float, right: float, bottom: float) -> float:
    return max(0, right - left) * max(0, bottom - top)


def compute_iou(first: Box, second: Box) -> float:
    """Return the intersection over union of two boxes."""
    intersection = _compute_area(
        left=max(first[0], second[0]),
        top=max(first[1], second[1]),
        right=min(first[2], second[2]),
        bottom=min(first[3], second[3]),
    )
    if not intersection:
        return 0.0
    union = _compute_area(*first) + _compute_area(*second) - intersection
    return intersection / union
