"""The report's charts. Each function returns one figure."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix, precision_recall_curve, roc_curve

from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError
from uwfmil.core.files import Json
from uwfmil.core.messages import metric_title, share_text
from uwfmil.report.drawing.style import GUIDE, colour, panels, short, wrapped
from uwfmil.report.projection.launch import project
from uwfmil.report.results.attention import concentration
from uwfmil.report.results.clinical import CURVE, decision_curves
from uwfmil.report.results.collected import ArmResults, TargetResults
from uwfmil.report.results.summary import summarise
from uwfmil.stats.bootstrap import pooled
from uwfmil.stats.metrics import Scored

RATES = np.linspace(0, 1, 201)  # the false positive rates or recalls at which curves are averaged
MAX_CURVE_CLASSES = 8
MAX_QUESTIONS = 9
FEWEST_UMAP_POINTS = 10

Detection = tuple[Array, Array]  # which examples are positive, and their scores


def _all_runs(arm: ArmResults) -> Scored:
    """Every test prediction of every run. An example is there once for each seed."""
    return pooled([run.tested for run in arm.runs]).scored


# Scores


def scores(data: TargetResults) -> Figure:
    arms = data.finished
    figure, (axes,) = panels(1, size=(9, 0.9 + 0.36 * len(arms)))
    for y, arm in enumerate(arms):
        summary = summarise(data, arm, data.primary)
        of_runs = [data.scores(run, data.primary)[0] for run in arm.runs]
        axes.plot(of_runs, np.full(len(of_runs), y + 0.22), "|", color="#999999", markersize=6)
        axes.plot([summary["low"], summary["high"]], [y, y], color=colour(0), linewidth=2)
        axes.plot(summary["mean"], y, "o", color=colour(0))
    axes.set_yticks(range(len(arms)), [short(arm.label, 50) for arm in arms])
    axes.set(xlabel=metric_title(data.primary), ylim=(len(arms) - 0.4, -0.6))
    axes.grid(axis="x", color="#eeeeee")
    return figure


def label_fractions(data: TargetResults, summaries: dict[str, list[Json]]) -> Figure:
    """`summaries` has, by an arm's label, its summary at each share of the labels."""
    figure, (axes,) = panels(1, size=(7.5, 4.2))
    lines = []
    for index, points in enumerate(summaries.values()):
        means = [point["mean"] for point in points]
        lows = [point["low"] for point in points]
        highs = [point["high"] for point in points]
        lines += axes.plot(data.fractions, means, "o-", color=colour(index))
        axes.fill_between(data.fractions, lows, highs, color=colour(index), alpha=0.12, linewidth=0)
    axes.set(xscale="log", xlabel="share of the labelled patients", ylabel=metric_title(data.primary))
    axes.set_xticks(data.fractions, [share_text(fraction) for fraction in data.fractions])
    axes.minorticks_off()
    figure.legend(lines, [short(label, 44) for label in summaries], loc="outside upper center", ncols=2)
    return figure


def decision_curve(data: TargetResults, arms: list[ArmResults]) -> Figure:
    by_arm = [decision_curves(data, arm) for arm in arms]
    questions = list(by_arm[0])[:MAX_QUESTIONS]
    if len(questions) == 1:
        figure, all_axes = panels(1, size=(6, 3.8))
        legend_columns = 2
    else:
        figure, all_axes = panels(len(questions))
        legend_columns = 3
    for axes, question in zip(all_axes, questions, strict=True):
        lines = []
        for index, by_question in enumerate(by_arm):
            model, _ = by_question[question]
            lines += axes.plot(CURVE, model, color=colour(index))
        _, everyone = by_arm[0][question]
        lines += axes.plot(CURVE, everyone, "--", color=GUIDE)
        lines.append(axes.axhline(0, color=GUIDE, linestyle=":"))
        top = max(everyone[0], 0.01)
        axes.set(title=short(question), xlabel="threshold probability", ylabel="net benefit")
        axes.set(xlim=(0, 1), ylim=(-0.25 * top, 1.1 * top))
    names = [*(short(arm.label, 44) for arm in arms), "act on all", "act on none"]
    figure.legend(lines, names, loc="outside upper center", ncols=legend_columns)
    return figure


# Errors in classes


