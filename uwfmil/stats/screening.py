"""The figures of a yes-or-no question, and the threshold that meets a target."""

from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array

# Each proportion, as the cell that it counts and the other cell of its denominator.
PROPORTIONS = {"sensitivity": ("tp", "fn"), "specificity": ("tn", "fp"), "ppv": ("tp", "fp"), "npv": ("tn", "fn")}
MIN_PROBABILITY = 1e-12  # probabilities are kept this far from 0 and 1, so that their logits are finite


class Answers(NamedTuple):
    positive: Array
    score: Array  # the probability of yes
    predicted: Array

    def at(self, threshold: float) -> "Answers":
        return self._replace(predicted=self.score >= threshold)

    def take(self, kept: Array) -> "Answers":
        return Answers(*(part[kept] for part in self))

    def cells(self) -> dict[str, Array]:
        yes, said = self.positive, self.predicted
        return {"tp": yes & said, "fp": ~yes & said, "fn": yes & ~said, "tn": ~yes & ~said}


def worst_of_each(answers: Answers, units: Array) -> tuple[Array, Answers]:
    """An eye or a patient is as bad as its worst image. Also returns the place of one image of each."""
    order = np.argsort(units, kind="stable")
    starts = np.flatnonzero(np.r_[True, np.diff(units[order]) != 0])
    return order[starts], Answers(*(np.maximum.reduceat(part[order], starts) for part in answers))


def threshold_for(kind: str, share: float, answers: Answers) -> tuple[float, int]:
    """The threshold for a sensitivity or a specificity, and how many cases it rests on. NaN if on none."""
    if kind == "sensitivity":
        scores = answers.score[answers.positive]
        return _keeping(share, scores), len(scores)
    scores = answers.score[~answers.positive]
    return float(np.nextafter(-_keeping(share, -scores), np.inf)), len(scores)


def _keeping(share: float, scores: Array) -> float:
    """A cut that `share` of these scores reach, and that the same share of new ones can be expected to.

    The k-th lowest of n scores has k / (n + 1) of new ones below it. The plain quantile would miss more.
    """
    if not len(scores):
        return float("nan")
    highest = np.sort(scores)[int((1 - share) * len(scores) + 1e-9)]
    return float(min(highest, np.quantile(scores, 1 - share, method="weibull")))


def cases_needed(share: float) -> int:
    """With fewer, the threshold hangs on the single most extreme case."""
    return round(2 / (1 - share))


def net_benefit(answers: Answers, thresholds: Array) -> Array:
    """Of acting from each probability up, in true positives a case."""
    hits, alarms = (
        len(scores) - np.searchsorted(np.sort(scores), thresholds)
        for scores in (answers.score[answers.positive], answers.score[~answers.positive])
    )
    return (hits - alarms * thresholds / (1 - thresholds)) / len(answers.score)
