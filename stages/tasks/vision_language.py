"""The base class of vision-language kinds.

Each kind is an instruction with a text answer, as in OFA-Sys's One For All (Wang et al. 2022, arXiv 2202.03052).
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

from typing_extensions import override

from stages.config import BaseTaskConfig, Column, TemplateConfig
from stages.config.task_kinds import VISION_LANGUAGE_CAPABILITIES
from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.data.images import ImageRef, ImageResolver
from stages.data.readers.data_file import DataFile
from stages.model_config import HeadConfig
from stages.tasks.errors import InvalidRowError
from stages.tasks.examples import Example, GenerationTarget, parse_text_cell
from stages.tasks.metrics import Metric
from stages.tasks.templates import PromptTemplate
from stages.tasks.text2text import Text2Text


class VisionLanguageTask(Text2Text):
    """A generative kind whose example texts are an `ImageRef`, an instruction, and then any choices.

    Attributes:
        task_metrics: The subclass's metrics, which replace those that `Text2Text` derives from templates.
        image_path_template: `task.image` if it is a template, and None if it is a column.
        image_columns: The columns that determine an example's image.
    """

    capabilities = VISION_LANGUAGE_CAPABILITIES
    pipeline_tag = "image-text-to-text"
    task_metrics: ClassVar[dict[str, Metric]]

    def __init__(self, task: BaseTaskConfig, metadata: JsonDict) -> None:
        super().__init__(task, metadata)
        self.metrics = self.task_metrics
        self.image_path_template: PromptTemplate | None = None
        self.image_columns: list[Any] = [task.image]
        if isinstance(task.image, str) and "{{" in task.image:
            self.image_path_template = PromptTemplate(TemplateConfig(input=task.image))
            self.image_columns = self.image_path_template.input_variables

    @property
    @override
    def input_columns(self) -> list[Column]:
        return [*self.image_columns, *self.task.text]

    @property
    @override
    def label_columns(self) -> Sequence[Column]:
        return self.task.label_columns

    @abstractmethod
    def build_instruction(self, texts: Sequence[str]) -> tuple[str, ...]:
        """Return the instruction, followed by any choices, from the values of the `task.text` columns."""

    @abstractmethod
    def parse_image_target(self, value: Any, image: ImageRef) -> GenerationTarget:
        """Parse the label cell into the `references` to train on, and any other fields that the metrics need."""

    def parse_image_inputs(self, values: Sequence[Any], resolve_image: ImageResolver, location: str) -> tuple[str, ...]:
        """Return an example's texts.

        Args:
            values: The values of `input_columns`.
            resolve_image: Maps an image's path or base64 data to an `ImageRef`.
            location: The row's file and line, for error messages.
        """
        cells = list(map(parse_text_cell, values, self.input_columns))
        image_source = cells[0]
        if self.image_path_template:
            variables = dict(zip(self.image_columns, cells, strict=False))  # The image columns come first.
            image_source = self.image_path_template.render_inputs(variables)[0]
        image = resolve_image(image_source, location)
        text_cells = cells[len(self.image_columns) :]
        return image, *self.build_instruction(text_cells)

    @override
    def read_examples(self, file: DataFile, labelled: bool) -> Iterator[Example]:
        columns = list(self.input_columns)
        input_count = len(columns)
        if labelled:
            columns.extend(self.label_columns)
        for line_number, values in file.read_rows(columns):
            location = file.format_location(line_number)
            target = None
            try:
                texts: Any = self.parse_image_inputs(values[:input_count], file.image_resolver, location)
                if labelled:
                    target = self.parse_image_target(values[input_count], texts[0]) | {"task": 0, "template": 0}
            except InvalidRowError as error:
                raise StillhouseError(f"{location}: {error}") from None
            # The image is the split key, so that no dev image is trained on.
            yield Example(texts, target, line_number, split_key=texts[:1])

    @override
    def merge_references(self, examples: Iterable[Example]) -> Iterable[Example]:
        return examples

    @override
    def infer_metadata(
        self, examples: Iterable[Example], teacher_head: HeadConfig | None, head_is_fixed: bool
    ) -> JsonDict:
        return {}
