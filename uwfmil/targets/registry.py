"""Every kind of target, and the one place where a column's kind is settled.

The kind is stored by name with a cohort or a model, as its `task`. All later code looks it up in TARGETS.
"""

from uwfmil.core.errors import InputError, listed
from uwfmil.targets import label_checks
from uwfmil.targets.base import Target
from uwfmil.targets.binary import Binary
from uwfmil.targets.graded import Graded
from uwfmil.targets.labels import Cells, are_numbers, class_names
from uwfmil.targets.multiclass import Multiclass
from uwfmil.targets.multilabel import Multilabel
from uwfmil.targets.regression import Regression, number_in
from uwfmil.targets.survival import Survival

KINDS: list[type[Target]] = [Binary, Graded, Multiclass, Multilabel, Regression, Survival]
TARGETS = {kind.task: kind for kind in KINDS}
MAX_GRADES = 12


def target_of(cells: Cells, task: str | None, *, may_regress: bool = False) -> Target:
    """The target that these cells hold. `task` is the kind that the user asked for, if any.

    With `may_regress`, numbers that are too many to be grades are a measurement, with no need to ask for that.
    """
    label_checks.refuse_garbled_labels(cells)
    label_checks.refuse_missing_markers(cells)
    if task:
        kind = TARGETS[task]
    else:
        kind = _kind_of(cells, may_regress)
    if kind is Regression:
        numbers = [number for number in map(number_in, cells.texts) if number is not None]
        label_checks.refuse_codes_among_measurements(cells, numbers)
    elif task and kind in (Binary, Graded, Multiclass):
        _refuse_false_classes(cells)
    target = kind.of(cells)
    if kind is Multilabel and not cells.declared:
        _refuse_findings_spelt_twice(cells, target.classes)
    return target


def _kind_of(cells: Cells, may_regress: bool) -> type[Target]:
    """The rule in docs/targets.md, for where the user names no task."""
    if not cells.declared:
        label_checks.refuse_joined_labels(cells)
        numbers = {number_in(text) for text in set(cells.texts)}
        if may_regress and len(numbers) > MAX_GRADES:
            return Regression
        _refuse_false_classes(cells)
        label_checks.refuse_undecided_answers(cells)
    classes = class_names(cells, on_a_scale=True)
    if len(classes) == 2:
        return Binary
    if cells.declared or are_numbers(classes):
        return Graded
    if all(number_in(name) is not None for name in classes):
        raise InputError(
            f"{cells.source} has the fractions {listed(classes, 4)} for labels; if they are grades, list them in "
            f"--classes, and if they are measurements, pass {cells.flag('task', 'regression')}"
        )
    return Multiclass


def _refuse_false_classes(cells: Cells) -> None:
    if not cells.declared:  # what the user lists is a class, whatever it looks like
        label_checks.refuse_negative_codes(cells)
        label_checks.refuse_second_spellings(cells)


def _refuse_findings_spelt_twice(cells: Cells, findings: list[str]) -> None:
    for second, first in label_checks.second_spellings(findings).items():
        raise InputError(
            f"{cells.source}: {second!r} and {first!r} look like one finding spelt two ways; spell them alike in the "
            f"table, or keep them apart with {cells.flag('classes', findings)}"
        )
