"""`uwfmil check`: what a data set holds, and what is wrong with it."""

from collections.abc import Sequence
from pathlib import Path

from uwfmil.cohort.audit import audit_pixels
from uwfmil.cohort.cohort import Cohort, read_cohort
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.splits import PARTS, describe_split
from uwfmil.core.ahead import map_ahead
from uwfmil.core.files import Json
from uwfmil.core.machine import cores
from uwfmil.core.messages import counted, progress
from uwfmil.features.prepare import Manifest, inspect_image
from uwfmil.imaging.reasons import Reason, Why
from uwfmil.imaging.settings import Images
from uwfmil.report.contact import draw_contact_sheet
from uwfmil.shards.sources import in_shards, overlap_note


def _inspect(paths: list[str], images: Images) -> Manifest:
    found = []
    with progress("Reading images", len(paths)) as show:
        for image in map_ahead(lambda path: inspect_image(path, images), paths, cores()):
            found.append(image)
            show(len(found), "")
    return Manifest.of(found)


def check_data(spec: Dataset, images: Images, shards: Sequence[Path], sheet: Path | None) -> Json:
    # Rows without files are listed with everything else, and do not end the check.
    cohort = read_cohort(spec, strict=False)
    samples = cohort.samples
    facts, signatures = _inspect([sample.path for sample in samples], images)
    audit = audit_pixels(cohort, facts, signatures)
    missing = sum(Reason.read(reason).why == Why.MISSING for _, reason in cohort.left_out)
    if missing and "missing" not in spec.allow:
        audit.problems.insert(0, f"{counted(missing, 'row')} with no file; mend them, or pass --allow missing.")
    hashes, patients = [fact["sha256"] for fact in facts], [sample.patient for sample in samples]
    overlap = {
        samples[row].name for folder in shards for row in in_shards(folder, hashes, patients, signatures).nonzero()[0]
    }
    if overlap:
        audit.notes.append(overlap_note("The pretraining set", len(overlap)))
    if sheet:
        draw_contact_sheet(cohort, audit.usable, images, sheet)
    return {
        "images": len(audit.usable),
        "task": cohort.task,
        **_tally(cohort, audit.usable),
        "split": describe_split(cohort),
        "folds": [{part: _tally(cohort, fold[part]) for part in PARTS} for fold in audit.folds],
        "rejected": [{"image": image, "reason": reason} for image, reason in [*cohort.left_out, *audit.rejected]],
        "unlisted": cohort.unlisted,
        "duplicates": [[samples[row].name for row in group] for group in audit.duplicates],
        "conflicts": [[samples[row].name for row in group] for group in audit.conflicts],
        "in_pretraining": sorted(overlap),
        "notes": [*cohort.notes, *audit.notes],
        "problems": audit.problems,
    }


def _tally(cohort: Cohort, rows: list[int]) -> Json:
    patients = {cohort.samples[row].patient.casefold() for row in rows} - {""}
    return {"classes": cohort.target.tally(cohort.labels(rows)), "patients": len(patients)}
