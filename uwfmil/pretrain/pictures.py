"""Draws a run's curves, and rows of example crops."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from uwfmil.core.arrays import Array
from uwfmil.core.files import Json, atomic_write

HIDDEN_COLOUR = "#30475e"


def draw_curves(history: list[Json], loss_title: str, probe_title: str | None, path: Path) -> None:
    """The losses, the probe's score if there is a probe, and the effective rank, by epoch."""
    figure = Figure(figsize=(12 if probe_title else 8.5, 3.6), layout="constrained")
    panels = figure.subplots(1, 3 if probe_title else 2)

    losses = panels[0]
    _plot(losses, history, "train_loss", "training")
    _plot(losses, history, "val_loss", "validation")
    baseline = history[-1].get("val_loss_of_mean")
    if baseline:
        losses.axhline(baseline, color="grey", linestyle=":", label="predicting the mean")
        losses.set_yscale("log")
    losses.set_ylabel(loss_title)
    losses.legend(frameon=False)

    if probe_title:
        probe = panels[1]
        _plot(probe, history, "probe")
        probe.axhline(history[0]["probe"], color="grey", linestyle=":", label="the start")
        probe.set_ylabel(f"probe {probe_title}")
        probe.legend(frameon=False)

    effective_rank = panels[-1]
    _plot(effective_rank, history, "effective_rank")
    effective_rank.set_ylabel("effective rank")
    effective_rank.set_ylim(0, 1.1 * effective_rank.get_ylim()[1])
    _save(figure, path)


def draw_rows(rows: dict[str, Array], path: Path) -> None:
    """Each row is [crops, channels, height, width], from 0 to 1, and NaN where hidden. The first sets the contrast."""
    originals = next(iter(rows.values()))
    figure = Figure(figsize=(1.6 * len(originals) + 0.3, 1.6 * len(rows) + 0.1), layout="constrained")
    grid = figure.subplots(len(rows), len(originals), squeeze=False)
    for panels, (title, images) in zip(grid, rows.items(), strict=True):
        panels[0].set_ylabel(title)
        for axes, image, original in zip(panels, images, originals, strict=True):
            axes.imshow(_as_rgba(image, original))
            axes.set(xticks=[], yticks=[], facecolor=HIDDEN_COLOUR)
    _save(figure, path)


def _as_rgba(image: Array, original: Array) -> Array:
    """[channels, height, width] to [height, width, 4], stretched to the original's range and clear where hidden."""
    low = original.min() - 0.025
    high = np.quantile(original, 0.999) + 0.025
    stretched = ((image - low) / (high - low)).clip(0, 1)
    red, green, blue = np.nan_to_num(np.broadcast_to(stretched, (3, *image.shape[1:])))
    return np.dstack([red, green, blue, ~np.isnan(image[0])])


def _plot(axes: Axes, history: list[Json], name: str, label: str = "") -> None:
    lines = [line for line in history if line.get(name) is not None]
    axes.plot([line["epoch"] for line in lines], [line[name] for line in lines], marker=".", label=label)
    axes.set_xlabel("epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _save(figure: Figure, path: Path) -> None:
    with atomic_write(path) as draft:
        figure.savefig(draft, format="png", dpi=110)
