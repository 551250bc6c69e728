"""The settings of a data set."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from uwfmil.core.config import Seeds, Settings, Share, SignedSeed, added, one_of
from uwfmil.targets.labels import identity
from uwfmil.targets.registry import TARGETS

TaskName = Annotated[str, one_of(TARGETS)]


class Labelling(Settings):
    """How a column's cells become labels."""

    classes: list[str] | None = None
    task: TaskName | None = None
    map: dict[str, str] = {}
    drop: list[str] = []

    def relabelled(self, labels: Sequence[str]) -> list[str | None]:
        """Each label after `map`, or None where `drop` takes it out."""
        renamed = {identity(old): new for old, new in self.map.items()}
        dropped = {identity(label) for label in self.drop}

        def final(label: str) -> str | None:
            new = renamed.get(identity(label), label)
            return None if dropped & {identity(label), identity(new)} else new.strip()

        table = {label: final(label) for label in set(labels)}
        return [table[label] for label in labels]


class TargetSettings(Labelling):
    columns: list[str] = []  # where they are not the target's own name

    def over(self, general: Labelling) -> "TargetSettings":
        """A target's own settings win over its data set's, and its `map` and `drop` add to them."""
        own = {"classes": self.classes or general.classes, "task": self.task or general.task}
        return self.model_copy(update={**own, "map": general.map | self.map, "drop": general.drop + self.drop})


def as_tables(targets: Any) -> Any:
    """A list of columns is a table of targets that have no settings of their own."""
    is_list = isinstance(targets, list) and all(isinstance(name, str) for name in targets)
    return {name: {} for name in targets} if is_list else targets


class Dataset(Labelling):
    source: str | None = None
    preset: Literal["mmrdr", "deepdrid", "tumour"] | None = None
    image_root: str | None = None
    sheet: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    targets: Annotated[dict[str, TargetSettings], BeforeValidator(as_tables), Field(max_length=100)] = added({})
    patient_column: str | None = None
    split_column: str | None = None
    fold_column: str | None = added(None)
    eye_column: str | None = None
    patient_pattern: str | None = None
    any_extension: bool = added(False)
    folds: Annotated[int, Field(ge=2, le=1000)] = 5
    validation: Annotated[float, Field(gt=0, lt=1)] = 0.2
    split_seed: SignedSeed = 0
    group_repeats: bool = True
    allow: list[Literal["missing", "overlap", "conflicts"]] = []
    max_rejected: Share = 0.1
    by: list[str] = []
    train_on: str | None = None
    test_on: str | None = None
    encoders: list[str] | None = None
    seeds: Seeds | None = None

    @property
    def joins_columns(self) -> bool:
        return self.task is not None and TARGETS[self.task].joins_columns

    def named_targets(self) -> dict[str, TargetSettings]:
        """Empty where the label column is the one target."""
        own = {name: each.model_copy(update={"columns": each.columns or [name]}) for name, each in self.targets.items()}
        bare = [name for name, each in self.targets.items() if each == TargetSettings()]
        if self.joins_columns and len(bare) > 1:
            own = {"labels": TargetSettings(columns=bare), **{name: own[name] for name in own if name not in bare}}
        return {name: each.over(self) for name, each in own.items()}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        crossed = [name is not None for name in (self.train_on, self.test_on)]
        if not (all(crossed) if self.source is None else not any(crossed)):
            raise ValueError("give either source, or both train_on and test_on")
        described = [name for name in ("by", "map", "drop", "classes", "targets") if getattr(self, name)]
        if self.source is None and described:
            raise ValueError(f"{described[0]} describes a source; move it to the data set that has one")
        if self.split_column and self.fold_column:
            raise ValueError("give split_column or fold_column, and not both")
        return self
