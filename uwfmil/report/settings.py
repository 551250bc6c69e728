"""The settings of a report."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from uwfmil.core.config import Settings


class Report(Settings):
    title: str = "uwfmil report"
    images: bool = True
    resamples: Annotated[int, Field(ge=100, le=100_000)] = 1000


Aim = Annotated[float, Field(ge=0.5, lt=1)]


class Clinical(Settings):
    referable: str | None = None
    sensitivity: Aim | None = None
    specificity: Aim | None = None
    bins: dict[
        str, Annotated[list[Annotated[float, Field(ge=-1e12, le=1e12)]], Field(min_length=1, max_length=20)]
    ] = {}

    @property
    def aim(self) -> tuple[str, float] | None:
        """What thresholds are set for."""
        if self.sensitivity:
            return "sensitivity", self.sensitivity
        return ("specificity", self.specificity) if self.specificity else None

    @model_validator(mode="after")
    def _one_aim(self) -> Self:
        if self.sensitivity and self.specificity:
            raise ValueError("one threshold cannot meet two targets; give sensitivity or specificity, and not both")
        return self
