"""Reads a data set's table, folders or preset into a cohort, and notes what was left out and why."""

from dataclasses import replace

from uwfmil.cohort import presets
from uwfmil.cohort.cohort import Cohort, LeftOut
from uwfmil.cohort.covariates.checks import check_covariates
from uwfmil.cohort.covariates.reading import read_covariates
from uwfmil.cohort.entries import Entry, Listing
from uwfmil.cohort.example import Example
from uwfmil.cohort.eyes import EYE
from uwfmil.cohort.folders import list_images
from uwfmil.cohort.graders import read_graders
from uwfmil.cohort.joining import joined_examples, joined_readings
from uwfmil.cohort.listing import read_listing
from uwfmil.cohort.outcomes import TargetLabels, flag_writer, read_labels, targets_of
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.units import patient_label_column, settle_units
from uwfmil.core.errors import InputError, listed
from uwfmil.core.files import Json
from uwfmil.imaging.reasons import NO_FILE, Reason, Why
from uwfmil.targets.base import Label
from uwfmil.targets.labels import spelling

LabelledEntry = tuple[Entry, Label]


def read_any_listing(spec: Dataset, *, labelled: bool, patients_from_names: bool = True) -> Listing:
    """The listing of a preset, a table or a folder."""
    if spec.preset:
        return presets.read_preset(spec)
    return read_listing(spec, labelled=labelled, patients_from_names=patients_from_names)


def read_cohort(spec: Dataset, *, strict: bool = True, name: str = "NAME") -> Cohort:
    """Unless `strict`, some rows may have no file. `name` is the data set's, for the flags that messages give."""
    spec = presets.with_defaults(spec)
    own_labels = patient_label_column(spec)
    if own_labels:
        spec = spec.model_copy(update={"label_column": own_labels})
    listing = read_any_listing(spec, labelled=True)
    if own_labels:
        listing.notes.append(f"The column {own_labels} gives each patient's label; name another with --label-column.")
    spec = settle_units(listing, spec)
    labels_by_target, kinds = _read_targets(listing, spec, name)
    readings, grader_notes = read_graders(listing, spec, name, labels_by_target)
    listing.notes += grader_notes
    labelled, left_out = _entries_with_labels(listing, labels_by_target)

    missing = [entry for entry, _ in labelled if not entry.file]
    may_be_missing = not strict or "missing" in spec.allow
    if missing and (not may_be_missing or len(missing) == len(labelled)):
        raise _files_are_missing(listing, missing, len(labelled))
    left_out += [(entry.name, str(_why_missing(entry))) for entry in missing]

    labelled = [(entry, label) for entry, label in labelled if entry.file]
    covariates, entries, covariate_notes = read_covariates(listing, [entry for entry, _ in labelled], spec)
    examples, repeated = _examples(
        listing, [(entry, label) for entry, (_, label) in zip(entries, labelled, strict=True)]
    )
    left_out += repeated
    if spec.unit != "image":
        targets = {target: found.target for target, found in labels_by_target.items()}
        for target, by_grader in readings.items():
            graded = targets.get(target) or next(iter(targets.values()))  # a lone target has no name here
            readings[target] = {
                grader: joined_readings(listing, examples, spec, grader, read, graded)
                for grader, read in by_grader.items()
            }
        examples, unlabelled = _with_labels(joined_examples(listing, examples, spec, targets), spec.unit)
        left_out += unlabelled
    gone = {image for image, _ in left_out}
    cohort = Cohort(
        spec=spec,
        classes=[],
        task="",
        examples=examples,
        left_out=left_out,
        notes=listing.notes,
        unlisted=[] if spec.preset else _files_without_rows(listing, whole_root=bool(spec.image_root)),
        readings=readings,
        left_out_patients={each.name: each.patient for each in listing.entries if each.patient and each.name in gone},
        covariates=covariates,
    )
    if len(kinds) > 1:
        cohort = replace(cohort, several_targets=kinds)
    else:
        (kind,) = kinds.values()
        cohort = replace(cohort, **kind)
    if not covariates:
        return cohort
    by_target = {target: each.examples for target, each in cohort.by_target.items()}
    checked = check_covariates(covariates, by_target, str(listing.source))
    return replace(cohort, notes=[*cohort.notes, *checked, *covariate_notes])


