"""The settings of a report and of its clinical figures."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from uwfmil.core.config import Settings, added

Aim = Annotated[float, Field(ge=0.5, lt=1)]
Edge = Annotated[float, Field(ge=-1e12, le=1e12)]
Edges = Annotated[list[Edge], Field(min_length=1, max_length=20)]


class Report(Settings):
    """A study's [report] table."""

    title: str = "uwfmil report"
    images: bool = True
    resamples: Annotated[int, Field(ge=100, le=100_000)] = 1000
    # How many examples are mapped for the evidence by ring. With 0, the report makes no map at all.
    maps: Annotated[int, Field(ge=0, le=1000)] = added(8)


class Clinical(Settings):
    """A study's [clinical] table: what is screened for, what thresholds aim at, and the bins of subgroups."""

    referable: str | None = None
    sensitivity: Aim | None = None
    specificity: Aim | None = None
    bins: dict[str, Edges] = {}

    @property
    def aim(self) -> tuple[str, float] | None:
        """What thresholds are set for."""
        if self.sensitivity:
            return "sensitivity", self.sensitivity
        if self.specificity:
            return "specificity", self.specificity
        return None

    @model_validator(mode="after")
    def _one_aim(self) -> Self:
        if self.sensitivity and self.specificity:
            raise ValueError("one threshold cannot meet two targets; give sensitivity or specificity, and not both")
        return self
