"""The tiles' attention, drawn over an image in its own proportions.

The black frame's pixels are not tinted, and tiles that are nearly all frame are left out.
How much a head gives to the frame is a figure of the shortcut audit.
"""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from scipy.ndimage import grey_closing, grey_opening

from uwfmil.cohort.cohort import UsableImage
from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError
from uwfmil.imaging.canvas import BLACK, load_canvas
from uwfmil.imaging.pixels import content_hash
from uwfmil.imaging.settings import Images
from uwfmil.report.drawing.style import short, wrapped
from uwfmil.report.results.attention import FRAME_TILE, read_bags
from uwfmil.report.results.collected import ArmResults, RunResult, TargetResults

DOUBLINGS = 3  # the fixed scale runs from an eighth of a uniform share to eight times it
OPACITY = 0.5
RETINA_LEVEL = 0.55  # the brightness at which the retina's median is drawn
LEGEND_HEIGHT = 64
MAX_CLASSES = 6


class TileValues(NamedTuple):
    """A number for each tile of one image, and where the tiles lie."""

    values: Array  # [tiles]
    coords: Array  # [tiles, 2]: x and y of the top left corner on the canvas
    tile_size: int
    canvas: Array  # [2]: width and height


class Backdrop(NamedTuple):
    """The picture that a heatmap is drawn over. It is grey, so that colour means the tiles' values alone."""

    grey: Array  # [height, width], uint8
    retina: Array  # [height, width], False on the frame


class Legend(NamedTuple):
    """A colour bar."""

    colours: str | tuple[str, ...]  # a colour map's name, or the colours to pass through
    title: str
    ticks: tuple[str, str, str]


class View(NamedTuple):
    """A colour scale for the tiles' values."""

    scaled: Callable[[Array], Array]  # the values of an image's retinal tiles, to the range 0 to 1
    legend: Legend


def _min_max(weights: Array) -> Array:
    span = np.ptp(weights)
    if span == 0:
        return np.full(len(weights), 0.5)
    return (weights - weights.min()) / span


def _against_uniform(weights: Array) -> Array:
    mean = weights.mean() or 1
    doublings = np.log2(np.maximum(weights / mean, 1e-9))
    return np.clip(0.5 + doublings / (2 * DOUBLINGS), 0, 1)


MIN_MAX = View(_min_max, Legend("viridis", "attention within the image", ("least", "", "most")))
FIXED = View(_against_uniform, Legend("coolwarm", "attention against a uniform share", ("1/8", "uniform", "8×")))


def heatmap_picture(path: str, images: Images, tiles: TileValues, size: int) -> Array:
    """One image's two views of attention side by side, each over its legend, as [height, width, 3]."""
    under = backdrop(path, images, size)
    return np.hstack([with_legend(overlay(under, tiles, view), view.legend) for view in (MIN_MAX, FIXED)])


def backdrop(path: str, images: Images, size: int = 384) -> Backdrop:
    """The part of the image that the canvas shows, `size` pixels on its long side."""
    small = images.model_copy(update={"size": size, "keep_aspect": True, "colour": "grey"})
    canvas = load_canvas(Path(path), small)
    grey = canvas.pixels[0]
    lit = grey > BLACK
    if canvas.is_shareable:
        # Opening removes specks and lettering on the frame.
        return Backdrop(grey, grey_opening(lit, size=_odd(size / 64)))
    # Details of the patient are burned in. The picture is withheld, and its outline is too coarse to hold a letter.
    outline = grey_opening(grey_closing(lit, size=_odd(size / 20)), size=_odd(size / 8))
    return Backdrop(np.zeros_like(grey), outline)


def _odd(width: float) -> int:
    return 2 * int(width / 2) + 1


def overlay(under: Backdrop, tiles: TileValues, view: View) -> Array:
    """[height, width, 3], uint8."""
    retinal = _retinal_tiles(tiles, under.retina)
    heat = painted(retinal._replace(values=view.scaled(retinal.values)), under.grey.shape)
    is_tinted = under.retina & ~np.isnan(heat)

    picture = _evenly_lit(under.grey)[..., None].repeat(3, axis=2)
    colours = _colour_map(view.legend)(heat[is_tinted])[:, :3]
    picture[is_tinted] = (1 - OPACITY) * picture[is_tinted] + OPACITY * colours
    return (255 * picture).astype(np.uint8)


def _retinal_tiles(tiles: TileValues, retina: Array) -> TileValues:
    """Without the tiles that are nearly all frame. If that is all of them, those with the most retina stay."""
    frame_shares = np.ones(len(tiles.values))
    for index, region in enumerate(_regions(tiles, retina.shape)):
        if retina[region].size:
            frame_shares[index] = 1 - retina[region].mean()
    kept = (frame_shares < FRAME_TILE) | (frame_shares == frame_shares.min())
    return tiles._replace(values=tiles.values[kept], coords=tiles.coords[kept])


