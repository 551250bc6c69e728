"""The settings of a head."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from uwfmil.core.config import Count, Rate, Settings, SmallCount, added, one_of
from uwfmil.heads.pooling.base import Pooling
from uwfmil.heads.pooling.registry import POOLINGS
from uwfmil.heads.solvers import SOLVERS, Solver


class HeadSettings(Settings):
    """A study's [head] table: how a bag is pooled, and how the head is fitted."""

    pooling: Annotated[str, one_of(POOLINGS)] = "attention"
    objective: Annotated[str, one_of(SOLVERS)] = "classes"
    width: SmallCount = 128
    position: Annotated[float, Field(ge=0, le=1000)] = 1.0
    standardise: bool = False
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.3
    learning_rate: Rate = 1e-3
    batch_size: SmallCount = added(1)
    class_weights: bool = True
    epochs: Count = 100
    patience: Count = 15
    calibrate: bool = False
    fellow_eye: bool = added(False)

    @property
    def solver(self) -> Solver:
        return SOLVERS[self.objective]

    @property
    def pool(self) -> Pooling:
        return POOLINGS[self.pooling]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.pool.has_attention and not self.solver.uses_gradients:
            raise ValueError(f'{self.solver.phrase} cannot learn a pooling; set head.pooling = "mean-max"')
        if self.fellow_eye and self.solver.uses_gradients:
            raise ValueError("head.fellow_eye needs the recipe best or strong; set it to false, or use one of those")
        if self.width % self.pool.width_step:
            raise ValueError(f"for {self.pooling} pooling, make head.width a multiple of {self.pool.width_step}")
        return self
