"""`uwfmil check`: what a data set holds, and what is wrong with it."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from uwfmil.cohort.audit import Audit, audit_pixels
from uwfmil.cohort.cohort import Cohort, UsableImage
from uwfmil.cohort.given_splits import PARTS
from uwfmil.cohort.outcomes import flag_writer
from uwfmil.cohort.reading import read_cohort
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


def check_data(name: str, spec: Dataset, images: Images, shards: Sequence[Path], sheet: Path | None) -> Json:
    """Every finding, as --json prints them. `sheet` is where to draw a contact sheet, if anywhere."""
    # Rows without files are listed with everything else, and do not end the check.
    cohort = read_cohort(spec, strict=False, name=name)
    manifest = _inspect([image.path for image in cohort.images], images)
    audit = audit_pixels(cohort, manifest.facts, manifest.signatures)
    missing = sum(Reason.read(reason).why == Why.MISSING for _, reason in cohort.left_out)
    if missing and "missing" not in spec.allow:
        audit.problems.insert(0, f"{counted(missing, 'row')} with no file; mend them, or pass --allow missing.")
    in_pretraining = _in_pretraining(cohort, manifest, shards)
    if in_pretraining:
        audit.notes.append(overlap_note("The pretraining set", len(in_pretraining)))

    usable = cohort.usable_images(manifest.facts)
    targets = {}
    for target, its_cohort in cohort.by_target.items():
        targets[target] = _target_findings(its_cohort, audit.of(its_cohort), usable, flag_writer(name, target))
    first_target = next(iter(targets))
    if sheet:
        shareable = {}
        for row in audit.usable:
            shareable[row] = [image.file for image in usable[row] if not image.facts.get("burned_in")]
        draw_contact_sheet(cohort.by_target[first_target], shareable, images, sheet)
    return {
        **targets[first_target],
        "images": sum(map(len, usable)),
        "unit": cohort.unit,
        "examples": len(audit.usable),
        "patients": len(cohort.patients(audit.usable)),
        "split": describe_split(cohort),
        "rejected": [{"image": image, "reason": reason} for image, reason in [*cohort.left_out, *audit.rejected]],
        "unlisted": cohort.unlisted,
        "duplicates": [_names(cohort, group) for group in audit.duplicates],
        "conflicts": [_names(cohort, group) for group in audit.conflicts],
        "in_pretraining": in_pretraining,
        "notes": [*cohort.notes, *audit.notes],
        "problems": audit.problems,
        "targets": targets if cohort.several_targets else {},
    }


def _inspect(paths: list[str], images: Images) -> Manifest:
    inspected = []
    with progress("Reading images", len(paths)) as show:
        for image in map_ahead(lambda path: inspect_image(path, images), paths, cores()):
            inspected.append(image)
            show(len(inspected), "")
    return Manifest.of(inspected)


def _names(cohort: Cohort, rows: Iterable[int]) -> list[str]:
    return [cohort.examples[row].name for row in rows]


def _in_pretraining(cohort: Cohort, manifest: Manifest, shards: Sequence[Path]) -> list[str]:
    """The images whose file, patient or eye is in any of these sets of shards."""
    hashes = [fact["sha256"] for fact in manifest.facts]
    patients = [cohort.examples[row].patient for row in cohort.image_owners]
    names: set[str] = set()
    for folder in shards:
        (seen,) = in_shards(folder, hashes, patients, manifest.signatures).nonzero()
        names.update(cohort.images[image].name for image in seen)
    return sorted(names)


def _target_findings(cohort: Cohort, audit: Audit, usable: list[list[UsableImage]], flag: FlagWriter) -> Json:
    def tally(rows: list[int]) -> Json:
        return {"patients": len(cohort.patients(rows)), "classes": cohort.target.tally(cohort.labels(rows))}

    folds = []
    sizes = []
    for fold in audit.folds:
        folds.append({part: tally(fold[part]) for part in PARTS})
        sizes.append({part: len(fold[part]) for part in PARTS})
    return {
        "images": sum(len(usable[row]) for row in audit.usable),
        "examples": len(audit.usable),
        "task": cohort.task,
        **tally(audit.usable),
        "folds": folds,
        "sizes": sizes,
        "summary": cohort.target.describe(cohort.labels(audit.usable) or cohort.labels()),
        "advice": cohort.target.advice(flag),
    }
