"""The antialiased bilinear resize, with the very arithmetic of Pillow and of `imaging/resize.py`.

ONNX's own Resize is the same filter, but puts up to 3% of pixels one level off. That is enough to move the
probabilities of a head that reads the maxima of early layers.
"""

from functools import partial

import numpy as np
from onnxscript import OpBuilder, ir

from uwfmil.commands.bundle.ops import BOOL, DOUBLE, FLOAT, INT64, UINT8, Value, constant, subgraph

INT32 = ir.DataType.INT32
ONE = 2**22  # in Pillow's fixed-point weights


def resized_grey(op: OpBuilder, grey: Value, size: Value) -> Value:
    """Floats [1, height, width], rounded once at the end. `size` is the new height and width."""
    pixels = grey
    for side in (0, 1):
        taps, weights = _filter(op, pixels, op.Gather(size, side))
        pixels = _transposed(op, _weighted_rows(op, pixels, taps, op.Cast(weights, to=FLOAT), FLOAT))
    return op.Round(pixels)


def resized_bytes(op: OpBuilder, pixels: Value, size: Value) -> Value:
    """Bytes [channels, height, width], rounded after each of the two passes."""
    height = op.Gather(size, 0)
    width = op.Gather(size, 1)

    def across(op: OpBuilder, pixels: Value) -> Value:
        return _transposed(op, _with_rows(op, _transposed(op, pixels), width))

    def down_first(op: OpBuilder) -> Value:
        return across(op, _with_rows(op, pixels, height))

    def across_first(op: OpBuilder) -> Value:
        return _with_rows(op, across(op, pixels), height)

    # Pillow goes down first where the image loses over twice as many rows as columns.
    lost = op.Sub(op.Shape(pixels, start=1), size)
    twice_the_columns = op.Mul(op.Gather(lost, 1), constant(op, 2, np.int64))
    is_down_first = op.Greater(op.Gather(lost, 0), op.Max(twice_the_columns, constant(op, 0, np.int64)))
    return op.If(
        is_down_first,
        then_branch=subgraph(op, "down_first", down_first, [], [ir.val("down_first", UINT8)]),
        else_branch=subgraph(op, "across_first", across_first, [], [ir.val("across_first", UINT8)]),
    )


def _transposed(op: OpBuilder, pixels: Value) -> Value:
    """Each pass works on rows, which are far quicker to gather than columns."""
    return op.Transpose(pixels, perm=[0, 2, 1])


def _with_rows(op: OpBuilder, pixels: Value, rows: Value) -> Value:
    taps, weights = _filter(op, pixels, rows)
    fixed_point = op.Cast(op.Add(op.Mul(weights, constant(op, ONE)), constant(op, 0.5)), to=INT32)
    total = op.Add(_weighted_rows(op, pixels, taps, fixed_point, INT32), constant(op, ONE // 2, np.int32))
    return op.Cast(op.Div(total, constant(op, ONE, np.int32)), to=UINT8)


def _filter(op: OpBuilder, pixels: Value, rows: Value) -> tuple[Value, Value]:
    """Both [taps, rows]: the source rows under each new row's triangle, and their weights."""
    number = partial(constant, op)
    source_rows = op.Cast(op.Gather(op.Shape(pixels), 1), to=DOUBLE)
    rows = op.Cast(rows, to=DOUBLE)
    radius = op.Max(op.Div(source_rows, rows), number(1))
    middles = op.Add(op.Range(number(0), rows, number(1)), number(0.5))
    centres = op.Div(op.Mul(middles, source_rows), rows)

    count = op.Add(op.Floor(op.Mul(radius, number(2))), number(2))
    taps = op.Add(op.Floor(op.Sub(centres, radius)), op.Unsqueeze(op.Range(number(0), count, number(1)), [1]))
    inside = op.Min(op.Max(taps, number(0)), op.Sub(source_rows, number(1)))
    distances = op.Div(op.Abs(op.Sub(op.Add(taps, number(0.5)), centres)), radius)
    weights = op.Mul(op.Max(op.Sub(number(1), distances), number(0)), op.Cast(op.Equal(taps, inside), to=DOUBLE))
    return op.Cast(inside, to=INT64), op.Div(weights, op.ReduceSum(weights, [0]))


def _weighted_rows(op: OpBuilder, pixels: Value, taps: Value, weights: Value, dtype: ir.DataType) -> Value:
    """It adds one tap at a time, so it needs no more memory than its result."""

    def term(op: OpBuilder, tap: Value) -> Value:
        rows = op.Cast(op.Gather(pixels, op.Gather(taps, tap), axis=1), to=dtype)
        return op.Mul(rows, op.Unsqueeze(op.Gather(weights, tap), [1]))

    def add_next(op: OpBuilder, turn: Value, goes_on: Value, total: Value) -> tuple[Value, Value]:
        return op.Identity(goes_on), op.Add(total, term(op, op.Add(turn, constant(op, 1, np.int64))))

    # A graph has several such loops, and their values need names of their own.
    name = f"taps_{op.builder.graph.name}_{op.builder.graph.num_nodes()}"
    inputs = [ir.val(f"{name}_turn", INT64, []), ir.val(f"{name}_goes_on", BOOL, []), ir.val(f"{name}_total", dtype)]
    body = subgraph(op, "taps", add_next, inputs, [ir.val(f"{name}_still", BOOL), ir.val(f"{name}_sum", dtype)])
    others = op.Sub(op.Gather(op.Shape(taps), 0), constant(op, 1, np.int64))
    return op.Loop(others, constant(op, True, bool), term(op, constant(op, 0, np.int64)), body=body)
