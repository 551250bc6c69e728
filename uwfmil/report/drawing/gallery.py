"""Rows of images, each under its evidence map. No picture is named."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from uwfmil.imaging.evidence import EvidenceMap, NotMapped, strongest
from uwfmil.imaging.settings import Images
from uwfmil.report.drawing.evidence import legend_for, photograph, tinted
from uwfmil.report.drawing.legends import add_legend
from uwfmil.report.drawing.style import label_text, wrapped
from uwfmil.targets.base import Label, Target

IN_A_ROW = 3  # each picture costs a map
PICTURE_SIZE = 512
INCHES = 2.8  # a picture's width


class Exhibit(NamedTuple):
    """One example in a gallery. Of several images, the one with the strongest evidence is shown."""

    paths: Sequence[str]
    caption: str
    maps: Callable[[], Sequence[EvidenceMap]]  # one for each path. It may raise NotMapped


def label_caption(target: Target, label: Label, predicted: Label | None) -> str:
    cells = {"label": target.cell(label), **target.label_cells(label)}
    caption = ", ".join(f"{name} {label_text(cell)}" for name, cell in cells.items())
    if predicted is None:
        return caption
    return f"{caption}\npredicted {label_text(target.cell(predicted))}"


def gallery(rows: Mapping[str, Sequence[Exhibit]], images: Images, subject: str) -> Figure:
    """`rows` are by their titles. `subject` is what the evidence is for."""
    columns = max(map(len, rows.values()))
    figure = Figure(figsize=(INCHES * columns + 1.3, (INCHES + 0.4) * len(rows) + 0.2), layout="constrained")
    panels = figure.subplots(len(rows), columns, squeeze=False)
    add_legend(figure, legend_for(subject), ax=panels, shrink=min(0.7, 1.5 / len(rows)), aspect=25)
    faults = []
    for of_row, (title, exhibits) in zip(panels, rows.items(), strict=True):
        faults += [_show(axes, exhibit, images) for axes, exhibit in zip(of_row, exhibits, strict=False)]
        for spare in of_row[len(exhibits) :]:
            spare.set_axis_off()
        of_row[0].set_ylabel(wrapped(title))
    if any(faults):
        figure.supxlabel("\n".join(dict.fromkeys(filter(None, faults))), fontsize="medium", wrap=True)
    return figure


def _show(axes: Axes, exhibit: Exhibit, images: Images) -> str:
    """Returns why it has no map, if it has none. Such a picture says so, or it would pass for a quiet one."""
    try:
        maps = exhibit.maps()
    except NotMapped as error:
        axes.imshow(tinted(photograph(exhibit.paths[0], images, PICTURE_SIZE), None))
        axes.set(xticks=[], yticks=[], xlabel=f"{exhibit.caption}\n(no map)")
        return str(error)
    shown = strongest(maps)
    axes.imshow(tinted(photograph(exhibit.paths[shown], images, PICTURE_SIZE), maps[shown]))
    axes.set(xticks=[], yticks=[], xlabel=exhibit.caption)
    return ""
