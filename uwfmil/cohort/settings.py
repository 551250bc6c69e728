"""The settings of a data set."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from uwfmil.core.config import Settings, Share, one_of
from uwfmil.targets.labels import identity, spelling
from uwfmil.targets.registry import TARGETS


class Dataset(Settings):
    source: str | None = None
    preset: Literal["mmrdr", "deepdrid", "tumour"] | None = None
    image_root: str | None = None
    sheet: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    patient_column: str | None = None
    split_column: str | None = None
    eye_column: str | None = None
    patient_pattern: str | None = None
    classes: list[str] | None = None
    task: Annotated[str, one_of(TARGETS)] | None = None
    map: dict[str, str] = {}
    drop: list[str] = []
    folds: Annotated[int, Field(ge=2)] = 5
    validation: Annotated[float, Field(gt=0, lt=1)] = 0.2
    split_seed: int = 0
    group_repeats: bool = False
    allow: list[Literal["missing", "overlap", "conflicts"]] = []
    max_rejected: Share = 0.1
    by: list[str] = []
    train_on: str | None = None
    test_on: str | None = None
    encoders: list[str] | None = None
    seeds: list[NonNegativeInt] | None = None

    def relabelled(self, labels: Sequence[str]) -> list[str | None]:
        """Each label after `map`, or None where `drop` takes it out."""
        renamed = {identity(old): new for old, new in self.map.items()}
        dropped = {identity(label) for label in self.drop}

        def final(label: str) -> str | None:
            new = renamed.get(identity(label), label)
            return None if dropped & {identity(label), identity(new)} else spelling(new)

        table = {label: final(label) for label in set(labels)}
        return [table[label] for label in labels]

    @model_validator(mode="after")
    def _has_images(self) -> Self:
        crossed = [name is not None for name in (self.train_on, self.test_on)]
        if not (all(crossed) if self.source is None else not any(crossed)):
            raise ValueError("give either source, or both train_on and test_on")
        if self.source is None and (own := [name for name in ("by", "map", "drop", "classes") if getattr(self, name)]):
            raise ValueError(f"{own[0]} describes a source; move it to the data set that has one")
        return self
