"""Intervals and paired tests from resampling patients, since one patient's eyes are not independent."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.stats.metrics import Scored

MIN_GROUPS = 5
BATCH_CELLS = 2_000_000


class Tested(NamedTuple):
    """One run's test predictions."""

    rows: Array  # which of the data set's images
    scored: Scored

    def among(self, rows: Sequence[int] | Array) -> "Tested":
        kept = np.isin(self.rows, rows)
        return Tested(self.rows[kept], Scored(*(part[kept] for part in self.scored)))


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    p: float = float("nan")


UNDEFINED = Estimate(np.nan, np.nan, np.nan)


class Resampler:
    """Draws the same patients for every run of a data set, which is what makes differences paired."""

    def __init__(self, groups: Array, rows: Array, resamples: int, seed: int = 0) -> None:
        """`groups` has a number for each image of the data set; only those of `rows` are drawn."""
        names, self.group_of = np.unique(groups[rows], return_inverse=True)
        self.count, self.resamples = len(names), resamples
        self.place = np.zeros(len(groups), np.int64)
        self.place[rows] = self.group_of
        rng = np.random.default_rng(seed)
        draws = (np.bincount(rng.integers(self.count, size=self.count), minlength=self.count) for _ in range(resamples))
        # Row 0 is the sample itself.
        self.draws = np.stack([np.ones(self.count, np.uint8), *(draw.astype(np.uint8) for draw in draws)])

    def _weights(self, rows: Array) -> Iterator[Array]:
        """How often each of these images is drawn, for as many resamples at a time as is cheap to hold."""
        step = max(1, BATCH_CELLS // len(rows))
        for start in range(0, len(self.draws), step):
            yield self.draws[start : start + step, self.place[rows]].astype(np.float64)

    def means(self, rows: Array, values: Array) -> Array:
        """Of a value for each image, on the sample and then on each resample."""
        return np.concatenate([part @ values / np.maximum(part.sum(axis=1), 1) for part in self._weights(rows)])

    def sums(self, rows: Array, values: Array) -> Array:
        """Of the columns of `values`, which has a line for each of `rows`: on the sample, then on each resample."""
        drawn, which = np.unique(self.place[rows], return_inverse=True)
        totals = np.stack([np.bincount(which, column, len(drawn)) for column in values.T], axis=1)
        step = max(1, BATCH_CELLS // len(drawn))
        return np.concatenate([self.draws[at : at + step, drawn] @ totals for at in range(0, len(self.draws), step)])

    def scores(self, scorer: Callable[[Scored, Array], dict[str, Array]], run: Tested) -> dict[str, Array]:
        parts = [scorer(run.scored, weights) for weights in self._weights(run.rows)]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def interval(self, values: Array) -> Estimate:
        """Percentiles, widened for few patients as Student's t widens a normal interval."""
        from scipy.special import ndtr

        drawn = values[1:][np.isfinite(values[1:])]
        if self.count < MIN_GROUPS or len(drawn) < self.resamples / 2:
            return Estimate(float(values[0]), np.nan, np.nan)
        tail = float(ndtr(-self._critical() * self._inflation()))
        return Estimate(float(values[0]), *np.quantile(drawn, [tail, 1 - tail]).tolist())

    def of_runs(self, runs: Sequence[Array]) -> Estimate:
        return self.interval(mean_of_runs(runs)) if runs else UNDEFINED

    def difference(self, values: Array, seed_variance: float = 0.0) -> Estimate:
        """`values` are paired differences. Resampling cannot see training's own noise, so that is added."""
        from scipy.special import stdtr

        value, drawn = float(values[0]), values[1:][np.isfinite(values[1:])]
        if self.count < MIN_GROUPS or len(drawn) < self.resamples / 2:
            return Estimate(value, np.nan, np.nan)
        error = float(np.sqrt(drawn.var(ddof=1) * self._inflation() ** 2 + seed_variance))
        p = 2 * float(stdtr(self.count - 1, -abs(value) / error)) if error > 0 else float(value == 0)
        return Estimate(value, value - self._critical() * error, value + self._critical() * error, p)

    def _critical(self) -> float:
        from scipy.special import stdtrit

        return float(stdtrit(self.count - 1, 0.975))

    def _inflation(self) -> float:
        return float(np.sqrt(self.count / (self.count - 1)))


def mean_of_runs(values: Sequence[Array]) -> Array:
    """The table's mean, in each resample. A run whose own value is undefined is left out of all of them."""
    defined = [run for run in values if np.isfinite(run[0])] or list(values)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanmean(defined, axis=0)


def holm(p_values: Sequence[float]) -> list[float]:
    adjusted, highest = [float("nan")] * len(p_values), 0.0
    order = sorted((i for i, p in enumerate(p_values) if np.isfinite(p)), key=lambda i: p_values[i])
    for rank, index in enumerate(order):
        adjusted[index] = highest = min(1.0, max(highest, (len(order) - rank) * p_values[index]))
    return adjusted
