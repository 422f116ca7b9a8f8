"""The `export` section of a params file."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from stages.config.base import BaseConfig, ensure_sequence
from stages.config.training import TrainingConfig

# Both train on the labels: every second layer of the fine-tuned teacher, or a slice of the pretrained model.
BaselineName = Literal["dropped_layers", "labels_only"]


class ExportOptions(BaseConfig):
    """The settings that determine the exported files. The evaluate step also measures students with them."""

    int8: bool = Field(default=True, description="Also consider the model with int8 quantization.")
    trim_vocabulary: bool = Field(
        default=False, description="Keep only single characters and the tokens of the training text and the corpus."
    )


class ExportConfig(ExportOptions):
    """The export options, and the training that runs before the export."""

    finish: TrainingConfig = Field(
        default=TrainingConfig(), description="Training settings for the final fine-tuning of the selected student."
    )
    baselines: Annotated[tuple[BaselineName, ...], BeforeValidator(ensure_sequence)] = Field(
        default=(), description="Models to train without distillation, for comparison in the report."
    )
