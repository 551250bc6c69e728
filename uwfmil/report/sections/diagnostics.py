"""The sections that look inside the heads: their errors, their training, and their attention."""

from collections.abc import Iterator
from functools import partial

from uwfmil.report.drawing import plots
from uwfmil.report.drawing.attention_grid import heatmap_grid
from uwfmil.report.drawing.heatmaps import FIXED, MIN_MAX
from uwfmil.report.results.collected import TargetResults
from uwfmil.report.sections.items import Illustration, featured
from uwfmil.report.settings import Report

NO_FRAME = "The black frame is left out; the shortcut audit says how much it gets."


def errors_section(data: TargetResults, _: Report) -> Iterator[Illustration]:
    target = data.cohort.target
    arms, more = featured(data.finished)
    scored = arms[0].runs[0].tested.scored

    if target.has_one_class_each:
        caption = f"Shares of each true class, over all runs.{more}"
        yield Illustration("confusion", "Confusion matrices", caption, partial(plots.confusions, data, arms))
    if target.detections(scored):
        caption = (
            "Each class against the rest. ROC is the mean over runs. Precision pools each seed's test folds. "
            f"Calibration pools all runs, in quantiles.{more}"
        )
        title = "ROC, precision-recall and calibration"
        yield Illustration("curves", title, caption, partial(plots.curves, data, arms))
    if target.label_is_number:
        caption = f"A point is one run's prediction for a test {data.cohort.unit}.{more}"
        yield Illustration("scatter", "Predicted against true", caption, partial(plots.scatter, arms))
        caption = f"The lines are the mean difference, and 1.96 standard deviations either side of it.{more}"
        yield Illustration("bland-altman", "Bland-Altman plots", caption, partial(plots.bland_altman, arms))

    arms, more = featured([arm for arm in data.finished if arm.uses_images and not arm.is_joint])
    caption = f"The test set of one run each, since heads do not share a space. A large set is thinned evenly.{more}"
    draw = partial(plots.bag_space, data, arms, plots.start_projecting(arms))
    yield Illustration("umap", "Bag vectors (UMAP)", caption, draw)

    trained, more = featured([arm for arm in data.finished if all(run.about["history"] for run in arm.runs)])
    if trained:
        caption = f"Each line is a run. The dot is the epoch that was tested.{more}"
        yield Illustration("learning", "Learning curves by epoch", caption, partial(plots.learning, data, trained))


def _which_image(data: TargetResults) -> str:
    if data.cohort.unit == "image":
        return ""
    return f" Of each {data.cohort.unit}'s images, the one that counted most is shown."


def attention_section(data: TargetResults, settings: Report) -> Iterator[Illustration]:
    arms, more = featured([arm for arm in data.arms if arm.shows == "attention"])
    if not arms:
        return
    if settings.images:
        caption = f"The paper's view, on each class's first test images. Even flat attention shows a peak. {NO_FRAME}"
        draw = partial(heatmap_grid, data, arms, MIN_MAX)
        yield Illustration(
            "attention-min-max", "Attention, scaled within each image", caption + _which_image(data) + more, draw
        )
        caption = "As multiples of a uniform share of the retina's attention. Overlapping tiles are averaged."
        draw = partial(heatmap_grid, data, arms, FIXED)
        yield Illustration("attention-fixed", "Attention, on a fixed scale", caption, draw)
    caption = f"From the raw weights of every test {data.cohort.unit}: median, quartiles, and 5th to 95th percentile."
    yield Illustration("attention-spread", "How concentrated attention is", caption, partial(plots.spread, arms))
