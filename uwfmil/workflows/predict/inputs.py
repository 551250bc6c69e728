"""The images to predict, and the true labels to score the predictions against.

Labels are taken only from where the model's own came from, or from where the user says.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from uwfmil.cohort.entries import Entry, Listing
from uwfmil.cohort.follow_up import refuse_inverted_events, with_times
from uwfmil.cohort.listing import read_listing, settle_owners
from uwfmil.cohort.outcomes import parsed_labels, written_labels
from uwfmil.cohort.rows import NOT_FINDINGS
from uwfmil.cohort.settings import Dataset, TargetSettings
from uwfmil.cohort.tables import TABLE_SUFFIXES, column_key, read_table
from uwfmil.core.errors import InputError, listed
from uwfmil.mil.covariates.coding import Coding
from uwfmil.mil.saved.label_source import LabelSource
from uwfmil.targets.base import Label, Target
from uwfmil.targets.labels import identity, plain_flag
from uwfmil.workflows.predict.covariates import with_covariates
from uwfmil.workflows.predict.grouping import as_trained, with_units

DEFAULT_COLUMN = "label"


@dataclass(frozen=True)
class Truth:
    """The true labels of some of the listed images."""

    labels: dict[int, Label] = field(default_factory=dict)  # by the image's index in the listing
    note: str = ""  # for the user: where they came from, or why there are none


def list_inputs(
    sources: Sequence[Path], spec: Dataset, trained_on: LabelSource | None, codings: Sequence[Coding]
) -> Listing:
    """One table, one folder, or any number of image files. `codings` say which covariates the models need."""
    spec = spec.model_copy(update={"covariates": [coding.covariate.name for coding in codings]})
    spec = as_trained(sources[0], spec, trained_on or LabelSource())
    return with_covariates(with_units(_listing(sources, spec, trained_on), spec), codings)


def _listing(sources: Sequence[Path], spec: Dataset, trained_on: LabelSource | None) -> Listing:
    for source in sources:
        if not source.exists():
            raise InputError(f"There is no file or folder {source}; check the path.")
    if (spec.by or spec.eye_column) and sources[0].suffix.lower() not in TABLE_SUFFIXES:
        flag = "--by" if spec.by else "--eye-column"
        raise InputError(f"{sources[0]} is no table, and has no columns; give a table, or leave {flag} out.")
    if not any(source.is_dir() or source.suffix.lower() in TABLE_SUFFIXES for source in sources):
        entries = [Entry(str(source), str(source.absolute()), 0) for source in sources]
        listing = Listing(Path.cwd(), Path.cwd(), entries)
        if spec.unit != "image" or spec.patient_pattern:
            settle_owners(listing, spec, labelled=False)
        return listing
    if len(sources) > 1:
        raise InputError("Give one table, one folder, or image files, and not a mixture.")

    own_columns = trained_on.columns if trained_on and not spec.label_column else []
    if trained_on and not spec.time_column:
        spec = spec.model_copy(update={"time_column": trained_on.time_column})
    return read_listing(spec.model_copy(update={"source": str(sources[0])}), labelled=False, optional=own_columns)


def find_truth(listing: Listing, spec: Dataset, target: Target, trained_on: LabelSource | None) -> Truth:
    """`spec` has the user's --label-column, --time-column, --map and --drop."""
    if (spec.time_column or spec.horizon) and not target.needs_time:
        raise InputError(f"This is a {target.task} model, and takes no times; leave --time-column and --horizon out.")
    trained_on = trained_on or LabelSource()
    truth = _find_labels(listing, spec, target, trained_on)
    if not target.needs_time or not truth.labels:
        return truth

    column = spec.time_column or trained_on.time_column or ""
    if not spec.time_column and not listing.entries[0].follow_up:
        return Truth(note=f"Warning: nothing is scored, because this table has no {column}; see --time-column.")
    events = [truth.labels.get(index) for index in range(len(listing.entries))]
    timed = with_times(listing, events, column)
    return Truth({index: timed[index] for index in truth.labels}, f"{truth.note} Their times are from {column}.")


def _find_labels(listing: Listing, spec: Dataset, target: Target, trained_on: LabelSource) -> Truth:
    first = listing.entries[0]
    if not first.row:
        return _from_folders(listing, spec, target, trained_on)

    own_columns = trained_on.columns
    if spec.label_column:
        is_own = [column_key(spec.label_column)] == list(map(column_key, own_columns))
        return _from_column(listing, spec, target, trained_on, spec.label_column, is_own=is_own)
    if len(own_columns) == 1 and first.cells:
        return _from_column(listing, spec, target, trained_on, own_columns[0], is_own=True)
    if own_columns and first.cells.keys() == set(own_columns):
        return _from_flag_columns(listing, spec, target, trained_on)

    has_default_column = any(entry.label for entry in listing.entries)
    if own_columns:
        if not has_default_column and not first.cells:
            return Truth()
        missing = [name for name in own_columns if name not in first.cells]
        return _unscored(f"the model was trained on {listed(missing)}, which this table lacks")
    if not has_default_column:
        return Truth()

    rivals = _rival_columns(listing, spec, target, trained_on)
    if rivals:
        candidates = listed([DEFAULT_COLUMN, *rivals])
        return _unscored(f"the model does not say which column it was trained on, and it could be any of {candidates}")
    return _from_column(listing, spec, target, trained_on, DEFAULT_COLUMN, is_own=False)


