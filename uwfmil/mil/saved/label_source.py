"""Where a model's training labels came from, so that `predict` can score it against the same thing."""

from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.settings import Dataset
from uwfmil.core.config import Settings

# The tumour set has none: its labels are worked out from the names of diseases.
PRESET_COLUMNS = {"mmrdr": ["grade"], "deepdrid": ["DR_level"], "tumour": []}


class LabelSource(Settings):
    """The columns that held a model's training labels, and the `map` and `drop` that were applied to them."""

    columns: list[str] = []  # empty for class folders. A name can hold {eye}
    map: dict[str, str] = {}
    drop: list[str] = []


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
        return LabelSource(columns=settings.columns, map=settings.map, drop=settings.drop)
    return LabelSource(columns=_label_columns(cohort, spec), map=spec.map, drop=spec.drop)


def _label_columns(cohort: Cohort, spec: Dataset) -> list[str]:
    if cohort.columns:
        return cohort.columns
    if spec.preset:
        return PRESET_COLUMNS[spec.preset]
    is_from_table = cohort.examples[0].row > 0
    if is_from_table:
        return [spec.label_column or "label"]
    return []
