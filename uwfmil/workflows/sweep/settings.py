"""The settings of a study file."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from uwfmil.cohort.settings import Dataset
from uwfmil.core.config import Count, Seconds, Seeds, Settings
from uwfmil.encoders.settings import OwnEncoder
from uwfmil.method import Method, Recipe
from uwfmil.report.settings import Clinical, Report

LabelFraction = Annotated[float, Field(ge=0.001, le=1)]


class Variant(Settings):
    """[variants.NAME]: changes to the study's method, and the data sets, encoders and seeds to try them on."""

    recipe: Recipe | None = None
    datasets: list[str] | None = None
    encoders: list[str] | None = None
    seeds: Seeds | None = None
    # These are checked once they have been merged into the study's own sections.
    images: dict[str, Any] = {}
    tiles: dict[str, Any] = {}
    encode: dict[str, Any] = {}
    head: dict[str, Any] = {}
    finetune: dict[str, Any] = {}


class Sweep(Settings):
    """[sweep]: what is compared, and how the work is cut into tasks."""

    encoders: Annotated[list[str], Field(min_length=1)] = ["vit-b-dinov3"]
    seeds: Annotated[Seeds, Field(min_length=1)] = [0, 1, 2]
    recipe: Recipe = "paper"
    weights: dict[str, str] = {}
    label_fractions: Annotated[list[LabelFraction], Field(min_length=1, max_length=20)] = [1.0]
    chunk: Count | None = None
    checkpoint_seconds: Seconds = 300


class Study(Method):
    """A whole study file as it was written: its own method, and its other tables."""

    datasets: dict[str, Dataset] = {}
    encoders: dict[str, OwnEncoder] = {}
    sweep: Sweep = Sweep()
    variants: dict[str, Variant] = {}
    grid: dict[str, Any] = {}
    clinical: Clinical = Clinical()
    report: Report = Report()

    @model_validator(mode="after")
    def _tiles_fit(self) -> Self:
        """A recipe can change the tiles' size, so that is checked in each variant's method instead."""
        return self
