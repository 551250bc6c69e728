"""The report's charts."""

import itertools
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix, precision_recall_curve, roc_curve

from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError
from uwfmil.core.messages import metric_title, say
from uwfmil.report.drawing.style import colour, panels, short, wrapped
from uwfmil.report.results.attention import concentration
from uwfmil.report.results.collected import ArmResults, TargetResults
from uwfmil.report.tables.csv_files import summarise

GRID = np.linspace(0, 1, 201)
FEWEST_UMAP_POINTS = 10


def scores(data: TargetResults) -> Figure:
    arms = data.finished
    figure, (axes,) = panels(1, size=(9, 0.9 + 0.36 * len(arms)))
    for place, arm in enumerate(arms):
        row = summarise(data, arm, data.primary)
        values = [data.scores(run, data.primary)[0] for run in arm.runs]
        axes.plot(values, np.full(len(values), place + 0.22), "|", color="#999999", markersize=6)
        axes.plot([row["low"], row["high"]], [place, place], color=colour(0), linewidth=2)
        axes.plot(row["mean"], place, "o", color=colour(0))
    axes.set_yticks(range(len(arms)), [short(arm.label, 50) for arm in arms])
    axes.set(xlabel=metric_title(data.primary), ylim=(len(arms) - 0.4, -0.6))
    axes.grid(axis="x", color="#eeeeee")
    return figure


def confusions(data: TargetResults, arms: list[ArmResults]) -> Figure:
    names = [short(name, 14) for name in data.cohort.classes]
    figure, all_axes = panels(len(arms))
    for axes, arm in zip(all_axes, arms, strict=True):
        truth, predicted, _ = map(np.concatenate, zip(*(run.tested.scored for run in arm.runs), strict=True))
        shares = confusion_matrix(truth, predicted, labels=range(len(names)), normalize="true")
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for (row, column), share in np.ndenumerate(shares if len(names) <= 10 else shares[:0]):
            axes.text(column, row, f"{share:.0%}", ha="center", va="center", color="white" if share > 0.55 else "black")
        tilt = {"rotation": 35, "ha": "right"} if len(names) * max(map(len, names)) > 26 else {}
        axes.set_xticks(range(len(names)), names, **tilt)
        axes.set_yticks(range(len(names)), names)
        axes.set(title=wrapped(arm.label), xlabel="predicted", ylabel="true")
    return figure


def _roc(positive: Array, scores: Array) -> Array:
    return np.interp(GRID, *roc_curve(positive, scores, drop_intermediate=False)[:2])


class Curve(NamedTuple):
    title: str
    across: str
    up: str
    points: Callable[[list[tuple[Array, Array]]], tuple[Array, Array] | None]
    diagonal: bool = True
    marker: str = ""


def _precision(positive: Array, scores: Array) -> Array:
    precision, recall, _ = precision_recall_curve(positive, scores)
    return precision[::-1][np.searchsorted(recall[::-1], np.maximum(GRID - 1e-9, 1e-9))]


def _mean_curve(curve: Callable[[Array, Array], Array], runs: list[tuple[Array, Array]]) -> tuple[Array, Array] | None:
    """Averaged over runs, since scores from different heads are not on one scale."""
    curves = [curve(positive, scores) for positive, scores in runs if positive.any() and not positive.all()]
    return (GRID, np.mean(curves, axis=0)) if curves else None


