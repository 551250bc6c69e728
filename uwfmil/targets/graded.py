"""Three or more classes in an order."""

from typing import Self

from uwfmil.core.errors import InputError, listed
from uwfmil.targets.base import Goal
from uwfmil.targets.labels import Cells, are_numbers, class_names
from uwfmil.targets.one_class import OneClass, wrong_count


class Graded(OneClass):
    task = "graded"
    metrics = ("qwk", "auroc", "accuracy", "f1", "kappa", "precision", "recall")
    between = " < "

    @classmethod
    def of(cls, cells: Cells) -> Self:
        if len(classes := class_names(cells, on_a_scale=True)) == 2:
            raise wrong_count(cls.task, classes)
        if not (cells.declared or are_numbers(classes)):
            example = cells.flag("classes", classes)
            raise InputError(f"The grades {listed(classes)} have no order; give it, lowest first, as in {example}")
        return cls(classes)

    def goal(self, objective: str) -> Goal:
        return super().goal(objective) if objective == "classes" else self.regressed(objective)

    def decision_sentence(self, objective: str, held_out: str) -> str:
        return "" if objective == "classes" else f"Cut points gave each grade its share of {held_out}."
