"""Intervals and paired tests from resampling patients, since one patient's eyes are not independent.

A statistic travels as an array of [1 + resamples]: its value on the sample, and then on each resample.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.stats.metrics import Scored

MIN_GROUPS = 5  # fewer patients than this give no interval
BATCH_CELLS = 2_000_000  # how many weights are held at a time


class Tested(NamedTuple):
    """Predictions for some of a cohort's examples."""

    rows: Array  # which examples
    scored: Scored

    def among(self, rows: Sequence[int] | Array) -> "Tested":
        kept = np.isin(self.rows, rows)
        return Tested(self.rows[kept], Scored(*(field[kept] for field in self.scored)))


def pooled(parts: Sequence[Tested]) -> Tested:
    """Several sets of predictions as one, such as the test folds of a seed."""
    fields = zip(*(part.scored for part in parts), strict=True)
    scored = Scored(*(np.concatenate(field) for field in fields))
    return Tested(np.concatenate([part.rows for part in parts]), scored)


class Estimate(NamedTuple):
    """A value with its 95% interval, and for a difference its p-value. What is undefined is NaN."""

    value: float
    low: float
    high: float
    p: float = float("nan")


UNDEFINED = Estimate(np.nan, np.nan, np.nan)


class Resampler:
    """A fixed set of bootstrap draws of patients. Every run of a data set gets the same, so differences are paired."""

    def __init__(self, groups: Array, rows: Array, resamples: int, seed: int = 0) -> None:
        """`groups` has a patient's number for each example of the data set. Only the patients of `rows` are drawn."""
        patients, numbers = np.unique(groups[rows], return_inverse=True)
        self.count = len(patients)
        self.resamples = resamples
        self.group_of = np.zeros(len(groups), np.int64)  # each example's column in `draws`
        self.group_of[rows] = numbers

        # [1 + resamples, patients]: how often each is drawn. Row 0 is the sample itself.
        self.draws = np.ones((1 + resamples, self.count), np.uint8)
        rng = np.random.default_rng(seed)
        for draw in self.draws[1:]:
            draw[:] = np.bincount(rng.integers(self.count, size=self.count), minlength=self.count)

    def _weights(self, columns: Array) -> Iterator[Array]:
        """Those columns of `draws`, for as many resamples at a time as is cheap to hold."""
        batch = max(1, BATCH_CELLS // len(columns))
        for start in range(0, len(self.draws), batch):
            yield self.draws[start : start + batch, columns].astype(np.float64)

    def weights(self, rows: Array) -> Iterator[Array]:
        """How often each of `rows` is drawn, as batches of [resamples, rows]. The first is the sample itself."""
        return self._weights(self.group_of[rows])

    def sums(self, rows: Array, values: Array) -> Array:
        """The column totals of `values`, which is [rows, columns], as [1 + resamples, columns]."""
        patients, patient_of = np.unique(self.group_of[rows], return_inverse=True)
        by_patient = np.stack([np.bincount(patient_of, column, len(patients)) for column in values.T], axis=1)
        return np.concatenate([weights @ by_patient for weights in self._weights(patients)])

    def means(self, rows: Array, values: Array) -> Array:
        """The mean of a value for each of `rows`. It is NaN in a resample that draws none of them."""
        totals, counts = self.sums(rows, np.column_stack([values, np.ones(len(rows))])).T
        with np.errstate(invalid="ignore"):
            return totals / counts

    def scores(self, scorer: Callable[[Scored, Array], dict[str, Array]], run: Tested) -> dict[str, Array]:
        """Each metric that `scorer` computes from predictions and weights."""
        batches = [scorer(run.scored, weights) for weights in self.weights(run.rows)]
        return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}

    def interval(self, values: Array) -> Estimate:
        """Percentiles, widened for few patients as Student's t widens a normal interval."""
        from scipy.special import ndtr

        value = float(values[0])
        drawn = self._defined_resamples(values)
        if drawn is None:
            return Estimate(value, np.nan, np.nan)
        tail = float(ndtr(-self._critical_t() * self._inflation()))
        low, high = np.quantile(drawn, [tail, 1 - tail]).tolist()
        return Estimate(value, low, high)

    def of_runs(self, runs: Sequence[Array]) -> Estimate:
        """The mean of a statistic over runs or seeds, with its interval."""
        if not runs:
            return UNDEFINED
        return self.interval(mean_of_runs(runs))

    def difference(self, values: Array, training_variance: float = 0.0) -> Estimate:
        """`values` are paired differences. Resampling cannot see training's own noise, so that is added."""
        from scipy.special import stdtr

        value = float(values[0])
        drawn = self._defined_resamples(values)
        if drawn is None:
            return Estimate(value, np.nan, np.nan)
        error = float(np.sqrt(drawn.var(ddof=1) * self._inflation() ** 2 + training_variance))
        if error == 0:
            return Estimate(value, value, value, p=float(value == 0))
        p = 2 * float(stdtr(self.count - 1, -abs(value) / error))
        margin = self._critical_t() * error
        return Estimate(value, value - margin, value + margin, p)

    def _defined_resamples(self, values: Array) -> Array | None:
        """None where they, or the patients, are too few for an interval."""
        drawn = values[1:][np.isfinite(values[1:])]
        if self.count < MIN_GROUPS or len(drawn) < self.resamples / 2:
            return None
        return drawn

    def _critical_t(self) -> float:
        from scipy.special import stdtrit

        return float(stdtrit(self.count - 1, 0.975))

    def _inflation(self) -> float:
        """The bootstrap's variance is too small by a factor of (n - 1) / n."""
        return float(np.sqrt(self.count / (self.count - 1)))


def mean_of_runs(values: Sequence[Array]) -> Array:
    """The mean over runs, in each resample. A run whose own value is undefined is left out of all of them."""
    defined = [run for run in values if np.isfinite(run[0])] or list(values)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanmean(defined, axis=0)


def seed_variance(by_seed: Sequence[float]) -> float:
    """The variance of the mean over those seeds whose value is defined. One seed cannot show it."""
    defined = [value for value in by_seed if np.isfinite(value)]
    if len(defined) < 2:
        return 0.0
    return float(np.var(defined, ddof=1)) / len(defined)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's adjustment for many tests. An undefined p-value stays so, and does not count as a test."""
    defined = [index for index, p in enumerate(p_values) if np.isfinite(p)]
    adjusted = [float("nan")] * len(p_values)
    highest = 0.0
    for rank, index in enumerate(sorted(defined, key=lambda index: p_values[index])):
        highest = max(highest, (len(defined) - rank) * p_values[index])
        adjusted[index] = min(1.0, highest)
    return adjusted
