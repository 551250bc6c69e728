"""The colour bars of attention and of evidence: beside a figure's panels, or as a strip under a picture."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure

from uwfmil.core.arrays import Array

LEGEND_HEIGHT = 64


class Legend(NamedTuple):
    """A colour bar."""

    colours: str | tuple[str, ...]  # a colour map's name, or the colours to pass through
    title: str
    ticks: tuple[str, str, str]


def colour_map(legend: Legend) -> Colormap:
    if isinstance(legend.colours, str):
        return colormaps[legend.colours]
    return LinearSegmentedColormap.from_list(legend.title, legend.colours)


def add_legend(figure: Figure, legend: Legend, **placement: Any) -> None:
    bar = figure.colorbar(ScalarMappable(Normalize(), colour_map(legend)), label=legend.title, **placement)
    bar.set_ticks([0, 0.5, 1], labels=legend.ticks)


def with_legend(picture: Array, legend: Legend) -> Array:
    return np.vstack([picture, _legend_strip(legend, picture.shape[1])])


@lru_cache
def _legend_strip(legend: Legend, width: int) -> Array:
    """To go under a picture of that width."""
    figure = Figure(figsize=(width / 64, LEGEND_HEIGHT / 64), dpi=64)
    canvas = FigureCanvasAgg(figure)
    axes = figure.add_axes((0.15, 0.68, 0.7, 0.22))
    add_legend(figure, legend, cax=axes, orientation="horizontal")
    axes.tick_params(labelsize=14)
    axes.xaxis.label.set(fontsize=14, parse_math=False)  # it can hold a class's name
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()
