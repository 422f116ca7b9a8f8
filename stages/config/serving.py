"""The `serving` section of a params file."""

from pydantic import Field

from stages.config.base import BaseConfig


class ServingConfig(BaseConfig):
    """The conditions under which latency is measured."""

    batch_size: int = Field(default=1, gt=0, le=4096, description="Rows in one inference request.")
    threads: int = Field(default=1, gt=0, le=1024, description="CPU threads for one inference request.")
