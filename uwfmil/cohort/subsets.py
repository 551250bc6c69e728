"""Shares of a fold's labelled patients, for learning curves. Each share holds all the smaller ones."""

from collections import Counter
from collections.abc import Sequence

from uwfmil.cohort.audit import Audit
from uwfmil.cohort.cohort import Cohort
from uwfmil.core.iterables import grouped
from uwfmil.core.keys import key_of

MIN_PATIENTS = 2


def fitted_rows(cohort: Cohort, audit: Audit, fold: int, seed: int, fraction: float) -> tuple[list[int], list[int]]:
    """A run's training and validation examples. Both shrink, since a validation label costs as much as any."""
    train = audit.folds[fold]["train"]
    val = audit.folds[fold]["val"]
    if fraction < 1:
        salt = (cohort.spec.split_seed, seed, fold)
        train = _subset(cohort, train, audit.groups, fraction, salt)
        val = _subset(cohort, val, audit.groups, fraction, salt)
    return train, val


def _subset(cohort: Cohort, rows: Sequence[int], group_of: Sequence[int], fraction: float, salt: object) -> list[int]:
    """The first of each stratum's patients in a fixed order, and always one, so that no class is lost."""
    strata = dict(zip(rows, cohort.target.strata(cohort.labels(rows)), strict=True))
    stratum_sizes = Counter(stratum for row in rows for stratum in strata[row])

    def shuffled_rank(patient_rows: list[int]) -> str:
        return key_of(salt, min(cohort.examples[row].order for row in patient_rows))

    def rarest_stratum(patient_rows: list[int]) -> int:
        patient_strata = [stratum for row in patient_rows for stratum in strata[row]]
        return min(patient_strata, key=lambda stratum: (stratum_sizes[stratum], stratum))

    patients = sorted(grouped((group_of[row], row) for row in rows).values(), key=shuffled_rank)
    by_stratum = grouped((rarest_stratum(patient_rows), patient_rows) for patient_rows in patients)
    min_each = 1 if len(by_stratum) >= MIN_PATIENTS else MIN_PATIENTS
    kept = []
    for stratum_patients in by_stratum.values():
        count = max(min_each, round(fraction * len(stratum_patients)))
        for patient_rows in stratum_patients[:count]:
            kept += patient_rows
    return sorted(kept)
