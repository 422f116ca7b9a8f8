"""The `publish` section of a params file."""

from pydantic import Field

from stages.config.base import BaseConfig, NonNegativeFloat, PositiveInt


class PublishConfig(BaseConfig):
    """The conditions under which an export replaces the live release."""

    tolerance: NonNegativeFloat = Field(
        default=0.5, description="Points by which a candidate may score below the live release."
    )
    max_relabelled: float = Field(
        default=0.1,
        ge=0,
        le=1,
        description="Maximum fraction of dev texts whose label has changed since the live release.",
    )
    rollbacks: PositiveInt = Field(default=3, description="Number of earlier releases to keep for rollback.")
    warm_start: bool = Field(default=False, description="Initialize training from the live release's weights.")
