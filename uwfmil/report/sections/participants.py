"""Who was studied: the flow from input to result, the cohort by split, and what is missing."""

from collections.abc import Iterable, Iterator, Sequence

from uwfmil.cohort.given_splits import PARTS
from uwfmil.imaging.reasons import Reason
from uwfmil.report.results.collected import TargetResults
from uwfmil.report.results.subgroups import columns_of, subgroups
from uwfmil.report.tables.text_table import TextTable
from uwfmil.stats.bootstrap import MIN_GROUPS

UNKNOWN = "not known"


def participant_tables(data: TargetResults) -> Iterator[TextTable]:
    yield from (flow_table(data), _split_table(data), _cohort_table(data), _missing_table(data))


def _knows_patients(data: TargetResults, rows: Iterable[int]) -> bool:
    return all(data.cohort.examples[row].patient for row in rows)


def flow_table(data: TargetResults) -> TextTable:
    cohort, used = data.cohort, data.cohort.patients(data.audit.usable)
    patient_of = cohort.left_out_patients | {example.name: example.patient for example in cohort.examples}
    reasons: dict[str, list[str]] = {}
    for image, reason in data.left_out:
        reasons.setdefault(Reason.read(reason).summary, []).append(patient_of.get(image, "").casefold())
    steps, counted = [], used | {""}
    for reason, patients in sorted(reasons.items(), key=lambda item: -len(item[1])):
        steps.append((f"Left out, {reason}", len(patients), len(set(patients) - counted)))
        counted |= set(patients)
    steps = [("Listed", len(data.audit.usable) + len(data.left_out), len(counted) - 1), *steps]
    steps.append(("Used", len(data.audit.usable), len(used)))
    is_known = _knows_patients(data, data.audit.usable)
    rows = [[step, f"{images:,}", f"{people:,}" if is_known else UNKNOWN] for step, images, people in steps]
    caption = "A patient is left out where none of their images is used, and counts under the first reason."
    return TextTable("counts", "From input to result", ["Step", "Images", "Patients"], rows, caption if reasons else "")


def _range(values: Sequence[int]) -> str:
    return f"{min(values):,}" if min(values) == max(values) else f"{min(values):,}–{max(values):,}"


def _over_folds(data: TargetResults) -> str:
    return "Least to most, over the folds." if len(data.audit.folds) > 1 else ""


def _split_table(data: TargetResults) -> TextTable:
    cohort, rows = data.cohort, []
    for part in PARTS:
        folds = [fold[part] for fold in data.audit.folds]
        classes = zip(*(cohort.target.tally(cohort.labels(own)).values() for own in folds), strict=True)
        patients = _range([len(cohort.patients(own)) for own in folds]) if _knows_patients(data, folds[0]) else UNKNOWN
        rows.append([part, _range([len(own) for own in folds]), patients, *map(_range, classes)])
    header = ["Split", "Images", "Patients", *(f"Class {name}" for name in cohort.classes)]
    return TextTable("splits", "The split", header, rows, _over_folds(data))


def _cohort_table(data: TargetResults) -> TextTable:
    rows = []
    for column, value, members in subgroups(data):
        own = set(members)
        parts = (_range([len(own.intersection(fold[part])) for fold in data.audit.folds]) for part in PARTS)
        patients = f"{len(data.cohort.patients(members)):,}" if _knows_patients(data, members) else UNKNOWN
        rows.append([column, value, patients, f"{len(own):,} ({len(own) / len(data.audit.usable):.0%})", *parts])
    caption = (
        f"Images in each split. Values shared by fewer than {MIN_GROUPS} patients are left out. {_over_folds(data)}"
    )
    return TextTable(
        "cohort", "The cohort by split", ["Column", "Value", "Patients", "Images", *PARTS], rows, caption, 2
    )


def _missing_table(data: TargetResults) -> TextTable:
    examples = [data.cohort.examples[row] for row in data.audit.usable]
    gaps = {"patient": sum(not example.patient for example in examples)}
    gaps |= {
        name: sum(not example.covariates.get(name, "").strip() for example in examples) for name in columns_of(data)
    }
    rows = [[name, f"{count:,} ({count / len(examples):.0%})"] for name, count in gaps.items()]
    caption = "Among the images used. Those with no label or no usable file are in the flow above. Nothing was imputed."
    return TextTable("missing", "Missing values", ["Column", "Images with none"], rows, caption)
