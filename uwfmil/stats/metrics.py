"""The protocol's metrics, for many weightings of the examples at once, which is what a bootstrap needs.

`weights` is [weightings, examples], and each metric comes back as [weightings]. An undefined value is NaN.
The tests hold each metric to scikit-learn's.
"""

from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array


class Scored(NamedTuple):
    """The true and the predicted labels of some examples, with the predicted probabilities."""

    truth: Array  # a label for each example
    predicted: Array  # likewise
    probabilities: Array  # [examples, classes]


def confusion(scored: Scored, weights: Array) -> Array:
    """[weightings, true class, predicted class], over every declared class, present or not."""
    classes = scored.probabilities.shape[1]
    cells = scored.truth * classes + scored.predicted
    counts = np.stack([np.bincount(cells, weighting, classes**2) for weighting in weights])
    return counts.reshape(-1, classes, classes)


def agreement_scores(scored: Scored, weights: Array) -> dict[str, Array]:
    """The metrics of the confusion matrix. Precision, recall and F1 are means over classes, weighted by support."""
    counts = confusion(scored, weights)
    observed = counts / counts.sum(axis=(1, 2), keepdims=True)
    true = observed.sum(axis=2)  # [weightings, classes], as are the next two
    predicted = observed.sum(axis=1)
    correct = np.einsum("wcc->wc", observed)
    by_chance = true[:, :, None] * predicted[:, None, :]
    classes = np.arange(counts.shape[1])
    distance = classes[:, None] - classes[None, :]

    def kappa(cost: Array) -> Array:
        return 1 - (observed * cost).sum(axis=(1, 2)) / (by_chance * cost).sum(axis=(1, 2))

    return {
        "qwk": kappa(distance**2),
        "kappa": kappa(distance != 0),
        "accuracy": correct.sum(axis=1),
        "recall": correct.sum(axis=1),  # recall weighted by support is accuracy
        "precision": (true * np.nan_to_num(correct / predicted)).sum(axis=1),
        "f1": (true * np.nan_to_num(2 * correct / (true + predicted))).sum(axis=1),
    }


def detection_scores(positive: Array, scores: Array, weights: Array) -> dict[str, Array]:
    """AUROC, and AUPR as average precision."""
    positives, negatives = tallies(positive, scores, weights)
    precision = np.nan_to_num(positives.cumsum(axis=1) / (positives + negatives).cumsum(axis=1))
    aupr = (positives * precision).sum(axis=1) / positives.sum(axis=1)
    return {"auroc": _auroc(positives, negatives), "aupr": np.where(negatives.any(axis=1), aupr, np.nan)}


def auroc_against_rest(scored: Scored, weights: Array) -> Array:
    """Each class's AUROC against the others, weighted by support."""
    total = np.zeros(len(weights))
    for label in np.unique(scored.truth):
        positives, negatives = tallies(scored.truth == label, scored.probabilities[:, label], weights)
        support = positives.sum(axis=1)
        # A class that a weighting does not draw has no AUROC, but weighs nothing and leaves the mean defined.
        total += np.where(support > 0, support * _auroc(positives, negatives), 0)
    return total / weights.sum(axis=1)


def tallies(positive: Array, scores: Array, weights: Array) -> tuple[Array, Array]:
    """The weight of positives and of negatives at each distinct score, highest first: each [weightings, scores]."""
    order = np.argsort(-scores, kind="stable")
    ordered = weights[:, order]
    positives = ordered * positive[order]
    negatives = ordered * ~positive[order]
    starts = np.flatnonzero(np.r_[True, np.diff(scores[order]) != 0])
    if len(starts) == len(scores):  # no ties, and reduceat is slow
        return positives, negatives
    return np.add.reduceat(positives, starts, axis=1), np.add.reduceat(negatives, starts, axis=1)


def _auroc(positives: Array, negatives: Array) -> Array:
    positives_above = positives.cumsum(axis=1) - positives / 2  # a tie counts as half
    pairs = positives.sum(axis=1) * negatives.sum(axis=1)
    return (negatives * positives_above).sum(axis=1) / pairs


def label_scores(positive: Array, predicted: Array, scores: Array, weights: Array) -> dict[str, Array]:
    """The metrics of one yes-or-no label. Its precision, recall and F1 are the positive class's.

    Never to predict a label that is present is a precision of 0. One that is neither present nor predicted has none.
    """
    true_positives = weights @ (positive & predicted)
    called = weights @ predicted
    present = weights @ positive
    with np.errstate(invalid="ignore", divide="ignore"):
        return {
            **detection_scores(positive, scores, weights),
            "precision": np.where((called == 0) & (present > 0), 0, true_positives / called),
            "recall": true_positives / present,
            "f1": 2 * true_positives / (called + present),
            "accuracy": weights @ (positive == predicted) / weights.sum(axis=1),
        }


def value_scores(truth: Array, predicted: Array, weights: Array) -> dict[str, Array]:
    """The metrics of a predicted number."""
    with np.errstate(invalid="ignore", divide="ignore"):
        shares = weights / weights.sum(axis=1, keepdims=True)
        errors = predicted - truth
        mean_square = shares @ errors**2
        centred_truth = _centred(truth, shares)
        centred_predicted = _centred(predicted, shares)
        truth_variance = (shares * centred_truth * centred_truth).sum(axis=1)
        predicted_variance = (shares * centred_predicted * centred_predicted).sum(axis=1)
        covariance = (shares * centred_truth * centred_predicted).sum(axis=1)
        return {
            "mae": shares @ np.abs(errors),
            "rmse": np.sqrt(mean_square),
            "r2": np.where(truth_variance > 0, 1 - mean_square / truth_variance, np.nan),
            "pearson": covariance / np.sqrt(truth_variance * predicted_variance),
        }


def _centred(values: Array, shares: Array) -> Array:
    """[weightings, examples]: the values less each weighting's own mean."""
    # Subtracting a drawn value first gives exactly zero, not rounding error, where all that are drawn are equal.
    first_drawn = (shares > 0).argmax(axis=1)
    shifted = values - values[first_drawn, None]
    return shifted - (shares * shifted).sum(axis=1, keepdims=True)
