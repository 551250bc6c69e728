"""Three or more classes in an order."""

from collections.abc import Sequence
from typing import Self

from uwfmil.core.errors import InputError, listed
from uwfmil.targets.base import Goal, Target, regressed, wrong_count
from uwfmil.targets.labels import Cells, are_numbers, class_names


class Graded(Target):
    task = "graded"
    metrics = ("qwk", "auroc", "accuracy", "f1", "kappa", "precision", "recall")

    @classmethod
    def of(cls, cells: Cells) -> Self:
        if len(classes := class_names(cells, on_a_scale=True)) == 2:
            raise wrong_count(cls.task, classes)
        if not (cells.declared or are_numbers(classes)):
            raise InputError(f"The grades {listed(classes)} have no order; give it with --classes, lowest first.")
        return cls(classes)

    def describe(self, labels: Sequence[int], between: str = " < ") -> str:
        return super().describe(labels, between)

    def goal(self, objective: str) -> Goal:
        return super().goal(objective) if objective == "classes" else regressed(len(self.classes))

    def decision_sentence(self, objective: str, held_out: str) -> str:
        return f"Cut points gave each grade its share of {held_out}." if self.is_ordinal(objective) else ""
