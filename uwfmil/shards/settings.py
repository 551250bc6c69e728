"""The settings of a shard set."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from uwfmil.core.config import Share
from uwfmil.imaging.settings import Decoding


class Sharding(Decoding):
    size: Annotated[int, Field(ge=224, le=8192)] = 1024
    format: Literal["png", "jpeg"] = "png"
    quality: Annotated[int, Field(ge=1, le=100)] = 95
    shard_size: PositiveInt = 500
    seed: int = 0
    max_rejected: Share = 0.1
