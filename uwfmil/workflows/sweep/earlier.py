"""Sets a folder's tables aside when a study of other data is about to replace them.

After a change of settings, the old ones bring the old tables back at no cost. The old data may be gone for good.
"""

import time
from collections.abc import Mapping
from pathlib import Path

from uwfmil.cohort.cohort import Cohort
from uwfmil.core.errors import listed
from uwfmil.core.files import DamagedFile, file_name
from uwfmil.core.messages import say
from uwfmil.workflows.sweep.folder import SweepFolder
from uwfmil.workflows.sweep.published import EARLIER, PublishedFiles
from uwfmil.workflows.sweep.stamps import ImageStamps
from uwfmil.workflows.sweep.steps.split import SplitStep


def keep_earlier_tables(folder: SweepFolder, cohorts: Mapping[str, Cohort], stamps: ImageStamps) -> None:
    if not (folder.out / "results.csv").exists():
        return
    replaced = []
    for name, earlier in _earlier_cohorts(folder).items():
        if name not in cohorts or not _is_same_data(earlier, cohorts[name], stamps):
            replaced.append(name)
    if not replaced:
        return
    destination = _new_folder(folder.out / EARLIER, file_name("-".join(replaced)))
    PublishedFiles(folder.out).move_to(destination)
    say(f"This folder held the results of other data ({listed(replaced)}); those tables are now in {destination}.")


def _new_folder(parent: Path, name: str) -> Path:
    """Named for the time, so it may have to wait for the next second."""
    while True:
        folder = parent / f"{name}-{time.strftime('%Y-%m-%d-%H%M%S')}"
        if not folder.exists():
            folder.mkdir(parents=True)
            return folder
        time.sleep(0.2)


def _earlier_cohorts(folder: SweepFolder) -> dict[str, Cohort]:
    try:
        plan, _ = folder.ledger.current()
        return {step.dataset: folder.cohort(step.cohort) for _, step in plan.steps(SplitStep)}
    except (DamagedFile, FileNotFoundError):
        return {}


def _is_same_data(earlier: Cohort, new: Cohort, stamps: ImageStamps) -> bool:
    """Whether the new cohort has the earlier one's targets and classes, and half of its examples by name and size."""
    if not _targets(earlier) <= _targets(new):
        return False
    new_sizes = {example.order: stamps.records[example.images[0].path].size for example in new.examples}
    shared = 0
    for example in earlier.examples:
        if example.order in new_sizes:
            record = stamps.earlier.get(example.images[0].path)
            shared += record is None or record.size == new_sizes[example.order]
    return 2 * shared >= len(earlier.examples)


def _targets(cohort: Cohort) -> set[tuple[str, ...]]:
    targets = set()
    for one_target in cohort.by_target.values():
        columns = one_target.columns or [one_target.spec.label_column or "label"]
        targets.add((*columns, one_target.task, *one_target.classes))
    return targets
