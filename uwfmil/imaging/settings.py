"""The settings that turn a file into a canvas, and a canvas into a bag of tiles."""

from typing import Annotated, Literal

from pydantic import Field

from uwfmil.core.config import Settings, Share

PAPER_CANVAS = 1024
PAPER_TILE = 224
PAPER_STRIDE = 196


class Decoding(Settings):
    """The settings for reading an image file."""

    fast_decode: bool = True
    bit_depth: Annotated[int, Field(ge=8, le=16)] | None = None
    all_modalities: bool = False


class Images(Decoding):
    """The [images] settings: how a file is read, and the size and colours of its canvas."""

    size: Annotated[int, Field(ge=32, le=8192)] | Literal["native"] = PAPER_CANVAS
    keep_aspect: bool = False
    crop_to_retina: bool = False
    colour: Literal["grey", "rgb", "red-green", "green"] = "grey"

    @property
    def channels(self) -> int:
        if self.colour in ("rgb", "red-green"):
            return 3
        return 1


class Tiles(Settings):
    """The [tiles] settings: how a canvas is cut into a bag."""

    size: Annotated[int, Field(ge=32, le=8192)] = PAPER_TILE
    overlap: Annotated[float, Field(ge=0, le=0.75)] = 0.125
    cover: bool | Literal["auto"] = "auto"
    max_black: Share = 1.0

    @property
    def stride(self) -> int:
        return round(self.size * (1 - self.overlap))

    def are_spread(self, length: int) -> bool:
        """Whether tiles are spread from edge to edge along a side of this length, and not laid a stride apart."""
        if self.cover != "auto":
            return self.cover
        if (length, self.size, self.stride) == (PAPER_CANVAS, PAPER_TILE, PAPER_STRIDE):
            return False  # the paper's own geometry, which leaves 16 px
        margin = (length - self.size) % self.stride
        return margin > 0

    def resolved(self, images: Images) -> "Tiles":
        """With `cover` true or false. It is false wherever that gives the same tiles, so cached features are kept."""
        if self.cover != "auto":
            return self
        # Canvases of their own size or shape have sides of any length.
        cover = images.size == "native" or images.keep_aspect or self.are_spread(images.size)
        # `cover` counts as not given, so that a variant with other sizes resolves it afresh.
        given = self.model_fields_set - {"cover"}
        values = self.model_dump() | {"cover": cover}
        return Tiles.model_construct(given, **values)
