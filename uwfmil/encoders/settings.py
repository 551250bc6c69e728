"""How an encoder is run, and how much of it trains."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat

from uwfmil.core.config import Settings


class Encoding(Settings):
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    normalise: Literal["paper", "encoder"] = "paper"
    pooling: Literal["auto", "cls", "mean"] = "auto"


class Finetune(Settings):
    blocks: NonNegativeInt = 0
    learning_rate: PositiveFloat = 5e-5
    cache: bool | Literal["auto"] = "auto"