def _read_targets(listing: Listing, spec: Dataset, dataset: str) -> tuple[dict[str, TargetLabels], dict[str, Json]]:
    """For each target: its labels, and the task, classes and columns that a cohort records."""
    targets = targets_of(listing, spec)
    labels_by_target = {}
    kinds: dict[str, Json] = {}
    for name, settings in targets.items():
        shown_name = name if len(targets) > 1 else ""
        source = ", ".join(filter(None, (spec.source, shown_name)))
        allow_empty = bool(settings.columns) or EYE in (spec.image_column or "")
        heading = settings.columns[0] if settings.columns else spec.label_column or ""
        flag = flag_writer(dataset, shown_name)
        found = read_labels(listing, settings, source, flag, allow_empty=allow_empty, heading=heading)
        labels_by_target[name] = found
        kinds[name] = {"task": found.target.task, "classes": found.target.classes, "columns": settings.columns}
        if found.horizon:
            kinds[name]["horizon"] = found.horizon
    return labels_by_target, kinds


def _entries_with_labels(
    listing: Listing, labels_by_target: dict[str, TargetLabels]
) -> tuple[list[LabelledEntry], list[LeftOut]]:
    """The entries that have a label for any target, and why each of the others has none."""
    first = next(iter(labels_by_target.values()))
    labelled: list[LabelledEntry] = []
    left_out = []
    for index, entry in enumerate(listing.entries):
        labels = {name: target.labels[index] for name, target in labels_by_target.items()}
        if all(label is None for label in labels.values()):
            written = spelling(first.texts[index]) or "empty"
            left_out.append((entry.name, str(Reason(Why.DROPPED, f"label {written}"))))
        elif len(labels) > 1:
            labelled.append((entry, labels))
        else:
            labelled.append((entry, first.labels[index]))
    return labelled, left_out


def _why_missing(entry: Entry) -> Reason:
    if entry.namesake:
        return NO_FILE._replace(remedy=f"for {entry.namesake}, pass --any-extension")
    return NO_FILE


def _files_are_missing(listing: Listing, missing: list[Entry], total: int) -> InputError:
    fault = f"{listing.where(missing[0])}: there is no image {missing[0].name} under {listing.root}"
    fault += f" ({len(missing):,} of {total:,} rows have no file)"
    namesakes = [f"{entry.namesake} for {entry.name}" for entry in missing if entry.namesake]
    if namesakes:
        return InputError(f"{fault}, but there is {listed(namesakes, 3)}; to use those, pass --any-extension")
    if len(missing) == total:
        return InputError(f"{fault}; mend the rows or give --image-root.")
    return InputError(f"{fault}; mend the rows or give --image-root, or leave them out with --allow missing.")


def _examples(listing: Listing, labelled: list[LabelledEntry]) -> tuple[list[Example], list[LeftOut]]:
    """In the order of their files, whatever the order of the rows. A row that repeats another is left out."""
    examples = []
    repeated = []
    seen = set()
    for entry, label in sorted(labelled, key=lambda pair: (pair[0].file, repr(pair[1]))):
        content = (entry.file, repr(label), entry.patient, entry.split)
        if content in seen:
            repeated.append((entry.name, str(Reason(Why.REPEATED, "an earlier row says the same"))))
            continue
        seen.add(content)
        examples.append(listing.example(entry, label))
    return examples, repeated


def _with_labels(examples: list[Example], unit: str) -> tuple[list[Example], list[LeftOut]]:
    """Those whose images' labels gave one label, and the images of the others."""
    reason = str(Reason(Why.DROPPED, f"its {unit} has no one label"))
    left_out = [(image.name, reason) for example in examples if example.label is None for image in example.images]
    labelled = [example for example in examples if example.label is not None]
    if not labelled:
        raise InputError(f"No {unit}'s images agree on a label; predict each alone with --unit image")
    return labelled, left_out


def _files_without_rows(listing: Listing, *, whole_root: bool) -> list[str]:
    """Image files that a table does not name: under the whole root, or else in the folders that it draws from."""
    named = {entry.file for entry in listing.entries if entry.row and entry.file}
    named = {file for file in named if not file.startswith(("/", ".."))}
    if not named:
        return []
    if whole_root:
        files = list_images(listing.root)
    else:
        files = []
        for top in sorted({file[: file.find("/") + 1] for file in named}):  # empty for the root itself
            files += [top + file for file in list_images(listing.root / top, deep=bool(top))]
    return [file for file in files if file not in named]
