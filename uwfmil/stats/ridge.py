"""Ridge regression whose penalty is chosen by leaving out one patient at a time, in closed form."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array

# Each is multiplied by the number of features, which is the scale of a standardised row's squared length.
PENALTIES = np.geomspace(1e-3, 30, 19)
BLOCK = 2048  # rows that are worked on at once


class Ridge(NamedTuple):
    """A fitted regression, and what it gave for the rows that were left out."""

    weight: Array  # [outputs, features], on the features as they were given
    bias: Array
    penalty: float
    rows: Array  # those that were left out in turn
    held_out: Array  # [rows, outputs]: each one's output from a fit without its group


class _Spectrum(NamedTuple):
    """The eigendecomposition of XᵀX, for standardised features X and centred targets Y. It serves every penalty."""

    mean: Array  # with `scale`, what standardised the features
    scale: Array
    eigenvalues: Array  # [components]
    eigenvectors: Array  # [features, components]
    projected: Array  # [components, outputs]: XᵀY in the eigenvectors' basis


def fit_ridge(
    read: Callable[[Array], Array], targets: Array, groups: Array, max_rows: int = 10_000, *, standardise: bool = True
) -> Ridge:
    """`read` gives the features of some rows. Each row is read once, and about `max_rows` of them are held.

    Every row trains. Only those that are held take turns to be left out. Features that come already scaled,
    to a mean variance of about 1, keep their proportions with `standardise` false.
    """
    centred = targets - targets.mean(axis=0)
    rows = sample_whole_groups(groups, max_rows)
    features = read(rows)
    other_rows = np.setdiff1d(np.arange(len(targets)), rows)

    def every_block() -> Iterator[tuple[Array, Array]]:
        for block in _blocks(len(rows)):
            yield features[block], centred[rows[block]]
        for block in _blocks(len(other_rows)):
            yield read(other_rows[block]), centred[other_rows[block]]

    if len(other_rows) or len(rows) >= features.shape[1]:
        spectrum = _spectrum_of_many_rows(
            every_block(), features.mean(axis=0, dtype=np.float64), targets.shape, standardise
        )
    else:
        spectrum = _spectrum_of_few_rows(features, centred, standardise)
    mean, scale, eigenvalues, eigenvectors, projected = spectrum
    # [rows, components]
    coordinates = np.concatenate([(features[block] - mean) / scale @ eigenvectors for block in _blocks(len(rows))])
    like_groups = groups_by_size(groups[rows])

    def held_out_errors(penalty: float) -> Array:
        shrinkage = 1 / (eigenvalues + penalty)
        residuals = centred[rows] - coordinates @ (shrinkage[:, None] * projected)
        errors = np.empty_like(residuals)
        for members in like_groups:
            # Had a group been left out, its errors would be (I - H)⁻¹ times its residuals. H is its leverage.
            own = coordinates[members]  # [groups, size, components]
            leverage = (own * shrinkage) @ own.transpose(0, 2, 1) + 1 / len(targets)
            errors[members] = np.linalg.solve(np.eye(members.shape[1]) - leverage, residuals[members])
        return errors

    errors = {float(penalty): held_out_errors(penalty) for penalty in PENALTIES * len(mean)}
    penalty = min(errors, key=lambda each: float((errors[each] ** 2).sum()))
    weight = (eigenvectors @ (projected / (eigenvalues + penalty)[:, None])).T / scale
    bias = targets.mean(axis=0) - weight @ mean
    return Ridge(weight, bias, penalty, rows, targets[rows] - errors[penalty])


def _blocks(count: int) -> list[slice]:
    return [slice(start, start + BLOCK) for start in range(0, count, BLOCK)]


def floored(spread: Array) -> Array:
    """A feature that barely varies in training would otherwise be magnified without bound on new images."""
    return np.maximum(spread, max(0.05 * float(spread.mean()), 1e-12))


def scale_of(spread: Array, standardise: bool) -> Array:
    """What each feature is divided by."""
    return floored(spread) if standardise else np.ones_like(spread)


def _spectrum_of_few_rows(features: Array, targets: Array, standardise: bool) -> _Spectrum:
    """Through XXᵀ, which is then the smaller matrix."""
    mean = features.mean(axis=0, dtype=np.float64)
    scale = scale_of(features.std(axis=0, dtype=np.float64), standardise)
    x = (features - mean) / scale
    eigenvalues, row_vectors = np.linalg.eigh(x @ x.T)
    kept = eigenvalues > 1e-10 * max(eigenvalues[-1], 1)
    eigenvectors = x.T @ row_vectors[:, kept] / np.sqrt(eigenvalues[kept])
    return _Spectrum(mean, scale, eigenvalues[kept], eigenvectors, eigenvectors.T @ (x.T @ targets))


def _spectrum_of_many_rows(
    blocks: Iterable[tuple[Array, Array]], origin: Array, targets_shape: tuple[int, ...], standardise: bool
) -> _Spectrum:
    """In one pass. The sums are taken about an `origin` near the mean, so that centring them loses no digits."""
    count, outputs = targets_shape
    width = len(origin)
    total = np.zeros(width)
    gram = np.zeros((width, width))  # XᵀX
    moment = np.zeros((width, outputs))  # XᵀY
    for features, targets in blocks:
        x = features - origin
        total += x.sum(axis=0)
        gram += x.T @ x
        moment += x.T @ targets
    gram -= np.outer(total, total) / count
    scale = scale_of(np.sqrt(np.maximum(gram.diagonal(), 0) / count), standardise)
    eigenvalues, eigenvectors = np.linalg.eigh(gram / np.outer(scale, scale))
    projected = eigenvectors.T @ (moment / scale[:, None])
    return _Spectrum(origin + total / count, scale, np.maximum(eigenvalues, 0), eigenvectors, projected)


def sample_whole_groups(groups: Array, max_rows: int) -> Array:
    """About `max_rows` rows. More would cost memory, and choose the penalty no better."""
    shuffled = np.random.default_rng(0).permutation(np.unique(groups))
    count = max(2, len(shuffled) * max_rows // len(groups))
    return np.flatnonzero(np.isin(groups, shuffled[:count]))


def groups_by_size(groups: Array) -> list[Array]:
    """Row numbers as [groups, size] arrays, one for each size of group, so that like groups are solved together."""
    order = np.argsort(groups, kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    sizes = {len(rows) for rows in members}
    return [np.stack([rows for rows in members if len(rows) == size]) for size in sizes]
