"""The settings of every part between an image and its prediction. Every default is the paper's."""

from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from uwfmil.core.config import Settings
from uwfmil.encoders.settings import WHOLE_ENCODER_SETTINGS, Encoding, Finetune, Use
from uwfmil.heads.settings import HeadSettings
from uwfmil.imaging.settings import Images, Tiles
from uwfmil.imaging.tiles import offsets

MAX_TILES = 25_000
TUNED_CANVAS = 512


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
        """Whether the encoder's last blocks, or all of it, train with the head."""
        return self.finetune.blocks != 0

    @property
    def tunes_whole_encoder(self) -> bool:
        """It then trains from pixels, and nothing is encoded beforehand."""
        return self.finetune.blocks == "all"

    @property
    def tunes_last_blocks(self) -> bool:
        return self.tunes_encoder and not self.tunes_whole_encoder

    @property
    def averages_flips(self) -> bool:
        """Whether a prediction comes from each tile and its flips. The network must have trained on such."""
        return self.tunes_whole_encoder and self.finetune.flips and self.finetune.augment == "full"

    @property
    def uses_whole_images(self) -> bool:
        """Whether an image is one tile."""
        return self.tiles.size == self.images.size

    @property
    def encoder_use(self) -> Use:
        use = Use(self.encode, self.finetune.blocks, self.images.channels)
        if self.tunes_whole_encoder:
            return use._replace(size=self.tiles.size)
        return use

    def frozen_kind(self, encoder_pooling: str) -> str:
        """Which of the frozen encoder's outputs is read, given the pooling that it has by default."""
        if self.tunes_last_blocks:
            return "tokens"
        return self.encode.kind(encoder_pooling)

    def bag_kind(self, encoder_pooling: str) -> str:
        """Which of the encoder's outputs the model takes."""
        if self.tunes_whole_encoder:
            return "pixels"
        return self.frozen_kind(encoder_pooling)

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
        if self.encode.multiscale:
            raise ValueError("encode.multiscale joins frozen features; leave it out to fine-tune")
        return self


Recipe = Literal["paper", "strong", "best", "tuned"]


RECIPES: dict[str, dict[str, Any]] = {
    "paper": {},
    "strong": {"head": {"pooling": "mean-max", "objective": "ridge", "position": 0}},
    "best": {
        "images": {"colour": "rgb", "fast_colour": True},
        "encode": {"normalise": "auto", "multiscale": True},
        "head": {"pooling": "mean-max", "objective": "select", "position": 0, "fellow_eye": True},
    },
    "tuned": {
        "images": {"size": TUNED_CANVAS, "colour": "rgb"},
        "encode": {"normalise": "auto"},
        "head": {
            "pooling": "mean",
            "objective": "ordinal",
            "position": 0,
            "dropout": 0,
            "batch_size": 16,
            "learning_rate": 2e-4,  # its input is normalised, so the paper's rate would shake its output
            "class_weights": False,
            "epochs": 25,
            "calibrate": True,
        },
        "finetune": {"blocks": "all", "learning_rate": "auto"},
    },
}


def dotted(method: Method) -> dict[str, Any]:
    """Every setting, by a name like head.epochs."""
    return {f"{section}.{name}": value for section, values in method for name, value in values}


def unused_settings(method: Method) -> list[str]:
    """Those that do nothing under this method, by their dotted names."""
    unused = [f"head.{name}" for name in method.head.solver.ignored_settings]
    if method.tunes_whole_encoder:
        return [*unused, "finetune.cache"]
    return unused + [f"finetune.{name}" for name in WHOLE_ENCODER_SETTINGS]


def departures(method: Method, base: Method | None = None) -> dict[str, Any]:
    """The settings that differ from `base`, or else from the paper's."""
    defaults = dotted(base or Method())
    return {name: value for name, value in dotted(method).items() if value != defaults[name]}
