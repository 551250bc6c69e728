"""Attention or evidence, drawn on an image in its own proportions. Pixels that are in no tile are left untinted."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError
from uwfmil.imaging.canvas import BLACK, load_canvas
from uwfmil.imaging.pixels import content_hash
from uwfmil.imaging.settings import Images
from uwfmil.report.drawing.style import short, wrapped
from uwfmil.report.results.attention import attended
from uwfmil.report.results.collected import ArmResults, TargetResults

DOUBLINGS = 3  # the fixed scale runs from an eighth of a uniform share to eight times it
OPACITY = 0.5
RETINA_LEVEL = 0.55
LEGEND_HEIGHT = 64


class View(NamedTuple):
    scaled: Callable[[Array], Array]  # a bag's values to the range 0 to 1
    colours: str
    title: str
    ticks: tuple[str, str, str]


def _within(weights: Array) -> Array:
    span = np.ptp(weights)
    return (weights - weights.min()) / span if span else np.full(len(weights), 0.5)


def _against_uniform(weights: Array) -> Array:
    return np.clip(np.log2(np.maximum(weights * len(weights), 1e-9)) / (2 * DOUBLINGS) + 0.5, 0, 1)


def _signed(values: Array) -> Array:
    return 0.5 + values / (2 * np.abs(values).max() or 1)


MIN_MAX = View(_within, "viridis", "attention within the image", ("least", "", "most"))
FIXED = View(_against_uniform, "coolwarm", "attention against a uniform share", ("1/8", "uniform", "8×"))
SIGNED = View(_signed, "coolwarm", "a tile's part in the score", ("lowers it", "none", "raises it"))
VIEWS = {"attention": [MIN_MAX, FIXED], "evidence": [SIGNED]}


def backdrop(path: str, how: Images, size: int = 384) -> Array:
    """The part of the image that the canvas shows, as grey, so that colour means attention alone.

    It is black where the file says that details of the patient are burned into it.
    """
    small = how.model_copy(update={"size": size, "keep_aspect": True, "colour": "grey"})
    canvas = load_canvas(Path(path), small)
    return canvas.pixels[0] if canvas.is_shareable else np.zeros_like(canvas.pixels[0])


def painted(values: Array, coords: Array, tile: int, canvas: Array, shape: tuple[int, ...]) -> Array:
    """Each pixel's mean over the tiles that hold it, and NaN where none does."""
    total, count = np.zeros(shape), np.zeros(shape)
    scale = np.array([shape[1], shape[0]]) / canvas
    for value, corner in zip(values, coords, strict=True):
        (left, top), (right, bottom) = np.rint([corner * scale, (corner + tile) * scale]).astype(int)
        total[top:bottom, left:right] += value
        count[top:bottom, left:right] += 1
    return np.where(count > 0, total / np.maximum(count, 1), np.nan)


def _evenly_lit(grey: Array) -> Array:
    """By the retina's usual level. By its brightest, an eye with bright lesions would be drawn darker."""
    lit = grey[grey > BLACK]
    return np.clip(grey * (RETINA_LEVEL / np.median(lit)), 0, 1) if lit.size else np.zeros(grey.shape)


def overlay(grey: Array, weights: Array, coords: Array, tile: int, canvas: Array, view: View) -> Array:
    heat = painted(view.scaled(weights), coords, tile, canvas, grey.shape)
    under = _evenly_lit(grey)[..., None].repeat(3, axis=2)
    mixed = (1 - OPACITY) * under + OPACITY * colormaps[view.colours](np.nan_to_num(heat))[..., :3]
    return (255 * np.where(np.isnan(heat)[..., None], under, mixed)).astype(np.uint8)


def heatmap_grid(data: TargetResults, arms: list[ArmResults], view: View) -> Figure:
    """A row an encoder and a column a class. The examples are the first test images, not chosen ones."""
    fold = arms[0].runs[0].fold
    runs = [(arm, run) for arm in arms if (run := next((run for run in arm.runs if run.fold == fold), None))]
    rows, (names, groups) = runs[0][1].tested.rows, data.groups
    groups = np.where([data.facts[row].get("burned_in", False) for row in rows], -1, groups[rows])
    if not len(shown := np.setdiff1d(groups, [-1])[:6]):
        raise InputError("Every test image has text burned into it, so none is shown.")
    examples = [index for group in shown for index in np.flatnonzero(groups == group)[: max(1, 4 // len(shown))]]
    side = min(3.0, 9.5 / len(examples))
    figure = Figure(figsize=(side * len(examples) + 1.4, side * len(runs) + 0.5), layout="constrained")
    panels = figure.subplots(len(runs), len(examples), squeeze=False)
    for axes_row, (arm, run) in zip(panels, runs, strict=True):
        bags = attended(run, arm.shows)
        for axes, index in zip(axes_row, examples, strict=True):
            bag, said = bags[index], data.cohort.target.cell(run.tested.scored.predicted[index])
            if content_hash(Path(path := data.cohort.examples[bag.row].image.path)) != data.facts[bag.row]["sha256"]:
                raise InputError("An image has been replaced since it was tested; run the sweep again.")
            grey = backdrop(path, arm.method.images)
            axes.imshow(overlay(grey, bag.weights, bag.coords, arm.method.tiles.size, bag.canvas, view))
            axes.set(
                xticks=[], yticks=[], xlabel=f"predicted {short(said) if isinstance(said, str) else f'{said:.3g}'}"
            )
            axes.set_title(short(names[groups[index]]) if arm is runs[0][0] else "")
        axes_row[0].set_ylabel(wrapped(arm.label))
    _legend(figure, view, ax=panels, shrink=0.7, aspect=25)
    return figure


def _legend(figure: Figure, view: View, **place: Any) -> None:
    bar = figure.colorbar(ScalarMappable(Normalize(), view.colours), label=view.title, **place)
    bar.set_ticks([0, 0.5, 1], labels=view.ticks)


@lru_cache
def legend_strip(view: View, width: int) -> Array:
    """To go under a picture of that width."""
    canvas = FigureCanvasAgg(figure := Figure(figsize=(width / 64, LEGEND_HEIGHT / 64), dpi=64))
    _legend(figure, view, cax=figure.add_axes((0.15, 0.68, 0.7, 0.22)), orientation="horizontal")
    figure.axes[0].tick_params(labelsize=14)
    figure.axes[0].xaxis.label.set_fontsize(14)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()
