"""The protocol's metrics, for many weightings of the images at once, which is what a bootstrap needs.

`weights` is [weightings, images]. The tests hold each metric to scikit-learn's. An undefined value is NaN.
"""

from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array

METRICS = ("qwk", "auroc", "aupr", "accuracy", "f1", "kappa", "precision", "recall")


class Scored(NamedTuple):
    truth: Array  # [images] class numbers
    predicted: Array  # [images]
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
