"""From a canvas to its tiles, as `imaging/tiles.py` cuts them."""

from typing import NamedTuple

import numpy as np
from onnxscript import OpBuilder

from uwfmil.commands.bundle.ops import DOUBLE, INT64, UINT8, Value, constant, for_each
from uwfmil.imaging.field import BLACK
from uwfmil.imaging.settings import Tiles


class GraphBag(NamedTuple):
    """The tiles of one image, or of all of an example's."""

    tiles: Value  # [tiles, channels, size, size], bytes
    positions: Value  # [tiles, 2]: column and row in the grid of tiles


def bag_of(op: OpBuilder, canvas: Value, settings: Tiles) -> GraphBag:
    size = constant(op, [settings.size, settings.size], np.int64)
    sides = op.Max(op.Shape(canvas, start=1), size)
    missing = op.Sub(sides, op.Shape(canvas, start=1))
    padded = op.Pad(canvas, op.Concat(constant(op, [0, 0], np.int64), missing, axis=0), None, [1, 2])

    rows, tops = _offsets(op, op.Gather(sides, 0), settings)
    columns, lefts = _offsets(op, op.Gather(sides, 1), settings)
    corners = _grid(op, tops, lefts)

    def cut(op: OpBuilder, corner: Value) -> Value:
        return op.Slice(padded, corner, op.Add(corner, size), [1, 2])

    tiles = for_each(op, "cut", corners, INT64, cut, UINT8, rank=3)
    positions = op.Gather(_grid(op, rows, columns), [1, 0], axis=1)
    if settings.max_black == 1:
        return GraphBag(tiles, positions)
    is_kept = _is_lit_enough(op, tiles, settings)
    return GraphBag(op.Compress(tiles, is_kept, axis=0), op.Compress(positions, is_kept, axis=0))


def _offsets(op: OpBuilder, length: Value, settings: Tiles) -> tuple[Value, Value]:
    """The tiles' numbers along one side, and where each starts."""
    assert settings.cover != "auto"  # a method has resolved that
    one = constant(op, 1)
    step = constant(op, settings.stride)
    last_start = op.Sub(op.Cast(length, to=DOUBLE), constant(op, settings.size))
    if settings.cover:
        gaps = op.Ceil(op.Div(last_start, step))
        step = op.Div(last_start, op.Max(gaps, one))
    else:
        gaps = op.Floor(op.Div(last_start, step))
    numbers = op.Range(constant(op, 0), op.Add(gaps, one), one)
    return op.Cast(numbers, to=INT64), op.Cast(op.Round(op.Mul(numbers, step)), to=INT64)


def _grid(op: OpBuilder, down: Value, across: Value) -> Value:
    """[tiles, 2]: every pair of the two, row by row."""
    shape = op.Concat(op.Shape(down), op.Shape(across), axis=0)
    firsts = op.Reshape(op.Expand(op.Unsqueeze(down, [1]), shape), [-1, 1])
    seconds = op.Reshape(op.Expand(across, shape), [-1, 1])
    return op.Concat(firsts, seconds, axis=1)


def _is_lit_enough(op: OpBuilder, tiles: Value, settings: Tiles) -> Value:
    def count_lit(op: OpBuilder, tile: Value) -> Value:
        brightest = op.ReduceMax(op.Cast(tile, to=DOUBLE), [0])
        return op.ReduceSum(op.Cast(op.Greater(brightest, constant(op, BLACK)), to=DOUBLE), keepdims=0)

    lit = for_each(op, "count_lit", tiles, UINT8, count_lit, DOUBLE, rank=0)
    black = op.Sub(constant(op, 1), op.Div(lit, constant(op, settings.size**2)))
    max_black = op.Max(constant(op, settings.max_black), op.ReduceMin(black))  # so that a bag is never empty
    return op.LessOrEqual(black, max_black)
