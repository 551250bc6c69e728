"""Moves a decision rule to another site, on a few labelled examples from there.

Fifty examples cannot fit a rule afresh, and some classes will have none. So each fit starts from the rule as it is,
and has a normal prior on the changes: loose on those that a new camera or population brings, and tight on the rest.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.stats.decision import OUT_OF_REACH, PROBABILITY_FLOOR, ClassRule
from uwfmil.stats.screening import Answers, OperatingPoint, effective_count, threshold_for

# The priors' standard deviations.
SHARPNESS_PRIOR = 0.5  # the logarithm of a factor on the logits
TREND_PRIOR = 3.0  # logits a grade: what a shift in the one score does
CLASS_PRIOR = 1.5  # one class's logit
CUT_SHIFT_PRIOR = 3.0  # all the cut points together, in standard deviations of the site's scores
CUT_STRETCH_PRIOR = 0.5  # the logarithm of a factor on all the gaps between them
CUT_GAP_PRIOR = 0.25  # and on one gap

CUT_SOFTNESS = 0.1  # in standard deviations: a score this near a cut point counts partly on each side
LINE_PRIOR_EXAMPLES = 5  # a regression's present slope weighs as much as this many local examples
BAD_DRAW_RISK = 0.025  # that a site's one sample gives a threshold with twice the errors that its target allows
# The correlation that is assumed among a patient's scores. At 1, a dozen patients of four images each often gave a
# threshold that referred everyone.
LIKENESS = 0.75
MAX_FURTHER_CASES = 3  # of one patient that count towards a sample's size: two views of two eyes


def refitted_classes(rule: ClassRule, outputs: Array, truth: Array) -> ClassRule:
    """The rule with local probabilities and cut points. Its threshold is the caller's to set."""
    if rule.cuts:
        rule = replace(rule, cuts=_moved_cuts(np.array(rule.cuts), outputs[:, 0].astype(np.float64), truth))
    return _with_local_probabilities(rule, outputs.astype(np.float64), truth)


def _with_local_probabilities(rule: ClassRule, outputs: Array, truth: Array) -> ClassRule:
    from scipy.special import log_softmax

    has_one_score = outputs.shape[1] == 1
    slopes = np.array(rule.slopes or ([0.0, 1.0] if has_one_score else [1.0] * outputs.shape[1])) / rule.temperature
    classes = len(slopes)
    offsets = np.array(rule.offsets or np.zeros(classes)) / rule.temperature
    average_output = outputs.mean(axis=0)
    grades = np.arange(classes) - (classes - 1) / 2

    def line(changes: Array) -> tuple[Array, Array]:
        """The new slopes and offsets. Sharpening turns about the average output, and so leaves that one's logits."""
        sharpness, trend, *by_class = changes
        new_slopes = slopes * np.exp(sharpness)
        new_offsets = offsets + (slopes - new_slopes) * average_output + by_class
        if has_one_score:
            new_offsets += trend * grades
        return new_slopes, new_offsets

    def cross_entropy(changes: Array) -> float:
        new_slopes, new_offsets = line(changes)
        log_probabilities = log_softmax(outputs * new_slopes + new_offsets, axis=1)
        return -float(log_probabilities[np.arange(len(truth)), truth].sum())

    new_slopes, new_offsets = line(
        _most_probable(cross_entropy, [SHARPNESS_PRIOR, TREND_PRIOR, *[CLASS_PRIOR] * classes])
    )
    return replace(
        rule, temperature=1.0, slopes=new_slopes.tolist(), offsets=new_offsets.tolist(), floor=PROBABILITY_FLOOR
    )


