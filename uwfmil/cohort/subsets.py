"""Shares of a fold's labelled patients, for learning curves. Each holds all the smaller ones."""

from collections import Counter
from collections.abc import Sequence

from uwfmil.cohort.audit import Audit
from uwfmil.cohort.cohort import Cohort
from uwfmil.core.keys import key_of
from uwfmil.imaging.repeats import members

FEWEST_PATIENTS = 2


def fitted_rows(cohort: Cohort, audit: Audit, fold: int, seed: int, fraction: float) -> tuple[list[int], list[int]]:
    """A run's training and validation rows. Both shrink, since a validation label costs as much as any."""
    parts, salt = audit.folds[fold], (cohort.spec.split_seed, seed, fold)
    if fraction == 1:
        return parts["train"], parts["val"]
    train, val = (_share(cohort, parts[part], audit.groups, fraction, salt) for part in ("train", "val"))
    return train, val


def _share(cohort: Cohort, rows: Sequence[int], roots: Sequence[int], fraction: float, salt: object) -> list[int]:
    """The first of each stratum's patients in a fixed order, and always one, so that no class is lost."""
    strata = dict(zip(rows, cohort.target.strata(cohort.labels(rows)), strict=True))
    sizes = Counter(stratum for each in strata.values() for stratum in each)
    patients = [[rows[place] for place in group] for group in members([roots[row] for row in rows])]
    patients.sort(key=lambda own: key_of(salt, min(cohort.examples[row].order for row in own)))
    queues: dict[int, list[list[int]]] = {}
    for own in patients:
        rarest = min((stratum for row in own for stratum in strata[row]), key=lambda each: (sizes[each], each))
        queues.setdefault(rarest, []).append(own)
    least = 1 if len(queues) >= FEWEST_PATIENTS else FEWEST_PATIENTS
    kept = (own for queue in queues.values() for own in queue[: max(least, round(fraction * len(queue)))])
    return sorted(row for own in kept for row in own)