def confusions(data: TargetResults, arms: list[ArmResults]) -> Figure:
    names = [short(name, 14) for name in data.cohort.classes]
    figure, all_axes = panels(len(arms))
    for axes, arm in zip(all_axes, arms, strict=True):
        truth, predicted, _ = _all_runs(arm)
        shares = confusion_matrix(truth, predicted, labels=range(len(names)), normalize="true")
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        if len(names) <= 10:
            for (row, column), share in np.ndenumerate(shares):
                ink = "white" if share > 0.55 else "black"
                axes.text(column, row, f"{share:.0%}", ha="center", va="center", color=ink)
        if len(names) * max(map(len, names)) > 26:  # they would run into each other
            axes.set_xticks(range(len(names)), names, rotation=35, ha="right")
        else:
            axes.set_xticks(range(len(names)), names)
        axes.set_yticks(range(len(names)), names)
        axes.set(title=wrapped(arm.label), xlabel="predicted", ylabel="true")
    return figure


def curves(data: TargetResults, arms: list[ArmResults]) -> Figure:
    """ROC, precision-recall and calibration, in a row for each class against the rest."""
    detections = data.cohort.target.detections
    present = [name for name, (positive, _) in detections(_all_runs(arms[0])).items() if positive.any()]
    classes = present[:MAX_CURVE_CLASSES]
    height = 3.4 if len(classes) == 1 else 2.7
    figure, all_axes = panels(3 * len(classes), size=(3.3, height))

    handles = {}
    for row, name in enumerate(classes):
        roc, precision, calibration = all_axes[3 * row : 3 * row + 3]
        roc.plot([0, 1], [0, 1], ":", color=GUIDE)
        calibration.plot([0, 1], [0, 1], ":", color=GUIDE)
        for index, arm in enumerate(arms):
            of_runs = [detections(run.tested.scored)[name] for run in arm.runs]
            of_seeds = [detections(tested.scored)[name] for tested in arm.tested_by_seed]
            roc.plot(RATES, _mean_roc(of_runs), color=colour(index))
            precision.plot(RATES, _mean_precision(of_seeds), color=colour(index))
            predicted, observed = _reliability(*detections(_all_runs(arm))[name])
            (handles[arm.label],) = calibration.plot(predicted, observed, color=colour(index), marker=".")
        title = short(name, 18)
        roc.set(title=f"ROC: {title}", xlabel="false positive rate", ylabel="true positive rate")
        precision.set(title=f"Precision and recall: {title}", xlabel="recall", ylabel="precision")
        calibration.set(title=f"Calibration: {title}", xlabel="predicted probability", ylabel="observed share")
    for axes in all_axes:
        axes.set_ylim(-0.02, 1.02)
    figure.legend(handles.values(), [short(label, 44) for label in handles], loc="outside upper center", ncols=3)
    return figure


def _mean_roc(runs: list[Detection]) -> Array:
    """The true positive rate at each of RATES. It is a mean over runs, as the headline AUROC is."""
    each = []
    for positive, score in _with_both_classes(runs):
        false_rates, true_rates, _ = roc_curve(positive, score, drop_intermediate=False)
        each.append(np.interp(RATES, false_rates, true_rates))
    return _mean_curve(each)


def _mean_precision(seeds: list[Detection]) -> Array:
    """The precision at each recall of RATES. In a single small fold it would read high."""
    each = []
    for positive, score in _with_both_classes(seeds):
        precision, recall, _ = precision_recall_curve(positive, score)  # with recall falling
        first_to_reach = np.searchsorted(recall[::-1], np.maximum(RATES - 1e-9, 1e-9))
        each.append(precision[::-1][first_to_reach])
    return _mean_curve(each)


def _with_both_classes(sets: list[Detection]) -> list[Detection]:
    return [(positive, score) for positive, score in sets if positive.any() and not positive.all()]


def _mean_curve(each: list[Array]) -> Array:
    if not each:
        return np.full(len(RATES), np.nan)  # which draws nothing
    return np.mean(each, axis=0)


