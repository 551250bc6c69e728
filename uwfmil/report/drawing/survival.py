"""The figures of a time to an event."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from uwfmil.core.arrays import Array
from uwfmil.report.drawing.style import GUIDE, colour, panels, wrapped
from uwfmil.report.results.collected import ArmResults, TargetResults
from uwfmil.report.results.survival import calibration_groups, horizon_of, kaplan_meier_curve, risk_thirds
from uwfmil.stats.bootstrap import Tested

THIRD_COLOURS = {"low": colour(0), "middle": colour(4), "high": colour(1)}
COLUMNS = 2
PANEL_INCHES = (4.8, 4.2)


def kaplan_meier(data: TargetResults, arms: list[ArmResults]) -> Figure:
    """A panel for each arm, over its numbers at risk."""
    columns = min(len(arms), COLUMNS)
    rows = math.ceil(len(arms) / columns)
    width, height = PANEL_INCHES
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    grid = figure.add_gridspec(2 * rows, columns, height_ratios=[4.5, 1] * rows)

    longest = data.labels(data.audit.usable)[:, 0].max()
    ticks = np.array(MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(0, longest))
    ticks = ticks[ticks <= longest]
    first = None
    for index, arm in enumerate(arms):
        row, column = divmod(index, columns)
        curves = figure.add_subplot(grid[2 * row, column], sharey=first)
        first = first or curves
        thirds = risk_thirds(data, arm)
        _draw_curves(curves, data, thirds)
        curves.set(title=wrapped(arm.label, 50), xticks=ticks, xlim=(-0.06 * longest, 1.04 * longest))
        _write_numbers_at_risk(figure.add_subplot(grid[2 * row + 1, column], sharex=curves), thirds, ticks)
    assert first is not None
    first.set_ylim(max(first.get_ylim()[0], -0.01), None)
    return figure


def _draw_curves(axes: Any, data: TargetResults, thirds: dict[str, Tested]) -> None:
    for name, tested in thirds.items():
        curve = kaplan_meier_curve(data, tested)
        shade = THIRD_COLOURS[name]
        axes.step(curve.times, curve.shares, where="post", color=shade, label=f"{name} risk")
        axes.fill_between(curve.band_times, curve.low, curve.high, step="post", color=shade, alpha=0.15, linewidth=0)
    axes.axvline(horizon_of(data), color=GUIDE, linestyle=":")
    axes.set(xlabel="time since the image", ylabel="share free of the event")
    axes.legend()


def _write_numbers_at_risk(axes: Any, thirds: dict[str, Tested], ticks: Array) -> None:
    for y, (name, tested) in enumerate(thirds.items()):
        times = tested.scored.truth[:, 0]
        for tick in ticks:
            count = f"{np.count_nonzero(times >= tick):,}"
            axes.text(tick, y, count, ha="center", va="center", fontsize=8, color=THIRD_COLOURS[name])
    axes.set_title("number at risk", loc="left", fontsize=8, pad=2)
    axes.set_yticks(range(len(thirds)), list(thirds), fontsize=8)
    axes.set_ylim(len(thirds) - 0.5, -0.5)
    axes.tick_params(length=0, labelbottom=False)
    axes.spines[:].set_visible(False)


def horizon_calibration(data: TargetResults, arms: list[ArmResults]) -> Figure:
    figure, all_axes = panels(len(arms))
    top = 0.01
    for axes, arm in zip(all_axes, arms, strict=True):
        groups = calibration_groups(data, arm)
        expected = np.array([group["expected"].value for group in groups])
        observed, low, high, _ = np.array([group["observed"] for group in groups]).T
        axes.axline((0, 0), slope=1, color=GUIDE, linestyle=":")
        axes.vlines(expected, low, high, color=colour(0), linewidth=1)
        axes.plot(expected, observed, "o", color=colour(0), markersize=4)
        xlabel = f"predicted probability by {horizon_of(data):g}"
        axes.set(title=wrapped(arm.label), xlabel=xlabel, ylabel="observed (Kaplan–Meier)")
        top = max(top, np.nanmax(np.r_[expected, observed, high]))
    for axes in all_axes:
        axes.set(xlim=(0, 1.05 * top), ylim=(0, 1.05 * top))
    return figure
