"""Finds copies and repeat captures of one eye."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.iterables import grouped

THUMBNAIL = 128
SIGNATURE = 32 * 32
# In the public tumour set, known repeats score 0.77 or more, and 99% of all pairs less than 0.4.
SAME_EYE = 0.70
BLOCK = 4096


@cache
def _gaussian(sigma: float) -> Any:
    """A blur down the columns as a sparse matrix, which is quicker than the filter at this size."""
    from scipy import ndimage, sparse

    return sparse.csr_array(ndimage.gaussian_filter1d(np.eye(THUMBNAIL, dtype=np.float32), sigma, axis=0))


def gaussian_blur(plane: Array, sigma: float) -> Array:
    return _gaussian(sigma) @ (_gaussian(sigma) @ plane.T).T


def signature_of(thumbnail: Array, black: int) -> Array:
    """Fine detail inside the retina at even contrast, so that a shared frame or a bright rim counts for little."""
    from scipy import ndimage

    inside = ndimage.binary_erosion(thumbnail > black, iterations=3, border_value=1).astype(np.float32)

    def blurred(values: Array, sigma: float) -> Array:
        return gaussian_blur(values * inside, sigma) / np.maximum(gaussian_blur(inside, sigma), 1e-6)

    detail = (blurred(thumbnail, 1) - blurred(thumbnail, 2)) * inside
    detail /= np.sqrt(blurred(detail**2, 4)) + 0.1
    pooled = detail.reshape(32, THUMBNAIL // 32, 32, THUMBNAIL // 32).mean(axis=(1, 3))
    return np.clip(np.rint(pooled.ravel() * 40), -127, 127).astype(np.int8)


def _unit_blocks(signatures: Array, start: int = 0) -> Iterator[tuple[int, Array]]:
    for first in range(start, len(signatures), BLOCK):
        block = signatures[first : first + BLOCK].astype(np.float32)
        yield first, block / np.maximum(np.sqrt(np.einsum("ij,ij->i", block, block)), 1e-6)[:, None]


def similar_pairs(signatures: Array) -> Iterator[tuple[int, int]]:
    for top, rows in _unit_blocks(signatures):
        for left, columns in _unit_blocks(signatures, top):
            scores = rows @ columns.T
            for row in np.flatnonzero(scores.max(axis=1) >= SAME_EYE):
                partners = left + np.flatnonzero(scores[row] >= SAME_EYE)
                yield from ((top + int(row), int(other)) for other in partners if other > top + row)


def found_among(signatures: Array, others: Array) -> Array:
    """For each signature, whether the same eye is among the others."""
    found = np.zeros(len(signatures), bool)
    for top, rows in _unit_blocks(signatures):
        for _, columns in _unit_blocks(others):
            found[top : top + BLOCK] |= (rows @ columns.T).max(axis=1) >= SAME_EYE
    return found


def equal_pairs(values: Sequence[Hashable]) -> list[tuple[int, int]]:
    """Links each item to the first one with its value. Empty values link nothing."""
    first: dict[Hashable, int] = {}
    return [(first[v], i) for i, v in enumerate(values) if v and first.setdefault(v, i) != i]


def components(count: int, pairs: Iterable[tuple[int, int]]) -> list[int]:
    """For each item, the lowest index that a chain of pairs joins it to. Importing SciPy's would slow every plan."""
    parent = list(range(count))

    def root(item: int) -> int:
        while parent[item] != item:
            parent[item] = parent[parent[item]]
            item = parent[item]
        return item

    for one, other in pairs:
        low, high = sorted((root(one), root(other)))
        parent[high] = low
    return [root(item) for item in range(count)]


def members(roots: Sequence[int]) -> list[list[int]]:
    return list(grouped((root, item) for item, root in enumerate(roots)).values())
