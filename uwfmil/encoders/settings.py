"""How an encoder is run, and how much of it trains."""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from uwfmil.core.config import Rate, Settings, Share, added
from uwfmil.core.errors import InputError
from uwfmil.encoders.sources.checkpoint import CheckpointSource
from uwfmil.encoders.sources.registry import parse_encoder, source_of
from uwfmil.encoders.weights import TILE, Weights

MULTISCALE = "multiscale"  # the kind of output that encode.multiscale gives
LAST_BLOCKS_RATE = 5e-5  # the paper's
LUMA = (0.299, 0.587, 0.114)  # the parts of red, green and blue in grey, as Pillow has them
# How far augmentation goes, each as a share.
MAX_ZOOM = 0.1
MAX_SHIFT = 0.05
COLOUR_JITTER = 0.2
WHOLE_ENCODER_SETTINGS = ("layer_decay", "weight_decay", "warmup", "augment", "flips")  # of [finetune]


class Encoding(Settings):
    """The [encode] settings: how tiles are turned into features."""

    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    normalise: Literal["paper", "encoder", "auto"] = "paper"
    pooling: Literal["auto", "cls", "mean"] = "auto"
    depths: Annotated[int, Field(ge=1, le=12)] = added(1)
    multiscale: bool = added(False)

    @model_validator(mode="after")
    def _depths_are_means(self) -> Self:
        if self.depths > 1 and self.pooling == "cls":
            raise ValueError('depths joins token means; leave out pooling = "cls"')
        if self.multiscale and (self.depths > 1 or self.pooling != "auto"):
            raise ValueError("multiscale, as in the recipe best, has every depth and pooling; leave those two out")
        return self

    def kind(self, encoder_pooling: str) -> str:
        """Which of an encoder's outputs is used, given the pooling that it has by default."""
        if self.multiscale:
            return MULTISCALE
        if self.depths > 1:
            return "mean"
        if self.pooling == "auto":
            return encoder_pooling
        return self.pooling


class Finetune(Settings):
    """The [finetune] settings: how many of a ViT's last blocks train with the head, or "all" for any whole encoder."""

    blocks: Annotated[int, Field(ge=0, le=100)] | Literal["all"] = 0
    learning_rate: Rate | Literal["auto"] = LAST_BLOCKS_RATE
    # For the last blocks.
    cache: bool | Literal["auto"] = "auto"
    # For a whole encoder.
    layer_decay: Annotated[float, Field(gt=0, le=1)] | Literal["auto"] = added("auto")
    weight_decay: Share = added(0.05)
    warmup: Share = added(0.1)
    augment: Literal["full", "upright", "none"] = added("full")
    flips: bool = added(True)

    def without_unused(self) -> "Finetune":
        """Settings that do nothing are put at their defaults, so that they do not make a method look like another."""
        if not self.blocks:
            return Finetune()
        if self.blocks == "all":
            return self.model_copy(update={"cache": "auto"})
        rate = LAST_BLOCKS_RATE if self.learning_rate == "auto" else self.learning_rate
        return Finetune(blocks=self.blocks, learning_rate=rate, cache=self.cache)


class Use(NamedTuple):
    """One way in which a study runs an encoder."""

    encoding: Encoding = Encoding()
    blocks: int | Literal["all"] = 0  # that are fine-tuned
    channels: int = 1
    size: int = TILE  # of the network's input

    @property
    def needs_tokens(self) -> bool:
        return self.blocks not in (0, "all") or self.encoding.pooling == "cls"

    def needs_a_trial(self, is_well_known: bool) -> bool:
        """Whether an encoder could refuse it. A trial loads the network, which adds seconds to a first sweep."""
        if self.blocks:
            return True
        if self.encoding.multiscale:  # it makes do with whatever depths, sizes and channels a network has
            return self.encoding.normalise == "encoder" or not is_well_known
        is_the_papers = self.encoding.depths == 1 and self.encoding.normalise == "paper" and self.channels == 1
        return self.needs_tokens or not is_the_papers


class OwnEncoder(Settings):
    """An [encoders.NAME] table: a study's name for some weights, and what their file does not say."""

    weights: str
    architecture: str | None = None
    heads: Annotated[int, Field(ge=1, le=256)] | None = None
    part: str | None = None
    pooling: Literal["cls", "mean"] | None = None
    mean: list[Annotated[float, Field(ge=-255, le=255)]] | None = None
    std: list[Annotated[float, Field(gt=0, le=255)]] | None = None

    @model_validator(mode="after")
    def _mean_and_std_agree(self) -> Self:
        channels = len(self.mean or ())
        if channels not in (0, 1, 3) or len(self.std or ()) != channels:
            raise ValueError("give mean and std together, each with one number or three, on a scale of 0 to 1")
        return self

    def named(self, name: str, base: Path) -> Weights:
        """Its weights with every setting applied. Paths are relative to `base`."""
        weights = parse_encoder(self.weights, base)
        changes = self.model_dump(include={"architecture", "heads", "part"}, exclude_none=True)
        if changes and not isinstance(source_of(weights), CheckpointSource):
            raise InputError(f"encoders.{name}: {next(iter(changes))} is for a checkpoint file; leave it out.")
        changes["name"] = name
        if self.pooling:
            changes["pooling"] = self.pooling
        if self.mean and self.std:
            changes["normalisation"] = (tuple(self.mean), tuple(self.std))
        return weights.model_copy(update=changes)
