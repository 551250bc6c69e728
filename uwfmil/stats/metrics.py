"""The protocol's metrics, for many weightings of the images at once, which is what a bootstrap needs.

`weights` is [weightings, images]. The tests hold each metric to scikit-learn's. An undefined value is NaN.
"""

from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array


class Scored(NamedTuple):
    truth: Array  # a label an image
    predicted: Array  # likewise
    probabilities: Array  # [images, classes]


def confusion(scored: Scored, weights: Array) -> Array:
    """[weightings, true class, predicted class], over every declared class, present or not."""
    classes = scored.probabilities.shape[1]
    cells = scored.truth * classes + scored.predicted
    return np.stack([np.bincount(cells, row, classes**2) for row in weights]).reshape(-1, classes, classes)


def agreement_scores(scored: Scored, weights: Array) -> dict[str, Array]:
    counts = confusion(scored, weights)
    shares = counts / counts.sum(axis=(1, 2), keepdims=True)
    true, said, right = shares.sum(axis=2), shares.sum(axis=1), np.einsum("wcc->wc", shares)
    chance = true[:, :, None] * said[:, None, :]
    distance = np.subtract.outer(*[np.arange(counts.shape[1])] * 2)

    def kappa(cost: Array) -> Array:
        return 1 - (shares * cost).sum(axis=(1, 2)) / (chance * cost).sum(axis=(1, 2))

    return {
        "qwk": kappa(distance**2),
        "kappa": kappa(distance != 0),
        "accuracy": right.sum(axis=1),
        "recall": right.sum(axis=1),  # recall weighted by support is accuracy
        "precision": (true * np.nan_to_num(right / said)).sum(axis=1),
        "f1": (true * np.nan_to_num(2 * right / (true + said))).sum(axis=1),
    }


def detection_scores(positive: Array, scores: Array, weights: Array) -> dict[str, Array]:
    hits, misses = tallies(positive, scores, weights)
    precision = np.nan_to_num(hits.cumsum(axis=1) / (hits + misses).cumsum(axis=1))
    aupr = (hits * precision).sum(axis=1) / hits.sum(axis=1)
    return {"auroc": _auroc(hits, misses), "aupr": np.where(misses.any(axis=1), aupr, np.nan)}


def auroc_against_rest(scored: Scored, weights: Array) -> Array:
    total = np.zeros(len(weights))
    for label in np.unique(scored.truth):
        hits, misses = tallies(scored.truth == label, scored.probabilities[:, label], weights)
        # Weighted by support, an absent class weighs nothing and leaves the mean defined.
        total += np.where(hits.any(axis=1), hits.sum(axis=1) * _auroc(hits, misses), 0)
    return total / weights.sum(axis=1)


def tallies(positive: Array, scores: Array, weights: Array) -> tuple[Array, Array]:
    """The weight of positives and of negatives at each distinct score, highest first."""
    order = np.argsort(-scores, kind="stable")
    starts = np.flatnonzero(np.r_[True, np.diff(scores[order]) != 0])
    ordered = weights[:, order]
    hits, misses = ordered * positive[order], ordered * ~positive[order]
    if len(starts) == len(scores):
        return hits, misses
    return np.add.reduceat(hits, starts, axis=1), np.add.reduceat(misses, starts, axis=1)


def _auroc(hits: Array, misses: Array) -> Array:
    above = hits.cumsum(axis=1) - hits / 2
    return (misses * above).sum(axis=1) / (hits.sum(axis=1) * misses.sum(axis=1))


def label_scores(positive: Array, said: Array, scores: Array, weights: Array) -> dict[str, Array]:
    """Of one yes-or-no label. Its precision, recall and F1 are the positive class's.

    Never to find a label that is there is a precision of 0. One that is neither there nor found has no score.
    """
    hits, found, there = weights @ (positive & said), weights @ said, weights @ positive
    with np.errstate(invalid="ignore", divide="ignore"):
        precision = np.where((found == 0) & (there > 0), 0, hits / found)
        ratios = {"precision": precision, "recall": hits / there, "f1": 2 * hits / (found + there)}
        ranking = detection_scores(positive, scores, weights)
        accuracy = weights @ (positive == said) / weights.sum(axis=1)
    return {**ranking, **ratios, "accuracy": accuracy}


def value_scores(truth: Array, predicted: Array, weights: Array) -> dict[str, Array]:
    def spread(values: Array) -> Array:
        """From each weighting's own mean, and exactly zero where what it draws is all one value."""
        drawn = values - values[(weights > 0).argmax(axis=1), None]
        return drawn - (shares * drawn).sum(axis=1, keepdims=True)

    with np.errstate(invalid="ignore", divide="ignore"):
        shares, error = weights / weights.sum(axis=1, keepdims=True), predicted - truth
        x, y, squared = spread(truth), spread(predicted), shares @ error**2
        xx, yy, xy = ((shares * one * other).sum(axis=1) for one, other in ((x, x), (y, y), (x, y)))
        r2 = np.where(xx > 0, 1 - squared / xx, np.nan)
        return {"mae": shares @ np.abs(error), "rmse": np.sqrt(squared), "r2": r2, "pearson": xy / np.sqrt(xx * yy)}


def merit(metric: str) -> int:
    """1 where more of it is better, and -1 where less is."""
    return -1 if metric in ("mae", "rmse") else 1
