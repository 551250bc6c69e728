"""Two classes, of which the second is the positive one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

from uwfmil.core.arrays import Array
from uwfmil.stats.decision import ClassRule
from uwfmil.stats.metrics import Scored, detection_scores
from uwfmil.stats.screening import Answers
from uwfmil.targets.labels import Cells, FlagWriter, class_names
from uwfmil.targets.losses import BinaryCrossEntropy, Loss
from uwfmil.targets.one_class import OneClass, squared_error_on_grade, wrong_count
from uwfmil.targets.wording import negative_then_positive


class Binary(OneClass):
    """A target with a negative class and a positive one, in that order."""

    task = "binary"
    metrics = ("auroc", "aupr", "accuracy", "f1", "kappa", "precision", "recall")

    @classmethod
    def of(cls, cells: Cells) -> Self:
        classes = class_names(cells, on_a_scale=True)
        if len(classes) != 2:
            raise wrong_count(cls.task, classes)
        return cls(negative_then_positive(classes, cells))

    def describe(self, labels: Sequence[int]) -> str:
        return f"{super().describe(labels)}; {self.classes[1]} is the positive class"

    def advice(self, flag: FlagWriter) -> str:
        return f"To make {self.classes[0]} the positive one, pass {flag('classes', self.classes[::-1])}"

    def worst(self, labels: Sequence[int]) -> int:
        """The positive class, if either eye has it."""
        return max(labels)

    def loss(self, *, ordinal: bool = False) -> Loss:
        return BinaryCrossEntropy(1, lambda labels: labels[:, None], "cross-entropy")

    def least_squares_loss(self) -> Loss:
        return squared_error_on_grade()

    def decision_sentence(self, loss: Loss, held_out: str) -> str:
        return f"The threshold maximised accuracy on {held_out}."

    def ranking_scores(self, scored: Scored, weights: Array) -> dict[str, Array]:
        return detection_scores(scored.truth == 1, scored.probabilities[:, 1], weights)

    @property
    def evidence_for(self) -> str:
        return self.classes[1]

    def questions(self, scored: Scored, referable: str | None = None) -> dict[str, Answers]:
        positive = self.classes[1]
        return {positive: super().questions(scored)[positive]}

    def is_referable(self, name: str) -> bool:
        return self.parse(name) == 1

    def screens(self, referable: str | None) -> bool:
        return True

    def with_thresholds(self, decision: ClassRule, thresholds: Mapping[str, float]) -> ClassRule:
        return replace(decision, threshold=thresholds[self.classes[1]])
