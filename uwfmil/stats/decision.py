"""From a head's outputs to probabilities and a class. A rule is fitted to held-out examples, never to the test set."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.stats.metrics import Scored

TEMPERATURES = np.geomspace(0.2, 20, 101)
# No cohort can show that a class is impossible, so a fitted probability is never nearer than this to 0 or 1.
PROBABILITY_FLOOR = 1e-4
OUT_OF_REACH = 1e30  # a cut point that no score passes


class DecisionRule(ABC):
    """A rule that turns a head's outputs into a prediction. Each is a dataclass, and is stored as its fields."""

    @abstractmethod
    def probabilities(self, outputs: Array) -> Array:
        """From [examples, outputs] to [examples, classes]."""

    @abstractmethod
    def predicted(self, outputs: Array) -> Array:
        """Each example's predicted label."""

    def scored(self, outputs: Array, truth: Array) -> Scored:
        return Scored(truth, self.predicted(outputs), self.probabilities(outputs))


@dataclass(frozen=True)
class ClassRule(DecisionRule):
    """The rule for a target that has one class for each example."""

    temperature: float = 1.0
    threshold: float | None = None  # binary: the positive class from this probability up
    cuts: list[float] = field(default_factory=list)  # ordinal: the scores at which one grade gives way to the next
    slopes: list[float] = field(default_factory=list)  # each class's logit is its slope × the output + its offset
    offsets: list[float] = field(default_factory=list)
    floor: float = 0.0  # the lowest probability that a class can get

    def probabilities(self, outputs: Array) -> Array:
        logits = outputs.astype(np.float64)
        if self.slopes:
            logits = logits * self.slopes + self.offsets
        elif logits.shape[1] == 1:  # the positive class's logit alone
            logits = np.hstack([np.zeros_like(logits), logits])
        odds = np.exp((logits - logits.max(axis=1, keepdims=True)) / self.temperature)
        probabilities = odds / odds.sum(axis=1, keepdims=True)
        # Mixing with an even spread, unlike clipping, keeps the examples in their order.
        classes = probabilities.shape[1]
        return self.floor + (1 - classes * self.floor) * probabilities

    def predicted(self, outputs: Array) -> Array:
        if self.cuts:
            return np.searchsorted(self.cuts, outputs[:, 0].astype(np.float64))
        if self.threshold is not None:
            return (self.probabilities(outputs)[:, 1] >= self.threshold).astype(np.int64)
        return self.probabilities(outputs).argmax(axis=1)


def fit_decision(outputs: Array, truth: Array, classes: int, *, ordinal: bool, calibrate: bool) -> ClassRule:
    """`ordinal` outputs are one score that rises with the class. Other outputs are logits."""
    decision = ClassRule()
    if ordinal:
        decision = _fit_ordinal(outputs[:, 0].astype(np.float64), truth, classes)
    if calibrate:
        decision = _fit_temperature(decision, outputs, truth, classes)
    if classes == 2:
        positive = decision.probabilities(outputs)[:, 1]
        decision = replace(decision, threshold=best_threshold(positive, truth))
    return decision


def _fit_ordinal(scores: Array, truth: Array, classes: int) -> ClassRule:
    """Cut points give each grade its share of the examples, which undoes a regression's pull to the middle.

    Probabilities take each class's scores as normal, with one variance and evenly spaced means.
    """
    counts = np.bincount(truth, minlength=classes)
    cuts = []
    if classes > 2:
        share_below = counts.cumsum()[:-1] / len(truth)
        quantiles = np.quantile(scores, share_below)
        # A grade at either end that has no examples is never predicted.
        cuts = np.select([share_below == 0, share_below == 1], [-OUT_OF_REACH, OUT_OF_REACH], quantiles).tolist()

    centred = truth - truth.mean()
    # From one grade's mean score to the next. It is kept positive, so that a higher score never means a lower grade.
    spacing = max(centred @ scores / (centred @ centred), 0.01 * scores.std())
    means = scores.mean() + spacing * (np.arange(classes) - truth.mean())
    variance = max(float(np.mean((scores - means[truth]) ** 2)), (spacing / 4) ** 2, 1e-12)
    slopes = means / variance
    offsets = np.log(counts + 0.5) - means**2 / (2 * variance)
    return ClassRule(cuts=cuts, slopes=slopes.tolist(), offsets=offsets.tolist(), floor=PROBABILITY_FLOOR)


def _fit_temperature(decision: ClassRule, outputs: Array, truth: Array, classes: int) -> ClassRule:
    wanted = _smoothed_labels(truth, classes)
    trials = [replace(decision, temperature=float(value), floor=PROBABILITY_FLOOR) for value in TEMPERATURES]
    return min(trials, key=lambda trial: _cross_entropy(trial.probabilities(outputs), wanted))


