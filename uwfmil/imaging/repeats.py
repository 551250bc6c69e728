"""Finds copies and repeat captures of one eye, from a small signature of each image."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.iterables import grouped
from uwfmil.imaging.matching import SIDE, SignatureIndex, are_alike

THUMBNAIL = 128  # the side of the grey picture that a signature is made from
SIGNATURE = SIDE * SIDE  # its length

Pair = tuple[int, int]


@cache
def _blur_matrix(sigma: float) -> Any:
    """A blur down the columns as a sparse matrix, which is quicker than the filter at this size."""
    from scipy import ndimage, sparse

    identity = np.eye(THUMBNAIL, dtype=np.float32)
    return sparse.csr_array(ndimage.gaussian_filter1d(identity, sigma, axis=0))


def gaussian_blur(plane: Array, sigma: float) -> Array:
    blur = _blur_matrix(sigma)
    return blur @ (blur @ plane.T).T


def signature_of(thumbnail: Array, black: int) -> Array:
    """Fine detail inside the retina at even contrast, so that a shared frame or a bright rim counts for little.

    Caches and shards store signatures, so a change here needs them all to be made again.
    """
    from scipy import ndimage

    inside = ndimage.binary_erosion(thumbnail > black, iterations=3, border_value=1).astype(np.float32)

    def blur_inside(values: Array, sigma: float) -> Array:
        return gaussian_blur(values * inside, sigma) / np.maximum(gaussian_blur(inside, sigma), 1e-6)

    detail = (blur_inside(thumbnail, 1) - blur_inside(thumbnail, 2)) * inside
    local_contrast = np.sqrt(blur_inside(detail**2, 4))
    detail /= local_contrast + 0.1
    cell = THUMBNAIL // SIDE
    pooled = detail.reshape(SIDE, cell, SIDE, cell).mean(axis=(1, 3))
    return np.clip(np.rint(pooled.ravel() * 40), -127, 127).astype(np.int8)


class DisjointSets:
    """Numbered items in groups that can be joined. Importing SciPy's would slow every plan."""

    def __init__(self, count: int) -> None:
        self._parents = list(range(count))
        self._sizes = [1] * count

    def root(self, item: int) -> int:
        """The item that names its group."""
        parents = self._parents
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    def size(self, item: int) -> int:
        return self._sizes[self.root(item)]

    def join(self, one: int, other: int) -> None:
        """The larger group keeps its root."""
        kept = self.root(one)
        absorbed = self.root(other)
        if kept == absorbed:
            return
        if self._sizes[kept] < self._sizes[absorbed]:
            kept, absorbed = absorbed, kept
        self._parents[absorbed] = kept
        self._sizes[kept] += self._sizes[absorbed]

    def labels(self) -> list[int]:
        """For each item, the lowest item of its group."""
        lowest: dict[int, int] = {}
        return [lowest.setdefault(self.root(item), item) for item in range(len(self._parents))]


class Repeats(NamedTuple):
    """The pairs of images that look like one eye, the closest first."""

    pairs: list[Pair]
    cut: list[Pair]  # look-alikes that are not taken for repeats, since they would make too long a chain


def max_chain(count: int) -> int:
    """The largest group that a chain of look-alikes may make among this many images or patients."""
    return min(max(count // 10, 4), 16)


def find_repeats(signatures: Array) -> Repeats:
    """Joins look-alikes, the closest first, and cuts long chains at their weakest links.

    A group grows past `max_chain` only with images that match its root, as many copies of one eye do.
    Look-alikes that span over half of a cohort share something other than an eye, and never do.
    """
    count = len(signatures)
    pairs = [(match.first, match.second) for match in SignatureIndex(signatures).matches()]
    chain_of = components(count, pairs)
    chain_sizes = Counter(chain_of)
    groups = DisjointSets(count)

    @cache
    def roots_are_alike(one: int, other: int) -> bool:
        return are_alike(signatures[one], signatures[other])

    for one, other in pairs:
        if groups.root(one) == groups.root(other):
            continue
        is_small = groups.size(one) + groups.size(other) <= max_chain(count)
        spans_cohort = chain_sizes[chain_of[one]] > count / 2
        if is_small or (not spans_cohort and roots_are_alike(groups.root(one), groups.root(other))):
            groups.join(one, other)

    repeats = Repeats([], [])
    for one, other in pairs:
        if groups.root(one) == groups.root(other):
            repeats.pairs.append((one, other))
        else:
            repeats.cut.append((one, other))
    return repeats


def similar_pairs(signatures: Array) -> list[Pair]:
    """The pairs that are taken for repeats."""
    return find_repeats(signatures).pairs


def found_among(signatures: Array, others: Array) -> Array:
    """For each signature, whether the same eye is among the others."""
    return SignatureIndex(others).holds(signatures)


def equal_pairs(values: Sequence[Hashable]) -> list[Pair]:
    """Links each item to the first one with its value. Empty values link nothing."""
    first_with: dict[Hashable, int] = {}
    pairs = []
    for item, value in enumerate(values):
        first = first_with.setdefault(value, item)
        if value and first != item:
            pairs.append((first, item))
    return pairs


def components(count: int, pairs: Iterable[Pair]) -> list[int]:
    """For each item, the lowest item that a chain of pairs joins it to."""
    groups = DisjointSets(count)
    for one, other in pairs:
        groups.join(one, other)
    return groups.labels()


def members(labels: Sequence[int]) -> list[list[int]]:
    """The items of each group, from each item's group."""
    return list(grouped((label, item) for item, label in enumerate(labels)).values())
