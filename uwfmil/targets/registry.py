"""Every kind of target."""

from uwfmil.targets.base import Target
from uwfmil.targets.binary import Binary
from uwfmil.targets.graded import Graded
from uwfmil.targets.labels import Cells, are_numbers, class_names
from uwfmil.targets.multiclass import Multiclass

KINDS: list[type[Target]] = [Binary, Graded, Multiclass]
TARGETS = {kind.task: kind for kind in KINDS}


def target_of(cells: Cells, task: str | None) -> Target:
    if task:
        return TARGETS[task].of(cells)
    classes = class_names(cells, on_a_scale=True)
    if len(classes) == 2:
        return Binary.of(cells)
    return Graded.of(cells) if cells.declared or are_numbers(classes) else Multiclass.of(cells)
