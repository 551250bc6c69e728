"""The sections that the report has for each data set."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from matplotlib.figure import Figure

from uwfmil.core.messages import metric_title
from uwfmil.report.drawing import plots
from uwfmil.report.drawing.heatmaps import FIXED, MIN_MAX, SIGNED, heatmap_grid
from uwfmil.report.results.collected import ArmResults, TargetResults
from uwfmil.report.results.subgroups import subgroup_table
from uwfmil.report.sections import scores as tables
from uwfmil.report.sections.clinical import clinical_tables, decision_figure
from uwfmil.report.sections.label_efficiency import fraction_figure, fraction_table
from uwfmil.report.sections.participants import participant_tables
from uwfmil.report.sections.shortcuts import Flag, audit_shortcuts
from uwfmil.report.settings import Report
from uwfmil.report.tables.text_table import TextTable

MOST_PANELS = 8


@dataclass
class Illustration:
    name: str
    title: str
    caption: str
    draw: Callable[[], Figure]
    source: str = ""
    width: int = 0
    fault: str = ""


Item = TextTable | Illustration | Flag


class Section(NamedTuple):
    title: str
    items: Callable[[TargetResults, Report], Iterator[Item]]
    lead: str = ""
    needs_runs: bool = True


def _featured(arms: list[ArmResults]) -> tuple[list[ArmResults], str]:
    chosen = sorted(arms, key=lambda arm: (arm.is_candidate, not arm.is_base))[:MOST_PANELS]
    return chosen, f" The first {MOST_PANELS} of {len(arms)} are shown." if len(arms) > MOST_PANELS else ""


def _scores(data: TargetResults, _: Report) -> Iterator[Item]:
    yield from tables.score_tables(data)
    if data.finished:
        caption = f"The dot is the mean, the bar its 95% interval over test {data.unit}, and each grey tick one run."
        yield Illustration(
            "scores", f"{metric_title(data.primary)} with intervals", caption, lambda: plots.scores(data)
        )
        yield tables.detail_table(data)
        yield tables.comparison_table(data)


def _fewer_labels(data: TargetResults, _: Report) -> Iterator[Item]:
    if len(data.fractions) > 1:
        arms, more = _featured(data.contenders)
        caption = f"Nested subsets of the patients, and the same test images. The bands are 95% intervals.{more}"
        yield Illustration("label-fractions", "Learning curves by labels", caption, lambda: fraction_figure(data, arms))
        yield fraction_table(data)


def _clinical(data: TargetResults, _: Report) -> Iterator[Item]:
    yield from clinical_tables(data, data.contenders)
    yield subgroup_table(data)
    if data.cohort.classes and data.contenders:
        arms, more = _featured(data.contenders)
        caption = f"True positives an image, less false positives weighted by the threshold's odds.{more}"
        yield Illustration("decision-curve", "Decision curve", caption, lambda: decision_figure(data, arms))


def _diagnostics(data: TargetResults, _: Report) -> Iterator[Item]:
    arms, more = _featured(data.finished)
    scored = arms[0].runs[0].tested.scored
    if data.cohort.target.detections(scored):
        if scored.truth.ndim == 1:
            caption = f"Shares of each true class, over all runs.{more}"
            yield Illustration("confusion", "Confusion matrices", caption, lambda: plots.confusions(data, arms))
        caption = f"Each class against the rest, as means over runs. Calibration pools the runs, in quantiles.{more}"
        yield Illustration("curves", "ROC, precision-recall and calibration", caption, lambda: plots.curves(data, arms))
    else:
        caption = f"A point is a test image, at its mean over seeds.{more}"
        yield Illustration("scatter", "Predicted against true", caption, lambda: plots.scatter(arms))
        limits = f"The lines are the mean difference, and 1.96 standard deviations either side of it.{more}"
        yield Illustration("bland-altman", "Bland-Altman plots", limits, lambda: plots.bland_altman(arms))
    caption = f"The test images of one run each, since heads do not share a space. A large set is thinned evenly.{more}"
    yield Illustration("umap", "Bag vectors (UMAP)", caption, lambda: plots.bag_space(data, arms))
    trained, more = _featured([arm for arm in data.finished if all(run.about["history"] for run in arm.runs)])
    if trained:
        caption = f"A line a run. The dot is the epoch that was tested.{more}"
        yield Illustration("learning", "Learning curves by epoch", caption, lambda: plots.learning(data, trained))


def _attention(data: TargetResults, settings: Report) -> Iterator[Item]:
    arms, more = _featured([arm for arm in data.arms if arm.has_attention])
    if arms and settings.images:
        draw = partial(heatmap_grid, data, arms)
        caption = f"The paper's view, on each class's first test images. Even flat attention shows a peak.{more}"
        yield Illustration("attention-min-max", "Attention, scaled within each image", caption, lambda: draw(MIN_MAX))
        caption = (
            "As multiples of a uniform share. Overlapping tiles are averaged, and untinted margins are in no tile."
        )
        yield Illustration("attention-fixed", "Attention, on a fixed scale", caption, lambda: draw(FIXED))
    if arms:
        caption = "From the raw weights of every test image: median, quartiles, and 5th to 95th percentile."
        yield Illustration("attention-spread", "How concentrated attention is", caption, lambda: plots.spread(arms))


def _evidence(data: TargetResults, settings: Report) -> Iterator[Item]:
    arms, more = _featured([arm for arm in data.arms if arm.shows == "evidence"])
    if arms and settings.images:
        caption = (
            "For heads with no attention: how far each tile moves the score, against an average training image, scaled "
            f"within each image. The score is the positive class's, the grade's, or else the highest class's. "
            f"Black tiles differ from the average tile, so they can have a large part that every image shares.{more}"
        )
        yield Illustration(
            "evidence", "Each tile's part in the score", caption, lambda: heatmap_grid(data, arms, SIGNED)
        )


NO_MAP = "A heatmap shows what the head makes of its tiles. It is not a validated map of lesions."
SECTIONS = [
    Section("Scores", _scores, needs_runs=False),
    Section("Clinical figures", _clinical),
    Section("Fewer labels", _fewer_labels),
    Section("Errors and training", _diagnostics),
    Section("Attention", _attention, f"{NO_MAP} The raw weights are in attention/."),
    Section("Heatmaps", _evidence, f"{NO_MAP} The raw values are in attention/."),
    Section("Shortcut audit", lambda data, _: audit_shortcuts(data)),
    Section("Data", lambda data, _: participant_tables(data), needs_runs=False),
]
