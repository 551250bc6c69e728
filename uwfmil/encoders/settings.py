"""How an encoder is run, and how much of it trains."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from uwfmil.core.config import Rate, Settings, added
from uwfmil.core.errors import InputError
from uwfmil.encoders.sources.checkpoint import CheckpointSource
from uwfmil.encoders.sources.registry import parse_encoder, source_of
from uwfmil.encoders.weights import Weights


class Encoding(Settings):
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    normalise: Literal["paper", "encoder"] = "paper"
    pooling: Literal["auto", "cls", "mean"] = "auto"
    depths: Annotated[int, Field(ge=1, le=12)] = added(1)

    @model_validator(mode="after")
    def _joins_means(self) -> Self:
        if self.depths > 1 and self.pooling == "cls":
            raise ValueError('depths joins token means; leave out pooling = "cls"')
        return self

    def kind(self, usual: str) -> str:
        """Which of an encoder's outputs is used, where `usual` is its own choice."""
        return "mean" if self.depths > 1 else usual if self.pooling == "auto" else self.pooling


class Finetune(Settings):
    blocks: Annotated[int, Field(ge=0, le=100)] = 0
    learning_rate: Rate = 5e-5
    cache: bool | Literal["auto"] = "auto"


class OwnEncoder(Settings):
    """[encoders.NAME]: a name for some weights, and what their file leaves open."""

    weights: str
    architecture: str | None = None
    heads: Annotated[int, Field(ge=1, le=256)] | None = None
    part: str | None = None
    pooling: Literal["cls", "mean"] | None = None
    mean: list[Annotated[float, Field(ge=-255, le=255)]] | None = None
    std: list[Annotated[float, Field(gt=0, le=255)]] | None = None

    @model_validator(mode="after")
    def _normalises(self) -> Self:
        if (len(self.mean or ()), len(self.std or ())) not in ((0, 0), (1, 1), (3, 3)):
            raise ValueError("give mean and std together, each with one number or three, on a scale of 0 to 1")
        return self

    def named(self, name: str, base: Path) -> Weights:
        found = parse_encoder(self.weights, base)
        reading = self.model_dump(include={"architecture", "heads", "part"}, exclude_none=True)
        if reading and not isinstance(source_of(found), CheckpointSource):
            raise InputError(f"encoders.{name}: {next(iter(reading))} is for a checkpoint file; leave it out.")
        given = (tuple(self.mean), tuple(self.std)) if self.mean and self.std else found.normalisation
        changes = {"name": name, "pooling": self.pooling or found.pooling, "normalisation": given}
        return found.model_copy(update=reading | changes)
