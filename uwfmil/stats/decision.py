"""From a head's outputs to probabilities and a class. Fitted on held-out images, never on the test set."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.stats.metrics import Scored

# Bounded, because a small validation set that separates perfectly would drive it to zero.
TEMPERATURES = np.geomspace(0.2, 20, 101)


class Decider(ABC):
    """From a head's outputs to what is said of an image. Each is a dataclass, and is stored as its fields."""

    @abstractmethod
    def probabilities(self, outputs: Array) -> Array: ...

    @abstractmethod
    def predicted(self, outputs: Array) -> Array: ...

    def scored(self, outputs: Array, truth: Array) -> Scored:
        return Scored(truth, self.predicted(outputs), self.probabilities(outputs))


@dataclass(frozen=True)
class Decision(Decider):
    temperature: float = 1.0
    threshold: float | None = None  # binary: the positive class from this probability up
    cuts: list[float] = field(default_factory=list)  # ordinal: where one grade's scores end
    slopes: list[float] = field(default_factory=list)  # ordinal: each class's logit is linear in the score
    offsets: list[float] = field(default_factory=list)

    def probabilities(self, outputs: Array) -> Array:
        logits = outputs.astype(np.float64)
        if self.slopes:
            logits = logits * self.slopes + self.offsets
        elif logits.shape[1] == 1:
            logits = np.hstack([np.zeros_like(logits), logits])
        odds = np.exp((logits - logits.max(axis=1, keepdims=True)) / self.temperature)
        return odds / odds.sum(axis=1, keepdims=True)

    def predicted(self, outputs: Array) -> Array:
        if self.cuts:
            return np.searchsorted(self.cuts, outputs[:, 0].astype(np.float64))
        if self.threshold is not None:
            return (self.probabilities(outputs)[:, 1] >= self.threshold).astype(np.int64)
        return self.probabilities(outputs).argmax(axis=1)


def fit_decision(outputs: Array, truth: Array, classes: int, *, ordinal: bool, calibrate: bool) -> Decision:
    """`ordinal` outputs are one score that rises with the class; others are logits."""
    decision = _ordinal(outputs[:, 0].astype(np.float64), truth, classes) if ordinal else Decision()
    if calibrate:
        trials = [replace(decision, temperature=float(temperature)) for temperature in TEMPERATURES]
        decision = min(trials, key=lambda trial: log_loss(trial.probabilities(outputs), truth))
    if classes == 2:
        decision = replace(decision, threshold=best_threshold(decision.probabilities(outputs)[:, 1], truth))
    return decision


def agreed_class(decisions: Sequence[Decision], outputs: Sequence[Array]) -> int:
    """Of one image: the mean output against the mean threshold, or against the median cut points."""
    if decisions[0].cuts:
        cuts = np.median([decision.cuts for decision in decisions], axis=0)
        return int(np.searchsorted(cuts, np.mean(outputs, dtype=np.float64)))
    shares = np.mean([one.probabilities(output)[0] for one, output in zip(decisions, outputs, strict=True)], axis=0)
    if thresholds := [decision.threshold for decision in decisions if decision.threshold is not None]:
        return int(shares[1] >= np.mean(thresholds))
    return int(shares.argmax())


def log_loss(probabilities: Array, truth: Array) -> float:
    return float(-np.log(np.maximum(probabilities[np.arange(len(truth)), truth], 1e-300)).mean())


def candidate_thresholds(scores: Array, truth: Array) -> tuple[Array, Array, Array]:
    """Below, between and above the scores; and how many positives and how many negatives lie under each."""
    values, places = np.unique(scores, return_inverse=True)
    middles = np.maximum((values[:-1] + values[1:]) / 2, np.nextafter(values[:-1], 2))
    under = [np.r_[0, np.bincount(places, truth == side).cumsum()] for side in (1, 0)]
    return np.r_[values[0] / 2, middles, np.nextafter((values[-1] + 1) / 2, 2)], under[0], under[1]


def _nearest_a_half(candidates: Array, gains: Array) -> float:
    best = candidates[gains == gains.max()]
    return float(best[np.abs(best - 0.5).argmin()])


def best_threshold(scores: Array, truth: Array) -> float:
    """The most accurate. Of equals, the nearest to one half."""
    candidates, missed, cleared = candidate_thresholds(scores, truth)
    return _nearest_a_half(candidates, cleared - missed)


def best_f1_threshold(scores: Array, truth: Array) -> float:
    candidates, missed, cleared = candidate_thresholds(scores, truth)
    hits = missed[-1] - missed
    return _nearest_a_half(candidates, 2 * hits / (2 * hits + missed + cleared[-1] - cleared))


def _ordinal(scores: Array, truth: Array, classes: int) -> Decision:
    """Cut points give each grade its share of the images, which undoes a regression's pull to the middle.

    Probabilities take each class's scores as normal, with one spread and evenly spaced means.
    """
    counts = np.bincount(truth, minlength=classes)
    below = counts.cumsum()[:-1] / len(truth)
    # A grade at either end that has no images is put out of any score's reach.
    cuts = (
        np.select([below == 0, below == 1], [-1e30, 1e30], np.quantile(scores, below)).tolist() if classes > 2 else []
    )
    centred = truth - truth.mean()
    # Kept positive, so that a higher score never means a lower grade.
    step = max(centred @ scores / (centred @ centred), 0.01 * scores.std())
    means = scores.mean() + step * (np.arange(classes) - truth.mean())
    spread = max(float(np.mean((scores - means[truth]) ** 2)), (step / 4) ** 2, 1e-12)
    offsets = np.log(counts + 0.5) - means**2 / (2 * spread)
    return Decision(cuts=cuts, slopes=(means / spread).tolist(), offsets=offsets.tolist())
