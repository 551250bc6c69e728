"""Attention drawn on an image in its own proportions. Pixels that are in no tile are left untinted."""

from pathlib import Path
from typing import Literal

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.settings import Images
from uwfmil.report.attention import attended
from uwfmil.report.collected import ArmResults, Data
from uwfmil.report.style import short, wrapped

View = Literal["min-max", "fixed"]
COLOURS = {"min-max": "viridis", "fixed": "coolwarm"}
DOUBLINGS = 3  # the fixed scale runs from an eighth of a uniform share to eight times it
OPACITY = 0.5


def backdrop(path: str, how: Images, size: int = 384) -> Array:
    """The part of the image that the canvas shows, as grey, so that colour means attention alone.

    It is black where the file says that details of the patient are burned into it.
    """
    small = how.model_copy(update={"size": size, "keep_aspect": True, "colour": "grey"})
    canvas = load_canvas(Path(path), small)
    return canvas.pixels[0] if canvas.is_shareable else np.zeros_like(canvas.pixels[0])


def scaled(weights: Array, view: View) -> Array:
    if view == "fixed":
        return np.clip(np.log2(np.maximum(weights * len(weights), 1e-9)) / (2 * DOUBLINGS) + 0.5, 0, 1)
    span = np.ptp(weights)
    return (weights - weights.min()) / span if span else np.full(len(weights), 0.5)


def painted(values: Array, coords: Array, tile: int, canvas: Array, shape: tuple[int, ...]) -> Array:
    """Each pixel's mean over the tiles that hold it, and NaN where none does."""
    total, count = np.zeros(shape), np.zeros(shape)
    scale = np.array([shape[1], shape[0]]) / canvas
    for value, corner in zip(values, coords, strict=True):
        (left, top), (right, bottom) = np.rint([corner * scale, (corner + tile) * scale]).astype(int)
        total[top:bottom, left:right] += value
        count[top:bottom, left:right] += 1
    return np.where(count > 0, total / np.maximum(count, 1), np.nan)


def overlay(grey: Array, weights: Array, coords: Array, tile: int, canvas: Array, view: View) -> Array:
    heat = painted(scaled(weights, view), coords, tile, canvas, grey.shape)
    under = np.clip(grey / max(np.quantile(grey, 0.995), 1), 0, 1)[..., None].repeat(3, axis=2)
    mixed = (1 - OPACITY) * under + OPACITY * colormaps[COLOURS[view]](np.nan_to_num(heat))[..., :3]
    return (255 * np.where(np.isnan(heat)[..., None], under, mixed)).astype(np.uint8)


def heatmap_grid(data: Data, arms: list[ArmResults], view: View) -> Figure:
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
        bags = attended(run)
        for axes, index in zip(axes_row, examples, strict=True):
            bag, said = bags[index], data.cohort.target.cell(run.tested.scored.predicted[index])
            grey = backdrop(data.cohort.samples[bag.row].path, arm.method.images)
            axes.imshow(overlay(grey, bag.weights, bag.coords, arm.method.tiles.size, bag.canvas, view))
            axes.set(
                xticks=[], yticks=[], xlabel=f"predicted {short(said) if isinstance(said, str) else f'{said:.3g}'}"
            )
            axes.set_title(short(names[groups[index]]) if arm is runs[0][0] else "")
        axes_row[0].set_ylabel(wrapped(arm.label))
    bar = figure.colorbar(ScalarMappable(Normalize(), COLOURS[view]), ax=panels, shrink=0.7, aspect=25)
    bar.set_ticks([0, 0.5, 1], labels=["1/8", "uniform", "8×"] if view == "fixed" else ["least", "", "most"])
    return figure
