"""`uwfmil check`: what a data set holds, and what is wrong with it."""

from collections.abc import Sequence
from pathlib import Path

from uwfmil.cohort.audit import Audit, audit_pixels
from uwfmil.cohort.cohort import Cohort, read_cohort
from uwfmil.cohort.given_splits import PARTS
from uwfmil.cohort.outcomes import flag_writer
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.splits import describe_split
from uwfmil.core.files import Json
from uwfmil.core.iterables import map_ahead
from uwfmil.core.machine import cores
from uwfmil.core.messages import counted, progress
from uwfmil.features.prepare import Manifest, inspect_image
from uwfmil.imaging.reasons import Reason, Why
from uwfmil.imaging.settings import Images
from uwfmil.report.drawing.contact import draw_contact_sheet
from uwfmil.shards.sources import in_shards, overlap_note
from uwfmil.targets.labels import FlagWriter


def _inspect(paths: list[str], images: Images) -> Manifest:
    found = []
    with progress("Reading images", len(paths)) as show:
        for image in map_ahead(lambda path: inspect_image(path, images), paths, cores()):
            found.append(image)
            show(len(found), "")
    return Manifest.of(found)


def check_data(name: str, spec: Dataset, images: Images, shards: Sequence[Path], sheet: Path | None) -> Json:
    # Rows without files are listed with everything else, and do not end the check.
    cohort = read_cohort(spec, strict=False, name=name)
    examples = cohort.examples
    facts, signatures = _inspect([example.image.path for example in examples], images)
    audit = audit_pixels(cohort, facts, signatures)
    missing = sum(Reason.read(reason).why == Why.MISSING for _, reason in cohort.left_out)
    if missing and "missing" not in spec.allow:
        audit.problems.insert(0, f"{counted(missing, 'row')} with no file; mend them, or pass --allow missing.")
    hashes, patients = [fact["sha256"] for fact in facts], [example.patient for example in examples]
    seen = (row for folder in shards for row in in_shards(folder, hashes, patients, signatures).nonzero()[0])
    if overlap := {examples[row].name for row in seen}:
        audit.notes.append(overlap_note("The pretraining set", len(overlap)))
    targets = {key: _of_target(each, audit.of(each), flag_writer(name, key)) for key, each in cohort.by_target.items()}
    if sheet:
        shareable = [row for row in audit.usable if not facts[row].get("burned_in")]
        draw_contact_sheet(next(iter(cohort.by_target.values())), shareable, images, sheet)
    return {
        **next(iter(targets.values())),
        "images": len(audit.usable),
        "patients": len(cohort.patients(audit.usable)),
        "split": describe_split(cohort),
        "rejected": [{"image": image, "reason": reason} for image, reason in [*cohort.left_out, *audit.rejected]],
        "unlisted": cohort.unlisted,
        "duplicates": [[examples[row].name for row in group] for group in audit.duplicates],
        "conflicts": [[examples[row].name for row in group] for group in audit.conflicts],
        "in_pretraining": sorted(overlap),
        "notes": [*cohort.notes, *audit.notes],
        "problems": audit.problems,
        "targets": targets if cohort.several_targets else {},
    }


def _of_target(cohort: Cohort, audit: Audit, flag: FlagWriter) -> Json:
    def tally(rows: list[int]) -> Json:
        return {"patients": len(cohort.patients(rows)), "classes": cohort.target.tally(cohort.labels(rows))}

    return {
        "images": len(audit.usable),
        "task": cohort.task,
        **tally(audit.usable),
        "folds": [{part: tally(fold[part]) for part in PARTS} for fold in audit.folds],
        "sizes": [{part: len(fold[part]) for part in PARTS} for fold in audit.folds],
        "summary": cohort.target.describe(cohort.labels(audit.usable) or cohort.labels()),
        "advice": cohort.target.advice(flag),
    }
