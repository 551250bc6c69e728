"""The settings of a head."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from uwfmil.core.config import Count, Rate, Settings, SmallCount, one_of
from uwfmil.heads.pooling.base import Pooling
from uwfmil.heads.pooling.registry import POOLINGS

RIDGE_IGNORES = ("width", "dropout", "learning_rate", "class_weights", "epochs", "patience")


class HeadSettings(Settings):
    pooling: Annotated[str, one_of(POOLINGS)] = "attention"
    objective: Literal["classes", "ordinal", "ridge"] = "classes"
    width: SmallCount = 128
    position: Annotated[float, Field(ge=0, le=1000)] = 1.0
    standardise: bool = False
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.3
    learning_rate: Rate = 1e-3
    class_weights: bool = True
    epochs: Count = 100
    patience: Count = 15
    calibrate: bool = False

    @property
    def is_ridge(self) -> bool:
        """Solved in closed form, where the others are trained."""
        return self.objective == "ridge"

    @property
    def pool(self) -> Pooling:
        return POOLINGS[self.pooling]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.is_ridge and self.pool.has_attention:
            raise ValueError('ridge regression cannot learn a pooling; set head.pooling = "mean-max"')
        if self.width % self.pool.width_step:
            raise ValueError(f"for {self.pooling} pooling, make head.width a multiple of {self.pool.width_step}")
        return self
