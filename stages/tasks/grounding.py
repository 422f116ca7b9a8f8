"""Visual grounding: locating the region of an image that a phrase describes."""

import re
from collections.abc import Sequence
from typing import Any

from typing_extensions import override

from stages.config.base import ensure_sequence
from stages.core.io import JsonDict
from stages.data.images import ImageRef
from stages.data.tokenizer import EncodedExamples, TextBatch, TextTokenizer
from stages.model_config import LOCATION_TOKEN_COUNT
from stages.tasks.boxes import Box, compute_iou, format_box, format_location_token, get_coordinate_extents, parse_box
from stages.tasks.errors import InvalidRowError
from stages.tasks.examples import GroundingTarget
from stages.tasks.metrics import Metric
from stages.tasks.vision_language import VisionLanguageTask

MIN_IOU = 0.5
BOX_BOUNDS_TOLERANCE = 0.02  # A fraction of the width or height. Annotations often exceed the image bounds slightly.


def _compute_prediction_iou(prediction: str, target: GroundingTarget | str) -> float:
    """Return the IoU of a generated box with a target, or with the teacher's generated box."""
    image_size: Sequence[int]
    if isinstance(target, str):
        image_size = (LOCATION_TOKEN_COUNT, LOCATION_TOKEN_COUNT)  # The size is unknown, and IoU is scale-invariant.
        target_box = parse_box(target, image_size)
    else:
        image_size = target["size"]
        target_box = target["box"]
    predicted_box = parse_box(prediction, image_size)
    if not predicted_box or not target_box:
        return 0.0
    return compute_iou(predicted_box, target_box)


def _meets_iou_threshold(prediction: str, target: GroundingTarget | str) -> bool:
    return _compute_prediction_iou(prediction, target) >= MIN_IOU


def _check_annotated_size(annotation: JsonDict, image: ImageRef) -> None:
    """Reject a COCO annotation that was made for an image of another size. A null width and height are unknown."""
    dimensions = [str(dimension) for dimension in ensure_sequence(annotation.get("size", ""))]
    try:
        matches_image = tuple(map(float, dimensions)) == image.size
    except ValueError:
        matches_image = False
    if any(dimensions) and not matches_image:
        annotated_size = " by ".join(dimensions)
        actual_size = " by ".join(map(str, image.size))
        raise InvalidRowError(
            f"its box is for an image of {annotated_size}, and {image.name} is {actual_size}. Give the original."
        )


def _is_valid_box(box: Box, extents: Sequence[int]) -> bool:
    left, top, right, bottom = box
    is_in_bounds = all(
        -BOX_BOUNDS_TOLERANCE <= coordinate / extent <= 1 + BOX_BOUNDS_TOLERANCE
        for coordinate, extent in zip(box, extents, strict=True)
    )
    is_in_pixels = max(box) > 1  # Otherwise the coordinates are probably fractions of the image size.
    return is_in_bounds and is_in_pixels and left < right and top < bottom


class Grounding(VisionLanguageTask):
    """Generates a bounding box as four location tokens. A target is a `GroundingTarget`."""

    agreement = Metric.from_example_scorer(_meets_iou_threshold)
    task_metrics = {"accuracy": agreement, "iou": Metric.from_example_scorer(_compute_prediction_iou)}

    @override
    def build_instruction(self, texts: Sequence[str]) -> tuple[str, ...]:
        return (f"locate {' '.join(texts)}",)

    @override
    def parse_image_target(self, value: Any, image: ImageRef) -> GroundingTarget:
        is_xywh = self.task.box_format == "xywh"
        if isinstance(value, dict) and "corners" in value:  # From the COCO reader, which has converted it to xyxy.
            _check_annotated_size(value, image)
            value = value["corners"]
            is_xywh = False
        try:
            # Numbers are delimited by whitespace, commas, semicolons, brackets or single quotes.
            left, top, right, bottom = map(float, re.findall(r"[^\s,;()\[\]']+", str(value)))
        except ValueError:
            raise InvalidRowError(f"the box {value!r:.60} is not four numbers. Write it as 10,20,110,90.") from None
        if is_xywh:
            right += left
            bottom += top

        box = [left, top, right, bottom]
        extents = get_coordinate_extents(image.size)
        if not _is_valid_box(box, extents):
            raise InvalidRowError(
                f"{value!r:.60} is no box in an image of {extents[0]} by {extents[1]}. Give pixels: left, top, right "
                "and bottom, or with `box_format: xywh` left, top, width and height."
            )
        clipped_box = [min(max(coordinate, 0), extent) for coordinate, extent in zip(box, extents, strict=True)]
        return {"references": [format_box(clipped_box, image.size)], "box": clipped_box, "size": image.size}

    @override
    def encode(self, tokenizer: TextTokenizer, texts: TextBatch) -> EncodedExamples:
        """Encode `texts`, and constrain generation to four location tokens between the special tokens."""
        encoded_location = tokenizer.encode_truncated([[format_location_token(0)]])
        first_location_id = encoded_location.rows.tokens[-2]  # The last token is the end-of-sequence token.
        location_ids = range(first_location_id, first_location_id + LOCATION_TOKEN_COUNT)
        allowed_ids_by_position: list[Sequence[int]] = [(token_id,) for token_id in tokenizer.boundary_token_ids[:-1]]
        allowed_ids_by_position.extend([location_ids] * 4)
        allowed_ids_by_position.append(tokenizer.boundary_token_ids[-1:])
        self.generation = self.generation.model_copy(update={"max_length": len(allowed_ids_by_position)})
        self.allowed_tokens_function = lambda prefix: allowed_ids_by_position[len(prefix)]
        return super().encode(tokenizer, texts)


KIND = Grounding
