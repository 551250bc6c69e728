"""From an image to its canvas, as `imaging/canvas.py` makes it."""

import numpy as np
from onnxscript import OpBuilder

from uwfmil.commands.bundle.field import kept_part
from uwfmil.commands.bundle.ops import DOUBLE, FLOAT, INT64, UINT8, Value, constant, required
from uwfmil.commands.bundle.resize import resized_bytes, resized_grey
from uwfmil.imaging.field import BLACK
from uwfmil.imaging.repeats import THUMBNAIL
from uwfmil.imaging.settings import Images

FIXED_POINT_LUMA = np.array([19595, 38470, 7471]) / 2**16  # Pillow's. Their sums over bytes are exact in fp32
FLAT = 2  # grey levels, from an image's darkest part to its brightest
BLANK = "The image is black or one flat colour"


def canvas_of(op: OpBuilder, image: Value, settings: Images) -> Value:
    """From bytes [height, width, 3] to bytes [channels, height, width]."""
    pixels = op.Transpose(image, perm=[2, 0, 1])
    if settings.crop_to_retina:
        pixels = _cropped_to_retina(op, pixels)
    shown = op.Shape(pixels, start=1)  # the height and width of what the canvas shows

    size = _canvas_size(op, shown, settings)
    if settings.colour == "grey" and settings.fast_decode:
        grey = resized_grey(op, _grey(op, pixels), size)
    else:
        pixels = resized_bytes(op, pixels, size)
        grey = _grey(op, pixels)

    canvas = required(op, _channels(op, pixels, grey, settings.colour), _has_a_picture(op, grey), BLANK)
    if settings.keeps_a_part:
        return kept_part(op, canvas, shown, settings)
    return canvas


def _grey(op: OpBuilder, pixels: Value) -> Value:
    """[1, height, width]: whole numbers, as floats."""
    total = constant(op, 0.5, np.float32)  # so that the floor rounds
    for channel, share in enumerate(FIXED_POINT_LUMA):
        plane = op.Cast(op.Gather(pixels, [channel], axis=0), to=FLOAT)
        total = op.Add(total, op.Mul(plane, constant(op, share, np.float32)))
    return op.Floor(total)


def _canvas_size(op: OpBuilder, shown: Value, settings: Images) -> Value:
    """[2]: height and width."""
    if settings.size == "native":
        return shown
    if not settings.keep_aspect:
        return constant(op, [settings.size, settings.size], np.int64)
    sides = op.Cast(shown, to=DOUBLE)
    scale = op.Div(constant(op, settings.size), op.ReduceMax(sides))
    return op.Cast(op.Max(op.Round(op.Mul(sides, scale)), constant(op, 1)), to=INT64)


def _cropped_to_retina(op: OpBuilder, pixels: Value) -> Value:
    lit = op.Cast(op.Greater(_grey(op, pixels), constant(op, BLACK, np.float32)), to=FLOAT)
    top, bottom = _lit_span(op, op.ReduceSum(lit, [0, 2], keepdims=0))
    left, right = _lit_span(op, op.ReduceSum(lit, [0, 1], keepdims=0))
    return op.Slice(pixels, op.Concat(top, left, axis=0), op.Concat(bottom, right, axis=0), [1, 2])


def _lit_span(op: OpBuilder, lit_counts: Value) -> tuple[Value, Value]:
    """The rows or columns that are over a tenth as full as the fullest."""
    tenfold = op.Mul(lit_counts, constant(op, 10, np.float32))
    is_full = op.Cast(op.Greater(tenfold, op.ReduceMax(lit_counts)), to=FLOAT)
    last = op.ArgMax(is_full, select_last_index=1)
    return op.ArgMax(is_full), op.Add(last, constant(op, 1, np.int64))


def _channels(op: OpBuilder, pixels: Value, grey: Value, colour: str) -> Value:
    if colour == "grey":
        return op.Cast(grey, to=UINT8)
    if colour == "green":
        return op.Gather(pixels, [1], axis=0)
    if colour == "red-green":
        return op.Pad(op.Gather(pixels, [0, 1], axis=0), [0, 1], None, [0])
    return pixels


def _has_a_picture(op: OpBuilder, grey: Value) -> Value:
    """`predict` rejects an image that has none, so the graph must not grade one either."""
    thumbnail = resized_grey(op, grey, constant(op, [THUMBNAIL, THUMBNAIL], np.int64))
    brightest = op.ReduceMax(thumbnail, keepdims=0)
    contrast = op.Sub(brightest, op.ReduceMin(thumbnail, keepdims=0))
    is_lit = op.Greater(brightest, constant(op, BLACK, np.float32))
    return op.And(is_lit, op.Greater(contrast, constant(op, FLAT, np.float32)))
