"""The report's figure of attention: each encoder's heatmaps of the same few test examples."""

from matplotlib.figure import Figure

from uwfmil.core.errors import InputError
from uwfmil.report.drawing.heatmaps import TileValues, View, backdrop, overlay, unchanged_path
from uwfmil.report.drawing.legends import add_legend
from uwfmil.report.drawing.style import label_text, short, wrapped
from uwfmil.report.results.attention import read_bags
from uwfmil.report.results.collected import ArmResults, RunResult, TargetResults

MAX_CLASSES = 6


def heatmap_grid(data: TargetResults, arms: list[ArmResults], view: View) -> Figure:
    """A row for each encoder and a column for each example. The examples are the first tested, not chosen ones.

    Of an example with several images, each row shows the one that counted most for its encoder.
    """
    fold = arms[0].runs[0].fold
    runs = []
    for arm in arms:
        of_fold = [run for run in arm.runs if run.fold == fold]
        if of_fold:
            runs.append((arm, of_fold[0]))
    shown = _first_of_each_class(data, runs[0][1])
    class_names, class_of = data.groups

    side = min(3.0, 9.5 / len(shown))
    figure = Figure(figsize=(side * len(shown) + 1.4, side * len(runs) + 0.5), layout="constrained")
    panels = figure.subplots(len(runs), len(shown), squeeze=False)
    for number, (arm, run) in enumerate(runs):
        bags = read_bags(run, arm.shows)
        for axes, index in zip(panels[number], shown, strict=True):
            bag = bags[index]
            leading = bag.leading_image()
            image = bag.images[leading]
            under = backdrop(unchanged_path(data.images[bag.row][leading]), arm.method.images)
            tiles = TileValues(image.values, image.coords, arm.method.tiles.size, image.canvas)
            axes.imshow(overlay(under, tiles, view))
            predicted = data.cohort.target.cell(run.tested.scored.predicted[index])
            axes.set(xticks=[], yticks=[], xlabel=f"predicted {label_text(predicted)}")
            if number == 0:
                axes.set_title(short(class_names[class_of[bag.row]]))
        panels[number, 0].set_ylabel(wrapped(arm.label))
    add_legend(figure, view.legend, ax=panels, shrink=0.7, aspect=25)
    return figure


def _first_of_each_class(data: TargetResults, run: RunResult) -> list[int]:
    """Indices among the run's test examples: about four in all, and none with text burned in."""
    class_of = data.groups[1]
    members: dict[int, list[int]] = {}
    for index, row in enumerate(run.tested.rows):
        if not any(image.facts.get("burned_in") for image in data.images[row]):
            members.setdefault(class_of[row], []).append(index)
    if not members:
        raise InputError("Every test image has text burned into it, so none is shown.")
    classes = sorted(members)[:MAX_CLASSES]
    each = max(1, 4 // len(classes))
    return [index for number in classes for index in members[number][:each]]