def _moved_cuts(cuts: Array, scores: Array, truth: Array) -> list[float]:
    """Shifts and stretches the cut points until each grade has about its share of the sample, as in training."""
    from scipy.special import log_expit, logsumexp

    reachable = np.abs(cuts) < OUT_OF_REACH  # a grade that training never saw stays out of reach
    spread = scores.std()
    if not reachable.any() or spread == 0:
        return cuts.tolist()
    gaps = np.diff(cuts[reachable])
    counts_above = (truth[:, None] > np.flatnonzero(reachable)).sum(axis=0)  # [cuts]

    def moved(changes: Array) -> Array:
        shift, stretch, *by_gap = changes
        places = np.r_[0, np.cumsum(gaps * np.exp(stretch + np.array(by_gap)))]
        return cuts[reachable].mean() + shift * spread + places - places.mean()

    def mismatch(changes: Array) -> float:
        """The binomial loss of how many examples are truly above each cut, given the share that scores above it."""
        margins = (scores[:, None] - moved(changes)) / (CUT_SOFTNESS * spread)  # [examples, cuts]
        log_share_above = logsumexp(log_expit(margins), axis=0, b=1 / len(scores))
        log_share_below = logsumexp(log_expit(-margins), axis=0, b=1 / len(scores))
        return -float(counts_above @ log_share_above + (len(truth) - counts_above) @ log_share_below)

    new_cuts = cuts.copy()
    new_cuts[reachable] = moved(
        _most_probable(mismatch, [CUT_SHIFT_PRIOR, CUT_STRETCH_PRIOR, *[CUT_GAP_PRIOR] * len(gaps)])
    )
    return new_cuts.tolist()


def _most_probable(loss: Callable[[Array], float], priors: list[float]) -> Array:
    """The changes that minimise a negative log likelihood, under normal priors about no change."""
    from scipy.optimize import minimize

    def penalised(standardised: Array) -> float:
        return loss(standardised * priors) + standardised @ standardised / 2

    bounds = [(-20, 20)] * len(priors)  # so that no trial step overflows
    return minimize(penalised, np.zeros(len(priors)), bounds=bounds).x * priors


def refitted_line(predicted: Array, truth: Array) -> tuple[float, float]:
    """The slope and the intercept that take a regression's predictions to the local labels."""
    centred = predicted - predicted.mean()
    variation = centred @ centred
    slope = 1.0
    if variation > 0:
        weight = len(truth) / (len(truth) + LINE_PRIOR_EXAMPLES)
        slope += weight * (centred @ truth / variation - 1)
    slope = max(slope, 0.0)  # a few examples must not turn the model upside down
    return float(slope), float(truth.mean() - slope * predicted.mean())


def local_threshold(kind: str, share: float, answers: Answers, patients: Array) -> OperatingPoint:
    """As `threshold_for`, which meets `share` on average over samples. A site draws only one, so this also makes it
    unlikely that the errors are twice those allowed: for 0.9, that the true figure is under 0.8.
    """
    from scipy.special import betainc

    count = effective_count(patients[counted_cases(kind, answers)], LIKENESS)
    on_average = threshold_for(kind, share, answers, patients, LIKENESS)

    # The share of new scores under the k-th lowest of n has the distribution Beta(k, n + 1 - k).
    ranks = np.arange(1, int(count) + 1)
    risks = 1 - betainc(ranks, count + 1 - ranks, min(2 * (1 - share), 1))
    safe_rank = max(1, int((risks <= BAD_DRAW_RISK).sum()))
    safe_share = 1 - safe_rank / (count + 1)
    if safe_share <= share:
        return on_average
    return on_average._replace(threshold=threshold_for(kind, safe_share, answers, patients, LIKENESS).threshold)


def counted_cases(kind: str, answers: Answers) -> Array:
    """Which cases a sensitivity, or a specificity, is a share of."""
    if kind == "sensitivity":
        return answers.positive
    return ~answers.positive


def patients_worth(patients: Array) -> float:
    """Each patient counts as one, and each of their next few cases as a half."""
    sizes = np.unique(patients, return_counts=True)[1]
    return float((1 + np.minimum(sizes - 1, MAX_FURTHER_CASES) / 2).sum())