def _unscored(reason: str) -> Truth:
    return Truth(note=f"Warning: nothing is scored, because {reason}; name the right column with --label-column.")


def _from_column(
    listing: Listing, spec: Dataset, target: Target, trained_on: LabelSource, column: str, *, is_own: bool
) -> Truth:
    cells = [entry.cells.get(column, entry.label) for entry in listing.entries]
    relabelling = _relabelling(cells, spec, target, trained_on, is_own=is_own)
    texts = relabelling.relabelled(cells)
    if target.needs_time:
        refuse_inverted_events(column, list(filter(None, texts)), str(listing.source), plain_flag)
    return _truth(listing, texts, target, f"the column {column}", relabelling)


def _from_flag_columns(listing: Listing, spec: Dataset, target: Target, trained_on: LabelSource) -> Truth:
    """A column of 0s and 1s for each finding."""
    relabelling = _with_training_changes(spec, trained_on).model_copy(update={"columns": trained_on.columns})
    _, texts = written_labels(listing, relabelling)
    return _truth(listing, texts, target, f"the columns {listed(trained_on.columns)}", relabelling)


def _from_folders(listing: Listing, spec: Dataset, target: Target, trained_on: LabelSource) -> Truth:
    """Only where every folder is named for a class."""
    if not target.has_classes:
        return Truth()
    names = [entry.name.partition("/")[0] for entry in listing.entries]
    relabelling = _relabelling(names, spec, target, trained_on, is_own=not trained_on.columns)
    texts = relabelling.relabelled(names)

    folders = set(filter(None, texts))
    others = sorted(name for name in folders if target.parse(name) is None)
    if len(others) == len(folders):
        return Truth()
    if others:
        reason = f"{listed(others, 3)} is not a class's folder"
        return Truth(note=f"Nothing is scored, because {reason}; see --map and --drop.")
    return _truth(listing, texts, target, "the folders' names", relabelling)


def _truth(
    listing: Listing, texts: Sequence[str | None], target: Target, origin: str, relabelling: TargetSettings
) -> Truth:
    parsed = parsed_labels(listing, texts, target)
    labels = {index: label for index, label in enumerate(parsed) if label is not None}
    if not labels:
        return Truth()

    flags = [f"--map {shlex.quote(f'{old}={new}')}" for old, new in relabelling.map.items()]
    flags += [f"--drop {shlex.quote(label)}" for label in relabelling.drop]
    if flags:
        origin += f", with {' '.join(flags)}"
    return Truth(labels, f"The true labels are from {origin}.")


def _relabelling(
    cells: Sequence[str], spec: Dataset, target: Target, trained_on: LabelSource, *, is_own: bool
) -> TargetSettings:
    """The model's own `map` and `drop` apply where its own labels came from, and wherever else the cells need them.

    They apply to every cell or to none, since a map such as 1=0, 2=1 changes cells that are classes already.
    """
    users = TargetSettings(map=spec.map, drop=spec.drop)
    if is_own and not spec.map:
        return _with_training_changes(spec, trained_on)
    if _are_labels(users.relabelled(cells), target):
        return users
    return _with_training_changes(spec, trained_on)


def _with_training_changes(spec: Dataset, trained_on: LabelSource) -> TargetSettings:
    """The user's `map` and `drop`, and the model's for any label that the user has not mapped."""
    mapped = set(map(identity, spec.map))
    own_map = {old: new for old, new in trained_on.map.items() if identity(old) not in mapped}
    own_drop = [label for label in trained_on.drop if identity(label) not in mapped and label not in spec.drop]
    return TargetSettings(map=own_map | spec.map, drop=own_drop + spec.drop)


def _are_labels(texts: Sequence[str | None], target: Target) -> bool:
    return all(target.parse(text) is not None for text in set(texts) if text)


def _rival_columns(listing: Listing, spec: Dataset, target: Target, trained_on: LabelSource) -> list[str]:
    """The table's other columns that hold labels of this target, and differ from `label`."""
    image_column = spec.image_column or "image"
    table = read_table(listing.source, {image_column: "--image-column"}, spec.sheet)
    roles = (DEFAULT_COLUMN, image_column, spec.patient_column or "patient", "fold", *NOT_FINDINGS)
    others = table.columns_except(set(map(column_key, roles)))

    def labels_in(column: str) -> list[Label | None]:
        """Empty where the column holds anything else."""
        cells = table.column(column)
        texts = _relabelling(cells, spec, target, trained_on, is_own=False).relabelled(cells)
        if not any(texts) or not _are_labels(texts, target):
            return []
        parsed = {text: target.parse(text) for text in set(texts) if text}
        return [parsed.get(text or "") for text in texts]

    default = labels_in(DEFAULT_COLUMN)
    return [table.title(name) for name in others if labels_in(name) not in ([], default)]