def recalibrated(decision: ClassRule, outputs: Array, truth: Array) -> ClassRule:
    """The rule with a new temperature, and an offset for each class. The offsets undo training's class weights."""
    from scipy.optimize import minimize

    slopes = decision.slopes
    if not slopes:
        slopes = [0.0, 1.0] if outputs.shape[1] == 1 else [1.0] * outputs.shape[1]
    classes = len(slopes)
    offsets = np.array(decision.offsets or np.zeros(classes))
    wanted = _smoothed_labels(truth, classes)

    def rule(values: Array) -> ClassRule:
        """`values` is the temperature's logarithm, and then a shift for each class."""
        temperature = float(np.exp(values[0]))
        shifted = offsets + temperature * values[1:]
        return replace(
            decision, temperature=temperature, slopes=slopes, offsets=shifted.tolist(), floor=PROBABILITY_FLOOR
        )

    def loss(values: Array) -> float:
        shifts = values[1:]
        penalty = 0.01 * float(shifts @ shifts) / len(truth)  # adding one number to every shift changes nothing else
        return _cross_entropy(rule(values).probabilities(outputs), wanted) + penalty

    bounds = [(np.log(TEMPERATURES[0]), np.log(TEMPERATURES[-1])), *[(None, None)] * classes]
    return rule(minimize(loss, np.zeros(1 + classes), bounds=bounds).x)


def _smoothed_labels(truth: Array, classes: int) -> Array:
    """[examples, classes]: Platt's targets. Of a class with n examples, the true class gets (n + 1) / (n + 2).

    Fitted to hard labels, a few examples that separate perfectly would drive every probability to 0 or 1.
    """
    counts = np.bincount(truth, minlength=classes)
    doubt = 1 / (counts[truth, None] + 2)
    is_true = np.eye(classes, dtype=bool)[truth]
    return np.where(is_true, 1 - doubt, doubt / (classes - 1))


def _cross_entropy(probabilities: Array, wanted: Array) -> float:
    return float(-(wanted * np.log(probabilities)).sum(axis=1).mean())


def ensemble_class(decisions: Sequence[ClassRule], outputs: Sequence[Array]) -> int:
    """An ensemble's class for one example: its mean output against its median cut points, or its mean threshold."""
    if decisions[0].cuts:
        cuts = np.median([decision.cuts for decision in decisions], axis=0)
        return int(np.searchsorted(cuts, np.mean(outputs, dtype=np.float64)))
    by_member = [decision.probabilities(output)[0] for decision, output in zip(decisions, outputs, strict=True)]
    probabilities = np.mean(by_member, axis=0)
    thresholds = [decision.threshold for decision in decisions if decision.threshold is not None]
    if thresholds:
        return int(probabilities[1] >= np.mean(thresholds))
    return int(probabilities.argmax())


def candidate_thresholds(scores: Array, truth: Array) -> tuple[Array, Array, Array]:
    """Thresholds below, between and above the scores; and how many positives, and negatives, lie under each."""
    values, value_numbers = np.unique(scores, return_inverse=True)
    # Between two neighbouring floats, the mean can round down to the lower.
    between = np.maximum((values[:-1] + values[1:]) / 2, np.nextafter(values[:-1], 2))
    below_all = values[0] / 2
    above_all = np.nextafter((values[-1] + 1) / 2, 2)
    positives_under = np.r_[0, np.bincount(value_numbers, truth == 1).cumsum()]
    negatives_under = np.r_[0, np.bincount(value_numbers, truth == 0).cumsum()]
    return np.r_[below_all, between, above_all], positives_under, negatives_under


def best_threshold(scores: Array, truth: Array) -> float:
    """The most accurate threshold."""
    candidates, false_negatives, true_negatives = candidate_thresholds(scores, truth)
    return _best_nearest_a_half(candidates, true_negatives - false_negatives)


def best_f1_threshold(scores: Array, truth: Array) -> float:
    candidates, false_negatives, true_negatives = candidate_thresholds(scores, truth)
    true_positives = false_negatives[-1] - false_negatives
    false_positives = true_negatives[-1] - true_negatives
    f1 = 2 * true_positives / (2 * true_positives + false_negatives + false_positives)
    return _best_nearest_a_half(candidates, f1)


def _best_nearest_a_half(candidates: Array, scores: Array) -> float:
    best = candidates[scores == scores.max()]
    return float(best[np.abs(best - 0.5).argmin()])
