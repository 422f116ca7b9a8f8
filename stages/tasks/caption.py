"""Image captioning."""

from collections.abc import Iterable, Sequence
from typing import Any

from typing_extensions import override

from stages.config import Column
from stages.data.images import ImageRef
from stages.data.readers.records import parse_nested_value
from stages.tasks.cider import CIDER_D
from stages.tasks.errors import InvalidRowError
from stages.tasks.examples import Example, GenerationTarget, parse_text_cell
from stages.tasks.text2text import Text2Text
from stages.tasks.text_metrics import GENERATION_METRICS
from stages.tasks.vision_language import VisionLanguageTask


class ImageCaptioning(VisionLanguageTask):
    """Generates a description of an image. In dev and test, an image's references are the captions in all its rows."""

    task_metrics = {"cider_d": CIDER_D, "bleu": GENERATION_METRICS["bleu"]}
    default_max_answer_tokens = 40

    @property
    @override
    def input_columns(self) -> list[Column]:
        return self.image_columns

    @override
    def build_instruction(self, texts: Sequence[str]) -> tuple[str, ...]:
        return ("describe the image",)

    @override
    def parse_image_target(self, value: Any, image: ImageRef) -> GenerationTarget:
        """Parse one caption, a list of captions, or captions joined by `&&`."""
        parsed_value = parse_nested_value(value)
        if isinstance(parsed_value, list):
            captions = parsed_value
        elif isinstance(value, str) and parsed_value == value:  # Plain text.
            captions = value.split("&&")
        else:  # Text that also parses as an object, such as `{"a": 1}`, is one caption.
            captions = [value]
        if not captions:
            raise InvalidRowError("there is no caption. Write one or delete the row.")
        return {"references": [parse_text_cell(caption, self.label_columns[0]) for caption in captions]}

    @override
    def merge_references(self, examples: Iterable[Example]) -> Iterable[Example]:
        """Merge the rows of one image. This restores the merging that `VisionLanguageTask` disables."""
        return Text2Text.merge_references(self, examples)


KIND = ImageCaptioning
