"""Ridge regression whose penalty is chosen by leaving out one patient at a time, in closed form."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array

# Times the number of features, which is the scale of a standardised row's squared length.
PENALTIES = np.geomspace(1e-3, 30, 19)
BLOCK = 2048


class Ridge(NamedTuple):
    weight: Array  # [outputs, features], on the features as they were given
    bias: Array
    penalty: float
    rows: Array  # those that were left out in turn
    held_out: Array  # [rows, outputs]: each one's output from a fit without its group


class _Spectrum(NamedTuple):
    """For standardised features X and centred targets Y."""

    mean: Array
    scale: Array
    energy: Array  # the eigenvalues of XᵀX
    basis: Array  # and its eigenvectors
    projected: Array  # XᵀY in that basis


def fit_ridge(read: Callable[[Array], Array], targets: Array, groups: Array, most_rows: int = 10_000) -> Ridge:
    """`read` gives the features of some rows. Each row is read once, and about `most_rows` of them are held."""
    rows, centred = _whole_groups(groups, most_rows), targets - targets.mean(axis=0)
    sample, rest = read(rows), np.setdiff1d(np.arange(len(targets)), rows)
    if len(rest) or len(rows) >= sample.shape[1]:
        streamed = ((read(rest[part]), centred[rest[part]]) for part in _parts(len(rest)))
        held = ((sample[part], centred[rows[part]]) for part in _parts(len(rows)))
        spectrum = _of_many_rows(chain(held, streamed), sample.mean(axis=0, dtype=np.float64), targets.shape)
    else:
        spectrum = _of_few_rows(sample, centred)
    mean, scale, energy, basis, projected = spectrum
    coordinates = np.concatenate([(sample[part] - mean) / scale @ basis for part in _parts(len(rows))])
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

    trials = {float(penalty): held_out_errors(penalty) for penalty in PENALTIES * len(mean)}
    penalty = min(trials, key=lambda trial: float((trials[trial] ** 2).sum()))
    weight = (basis @ (projected / (energy + penalty)[:, None])).T / scale
    return Ridge(weight, targets.mean(axis=0) - weight @ mean, penalty, rows, targets[rows] - trials[penalty])


def _parts(count: int) -> list[slice]:
    return [slice(start, start + BLOCK) for start in range(0, count, BLOCK)]


def _floored(spread: Array) -> Array:
    """A feature that barely varies in training would otherwise be magnified without bound on new images."""
    return np.maximum(spread, max(0.05 * float(spread.mean()), 1e-12))


def _of_few_rows(features: Array, targets: Array) -> _Spectrum:
    """Through XXᵀ, which is then the smaller matrix."""
    mean, scale = features.mean(axis=0, dtype=np.float64), _floored(features.std(axis=0, dtype=np.float64))
    x = (features - mean) / scale
    energy, left = np.linalg.eigh(x @ x.T)
    kept = energy > 1e-10 * max(energy[-1], 1)
    basis = x.T @ left[:, kept] / np.sqrt(energy[kept])
    return _Spectrum(mean, scale, energy[kept], basis, basis.T @ (x.T @ targets))


def _of_many_rows(blocks: Iterable[tuple[Array, Array]], origin: Array, shape: tuple[int, ...]) -> _Spectrum:
    """In one pass. The sums are taken about an `origin` near the mean, so that centring them loses no digits."""
    (count, outputs), width = shape, len(origin)
    total, gram, moment = np.zeros(width), np.zeros((width, width)), np.zeros((width, outputs))
    for features, targets in blocks:
        x = features - origin
        total += x.sum(axis=0)
        gram += x.T @ x
        moment += x.T @ targets
    gram -= np.outer(total, total) / count
    scale = _floored(np.sqrt(np.maximum(gram.diagonal(), 0) / count))
    energy, basis = np.linalg.eigh(gram / np.outer(scale, scale))
    return _Spectrum(origin + total / count, scale, np.maximum(energy, 0), basis, basis.T @ (moment / scale[:, None]))


def _whole_groups(groups: Array, most: int) -> Array:
    """About `most` rows. More would cost memory, and choose the penalty no better."""
    names = np.random.default_rng(0).permutation(np.unique(groups))
    return np.flatnonzero(np.isin(groups, names[: max(2, len(names) * most // len(groups))]))


def _blocks_by_size(groups: Array) -> list[Array]:
    """Row numbers as [groups, size] arrays, one for each size of group."""
    order = np.argsort(groups, kind="stable")
    split = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    return [np.stack([rows for rows in split if len(rows) == size]) for size in {len(rows) for rows in split}]
