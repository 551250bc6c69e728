"""The ROC curve of each clinical question, with the point at which each model operates."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from sklearn.metrics import roc_auc_score, roc_curve

from uwfmil.core.arrays import Array
from uwfmil.report.drawing.style import GUIDE, colour, panels, short
from uwfmil.stats.screening import Answers

MAX_QUESTIONS = 9
RATES = np.linspace(0, 1, 1001)  # the false positive rates at which the seeds' curves are averaged
READER_MARKERS = "Ds^vP*X<>"

ByQuestion = Mapping[str, Mapping[str, Sequence[Answers]]]  # by question and then by name: the answers of each seed


def roc_figure(models: ByQuestion, readers: ByQuestion | None = None) -> Figure:
    """A panel for each question. A model is a curve with a dot on it; a reader, who gives no score, is a point."""
    readers = readers or {}
    questions = list(models)[:MAX_QUESTIONS]
    size = (5.0, 4.8) if len(questions) == 1 else (3.3, 3.4)
    figure, all_axes = panels(len(questions), columns=2 if len(questions) == 4 else 3, size=size)

    handles = {}
    for axes, question in zip(all_axes, questions, strict=True):
        axes.plot([0, 1], [0, 1], ":", color=GUIDE)
        areas = {}
        for index, (name, seeds) in enumerate(models[question].items()):
            handles[name] = Line2D([], [], color=colour(index), marker="o")
            seeds = _with_both_classes(seeds)
            if seeds:
                area = np.mean([roc_auc_score(answers.positive, answers.score) for answers in seeds])
                (curve,) = axes.plot(np.r_[0, RATES], np.r_[0, _mean_curve(seeds)], color=colour(index))
                _mark(axes, seeds, marker="o", color=colour(index))
                areas[curve] = f"AUROC {area:.3f}"
        for index, (name, seeds) in enumerate(readers.get(question, {}).items()):
            marker = READER_MARKERS[index % len(READER_MARKERS)]
            handles[name] = Line2D([], [], color="black", marker=marker, linestyle="")
            _mark(axes, _with_both_classes(seeds), marker=marker, color="black")
        if areas:
            axes.legend(areas, areas.values(), loc="lower right")
        else:
            axes.text(0.5, 0.5, "one class only", ha="center", backgroundcolor="white")
        axes.set(title=short(question), xlabel="1 − specificity", ylabel="sensitivity")
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    legend_columns = 1 if len(questions) == 1 else 2
    names = [short(name, 44) for name in handles]
    figure.legend(handles.values(), names, loc="outside upper center", ncols=legend_columns)
    return figure


def _with_both_classes(seeds: Sequence[Answers]) -> list[Answers]:
    return [answers for answers in seeds if answers.positive.any() and not answers.positive.all()]


def _mean_curve(seeds: Sequence[Answers]) -> Array:
    """The sensitivity at each of RATES."""
    curves = []
    for answers in seeds:
        false_rates, true_rates, _ = roc_curve(answers.positive, answers.score, drop_intermediate=False)
        curves.append(np.interp(RATES, false_rates, true_rates))
    return np.mean(curves, axis=0)


def _mark(axes: Any, seeds: Sequence[Answers], marker: str, color: str) -> None:
    """The operating point: where the yes-or-no answers lie, as a mean over the seeds."""
    if not seeds:
        return
    false_rate = np.mean([answers.predicted[~answers.positive].mean() for answers in seeds])
    sensitivity = np.mean([answers.predicted[answers.positive].mean() for answers in seeds])
    axes.plot(false_rate, sensitivity, marker, color=color, markeredgecolor="white", markersize=8, zorder=3)
