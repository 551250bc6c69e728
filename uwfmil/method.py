"""The settings of every part between an image and its prediction. Every default is the paper's."""

from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from uwfmil.core.config import Settings
from uwfmil.encoders.settings import Encoding, Finetune
from uwfmil.heads.settings import HeadSettings
from uwfmil.imaging.settings import Images, Tiles
from uwfmil.imaging.tiles import offsets

MAX_TILES = 25_000


class Method(Settings):
    """All that decides a prediction, apart from the data and the encoder's weights."""

    images: Images = Images()
    tiles: Tiles = Field(Tiles(), validate_default=True)
    encode: Encoding = Encoding()
    head: HeadSettings = HeadSettings()
    finetune: Finetune = Finetune()

    @field_validator("tiles")
    @classmethod
    def _resolve_cover(cls, tiles: Tiles, info: ValidationInfo) -> Tiles:
        """Keys and stored models hold true or false and never "auto", so a model keeps the tiles it trained on."""
        if "images" not in info.data:  # they are invalid, which pydantic reports
            return tiles
        return tiles.resolved(info.data["images"])

    @property
    def tunes_encoder(self) -> bool:
        """Whether some of the encoder's blocks train with the head."""
        return self.finetune.blocks > 0

    @model_validator(mode="after")
    def _tiles_fit(self) -> Self:
        if self.images.size == "native":
            return self
        if self.tiles.size > self.images.size:
            raise ValueError("tiles.size is larger than images.size; make the tiles smaller")
        tiles = len(offsets(self.images.size, self.tiles)) ** 2
        if tiles > MAX_TILES:
            raise ValueError(f"an image would have {tiles:,} tiles, over the limit of {MAX_TILES:,}; make them larger")
        return self

    @model_validator(mode="after")
    def _can_be_tuned(self) -> Self:
        if not self.tunes_encoder:
            return self
        if self.head.standardise or not self.head.solver.uses_gradients:
            raise ValueError(
                "ridge regression and head.standardise need fixed features; use the paper's recipe to fine-tune"
            )
        if self.encode.depths > 1:
            raise ValueError("encode.depths joins frozen features; leave it out to fine-tune")
        return self


Recipe = Literal["paper", "strong"]


RECIPES: dict[str, dict[str, Any]] = {
    "paper": {},
    "strong": {"head": {"pooling": "mean-max", "objective": "ridge", "position": 0}},
}


def dotted(method: Method) -> dict[str, Any]:
    """Every setting, by a name like head.epochs."""
    return {f"{section}.{name}": value for section, values in method for name, value in values}


def departures(method: Method, base: Method | None = None) -> dict[str, Any]:
    """The settings that differ from `base`, or else from the paper's."""
    defaults = dotted(base or Method())
    return {name: value for name, value in dotted(method).items() if value != defaults[name]}
