"""COCO annotation files: one record per annotation, with the file name of its image."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stages.core.errors import StillhouseError


def is_coco(document: dict[str, Any]) -> bool:
    """Return whether a parsed JSON object has COCO's `images` and `annotations` lists."""
    return all(isinstance(document.get(key), list) for key in ("images", "annotations"))


def iterate_coco_records(path: Path, document: dict[str, Any]) -> Iterator[tuple[int, Any]]:
    """Yield each annotation's one-based number and its record.

    An annotation with a `bbox` also gets a `box`, which holds its `corners` and the image's `size`. If it has no
    `text` or `caption`, its category's name becomes its `text`, and it is skipped unless that name identifies exactly
    one object in the image.
    """
    annotation_number = 0
    try:
        annotations = document["annotations"]
        images_by_id = {image["id"]: image for image in document["images"]}
        category_names = {category["id"]: category["name"] for category in document.get("categories", ())}
        object_counts = Counter((entry.get("image_id"), entry.get("category_id")) for entry in annotations)
        for annotation_number, annotation in enumerate(annotations, 1):
            image = images_by_id[annotation["image_id"]]
            record = {"image": image["file_name"], **annotation}
            if "bbox" in annotation:
                left, top, width, height = map(float, annotation["bbox"])
                image_size = [image[dimension] for dimension in ("width", "height") if dimension in image]
                record.setdefault("box", {"corners": [left, top, left + width, top + height], "size": image_size})
                if "text" not in annotation and "caption" not in annotation:
                    is_ambiguous = object_counts[annotation["image_id"], annotation["category_id"]] > 1
                    is_crowd = annotation.get("iscrowd") == "1"  # JSON numbers are parsed as strings.
                    if is_ambiguous or is_crowd or width * height == 0:
                        continue
                    record["text"] = category_names[annotation["category_id"]]
            yield annotation_number, record
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise StillhouseError(
            f"{path}, annotation {annotation_number}: {error!r}. In the COCO format, an image has an `id` and a "
            "`file_name`. An annotation has an `image_id`, and either a `caption` or a `bbox` and a `category_id`."
        ) from error
