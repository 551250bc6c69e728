"""The answers to a yes-or-no clinical question, and the threshold that meets a sensitivity or a specificity."""

import math
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array

# Each proportion, as the cell that it counts and the other cell of its denominator.
PROPORTIONS = {"sensitivity": ("tp", "fn"), "specificity": ("tn", "fp"), "ppv": ("tp", "fp"), "npv": ("tn", "fn")}
MIN_PROBABILITY = 1e-12  # probabilities are kept this far from 0 and 1, so that their logits are finite
ROUNDING = 1e-9  # 1 - 0.9 is a little under 0.1 in floating point


class Answers(NamedTuple):
    """The truth and a model's answer for one yes-or-no question. Each field is [cases]."""

    positive: Array  # the truth
    score: Array  # the probability of yes
    predicted: Array

    def at(self, threshold: float) -> "Answers":
        return self._replace(predicted=self.score >= np.float64(threshold))

    def take(self, kept: Array) -> "Answers":
        return Answers(*(field[kept] for field in self))

    def cells(self) -> dict[str, Array]:
        """For each cell of the two-by-two table, which cases are in it."""
        return {
            "tp": self.positive & self.predicted,
            "fp": ~self.positive & self.predicted,
            "fn": self.positive & ~self.predicted,
            "tn": ~self.positive & ~self.predicted,
        }


class OperatingPoint(NamedTuple):
    """A threshold that was set for a sensitivity or a specificity. A score at or above it is called positive."""

    threshold: float
    cases: int  # how many it was set on: the positives for a sensitivity, the negatives for a specificity
    note: str  # empty, unless the cases were too few and the threshold errs on the safe side


def worst_of_each(answers: Answers, units: Array) -> tuple[Array, Answers]:
    """Joins the cases of each unit (an eye or a patient), which takes its worst label and its highest score.

    Also returns the index of one case of each unit.
    """
    order = np.argsort(units, kind="stable")
    starts = np.flatnonzero(np.r_[True, np.diff(units[order]) != 0])
    worst = Answers(*(np.maximum.reduceat(field[order], starts) for field in answers))
    return order[starts], worst


def threshold_for(kind: str, share: float, answers: Answers, patients: Array, likeness: float = 1) -> OperatingPoint:
    """The threshold at which new cases reach `share`, on average over draws of the held-out cases in `answers`.

    `kind` is "sensitivity" or "specificity". `patients` has a number for each case: cases that share one
    are not independent, and count for less. `likeness` is as in `effective_count`.
    """
    if kind == "sensitivity":
        scores = answers.score[answers.positive].astype(np.float64)
        patients = patients[answers.positive]
        threshold = _lower_bound(scores, patients, share, likeness)
    else:
        # The mirror image: negatives must stay strictly under the threshold.
        scores = answers.score[~answers.positive].astype(np.float64)
        patients = patients[~answers.positive]
        bound = 1 - _lower_bound(1 - scores, patients, share, likeness)
        threshold = bound + np.finfo(np.float64).eps
    return OperatingPoint(float(threshold), len(scores), _shortfall(kind, share, patients, threshold))


def effective_count(patients: Array, likeness: float = 1) -> float:
    """How many independent cases these are worth (Kish's formula). `likeness` is the correlation of a patient's."""
    if not len(patients):
        return 0.0
    sizes = np.unique(patients, return_counts=True)[1]
    return float(sizes.sum() ** 2 / (likeness * (sizes**2).sum() + (1 - likeness) * sizes.sum()))


def patients_needed(share: float) -> int:
    """The lowest of n scores has 1 / (n + 1) of new ones under it, so fewer than this cannot reach `share`."""
    return math.ceil(share / (1 - share) - ROUNDING)


def _lower_bound(scores: Array, patients: Array, share: float, likeness: float) -> float:
    """A probability that `share` of new scores are expected to reach, and that `share` of these do."""
    count = effective_count(patients, likeness)
    if count < patients_needed(share):
        return _extrapolated_bound(scores, patients, share, count)

    # The k-th lowest of n independent scores has k / (n + 1) of new ones under it on average, whatever their
    # distribution. A plain quantile would miss more. With several scores a patient, a rank spans several scores.
    rank = max((1 - share) * (count + 1), 1)
    missed = math.floor((rank - 1) * len(scores) / count + ROUNDING)
    return float(np.sort(scores)[missed])


def _extrapolated_bound(scores: Array, patients: Array, share: float, count: float) -> float:
    """A bound under the lowest score, for patients too few (they are worth `count`) for any of their scores to serve.

    As in Hanson and Koopmans' tolerance limits, it lies a multiple of the logits' range under the lowest logit.
    That holds for any log-concave distribution function, such as the normal, the logistic or the exponential.
    With no range to go by, the bound is 0, which every score reaches.
    """
    from scipy.optimize import brentq

    if count < 2:
        return 0.0
    lowest_of_each = [scores[patients == patient].min() for patient in np.unique(patients)]
    lowest = _logit(min(lowest_of_each))
    spread = _logit(max(lowest_of_each)) - lowest
    if spread == 0:
        return 0.0

    def excess_misses(multiple: float) -> float:
        """Under an exponential tail, which is the worst that is log-concave."""
        log_ratio = math.lgamma(2 + multiple) + math.lgamma(count) - math.lgamma(count + 1 + multiple)
        return count / (count + 1) * math.exp(log_ratio) - (1 - share)

    multiple = 0.0
    if excess_misses(0) > 0:
        multiple = brentq(excess_misses, 0, 1 / (1 - share))
    return min(_expit(lowest - multiple * spread), float(scores.min()))


def _logit(probability: float) -> float:
    probability = min(max(probability, MIN_PROBABILITY), 1 - MIN_PROBABILITY)
    return math.log(probability / (1 - probability))


def _expit(logit: float) -> float:
    return float(np.exp(-np.logaddexp(0, -logit)))


def _shortfall(kind: str, share: float, patients: Array, threshold: float) -> str:
    """What to tell the user where the patients were too few."""
    count = effective_count(patients)
    if count >= patients_needed(share):
        return ""
    if kind == "sensitivity":
        cases = "positive"
        remedy = "the threshold was set under its lowest score to be safe, which costs specificity"
    else:
        cases = "negative"
        remedy = "the threshold was set over its highest score to be safe, which costs sensitivity"
    if threshold <= 0:
        remedy = "every case is called positive"
    elif threshold > 1:
        remedy = "no case is called positive"
    has = "has" if count == len(np.unique(patients)) else "is worth"
    return (
        f"a validation set is too small to hold a {kind} of {share:g} at any of its own scores (that takes "
        f"{patients_needed(share)} {cases} patients, and it {has} {math.floor(count)}), so {remedy}"
    )


def net_benefit(answers: Answers, thresholds: Array) -> Array:
    """At each threshold, the net benefit of acting on the cases that reach it, in true positives a case."""

    def reaching(scores: Array) -> Array:
        return len(scores) - np.searchsorted(np.sort(scores), thresholds)

    true_positives = reaching(answers.score[answers.positive])
    false_positives = reaching(answers.score[~answers.positive])
    odds = thresholds / (1 - thresholds)
    return (true_positives - false_positives * odds) / len(answers.score)
