"""Every kind of target, and which of them a column of labels is."""

from uwfmil.targets.base import Target
from uwfmil.targets.binary import Binary
from uwfmil.targets.graded import Graded
from uwfmil.targets.labels import Cells, are_numbers, class_names
from uwfmil.targets.multiclass import Multiclass
from uwfmil.targets.multilabel import Multilabel
from uwfmil.targets.regression import Regression, number_in
from uwfmil.targets.wording import refuse_joined_labels, refuse_missing_markers

KINDS: list[type[Target]] = [Binary, Graded, Multiclass, Multilabel, Regression]
TARGETS = {kind.task: kind for kind in KINDS}
MOST_GRADES = 12


def target_of(cells: Cells, task: str | None, *, may_regress: bool = False) -> Target:
    """With `may_regress`, numbers that are too many to be grades need no task."""
    refuse_missing_markers(cells)
    if task:
        return TARGETS[task].of(cells)
    if not cells.declared:
        refuse_joined_labels(cells)
        if may_regress and len({number_in(text) for text in set(cells.texts)}) > MOST_GRADES:
            return Regression.of(cells)
    classes = class_names(cells, on_a_scale=True)
    if len(classes) == 2:
        return Binary.of(cells)
    return Graded.of(cells) if cells.declared or are_numbers(classes) else Multiclass.of(cells)
