"""The `goal` section of a params file."""

from typing import Self

from pydantic import Field, model_validator

from stages.config.base import BaseConfig, PositiveFloat


class GoalConfig(BaseConfig):
    """The constraints that the exported student must satisfy."""

    max_drop: float | None = Field(
        default=None,
        description="Maximum drop of the primary metric from the teacher's or the annotator's dev score, in points. "
        "One point is 0.01.",
    )
    min_speedup: PositiveFloat | None = Field(
        default=None, description="Minimum speedup over the fp32 teacher, or over the annotator."
    )
    max_latency_ms: PositiveFloat | None = Field(
        default=None, description="Maximum latency of one batch, in milliseconds."
    )
    max_size_mb: PositiveFloat | None = Field(default=None, description="Maximum size of the ONNX file, in megabytes.")

    @model_validator(mode="after")
    def _check_has_constraint(self) -> Self:
        if not self.model_dump(exclude_none=True):
            raise ValueError(f"set at least one of {', '.join(type(self).model_fields)}")
        return self
