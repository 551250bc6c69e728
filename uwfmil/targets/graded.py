"""Three or more classes in an order."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError, listed
from uwfmil.stats.metrics import Scored
from uwfmil.stats.screening import Answers
from uwfmil.targets.labels import Cells, are_numbers, class_names
from uwfmil.targets.losses import Loss
from uwfmil.targets.one_class import OneClass, squared_error_on_grade, wrong_count


class Graded(OneClass):
    """A target such as the severity of a disease, whose classes run from lowest to highest."""

    task = "graded"
    metrics = ("qwk", "auroc", "accuracy", "f1", "kappa", "precision", "recall")
    separator = " < "

    @classmethod
    def of(cls, cells: Cells) -> Self:
        classes = class_names(cells, on_a_scale=True)
        if len(classes) == 2:
            raise wrong_count(cls.task, classes)
        if not (cells.declared or are_numbers(classes)):
            example = cells.flag("classes", classes)
            raise InputError(f"The grades {listed(classes)} have no order; give it, lowest first, as in {example}")
        return cls(classes)

    def worst(self, labels: Sequence[int]) -> int:
        return max(labels)

    def loss(self, *, ordinal: bool = False) -> Loss:
        if ordinal:
            # An untrained head's output is near zero, so zero stands for the middle grade.
            return squared_error_on_grade(centre=(len(self.classes) - 1) / 2)
        return super().loss()

    def least_squares_loss(self) -> Loss:
        return squared_error_on_grade()

    def decision_sentence(self, loss: Loss, held_out: str) -> str:
        if loss.gives_logits:
            return ""
        return f"Cut points gave each grade its share of {held_out}."

    def kinds_of_mistake(self, scored: Scored) -> dict[str, Array]:
        return {"graded too low": scored.predicted < scored.truth, "graded too high": scored.predicted > scored.truth}

    @property
    def evidence_for(self) -> str:
        return "a higher grade"

    def evidence_weights(self, outputs: int, probabilities: Array) -> Array:
        """With a logit for each grade, the score is the slope of the logits against the grades."""
        if outputs == 1:
            return np.ones(1)
        centred = np.arange(outputs) - (outputs - 1) / 2
        return centred / (centred @ centred)

    def questions(self, scored: Scored, referable: str | None = None) -> dict[str, Answers]:
        """Whether an example reaches the referable grade or, with none, each grade in turn."""
        truth, predicted, probabilities = scored
        referable_grade = self.parse(referable or "")
        grades = [referable_grade] if referable_grade else range(1, len(self.classes))
        questions = {}
        for grade in grades:
            at_least = np.minimum(probabilities[:, grade:].sum(axis=1), 1)  # rounding can take the sum over 1
            questions[f"{self.classes[grade]} or above"] = Answers(truth >= grade, at_least, predicted >= grade)
        return questions

    def is_referable(self, name: str) -> bool:
        return self.parse(name) not in (None, 0)

    def screens(self, referable: str | None) -> bool:
        return self.is_referable(referable or "")

    def detections(self, scored: Scored) -> dict[str, tuple[Array, Array]]:
        """Each grade against the others."""
        return {name: (answers.positive, answers.score) for name, answers in super().questions(scored).items()}
