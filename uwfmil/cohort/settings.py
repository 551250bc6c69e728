"""The settings of a data set: a study's [datasets.NAME], which docs/data.md describes."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from uwfmil.cohort.tables import column_key
from uwfmil.core.config import Seeds, Settings, Share, SignedSeed, added, one_of
from uwfmil.targets.labels import identity
from uwfmil.targets.registry import TARGETS

MAX_COVARIATES = 200

Unit = Literal["image", "eye", "patient"]
TaskName = Annotated[str, one_of(TARGETS)]


class Labelling(Settings):
    """The settings that turn a column's cells into labels."""

    classes: list[str] | None = None
    task: TaskName | None = None
    map: dict[str, str] = {}
    drop: list[str] = []
    time_column: str | None = added(None)  # for survival: how long each row was followed
    horizon: Annotated[float, Field(gt=0, le=10**12)] | None = added(None)  # in that column's unit
    graders: list[str] = added([])  # the columns of other readers' labels

    def relabelled(self, labels: Sequence[str]) -> list[str | None]:
        """Each label after `map`, or None where `drop` takes it out under its old name or its new one."""
        renames = {identity(old): new for old, new in self.map.items()}
        dropped = {identity(label) for label in self.drop}
        outcome: dict[str, str | None] = {}
        for label in set(labels):
            renamed = renames.get(identity(label), label)
            is_dropped = identity(label) in dropped or identity(renamed) in dropped
            outcome[label] = None if is_dropped else renamed.strip()
        return [outcome[label] for label in labels]


class TargetSettings(Labelling):
    """The settings of one of a data set's targets."""

    columns: list[str] = []  # where they are not the target's own name

    def over(self, dataset: Labelling) -> "TargetSettings":
        """Laid over its data set's settings: its own `classes` and `task` win, and its `map` and `drop` add."""
        settings = {
            "classes": self.classes or dataset.classes,
            "task": self.task or dataset.task,
            "time_column": self.time_column or dataset.time_column,
            "horizon": self.horizon or dataset.horizon,
            "map": dataset.map | self.map,
            "drop": dataset.drop + self.drop,
            "graders": dataset.graders + self.graders,
        }
        return self.model_copy(update=settings)


def as_tables(targets: Any) -> Any:
    """A list of columns is short for a table of targets that have no settings of their own."""
    if isinstance(targets, list) and all(isinstance(name, str) for name in targets):
        return {name: {} for name in targets}
    return targets


class Dataset(Labelling):
    """Where a data set is, how its table is read, and how it is split."""

    source: str | None = None
    preset: Literal["mmrdr", "deepdrid", "tumour"] | None = None
    image_root: str | None = None
    sheet: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    targets: Annotated[dict[str, TargetSettings], BeforeValidator(as_tables), Field(max_length=100)] = added({})
    unit: Unit = added("image")  # what gets one prediction
    # For these four, None means that the column is looked for, and "" that there is none.
    patient_column: str | None = None
    split_column: str | None = None
    fold_column: str | None = added(None)
    visit_column: str | None = added(None)
    split_map: dict[str, Literal["train", "val", "test"]] = added({})  # for a split column with other words
    eye_column: str | None = None
    patient_pattern: str | None = None
    any_extension: bool = added(False)
    folds: Annotated[int, Field(ge=2, le=1000)] = 5
    validation: Annotated[float, Field(gt=0, lt=1)] = 0.2
    split_seed: SignedSeed = 0
    group_repeats: bool = True
    allow: list[Literal["missing", "overlap", "conflicts", "unidentified"]] = []
    max_rejected: Share = 0.1
    by: list[str] = []
    covariates: Annotated[list[str], Field(max_length=MAX_COVARIATES)] = added([])
    categories: Annotated[list[str], Field(max_length=MAX_COVARIATES)] = added([])  # covariates whose numbers are codes
    train_on: str | None = None
    test_on: str | None = None
    encoders: list[str] | None = None
    seeds: Seeds | None = None

    @property
    def joins_columns(self) -> bool:
        """Whether its task makes one target of several columns of 0 and 1."""
        return self.task is not None and TARGETS[self.task].joins_columns

    @property
    def covariate_columns(self) -> list[str]:
        return list(dict.fromkeys(self.covariates + self.categories))

    @property
    def grader_columns(self) -> list[str]:
        """Those of all its targets."""
        return [*self.graders, *(column for target in self.targets.values() for column in target.graders)]

    @property
    def time_columns(self) -> list[str]:
        """Those of all its targets."""
        names = [labelling.time_column for labelling in (self, *self.targets.values())]
        return list(dict.fromkeys(filter(None, names)))

    def named_targets(self) -> dict[str, TargetSettings]:
        """Each of `targets` with its settings in full. Empty where the label column is the one target."""
        targets = {}
        for name, target in self.targets.items():
            targets[name] = target.model_copy(update={"columns": target.columns or [name]})
        without_settings = [name for name, target in self.targets.items() if target == TargetSettings()]
        if self.joins_columns and len(without_settings) > 1:
            others = {name: target for name, target in targets.items() if name not in without_settings}
            targets = {"labels": TargetSettings(columns=without_settings), **others}
        return {name: target.over(self) for name, target in targets.items()}

    @model_validator(mode="after")
    def _require_consistent(self) -> Self:
        sides_named = (self.train_on is not None) + (self.test_on is not None)
        if sides_named != (2 if self.source is None else 0):
            raise ValueError("give either source, or both train_on and test_on")
        for name in ("by", "map", "drop", "classes", "graders", "targets"):
            if self.source is None and getattr(self, name):
                raise ValueError(f"{name} describes a source; move it to the data set that has one")
        if column_key(self.visit_column or "") in map(column_key, self.time_columns):
            raise ValueError("the time to the event is an outcome, so it cannot name the visits; give another column")
        if self.split_column and self.fold_column:
            raise ValueError("give split_column or fold_column, and not both")
        if self.split_map and not self.split_column:
            raise ValueError("split_map renames the cells of a column; name it with split_column")
        return self
