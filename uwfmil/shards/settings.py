"""The settings of a shard set."""

from typing import Annotated, Any, Literal

from pydantic import Field

from uwfmil.core.config import Count, Share, SignedSeed, added
from uwfmil.imaging.settings import Decoding, Images

Side = Annotated[int, Field(ge=224, le=8192)]
Colour = Literal["grey", "rgb", "red-green", "green"]


class Sharding(Decoding):
    """The settings of `uwfmil shard`."""

    size: Side = 1024
    colour: Colour = added("grey")
    format: Literal["png", "jpeg"] = "png"
    quality: Annotated[int, Field(ge=1, le=100)] = 95
    shard_size: Count = 500
    seed: SignedSeed = 0
    max_rejected: Share = 0.1

    def identity(self) -> dict[str, Any]:
        """The settings that decide the shards' bytes."""
        return self.model_dump(exclude={"max_rejected"})

    def canvas(self) -> Images:
        """The settings that turn an image file into the pixels that are stored."""
        return Images(**self.model_dump(include={"size", "colour", *Decoding.model_fields}))
