"""The figures that only an external validation has: calibration on few cases, and the worst mistakes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from uwfmil.core.arrays import Array
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.field import without_lettering
from uwfmil.imaging.settings import Images
from uwfmil.report.drawing.roc import MAX_QUESTIONS
from uwfmil.report.drawing.style import GUIDE, colour, panels, short, wrapped
from uwfmil.stats.proportions import proportion
from uwfmil.stats.screening import Answers

CASES_IN_A_BIN = 20
PICTURES_IN_A_ROW = 4
PICTURE_SIZE = 512


class Mistake(NamedTuple):
    """One picture of the gallery."""

    path: str
    caption: str


def calibration_figure(answers: Mapping[str, Answers], patients: Array) -> Figure:
    """A panel for each question: the share of positives against the mean probability, in bins of equal size."""
    questions = list(answers)[:MAX_QUESTIONS]
    size = (4.6, 4.4) if len(questions) == 1 else (3.3, 3.2)
    figure, all_axes = panels(len(questions), columns=2 if len(questions) == 4 else 3, size=size)
    for axes, question in zip(all_axes, questions, strict=True):
        positive, score, _ = answers[question]
        count = min(max(len(score) // CASES_IN_A_BIN, 2), 10, len(score))
        bins = np.array_split(np.argsort(score), count)
        means = [score[members].mean() for members in bins]
        shares = [proportion(positive[members], patients[members]) for members in bins]
        axes.plot([0, 1], [0, 1], ":", color=GUIDE)
        axes.vlines(
            means, [share.low for share in shares], [share.high for share in shares], color=colour(0), alpha=0.5
        )
        axes.plot(means, [share.value for share in shares], "o-", color=colour(0))
        axes.plot(score[positive], np.full(positive.sum(), 1.06), "|", color=colour(1), alpha=0.4, rasterized=True)
        axes.plot(score[~positive], np.full((~positive).sum(), -0.06), "|", color=GUIDE, alpha=0.4, rasterized=True)
        axes.set(title=short(question), xlabel="predicted probability", ylabel="observed share")
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.1, 1.1))
    return figure


def mistakes_figure(mistakes: Mapping[str, Sequence[Mistake]], images: Images) -> Figure:
    """A row for each kind of mistake, with each picture in its own colours and proportions."""
    thumbnail = images.model_copy(update={"size": PICTURE_SIZE, "keep_aspect": True, "colour": "rgb"})
    columns = max(map(len, mistakes.values()))
    figure = Figure(figsize=(2.6 * columns + 0.5, 2.9 * len(mistakes)), layout="constrained")
    grid = figure.subplots(len(mistakes), columns, squeeze=False)
    for row, (kind, own) in zip(grid, mistakes.items(), strict=True):
        for axes, mistake in zip(row, own, strict=False):
            pixels = without_lettering(load_canvas(Path(mistake.path), thumbnail).pixels)  # [3, height, width]
            axes.imshow(pixels.transpose(1, 2, 0))
            axes.set(xticks=[], yticks=[], xlabel=mistake.caption)
        for spare in row[len(own) :]:
            spare.remove()
        row[0].set_ylabel(wrapped(kind))
    return figure