def _regions(tiles: TileValues, shape: tuple[int, ...]) -> list[tuple[slice, slice]]:
    """The rows and columns that each tile covers in a picture of that shape."""
    height, width = shape
    scale = np.array([width, height]) / tiles.canvas
    regions = []
    for corner in tiles.coords:
        left, top = np.rint(corner * scale).astype(int)
        right, bottom = np.rint((corner + tiles.tile_size) * scale).astype(int)
        regions.append((slice(top, bottom), slice(left, right)))
    return regions


def painted(tiles: TileValues, shape: tuple[int, ...]) -> Array:
    """Each pixel's mean over the tiles that hold it, and NaN where none does."""
    total = np.zeros(shape)
    count = np.zeros(shape)
    for value, region in zip(tiles.values, _regions(tiles, shape), strict=True):
        total[region] += value
        count[region] += 1
    return np.where(count > 0, total / np.maximum(count, 1), np.nan)


def _evenly_lit(grey: Array) -> Array:
    """From 0 to 1, scaled by the retina's median. By its maximum, an eye with bright lesions would be drawn darker."""
    lit = grey[grey > BLACK]
    if not lit.size:
        return np.zeros(grey.shape)
    return np.clip(grey * (RETINA_LEVEL / np.median(lit)), 0, 1)


def heatmap_grid(data: TargetResults, arms: list[ArmResults], view: View) -> Figure:
    """A row for each encoder and a column for each example. The examples are the first tested, not chosen ones.

    Of an example with several images, each row shows the one that counted most for its encoder.
    """
    fold = arms[0].runs[0].fold
    runs = []
    for arm in arms:
        of_fold = [run for run in arm.runs if run.fold == fold]
        if of_fold:
            runs.append((arm, of_fold[0]))
    shown = _first_of_each_class(data, runs[0][1])
    class_names, class_of = data.groups

    side = min(3.0, 9.5 / len(shown))
    figure = Figure(figsize=(side * len(shown) + 1.4, side * len(runs) + 0.5), layout="constrained")
    panels = figure.subplots(len(runs), len(shown), squeeze=False)
    for number, (arm, run) in enumerate(runs):
        bags = read_bags(run, arm.shows)
        for axes, index in zip(panels[number], shown, strict=True):
            bag = bags[index]
            leading = bag.leading_image()
            image = bag.images[leading]
            under = backdrop(unchanged_path(data.images[bag.row][leading]), arm.method.images)
            tiles = TileValues(image.values, image.coords, arm.method.tiles.size, image.canvas)
            axes.imshow(overlay(under, tiles, view))
            predicted = data.cohort.target.cell(run.tested.scored.predicted[index])
            axes.set(xticks=[], yticks=[], xlabel=f"predicted {label_text(predicted)}")
            if number == 0:
                axes.set_title(short(class_names[class_of[bag.row]]))
        panels[number, 0].set_ylabel(wrapped(arm.label))
    add_legend(figure, view.legend, ax=panels, shrink=0.7, aspect=25)
    return figure


def _first_of_each_class(data: TargetResults, run: RunResult) -> list[int]:
    """Indices among the run's test examples: about four in all, and none with text burned in."""
    class_of = data.groups[1]
    members: dict[int, list[int]] = {}
    for index, row in enumerate(run.tested.rows):
        if not any(image.facts.get("burned_in") for image in data.images[row]):
            members.setdefault(class_of[row], []).append(index)
    if not members:
        raise InputError("Every test image has text burned into it, so none is shown.")
    classes = sorted(members)[:MAX_CLASSES]
    each = max(1, 4 // len(classes))
    return [index for number in classes for index in members[number][:each]]


def unchanged_path(image: UsableImage) -> str:
    path = image.file.path
    if content_hash(Path(path)) != image.facts["sha256"]:
        raise InputError("An image has been replaced since it was tested; run the sweep again.")
    return path


def label_text(label: str | float) -> str:
    if isinstance(label, str):
        return short(label)
    return f"{label:.3g}"


def _colour_map(legend: Legend) -> Colormap:
    if isinstance(legend.colours, str):
        return colormaps[legend.colours]
    return LinearSegmentedColormap.from_list(legend.title, legend.colours)


def add_legend(figure: Figure, legend: Legend, **placement: Any) -> None:
    bar = figure.colorbar(ScalarMappable(Normalize(), _colour_map(legend)), label=legend.title, **placement)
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
