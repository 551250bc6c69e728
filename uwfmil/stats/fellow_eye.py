"""Blends an eye's outputs with its fellow eye's, where held-out outputs show that the disease is of both eyes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array

MIN_PATIENTS = 10  # with both eyes. A standard error from fewer says little
MIN_STANDARD_ERRORS = 1.5  # that the fellow's slope must be above zero
MAX_SHARE = 0.5  # an eye's own images always count for at least as much
ARRAY_PREFIX = "fellow."  # of its arrays in a model's file

Fellows = Sequence[Sequence[int]]  # for each example, the indices of its fellow eye's examples


class FellowBlend(NamedTuple):
    """A weighted mean of two eyes' outputs. Each field has a number for each output.

    A mean varies less than its parts, so it is widened again. One set of thresholds then also suits an eye that has
    no fellow, which keeps its own outputs.
    """

    share: Array  # the fellow's, from 0 to MAX_SHARE
    centre: Array
    widening: Array

    def apply(self, outputs: Array, fellows: Fellows) -> Array:
        """`outputs` is [examples, outputs], and so is the result."""
        paired, of_fellow = _fellow_means(outputs, fellows)
        mean = (1 - self.share) * outputs[paired] + self.share * of_fellow
        blended = outputs.copy()
        blended[paired] = self.centre + self.widening * (mean - self.centre)
        return blended

    def arrays(self) -> dict[str, Array]:
        return {ARRAY_PREFIX + name: value for name, value in self._asdict().items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "FellowBlend | None":
        """None for a model that reads each eye alone."""
        if ARRAY_PREFIX + "share" not in arrays:
            return None
        return cls(*(arrays[ARRAY_PREFIX + name] for name in cls._fields))


def fellows_among(rows: Array, fellows: Fellows) -> list[list[int]]:
    """From a cohort's fellows to those of some of its rows, as indices into `rows`. Any others are left out."""
    index_of = {row: index for index, row in enumerate(rows.tolist())}
    return [[index_of[fellow] for fellow in fellows[row] if fellow in index_of] for row in index_of]


def can_fit_blend(fellows: Fellows, groups: Array) -> bool:
    is_paired = np.array([bool(rows) for rows in fellows])
    return len(np.unique(groups[is_paired])) >= MIN_PATIENTS


def fit_blend(held_out: Array, wanted: Array, fellows: Fellows, groups: Array) -> FellowBlend | None:
    """`held_out` and `wanted` are [examples, outputs]. None where the fellow eye adds nothing to any output."""
    paired, of_fellow = _fellow_means(held_out, fellows)
    own = held_out[paired]
    columns = zip(own.T, of_fellow.T, wanted[paired].T, strict=True)
    share = np.array([_fellows_share(*column, groups[paired]) for column in columns])
    if not share.any():
        return None
    spread = ((1 - share) * own + share * of_fellow).std(axis=0)
    widening = np.divide(own.std(axis=0), spread, out=np.ones_like(share), where=spread > 0)
    return FellowBlend(share, own.mean(axis=0), widening)


def _fellow_means(outputs: Array, fellows: Fellows) -> tuple[list[int], Array]:
    """The examples that have a fellow, and the mean outputs of each one's."""
    paired = [index for index, rows in enumerate(fellows) if rows]
    means = [outputs[list(fellows[index])].mean(axis=0) for index in paired]
    return paired, np.reshape(means, (len(paired), outputs.shape[1]))


def _fellows_share(own: Array, fellow: Array, wanted: Array, groups: Array) -> float:
    """By least squares on both eyes' outputs, with a standard error that counts each patient once."""
    x = np.stack([own - own.mean(), fellow - fellow.mean()], axis=1)
    y = wanted - wanted.mean()
    influence = np.linalg.pinv(x)  # [2, examples]
    slopes = influence @ y
    _, patients = np.unique(groups, return_inverse=True)
    standard_error = np.linalg.norm(np.bincount(patients, influence[1] * (y - x @ slopes)))

    own_slope, fellow_slope = slopes
    if own_slope <= 0 or fellow_slope <= MIN_STANDARD_ERRORS * standard_error:
        return 0.0
    return float(min(fellow_slope / (own_slope + fellow_slope), MAX_SHARE))
