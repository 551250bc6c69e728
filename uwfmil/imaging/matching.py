"""Compares signatures: as they lie, and mirrored or turned by any angle.

Trying every angle on every pair would take hours for a large cohort. So each signature is resampled on rings round its
centre, where a turn is a shift. The sizes of the rings' harmonics are the same at any angle and in a mirror, and pick
out a few likely partners for each image. Only those pairs are compared at every angle.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array

SIDE = 32  # a signature is a square of this many cells a side

# Correlations. docs/images.md has the measurements behind them.
MIN_UPRIGHT_SCORE = 0.70
MIN_TURNED_SCORE = 0.72  # higher, since the best of 720 poses is higher by chance
MIN_CANDIDATE_SCORE = 0.45  # of two descriptors

MAX_UPRIGHT_MATCHES = 32  # for each image, which bounds the work where thousands look alike
MAX_CANDIDATES = 4  # for each image

RADII = np.arange(1, SIDE // 2)
RING_SAMPLES = 96
ANGLES = 360
BLOCK = 4096  # signatures that are compared at a time


class Match(NamedTuple):
    """Two images that look like one eye, by their indices, and how closely they correlate."""

    first: int
    second: int
    score: float


class Pairs(NamedTuple):
    """Many scored pairs of indices, as three arrays of one length."""

    rows: Array
    columns: Array
    scores: Array

    def select(self, which: Array) -> "Pairs":
        return Pairs(self.rows[which], self.columns[which], self.scores[which])


class SignatureIndex:
    """Signatures that are ready to be compared. Build it once where many batches are looked up in it."""

    def __init__(self, signatures: Array) -> None:
        self.signatures = signatures  # [images, SIDE * SIDE], int8
        self.descriptors = np.zeros((len(signatures), _harmonics_in_use().sum()), np.float32)
        for start in range(0, len(signatures), BLOCK):
            self.descriptors[start : start + BLOCK] = _descriptors(signatures[start : start + BLOCK])

    def matches(self) -> list[Match]:
        """The matches among its own signatures, the closest first."""
        best: dict[tuple[int, int], float] = {}
        for pairs in self._matching_pairs(self):
            for first, second, score in zip(*(values.tolist() for values in pairs), strict=True):
                best[first, second] = max(score, best.get((first, second), 0))
        matches = [Match(first, second, score) for (first, second), score in best.items()]
        # Rounded, so that the order of equal scores does not hang on a CPU's last digit.
        return sorted(matches, key=lambda match: (-round(match.score, 4), match.first, match.second))

    def holds(self, signatures: Array) -> Array:
        """For each signature, whether the same eye is in the index."""
        found = np.zeros(len(signatures), bool)
        if len(self.signatures):
            for pairs in self._matching_pairs(SignatureIndex(signatures)):
                found[pairs.rows] = True
        return found

    def _matching_pairs(self, queries: "SignatureIndex") -> Iterator[Pairs]:
        """Rows are the queries' indices. Against itself, an index compares each pair once."""
        only_later = queries is self
        for top in range(0, len(queries.signatures), BLOCK):
            yield _best_pairs(
                queries.signatures, top, self.signatures, only_later, MIN_UPRIGHT_SCORE, MAX_UPRIGHT_MATCHES
            )
            candidates = _best_pairs(
                queries.descriptors, top, self.descriptors, only_later, MIN_CANDIDATE_SCORE, MAX_CANDIDATES
            )
            for start in range(0, len(candidates.rows), BLOCK):
                rows = candidates.rows[start : start + BLOCK]
                columns = candidates.columns[start : start + BLOCK]
                scores = turned_scores(queries.signatures[rows], self.signatures[columns])
                yield Pairs(rows, columns, scores).select(scores >= MIN_TURNED_SCORE)


def are_alike(one: Array, other: Array) -> bool:
    """Whether two signatures match, in any pose."""
    if _unit_rows(one[None])[0] @ _unit_rows(other[None])[0] >= MIN_UPRIGHT_SCORE:
        return True
    return bool(turned_scores(one[None], other[None])[0] >= MIN_TURNED_SCORE)


