"""Pillow's antialiased bilinear resize, rounded once at the end.

Pillow rounds to bytes between its two passes. On a dark retina that noise moves a ViT's features more than bf16 does.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from uwfmil.core.arrays import Array

STRIP = 64  # rows that are made at a time, which keeps their floats in the cache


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


@lru_cache(maxsize=16)
def _strips(length: int, target: int) -> list[tuple[slice, slice, Any]]:
    """For each strip: its rows, the source rows that it draws on, and the weights between them."""
    strips = []
    for top in range(0, target, STRIP):
        weights = _weights(length, target)[top : top + STRIP]
        source = slice(weights.indices.min(), weights.indices.max() + 1)
        strips.append((slice(top, top + STRIP), source, weights[:, source]))
    return strips


def resize_grey(pixels: Array, width: int, height: int) -> Array:
    if pixels.shape == (height, width):
        return pixels
    across, result = _weights(pixels.shape[1], width), np.empty((height, width), np.uint8)
    for rows, source, down in _strips(pixels.shape[0], height):
        strip = down @ pixels[source].astype(np.float32)
        result[rows] = np.rint(across @ np.ascontiguousarray(strip.T)).T
    return result
