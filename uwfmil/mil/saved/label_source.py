"""Where a model's training labels came from and what each was of, so that `predict` can read a table alike."""

from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.settings import Dataset, TargetSettings, Unit
from uwfmil.core.config import Settings, added
from uwfmil.core.keys import key_of

# The tumour set has none: its labels are worked out from the names of diseases.
PRESET_COLUMNS = {"mmrdr": ["grade"], "deepdrid": ["DR_level"], "tumour": []}
GROUPING_COLUMNS = ("patient_column", "eye_column", "visit_column")


class LabelSource(Settings):
    """The columns that held a model's training labels, and the `map` and `drop` that were applied to them."""

    columns: list[str] = []  # empty for class folders. A name can hold {eye}
    map: dict[str, str] = {}
    drop: list[str] = []
    time_column: str | None = added(None)
    # It is kept here, and not with what a head is fitted to, so that another horizon needs no training.
    horizon: float | None = added(None)
    unit: Unit = added("image")  # what one label, and one prediction, is of
    # The names of the columns that grouped the images, where that mattered and they had to be named.
    patient_column: str | None = added(None)
    eye_column: str | None = added(None)
    visit_column: str | None = added(None)  # empty where the user joined each patient's visits

    def question_key(self) -> str:
        """Two models with the same classes can still answer different questions, as any DR and referable DR do."""
        return key_of(self.columns, sorted(self.map.items()), self.time_column)


def label_source_of(cohort: Cohort, target_name: str) -> LabelSource:
    """`cohort` is that of one target. `target_name` is empty where the data set has no other."""
    spec = cohort.spec
    if spec.train_on:
        if not cohort.training_spec:  # an earlier release's sweep, which kept no record
            return LabelSource(columns=cohort.columns)
        spec = Dataset(source="", **cohort.training_spec)
    targets = spec.named_targets()
    if targets:
        settings = targets[target_name or next(iter(targets))]
    else:
        settings = TargetSettings(columns=_label_columns(cohort, spec)).over(spec)
    grouping = {}
    if spec.unit != "image" or spec.visit_column:
        grouping = {name: getattr(spec, name) or None for name in GROUPING_COLUMNS}
        grouping["visit_column"] = spec.visit_column
    return LabelSource(
        columns=settings.columns,
        map=settings.map,
        drop=settings.drop,
        time_column=settings.time_column,
        horizon=cohort.horizon,
        unit=spec.unit,
        **grouping,
    )


def _label_columns(cohort: Cohort, spec: Dataset) -> list[str]:
    if cohort.columns:
        return cohort.columns
    if spec.preset:
        return PRESET_COLUMNS[spec.preset]
    is_from_table = cohort.examples[0].row > 0
    if is_from_table:
        return [spec.label_column or "label"]
    return []
