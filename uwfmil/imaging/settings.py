"""How a file becomes a canvas, and a canvas a bag of tiles."""

from typing import Annotated, Literal

from pydantic import Field

from uwfmil.core.config import Settings, Share


class Decoding(Settings):
    fast_decode: bool = True
    bit_depth: Annotated[int, Field(ge=8, le=16)] | None = None
    all_modalities: bool = False


class Images(Decoding):
    size: Annotated[int, Field(ge=32, le=8192)] | Literal["native"] = 1024
    keep_aspect: bool = False
    crop_to_retina: bool = False
    colour: Literal["grey", "rgb", "red-green", "green"] = "grey"

    @property
    def channels(self) -> int:
        return 3 if self.colour in ("rgb", "red-green") else 1


class Tiles(Settings):
    size: Annotated[int, Field(ge=32, le=8192)] = 224
    overlap: Annotated[float, Field(ge=0, le=0.75)] = 0.125
    cover: bool = False
    max_black: Share = 1.0
