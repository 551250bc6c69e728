"""Ridge regression whose penalty is chosen by leaving out one patient at a time, in closed form."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array

# Times the number of features, which is the scale of a standardised row's squared length.
PENALTIES = np.geomspace(1e-3, 30, 19)
BLOCK = 4096


class Ridge(NamedTuple):
    weight: Array  # [outputs, features], on the features as they were given
    bias: Array
    penalty: float
    rows: Array  # those that were left out in turn
    held_out: Array  # [rows, outputs]: each one's output from a fit without its group


def fit_ridge(features: Array, targets: Array, groups: Array, most_rows: int = 10_000) -> Ridge:
    mean, scale = features.mean(axis=0, dtype=np.float64), _spread(features)
    centred = targets - targets.mean(axis=0)

    def standard(rows: Array | slice) -> Array:
        return (features[rows] - mean) / scale

    energy, basis, projected = _spectrum(standard, centred, features.shape[1])
    rows = _whole_groups(groups, most_rows)
    coordinates = standard(rows) @ basis
    blocks = _blocks_by_size(groups[rows])

    def held_out_errors(penalty: float) -> Array:
        shrink = 1 / (energy + penalty)
        residuals = centred[rows] - coordinates @ (shrink[:, None] * projected)
        errors = np.empty_like(residuals)
        for block in blocks:
            # A group's errors, had it been left out, are (I - H)⁻¹ times its residuals.
            own = coordinates[block]
            leverage = (own * shrink) @ own.transpose(0, 2, 1) + 1 / len(targets)
            errors[block] = np.linalg.solve(np.eye(block.shape[1]) - leverage, residuals[block])
        return errors

    trials = {float(penalty): held_out_errors(penalty) for penalty in PENALTIES * features.shape[1]}
    penalty = min(trials, key=lambda trial: float((trials[trial] ** 2).sum()))
    weight = (basis @ (projected / (energy + penalty)[:, None])).T / scale
    return Ridge(weight, targets.mean(axis=0) - weight @ mean, penalty, rows, targets[rows] - trials[penalty])


def _spread(features: Array) -> Array:
    spread = np.concatenate([part.std(axis=0, dtype=np.float64) for part in np.array_split(features, 16, axis=1)])
    # A feature that barely varies in training would otherwise be magnified without bound on new images.
    return np.maximum(spread, max(0.05 * float(spread.mean()), 1e-12))


def _spectrum(standard: Callable[[Array | slice], Array], targets: Array, width: int) -> tuple[Array, Array, Array]:
    """Eigenvalues and vectors of XᵀX, and XᵀY in that basis, by whichever side of X is shorter."""
    if len(targets) < width:
        x = standard(slice(None))
        energy, left = np.linalg.eigh(x @ x.T)
        kept = energy > 1e-10 * max(energy[-1], 1)
        basis = x.T @ left[:, kept] / np.sqrt(energy[kept])
        return energy[kept], basis, basis.T @ (x.T @ targets)
    gram, moment = np.zeros((width, width)), np.zeros((width, targets.shape[1]))
    for start in range(0, len(targets), BLOCK):
        x = standard(slice(start, start + BLOCK))
        gram += x.T @ x
        moment += x.T @ targets[start : start + BLOCK]
    energy, basis = np.linalg.eigh(gram)
    return np.maximum(energy, 0), basis, basis.T @ moment


def _whole_groups(groups: Array, most: int) -> Array:
    """About `most` rows. More would cost memory, and choose the penalty no better."""
    names = np.random.default_rng(0).permutation(np.unique(groups))
    return np.flatnonzero(np.isin(groups, names[: max(2, len(names) * most // len(groups))]))


def _blocks_by_size(groups: Array) -> list[Array]:
    """Row numbers as [groups, size] arrays, one for each size of group."""
    order = np.argsort(groups, kind="stable")
    split = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    return [np.stack([rows for rows in split if len(rows) == size]) for size in {len(rows) for rows in split}]
