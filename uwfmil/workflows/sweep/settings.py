"""The settings of a study file."""

from typing import Annotated, Any

from pydantic import Field

from uwfmil.cohort.settings import Dataset
from uwfmil.core.config import Count, Seconds, Seeds, Settings
from uwfmil.encoders.settings import OwnEncoder
from uwfmil.method import Method, Recipe
from uwfmil.report.settings import Clinical, Report

Fraction = Annotated[float, Field(ge=0.001, le=1)]


class Variant(Settings):
    recipe: Recipe | None = None
    datasets: list[str] | None = None
    encoders: list[str] | None = None
    seeds: Seeds | None = None
    images: dict[str, Any] = {}
    tiles: dict[str, Any] = {}
    encode: dict[str, Any] = {}
    head: dict[str, Any] = {}
    finetune: dict[str, Any] = {}


class Sweep(Settings):
    encoders: Annotated[list[str], Field(min_length=1)] = ["vit-b-dinov3"]
    seeds: Annotated[Seeds, Field(min_length=1)] = [0, 1, 2]
    recipe: Recipe = "paper"
    weights: dict[str, str] = {}
    label_fractions: Annotated[list[Fraction], Field(min_length=1, max_length=20)] = [1.0]
    chunk: Count | None = None
    checkpoint_seconds: Seconds = 300


class Study(Method):
    datasets: dict[str, Dataset] = {}
    encoders: dict[str, OwnEncoder] = {}
    sweep: Sweep = Sweep()
    variants: dict[str, Variant] = {}
    grid: dict[str, Any] = {}
    clinical: Clinical = Clinical()
    report: Report = Report()
