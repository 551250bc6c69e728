"""Three or more classes in an order."""

from typing import Self

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError, listed
from uwfmil.stats.metrics import Scored
from uwfmil.stats.screening import Answers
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

    def questions(self, scored: Scored, referable: str | None = None) -> dict[str, Answers]:
        """Whether an image reaches the referable grade or, with none, each grade in turn."""
        truth, said, shares = scored
        asked = self.parse(referable or "")
        return {
            f"{self.classes[n]} or above": Answers(truth >= n, np.minimum(shares[:, n:].sum(axis=1), 1), said >= n)
            for n in ([asked] if asked else range(1, len(self.classes)))
        }

    def is_referable(self, name: str) -> bool:
        return bool(self.parse(name))

    def screens(self, referable: str | None) -> bool:
        return self.is_referable(referable or "")

    def detections(self, scored: Scored) -> dict[str, tuple[Array, Array]]:
        return {name: (each.positive, each.score) for name, each in super().questions(scored).items()}
