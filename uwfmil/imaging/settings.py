"""The settings that turn a file into a canvas, and a canvas into a bag of tiles."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from uwfmil.core.config import Settings, Share, added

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
    fast_colour: bool = added(False)  # fast_decode is for a colour canvas too
    # Shares of the field's radius: see `imaging/field.py`.
    keep_within: Annotated[float, Field(gt=0, le=1)] | None = added(None)
    keep_beyond: Annotated[float, Field(ge=0, lt=1)] = added(0.0)

    @property
    def channels(self) -> int:
        if self.colour in ("rgb", "red-green"):
            return 3
        return 1

    @property
    def keeps_a_part(self) -> bool:
        """Whether only the centre, the periphery or a ring of the field is kept."""
        return self.keep_within is not None or self.keep_beyond > 0

    def uncut(self) -> "Images":
        """The same canvas, with all of the field."""
        return self.model_copy(update={"keep_within": None, "keep_beyond": 0.0})

    @model_validator(mode="after")
    def _keeps_something(self) -> Self:
        if self.keep_within is not None and self.keep_within <= self.keep_beyond:
            raise ValueError(
                f"nothing lies both within {self.keep_within} and beyond {self.keep_beyond}; "
                "set keep_within alone for the centre, or keep_beyond alone for the periphery"
            )
        return self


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
