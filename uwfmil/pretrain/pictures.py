"""A run's curves, and rows of crops."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from uwfmil.core.arrays import Array
from uwfmil.core.files import Json, atomic_write

HIDDEN = "#30475e"


def _save(figure: Figure, path: Path) -> None:
    with atomic_write(path) as draft:
        figure.savefig(draft, format="png", dpi=110)


def _curve(axes: Axes, history: list[Json], name: str, label: str = "") -> None:
    lines = [line for line in history if line.get(name) is not None]
    axes.plot([line["epoch"] for line in lines], [line[name] for line in lines], marker=".", label=label)
    axes.set_xlabel("epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def draw_curves(history: list[Json], loss_title: str, probe_title: str | None, path: Path) -> None:
    figure = Figure(figsize=(12 if probe_title else 8.5, 3.6), layout="constrained")
    losses, *probe, rank = figure.subplots(1, 3 if probe_title else 2)
    _curve(losses, history, "train_loss", "training")
    _curve(losses, history, "val_loss", "validation")
    if baseline := history[-1].get("val_loss_of_mean"):
        losses.axhline(baseline, color="grey", linestyle=":", label="predicting the mean")
        losses.set_yscale("log")
    losses.set_ylabel(loss_title)
    losses.legend(frameon=False)
    for axes in probe:
        _curve(axes, history, "probe")
        axes.axhline(history[0]["probe"], color="grey", linestyle=":", label="the start")
        axes.set_ylabel(f"probe {probe_title}")
        axes.legend(frameon=False)
    _curve(rank, history, "effective_rank")
    rank.set_ylabel("effective rank")
    rank.set_ylim(0, 1.1 * rank.get_ylim()[1])
    _save(figure, path)


def draw_rows(rows: dict[str, Array], path: Path) -> None:
    """Each is [crops, channels, height, width] from 0 to 1, and NaN where it is hidden. The first sets the contrast."""
    first = next(iter(rows.values()))
    figure = Figure(figsize=(1.6 * len(first) + 0.3, 1.6 * len(rows) + 0.1), layout="constrained")
    grid = figure.subplots(len(rows), len(first), squeeze=False)
    for axes_row, (title, images) in zip(grid, rows.items(), strict=True):
        for axes, image, truth in zip(axes_row, images, first, strict=True):
            low, high = truth.min() - 0.025, np.quantile(truth, 0.999) + 0.025
            colours = np.broadcast_to(((image - low) / (high - low)).clip(0, 1), (3, *image.shape[1:]))
            axes.imshow(np.dstack([*np.nan_to_num(colours), ~np.isnan(image[0])]))
            axes.set(xticks=[], yticks=[], facecolor=HIDDEN)
        axes_row[0].set_ylabel(title)
    _save(figure, path)
