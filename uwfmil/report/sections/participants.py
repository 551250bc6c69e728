"""The section on who was studied: the flow from input to result, the cohort by split, and what is missing."""

from collections.abc import Iterable, Sequence

from uwfmil.cohort.given_splits import PARTS
from uwfmil.core.messages import counted
from uwfmil.imaging.reasons import Reason
from uwfmil.report.results.collected import TargetResults
from uwfmil.report.results.subgroups import columns_of, subgroups
from uwfmil.report.tables.text_table import TextTable
from uwfmil.stats.bootstrap import MIN_GROUPS

UNKNOWN = "not known"


def participant_tables(data: TargetResults) -> list[TextTable]:
    return [_flow_table(data), _split_table(data), _cohort_table(data), _missing_table(data)]


def _examples_title(data: TargetResults) -> str:
    """The heading of a count of examples. One of patients already has a column, in which each counts once."""
    return {"image": "Images", "eye": "Eyes", "patient": "Examples"}[data.cohort.unit]


def _all_have_patients(data: TargetResults, rows: Iterable[int]) -> bool:
    return all(data.cohort.examples[row].patient for row in rows)


def _flow_table(data: TargetResults) -> TextTable:
    cohort = data.cohort
    usable = data.audit.usable
    patient_of = cohort.left_out_patients | {
        image.name: example.patient for example in cohort.examples for image in example.images
    }
    patients_by_reason: dict[str, list[str]] = {}  # with an entry for each image
    for image, reason in data.left_out:
        patients_by_reason.setdefault(Reason.read(reason).summary, []).append(patient_of.get(image, "").casefold())

    used = cohort.patients(usable)
    seen = set(used)
    exclusions = []
    for reason, patients in sorted(patients_by_reason.items(), key=lambda item: -len(item[1])):
        lost = set(patients) - seen - {""}
        exclusions.append((f"Left out, {reason}", len(patients), len(lost)))
        seen |= lost
    images_used = sum(len(data.images[row]) for row in usable)
    steps = [("Listed", images_used + len(data.left_out), len(seen)), *exclusions, ("Used", images_used, len(used))]

    is_known = _all_have_patients(data, usable)
    rows = [[step, f"{images:,}", f"{people:,}" if is_known else UNKNOWN] for step, images, people in steps]
    caption = ""
    if exclusions:
        caption = "A patient is left out where none of their images is used, and counts under the first reason."
    if cohort.unit != "image":
        caption = f"{caption} The images used make {counted(len(usable), 'example')}, by {cohort.unit}.".strip()
    return TextTable("counts", "From input to result", ["Step", "Images", "Patients"], rows, caption)


def _range_text(values: Sequence[int]) -> str:
    if min(values) == max(values):
        return f"{min(values):,}"
    return f"{min(values):,}–{max(values):,}"


def _ranges_caption(data: TargetResults) -> str:
    if len(data.audit.folds) == 1:
        return ""
    return "Least to most, over the folds."


def _split_table(data: TargetResults) -> TextTable:
    cohort = data.cohort
    classes = list(cohort.target.tally(cohort.labels(data.audit.usable)))
    rows = []
    for split in PARTS:
        folds = [fold[split] for fold in data.audit.folds]
        images = _range_text([len(fold) for fold in folds])
        patients = UNKNOWN
        if _all_have_patients(data, folds[0]):
            patients = _range_text([len(cohort.patients(fold)) for fold in folds])
        tallies = [cohort.target.tally(cohort.labels(fold)) for fold in folds]
        row = [split, images, patients]
        for name in classes:
            row.append(_range_text([tally[name] for tally in tallies]))
        rows.append(row)
    header = ["Split", _examples_title(data), "Patients", *(f"Class {name}" for name in classes)]
    return TextTable("splits", "The split", header, rows, _ranges_caption(data))


def _cohort_table(data: TargetResults) -> TextTable:
    rows = []
    for column, value, members in subgroups(data):
        patients = UNKNOWN
        if _all_have_patients(data, members):
            patients = f"{len(data.cohort.patients(members)):,}"
        row = [column, value, patients, _count_and_share(len(members), len(data.audit.usable))]
        for split in PARTS:
            row.append(_range_text([len(set(members).intersection(fold[split])) for fold in data.audit.folds]))
        rows.append(row)
    header = ["Column", "Value", "Patients", _examples_title(data), *PARTS]
    caption = f"{_examples_title(data)} in each split. Values shared by fewer than {MIN_GROUPS} patients are left out."
    return TextTable("cohort", "The cohort by split", header, rows, f"{caption} {_ranges_caption(data)}", labels=2)


def _missing_table(data: TargetResults) -> TextTable:
    examples = [data.cohort.examples[row] for row in data.audit.usable]
    missing = {"patient": sum(not example.patient for example in examples)}
    for column in columns_of(data):
        missing[column] = sum(not example.covariates.get(column, "").strip() for example in examples)
    rows = [[column, _count_and_share(count, len(examples))] for column, count in missing.items()]
    caption = f"Among the {data.cohort.unit}s used. Those with no label or no usable file are in the flow above. "
    if data.cohort.covariates:
        caption += "The covariates' missing values are counted in their own table, and were filled in as Methods says."
    else:
        caption += "Nothing was imputed."
    return TextTable("missing", "Missing values", ["Column", f"{_examples_title(data)} with none"], rows, caption)


def _count_and_share(count: int, total: int) -> str:
    return f"{count:,} ({count / total:.0%})"
