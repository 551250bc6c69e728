"""What the rest of uwfmil asks of a kind of target, answered here for an image that has one class of several."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError, listed
from uwfmil.stats.decision import Decision, fit_decision
from uwfmil.stats.metrics import Scored, agreement_scores, auroc_against_rest
from uwfmil.targets.labels import Cells, identity


class Goal(NamedTuple):
    """What a head's outputs are trained towards."""

    loss: Literal["softmax", "sigmoid", "squared"]
    wanted: Array  # [classes, outputs]
    phrase: str  # the loss, as Methods names it


@dataclass(frozen=True)
class Target(ABC):
    classes: list[str]

    task: ClassVar[str]
    metrics: ClassVar[tuple[str, ...]]  # the first is the primary one

    @classmethod
    @abstractmethod
    def of(cls, cells: Cells) -> Self:
        """Refuses labels that do not suit this kind."""

    @property
    def primary(self) -> str:
        return self.metrics[0]

    def parse(self, text: str) -> int | None:
        return next((number for number, name in enumerate(self.classes) if identity(name) == identity(text)), None)

    def strata(self, labels: Sequence[int]) -> list[int]:
        """What splits keep in proportion."""
        return list(labels)

    def tally(self, labels: Sequence[int]) -> dict[str, int]:
        counts = Counter(labels)
        return {name: counts[number] for number, name in enumerate(self.classes)}

    def describe(self, labels: Sequence[int], between: str = ", ") -> str:
        return f"{self.task} ({between.join(f'{name} {count:,}' for name, count in self.tally(labels).items())})"

    def goal(self, objective: str) -> Goal:
        return Goal("softmax", np.eye(len(self.classes)), "cross-entropy")

    def is_ordinal(self, objective: str) -> bool:
        """Whether the head regresses one score on the class number."""
        return self.goal(objective).loss == "squared"

    def outputs(self, objective: str) -> int:
        return self.goal(objective).wanted.shape[1]

    def decide(self, outputs: Array, labels: Array, objective: str, calibrate: bool) -> Decision:
        """From held-out images."""
        ordinal = self.is_ordinal(objective)
        return fit_decision(outputs, labels, len(self.classes), ordinal=ordinal, calibrate=calibrate)

    def decision_sentence(self, objective: str, held_out: str) -> str:
        return ""

    def scores(self, scored: Scored, weights: Array) -> dict[str, Array]:
        """Each metric under each row of `weights`, which is [weightings, images]."""
        with np.errstate(invalid="ignore", divide="ignore"):
            values = agreement_scores(scored, weights) | self.ranking_scores(scored, weights)
        return {name: values[name] for name in self.metrics}

    def ranking_scores(self, scored: Scored, weights: Array) -> dict[str, Array]:
        return {"auroc": auroc_against_rest(scored, weights)}

    def score(self, scored: Scored) -> dict[str, float]:
        return {name: float(value[0]) for name, value in self.scores(scored, np.ones((1, len(scored.truth)))).items()}

    def curve_classes(self) -> list[int]:
        """Those that get a curve against the rest."""
        return list(range(len(self.classes)))


def regressed(classes: int) -> Goal:
    return Goal("squared", np.arange(classes)[:, None] - (classes - 1) / 2, "squared error on the grade")


def wrong_count(task: str, classes: list[str]) -> InputError:
    return InputError(
        f"A {task} task cannot have the {len(classes)} classes {listed(classes)}; "
        "change task, or merge classes with map."
    )
