"""Pillow's antialiased bilinear resize, rounded once at the end.

Pillow rounds to bytes between its two passes. On a dark retina that noise moves a ViT's features more than bf16 does.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from uwfmil.core.arrays import Array

STRIP_ROWS = 64  # that are made at a time, which keeps their floats in the CPU's cache


class Strip(NamedTuple):
    """Some rows of the result, and how they are made."""

    rows: slice
    source_rows: slice
    weights: Any  # sparse [rows, source rows]


@lru_cache(maxsize=16)
def _weights(source_length: int, length: int) -> Any:
    """A sparse [length, source_length] matrix with a triangle on each row."""
    from scipy import sparse

    radius = max(1.0, source_length / length)
    centres = (np.arange(length)[:, None] + 0.5) * source_length / length
    taps = np.floor(centres - radius).astype(int) + np.arange(int(2 * radius) + 2)  # [length, taps]: source indices
    is_inside = (taps >= 0) & (taps < source_length)
    weights = np.maximum(0, 1 - np.abs(taps + 0.5 - centres) / radius) * is_inside
    weights /= weights.sum(axis=1, keepdims=True)
    rows, columns = weights.nonzero()
    values = weights[rows, columns].astype(np.float32)
    return sparse.csr_array((values, (rows, taps[rows, columns])), shape=(length, source_length))


@lru_cache(maxsize=16)
def _strips(source_height: int, height: int) -> list[Strip]:
    strips = []
    for top in range(0, height, STRIP_ROWS):
        rows = slice(top, top + STRIP_ROWS)
        weights = _weights(source_height, height)[rows]
        source_rows = slice(weights.indices.min(), weights.indices.max() + 1)
        strips.append(Strip(rows, source_rows, weights[:, source_rows]))
    return strips


def resize_grey(pixels: Array, width: int, height: int) -> Array:
    if pixels.shape == (height, width):
        return pixels
    source_height, source_width = pixels.shape
    across = _weights(source_width, width)
    result = np.empty((height, width), np.uint8)
    for strip in _strips(source_height, height):
        shortened = strip.weights @ pixels[strip.source_rows].astype(np.float32)  # [rows, source_width]
        result[strip.rows] = np.rint(across @ np.ascontiguousarray(shortened.T)).T
    return result