def _reliability(positive: Array, score: Array) -> tuple[Array, Array]:
    """In each bin of about 25 predictions or more: the mean probability, and the share that is positive."""
    bins = np.clip(len(score) // 25, 2, 10)
    observed, predicted = calibration_curve(positive, score, n_bins=bins, strategy="quantile")
    return predicted, observed


# Errors in a number. Each run's prediction is its own point: a mean over seeds would err less than any one model.


def scatter(arms: list[ArmResults]) -> Figure:
    figure, all_axes = panels(len(arms))
    for axes, arm in zip(all_axes, arms, strict=True):
        truth, predicted, _ = _all_runs(arm)
        _dots(axes, truth, predicted)
        ends = [truth.min(), truth.max()]
        axes.plot(ends, ends, ":", color=GUIDE)
        axes.set(title=wrapped(arm.label), xlabel="true", ylabel="predicted")
    return figure


def bland_altman(arms: list[ArmResults]) -> Figure:
    figure, all_axes = panels(len(arms))
    for axes, arm in zip(all_axes, arms, strict=True):
        truth, predicted, _ = _all_runs(arm)
        errors = predicted - truth
        _dots(axes, (truth + predicted) / 2, errors)
        bias = errors.mean()
        limit = 1.96 * errors.std(ddof=1)
        for level, style in ((bias - limit, "--"), (bias, "-"), (bias + limit, "--")):
            axes.axhline(level, color=GUIDE, linestyle=style, linewidth=1)
            axes.annotate(f"{level:.3g}", (1, level), xycoords=axes.get_yaxis_transform(), ha="right", va="bottom")
        axes.margins(y=0.12)
        axes.set(title=wrapped(arm.label), xlabel="mean of the two", ylabel="predicted − true")
    return figure


def _dots(axes: Any, x: Array, y: Array) -> None:
    size = 14 if len(x) < 500 else 3
    axes.scatter(x, y, s=size, color=colour(0), alpha=0.6, linewidths=0, rasterized=len(x) > 5000)


# Inside the heads


def learning(data: TargetResults, arms: list[ArmResults]) -> Figure:
    titles = {"train_loss": "training loss", "val_score": f"validation {metric_title(data.primary)}"}
    figure, all_axes = panels(2 * len(arms), columns=4, size=(2.5, 2.3))
    for index, arm in enumerate(arms):
        for axes, name in zip(all_axes[2 * index : 2 * index + 2], titles, strict=True):
            for run in arm.runs:
                values = [epoch[name] for epoch in run.about["history"]]
                best_epoch = run.about["best_epoch"]
                axes.plot(range(1, len(values) + 1), values, color=colour(index), alpha=0.4, linewidth=1)
                axes.plot(best_epoch, values[best_epoch - 1], ".", color="black")
            axes.set(title=wrapped(arm.label, 26), xlabel="epoch", ylabel=titles[name])
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


def spread(arms: list[ArmResults]) -> Figure:
    """How concentrated attention is."""
    figure, (left, right) = panels(2, size=(5, 1.2 + 0.45 * len(arms)))
    for y, arm in enumerate(arms):
        top_three, deviations = concentration(arm)
        _box(left, top_three, y)
        _box(right, deviations, y)
    left.set_yticks(range(len(arms)), [wrapped(arm.label) for arm in arms])
    right.set_yticks(range(len(arms)), [""] * len(arms))
    left.set_xlabel("mass of the top three tiles")
    right.set_xlabel("standard deviation within an image")
    for axes in (left, right):
        axes.set(xlim=(0, None), ylim=(len(arms) - 0.5, -0.5))
    return figure


def _box(axes: Any, values: Array, y: int) -> None:
    low, first_quartile, median, third_quartile, high = np.quantile(values, [0.05, 0.25, 0.5, 0.75, 0.95])
    axes.plot([low, high], [y, y], color=colour(y), linewidth=1)
    axes.plot([first_quartile, third_quartile], [y, y], color=colour(y), linewidth=7, solid_capstyle="butt")
    axes.plot(median, y, "o", color="white", markeredgecolor="black", markersize=5)


def start_projecting(arms: list[ArmResults]) -> Future[list[Array]]:
    """The bag vectors of each arm's first run, in two dimensions. Another process works them out meanwhile."""

    def projected() -> list[Array]:
        if min(len(arm.runs[0].tested.rows) for arm in arms) < FEWEST_UMAP_POINTS:
            raise InputError(f"UMAP needs at least {FEWEST_UMAP_POINTS} test images in a fold.")
        return project([arm.runs[0].array("vectors") for arm in arms])

    thread = ThreadPoolExecutor(1)
    future = thread.submit(projected)
    thread.shutdown(wait=False)
    return future


def bag_space(data: TargetResults, arms: list[ArmResults], projecting: Future[list[Array]]) -> Figure:
    projected = projecting.result()
    class_names, class_of = data.groups
    figure, all_axes = panels(len(arms))
    handles = {}
    for axes, arm, points in zip(all_axes, arms, projected, strict=True):
        run = arm.runs[0]
        classes = class_of[run.tested.rows[run.array("vector_places")]]  # a large test set keeps only some vectors
        size = 18 if len(points) < 300 else 4
        for number in np.unique(classes):
            handles[number] = axes.scatter(*points[classes == number].T, s=size, color=colour(number))
        axes.set(title=wrapped(arm.label), xticks=[], yticks=[])
    names = [short(class_names[number]) for number in handles]
    figure.legend(handles.values(), names, loc="outside lower center", ncols=5)
    return figure
