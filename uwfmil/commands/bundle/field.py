"""The centre or the periphery of a canvas, by the field that `imaging/field.py` finds."""

import math

import numpy as np
from onnxscript import OpBuilder, ir

from uwfmil.commands.bundle.ops import BOOL, DOUBLE, FLOAT, INT64, Value, constant, subgraph
from uwfmil.imaging.field import BLACK, lettering_width
from uwfmil.imaging.settings import Images


def kept_part(op: OpBuilder, canvas: Value, shown: Value, settings: Images) -> Value:
    """`shown` is the height and width, in the original's pixels, of what the canvas shows."""
    assert settings.size != "native"  # the graph's windows need a size that is known now
    distances = _distances(op, _retina(op, canvas, lettering_width(settings.size)), shown)
    is_kept = op.GreaterOrEqual(distances, constant(op, settings.keep_beyond))
    if settings.keep_within is not None:
        is_kept = op.And(is_kept, op.Less(distances, constant(op, settings.keep_within)))
    return op.Where(is_kept, canvas, constant(op, 0, np.uint8))


def _distances(op: OpBuilder, retina: Value, shown: Value) -> Value:
    """[height, width]: each pixel's distance from the field's centre, as a share of its radius."""
    retina = op.Cast(retina, to=DOUBLE)
    area = op.ReduceSum(retina, keepdims=0)
    sides = op.Cast(op.Shape(retina), to=DOUBLE)
    pixel_sides = op.Div(op.Cast(shown, to=DOUBLE), sides)  # in the original's pixels

    squares = []
    for axis in (0, 1):
        places = op.Range(constant(op, 0), op.Gather(sides, axis), constant(op, 1))
        places = op.Unsqueeze(places, [1 - axis])
        centre = op.Div(op.ReduceSum(op.Mul(retina, places), keepdims=0), area)
        offsets = op.Mul(op.Sub(places, centre), op.Gather(pixel_sides, axis))
        squares.append(op.Mul(offsets, offsets))
    pixel_area = op.Mul(op.Gather(pixel_sides, 0), op.Gather(pixel_sides, 1))
    radius_squared = op.Div(op.Mul(area, pixel_area), constant(op, math.pi))
    return op.Sqrt(op.Div(op.Add(*squares), radius_squared))


def _retina(op: OpBuilder, canvas: Value, lettering: int) -> Value:
    """[height, width]: 1 on the retina, and 0 on the frame."""
    brightest = op.ReduceMax(op.Cast(canvas, to=FLOAT), [0], keepdims=0)
    dark = op.Cast(op.LessOrEqual(brightest, constant(op, BLACK, np.float32)), to=FLOAT)
    one = constant(op, 1, np.float32)
    eroded = op.Sub(one, _dilated(op, dark, lettering))
    opened = _dilated(op, eroded, lettering)
    nothing_is_left = op.Sub(one, op.ReduceMax(opened))  # then all of the canvas counts
    return op.Max(_without_holes(op, opened), nothing_is_left)


def _dilated(op: OpBuilder, mask: Value, width: int) -> Value:
    half = width // 2
    batch = op.Unsqueeze(mask, [0, 1])
    batch = op.MaxPool(batch, kernel_shape=[width, 1], pads=[half, 0, half, 0])
    batch = op.MaxPool(batch, kernel_shape=[1, width], pads=[0, half, 0, half])
    return op.Squeeze(batch, [0, 1])


def _without_holes(op: OpBuilder, lit: Value) -> Value:
    """The frame is what a flood from the edge reaches. It runs along rows and columns in turn, until it is still."""
    one = constant(op, 1, np.float32)
    edges = [1, 1, 1, 1]
    start = op.Pad(op.Sub(lit, lit), edges, one)
    walls = op.Pad(lit, edges)

    def spread(op: OpBuilder, _turn: Value, _goes_on: Value, flood: Value) -> tuple[Value, Value]:
        further = _along_runs(op, _along_runs(op, flood, walls, axis=1), walls, axis=0)
        has_grown = op.Cast(op.ReduceMax(op.Sub(further, flood), keepdims=0), to=BOOL)
        return has_grown, further

    inputs = [ir.val("turn", INT64, []), ir.val("goes_on", BOOL, []), ir.val("flood", FLOAT)]
    body = subgraph(op, "flood", spread, inputs, [ir.val("has_grown", BOOL), ir.val("further", FLOAT)])
    frame = op.Loop(None, constant(op, True, bool), start, body=body)
    return op.Sub(one, op.Slice(frame, [1, 1], [-1, -1]))


def _along_runs(op: OpBuilder, flood: Value, walls: Value, axis: int) -> Value:
    """Floods the whole of each run of dark pixels that the flood has touched."""
    run = op.Cast(op.CumSum(walls, constant(op, axis, np.int64)), to=INT64)  # a number that a run's pixels share
    is_touched = op.ScatterElements(op.Sub(flood, flood), run, flood, axis=axis, reduction="max")
    return op.Mul(op.GatherElements(is_touched, run, axis=axis), op.Sub(constant(op, 1, np.float32), walls))