def _reliability(runs: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    positive, said = map(np.concatenate, zip(*runs, strict=True))
    return calibration_curve(positive, said, n_bins=np.clip(len(said) // 25, 2, 10), strategy="quantile")[::-1]


CURVES = [
    Curve("ROC", "false positive rate", "true positive rate", partial(_mean_curve, _roc)),
    Curve("Precision and recall", "recall", "precision", partial(_mean_curve, _precision), diagonal=False),
    Curve("Calibration", "predicted probability", "observed share", _reliability, marker="."),
]


def curves(data: TargetResults, arms: list[ArmResults]) -> Figure:
    """A row for each class against the rest."""
    asked = [[data.cohort.target.detections(run.tested.scored) for run in arm.runs] for arm in arms]
    labels = [label for label in asked[0][0] if any(run[label][0].any() for run in asked[0])][:8]
    figure, all_axes = panels(3 * len(labels), size=(3.3, 3.4 if len(labels) == 1 else 2.7))
    handles: dict[str, Any] = {}
    for axes, (label, curve) in zip(all_axes, itertools.product(labels, CURVES), strict=True):
        if curve.diagonal:
            axes.plot([0, 1], [0, 1], ":", color="#999999")
        for index, arm in enumerate(arms):
            if line := curve.points([run[label] for run in asked[index]]):
                (handles[arm.label],) = axes.plot(*line, color=colour(index), marker=curve.marker)
        title = f"{curve.title}: {short(label, 18)}"
        axes.set(title=title, xlabel=curve.across, ylabel=curve.up, ylim=(-0.02, 1.02))
    figure.legend(handles.values(), [short(name, 44) for name in handles], loc="outside upper center", ncols=3)
    return figure


def learning(data: TargetResults, arms: list[ArmResults]) -> Figure:
    figure, all_axes = panels(2 * len(arms), columns=4, size=(2.5, 2.3))
    for index, arm in enumerate(arms):
        titles = {"train_loss": "training loss", "val_score": f"validation {metric_title(data.primary)}"}
        for axes, (name, title) in zip(all_axes[2 * index :], titles.items(), strict=False):
            for run in arm.runs:
                values, best = [line[name] for line in run.about["history"]], run.about["best_epoch"]
                axes.plot(range(1, len(values) + 1), values, color=colour(index), alpha=0.4, linewidth=1)
                axes.plot(best, values[best - 1], ".", color="black")
            axes.set(title=wrapped(arm.label, 26), xlabel="epoch", ylabel=title)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


def spread(arms: list[ArmResults]) -> Figure:
    figure, both = panels(2, size=(5, 1.2 + 0.45 * len(arms)))
    measured = [concentration(arm) for arm in arms]
    titles = "mass of the top three tiles", "standard deviation within an image"
    for index, (axes, title) in enumerate(zip(both, titles, strict=True)):
        for place, values in enumerate(pair[index] for pair in measured):
            low, first, middle, third, high = np.quantile(values, [0.05, 0.25, 0.5, 0.75, 0.95])
            axes.plot([low, high], [place, place], color=colour(place), linewidth=1)
            axes.plot([first, third], [place, place], color=colour(place), linewidth=7, solid_capstyle="butt")
            axes.plot(middle, place, "o", color="white", markeredgecolor="black", markersize=5)
        axes.set_yticks(range(len(arms)), [wrapped(arm.label) if index == 0 else "" for arm in arms])
        axes.set(xlabel=title, xlim=(0, None), ylim=(len(arms) - 0.5, -0.5))
    return figure


def bag_space(data: TargetResults, arms: list[ArmResults]) -> Figure:
    if min(len(arm.runs[0].tested.rows) for arm in arms) < FEWEST_UMAP_POINTS:
        raise InputError(f"UMAP needs at least {FEWEST_UMAP_POINTS} test images in a fold.")
    figure, all_axes = panels(len(arms))
    handles = {}
    with tempfile.TemporaryDirectory() as scratch:
        # numba fails where it has nowhere to write, as in a read-only container.
        if not os.access(Path.home(), os.W_OK):
            os.environ.setdefault("NUMBA_CACHE_DIR", scratch)
        if "umap" not in sys.modules:
            say("Compiling UMAP, which can take a minute or two.")
        from umap import UMAP

        for axes, arm in zip(all_axes, arms, strict=True):
            run = arm.runs[0]
            vectors, truth = run.array("vectors"), data.groups[1][run.tested.rows[run.array("vector_places")]]
            umap = UMAP(n_neighbors=min(15, len(truth) // 2), init="pca", random_state=0, n_jobs=1)
            points, size = umap.fit_transform(vectors), 18 if len(truth) < 300 else 4
            for label in np.unique(truth):
                handles[label] = axes.scatter(*points[truth == label].T, s=size, color=colour(label))
            axes.set(title=wrapped(arm.label), xticks=[], yticks=[])
    figure.legend(
        handles.values(), [short(data.groups[0][label]) for label in handles], loc="outside lower center", ncols=5
    )
    return figure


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
