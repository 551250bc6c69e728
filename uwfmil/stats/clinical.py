"""The figures of one yes-or-no clinical question, with intervals by patient.

A seed's folds are pooled, so that each patient counts once, and seeds are averaged. One model's answers are one seed.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.files import Json
from uwfmil.stats.bootstrap import Resampler
from uwfmil.stats.calibration import calibration
from uwfmil.stats.screening import PROPORTIONS, Answers, worst_of_each

COUNTS = ("tp", "fp", "fn", "tn")  # the cells of the two-by-two table
TAIL = 0.025  # on each side of a 95% interval


class Cases(NamedTuple):
    """The tested images, eyes or patients of one seed, with the answers for them."""

    rows: Array  # one example of each case
    answers: Answers


def cases_of(rows: Array, answers: Answers, units: Array) -> Cases:
    """The answers for the examples in `rows`, joined by unit. `units` has a number for each example of the cohort."""
    one_of_each, worst = worst_of_each(answers, units[rows])
    return Cases(rows[one_of_each], worst)


def clinical_figures(resampler: Resampler, seeds: Sequence[Cases]) -> Iterator[Json]:
    """For each metric: its name, its mean over the seeds, and the two ends of its interval. A count has none."""
    resampled = [_resampled(resampler, cases) for cases in seeds]
    for metric in resampled[0]:
        value, low, high, _ = resampler.of_runs([values[metric] for values in resampled])
        if metric in (*PROPORTIONS, "auroc") and value in (0, 1) and not np.isnan(low):
            # No resample can differ, so the interval is Clopper and Pearson's.
            edge = TAIL ** (1 / _trials(resampler, seeds, metric))
            if value == 1:
                low = edge
            else:
                high = 1 - edge
        yield {"metric": metric, "value": value, "low": low, "high": high}

    for cell in COUNTS:
        count = float(np.mean([cases.answers.cells()[cell].sum() for cases in seeds]))
        yield {"metric": cell, "value": int(count) if count.is_integer() else count, "low": np.nan, "high": np.nan}


def _trials(resampler: Resampler, seeds: Sequence[Cases], metric: str) -> int:
    """How many independent trials a figure rests on: in the seed that has the fewest, of those that have any.

    For a proportion, a trial is a patient in its denominator. For the AUROC, it is a positive patient and a negative.
    """

    def patients(rows: Array) -> int:
        return len(np.unique(resampler.group_of[rows]))

    counts = []
    for rows, answers in seeds:
        if metric == "auroc":
            counts.append(min(patients(rows[answers.positive]), patients(rows[~answers.positive])))
        else:
            cells = answers.cells()
            counted, other = PROPORTIONS[metric]
            counts.append(patients(rows[cells[counted] | cells[other]]))
    return min(count for count in counts if count)


def _resampled(resampler: Resampler, cases: Cases) -> dict[str, Array]:
    """Each metric on the sample, and then on each resample."""
    answers = cases.answers
    metrics = resampled_proportions(resampler, cases)
    metrics["brier"] = resampler.means(cases.rows, (answers.score - answers.positive) ** 2)
    with np.errstate(invalid="ignore", divide="ignore"):
        metrics |= calibration(answers, partial(resampler.sums, cases.rows))
        metrics["auroc"] = _resampled_auroc(resampler, cases)
    return metrics


def resampled_proportions(resampler: Resampler, cases: Cases) -> dict[str, Array]:
    """Sensitivity, specificity, PPV and NPV on the sample, and then on each resample."""
    cells = cases.answers.cells()
    sums = resampler.sums(cases.rows, np.column_stack(list(cells.values())))
    totals = dict(zip(cells, sums.T, strict=True))
    proportions = {}
    with np.errstate(invalid="ignore"):
        for name, (counted, other) in PROPORTIONS.items():
            proportions[name] = totals[counted] / (totals[counted] + totals[other])
    return proportions


def _resampled_auroc(resampler: Resampler, cases: Cases) -> Array:
    """The share of pairs of a positive and a negative case that the scores put in order. A tie counts as half.

    The scores are ranked once for all the resamples, since a sweep asks this of every question, level and subgroup.
    """
    positive, score, _ = cases.answers
    positives = np.flatnonzero(positive)
    negatives = np.flatnonzero(~positive)
    negatives = negatives[np.argsort(score[negatives])]
    under = np.searchsorted(score[negatives], score[positives], side="left")  # how many negatives, for each positive
    under_or_tied = np.searchsorted(score[negatives], score[positives], side="right")

    batches = []
    for weights in resampler.weights(cases.rows[np.r_[positives, negatives]]):
        of_positives, of_negatives = np.hsplit(weights, [len(positives)])
        lowest = np.pad(of_negatives.cumsum(axis=1), [(0, 0), (1, 0)])  # column k: the weight of the k lowest negatives
        in_order = (of_positives * (lowest[:, under] + lowest[:, under_or_tied])).sum(axis=1) / 2
        batches.append(in_order / (of_positives.sum(axis=1) * lowest[:, -1]))
    return np.concatenate(batches)
