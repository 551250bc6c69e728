"""Pillow's antialiased bilinear resize, rounded once at the end.

Pillow rounds to bytes between its two passes. On a dark retina that noise moves a ViT's features more than bf16 does.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from uwfmil.core.arrays import Array

STRIP = 32  # rows that are transposed at a time, which keeps them in the cache


@lru_cache(maxsize=16)
def _weights(length: int, target: int) -> Any:
    """A sparse [target, length] matrix with a triangle on each row."""
    from scipy import sparse

    reach, centres = max(1.0, length / target), (np.arange(target)[:, None] + 0.5) * length / target
    taps = np.floor(centres - reach).astype(int) + np.arange(int(2 * reach) + 2)
    weights = np.maximum(0, 1 - np.abs(taps + 0.5 - centres) / reach) * ((taps >= 0) & (taps < length))
    used = weights.nonzero()
    values = (weights / weights.sum(axis=1, keepdims=True))[used].astype(np.float32)
    return sparse.csr_array((values, (used[0], taps[used])), shape=(target, length))


def resize_grey(pixels: Array, width: int, height: int) -> Array:
    if pixels.shape == (height, width):
        return pixels
    rows = _weights(pixels.shape[0], height) @ pixels.astype(np.float32)
    across, result = _weights(pixels.shape[1], width), np.empty((height, width), np.uint8)
    for top in range(0, height, STRIP):
        result[top : top + STRIP] = np.rint(across @ np.ascontiguousarray(rows[top : top + STRIP].T)).T
    return result
