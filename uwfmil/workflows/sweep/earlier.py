"""Sets a folder's tables aside when a study of other data is about to replace them."""

import time
from collections.abc import Mapping
from contextlib import suppress

from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.folders import OUTPUT_MARK
from uwfmil.core.errors import listed
from uwfmil.core.files import DamagedFile, file_name
from uwfmil.core.messages import say
from uwfmil.report.tables.csv_files import TABLE_FILES
from uwfmil.workflows.sweep.folder import SweepFolder
from uwfmil.workflows.sweep.stamps import Known, Stamps, size_in
from uwfmil.workflows.sweep.steps.merge import REPORT_FOLDERS
from uwfmil.workflows.sweep.steps.split import SplitStep


def keep_earlier_tables(folder: SweepFolder, cohorts: Mapping[str, Cohort], stamps: Stamps) -> None:
    out = folder.out
    if not (out / "results.csv").exists() or not (names := _replaced(folder, cohorts, stamps)):
        return
    place = out / "earlier" / f"{file_name('-'.join(names))}-{time.strftime('%Y-%m-%d-%H%M%S')}"
    place.mkdir(parents=True)
    ours = [*TABLE_FILES, "report.html", *(name for name in REPORT_FOLDERS if (out / name / OUTPUT_MARK).exists())]
    for name in ours:
        with suppress(FileNotFoundError):
            (out / name).rename(place / name)
    say(f"This folder held the results of other data ({listed(names)}); those tables are now in {place}.")


def _replaced(folder: SweepFolder, cohorts: Mapping[str, Cohort], stamps: Stamps) -> list[str]:
    try:
        before = {step.dataset: folder.cohort(step.cohort) for _, step in folder.ledger.current()[0].steps(SplitStep)}
    except (DamagedFile, FileNotFoundError):
        return []
    return [name for name, old in before.items() if name not in cohorts or not _is_kept(old, cohorts[name], stamps)]


def _is_kept(old: Cohort, new: Cohort, stamps: Stamps) -> bool:
    """Whether the new one has its targets, with the same classes, and at least half of its images by name and size."""

    def targets(cohort: Cohort) -> set[tuple[object, ...]]:
        every = cohort.by_target.values()
        return {(*(each.columns or [each.spec.label_column or "label"]), each.task, *each.classes) for each in every}

    sizes, unknown = (
        {example.order: size_in(stamps.known[example.image.path].stamp) for example in new.examples},
        Known("", ""),
    )
    earlier = (
        (example.order, size_in(stamps.before.get(example.image.path, unknown).stamp)) for example in old.examples
    )
    same = sum(order in sizes and size in ("", sizes[order]) for order, size in earlier)
    return targets(old) <= targets(new) and 2 * same >= len(old.examples)