def turned_scores(first: Array, second: Array) -> Array:
    """Each pair's correlation at its best angle, mirrored or not. Two [pairs, SIDE * SIDE] to [pairs]."""
    from scipy import fft

    first_spectra = _ring_spectra(first)
    second_spectra = _ring_spectra(second)
    # A mirror reverses each ring, which conjugates its spectrum.
    turned = (first_spectra * second_spectra.conj()).sum(axis=1)
    mirrored = (first_spectra * second_spectra).sum(axis=1)
    by_angle = fft.irfft(np.stack([turned, mirrored]), ANGLES)  # [2, pairs, angles]
    return by_angle.max(axis=(0, 2)) * ANGLES / RING_SAMPLES


def _best_pairs(queries: Array, top: int, others: Array, only_later: bool, min_score: float, count: int) -> Pairs:
    """For the block of queries from `top`, up to `count` of the others that each correlates with best."""
    block = _unit_rows(queries[top : top + BLOCK])
    parts = [Pairs(np.zeros(0, int), np.zeros(0, int), np.zeros(0, np.float32))]
    first_column = top if only_later else 0
    for left in range(first_column, len(others), BLOCK):
        scores = block @ _unit_rows(others[left : left + BLOCK]).T  # [block, block]
        if only_later and left == top:
            scores = np.triu(scores, 1)
        for found in _row_maxima(scores, min_score, count):
            parts.append(Pairs(found.rows + top, found.columns + left, found.scores))

    pairs = Pairs(*(np.concatenate(values) for values in zip(*parts, strict=True)))
    pairs = pairs.select(np.lexsort((-pairs.scores, pairs.rows)))
    rank_in_row = np.arange(len(pairs.rows)) - np.searchsorted(pairs.rows, pairs.rows)
    return pairs.select(rank_in_row < count)


def _row_maxima(scores: Array, min_score: float, count: int) -> Iterator[Pairs]:
    """Each row's highest score, then its second highest, and so on. Few rows have any, so this beats a sort."""
    rows = np.arange(len(scores))
    for _ in range(count):
        columns = scores.argmax(axis=1)
        highest = scores[np.arange(len(rows)), columns]
        is_high = highest >= min_score
        if not is_high.any():
            return
        found = Pairs(rows, columns, highest).select(is_high)
        yield found
        rows = found.rows
        scores = scores[is_high]
        scores[np.arange(len(rows)), found.columns] = 0


def _unit_rows(values: Array) -> Array:
    values = values.astype(np.float32)
    lengths = np.sqrt(np.einsum("ij,ij->i", values, values))
    return values / np.maximum(lengths, 1e-6)[:, None]


@cache
def _ring_sampler() -> Array:
    """[SIDE * SIDE, rings * RING_SAMPLES]: cubic interpolation, weighted so that equal areas count equally."""
    from scipy import ndimage

    def interpolation_weights(coordinates: Array) -> Array:
        """[SIDE, points], along one axis."""
        return np.stack([ndimage.map_coordinates(cell, [coordinates], mode="nearest") for cell in np.eye(SIDE)])

    angles = np.arange(RING_SAMPLES) * 2 * np.pi / RING_SAMPLES
    centre = (SIDE - 1) / 2
    down = interpolation_weights(centre + np.outer(RADII, np.sin(angles)).ravel())
    across = interpolation_weights(centre + np.outer(RADII, np.cos(angles)).ravel())
    weights = down[:, None] * across[None] * np.sqrt(RADII).repeat(RING_SAMPLES)
    weights[np.abs(weights) < 1e-6] = 0  # products of smaller ones are subnormal, and many times slower
    return weights.reshape(SIDE * SIDE, -1).astype(np.float32)


def _ring_spectra(signatures: Array) -> Array:
    """[images, SIDE * SIDE] to complex [images, rings, harmonics]."""
    from scipy import fft

    rings = _unit_rows(signatures.astype(np.float32) @ _ring_sampler())
    return fft.rfft(rings.reshape(len(signatures), len(RADII), RING_SAMPLES))


@cache
def _harmonics_in_use() -> Array:
    """[rings, harmonics]: not the lowest two, which all eyes share, nor those too fine for a ring of that length."""
    harmonics = np.arange(RING_SAMPLES // 2 + 1)
    return (harmonics >= 2) & (harmonics <= 2.6 * RADII[:, None])


def _descriptors(signatures: Array) -> Array:
    """The size of each harmonic above those near it: the same for an image however it is turned or mirrored."""
    from scipy import ndimage

    sizes = np.abs(_ring_spectra(signatures))
    sizes -= ndimage.uniform_filter1d(sizes, 7, axis=2, mode="nearest")
    return sizes[:, _harmonics_in_use()]
