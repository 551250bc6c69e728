"""How well predicted numbers agree with the true ones."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from uwfmil.core.arrays import Array
from uwfmil.report.collected import ArmResults
from uwfmil.report.style import colour, panels, wrapped


def _points(arm: ArmResults) -> tuple[Array, Array]:
    """Each test image's true value, and its mean prediction."""
    parts = [(run.tested.rows, *run.tested.scored[:2]) for run in arm.runs]
    rows, truth, predicted = map(np.concatenate, zip(*parts, strict=True))
    _, first, image = np.unique(rows, return_index=True, return_inverse=True)
    return truth[first], np.bincount(image, predicted) / np.bincount(image)


def _dots(axes: Any, x: Array, y: Array) -> None:
    axes.scatter(x, y, s=14 if len(x) < 500 else 3, color=colour(0), alpha=0.6, linewidths=0, rasterized=len(x) > 5000)


def scatter(arms: list[ArmResults]) -> Figure:
    figure, all_axes = panels(len(arms))
    for axes, arm in zip(all_axes, arms, strict=True):
        truth, predicted = _points(arm)
        _dots(axes, truth, predicted)
        ends = truth.min(), truth.max()
        axes.plot(ends, ends, ":", color="#666666")
        axes.set(title=wrapped(arm.label), xlabel="true", ylabel="predicted")
    return figure


def bland_altman(arms: list[ArmResults]) -> Figure:
    figure, all_axes = panels(len(arms))
    for axes, arm in zip(all_axes, arms, strict=True):
        truth, predicted = _points(arm)
        gaps = predicted - truth
        _dots(axes, (truth + predicted) / 2, gaps)
        for side in (-1, 0, 1):
            level = gaps.mean() + 1.96 * side * gaps.std(ddof=1)
            axes.axhline(level, color="#666666", linestyle="--" if side else "-", linewidth=1)
            axes.annotate(f"{level:.3g}", (1, level), xycoords=axes.get_yaxis_transform(), ha="right", va="bottom")
        axes.margins(y=0.12)
        axes.set(title=wrapped(arm.label), xlabel="mean of the two", ylabel="predicted − true")
    return figure
