"""Two classes, of which the second is the positive one."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.stats.metrics import Scored, detection_scores
from uwfmil.targets.base import Goal, Target, regressed, wrong_count
from uwfmil.targets.labels import Cells, class_names


class Binary(Target):
    task = "binary"
    metrics = ("auroc", "aupr", "accuracy", "f1", "kappa", "precision", "recall")

    @classmethod
    def of(cls, cells: Cells) -> Self:
        if len(classes := class_names(cells, on_a_scale=True)) != 2:
            raise wrong_count(cls.task, classes)
        return cls(classes)

    def describe(self, labels: Sequence[int], between: str = ", ") -> str:
        return f"{super().describe(labels)}; {self.classes[1]} is the positive class"

    def goal(self, objective: str) -> Goal:
        return regressed(2) if objective == "ridge" else Goal("sigmoid", np.array([[0], [1]]), "cross-entropy")

    def decision_sentence(self, objective: str, held_out: str) -> str:
        return f"The threshold maximised accuracy on {held_out}."

    def ranking_scores(self, scored: Scored, weights: Array) -> dict[str, Array]:
        return detection_scores(scored.truth == 1, scored.probabilities[:, 1], weights)

    def curve_classes(self) -> list[int]:
        return [1]
