"""What the rest of uwfmil asks of a kind of target."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.errors import listed
from uwfmil.core.files import Json
from uwfmil.core.messages import metric_title
from uwfmil.stats.decision import Decider
from uwfmil.stats.metrics import Scored
from uwfmil.stats.screening import Answers
from uwfmil.targets.labels import Cells, FlagWriter

Label = Any  # an image's, in its target's own form, which JSON can hold


class Goal(NamedTuple):
    """What a head's outputs are trained towards."""

    loss: Literal["softmax", "sigmoid", "squared"]
    outputs: int
    wanted: Callable[[Array], Array]  # labels to [images, outputs]
    phrase: str  # the loss, as Methods names it


@dataclass(frozen=True)
class Target(ABC):
    classes: list[str]  # each has a probability

    task: ClassVar[str]
    metrics: ClassVar[tuple[str, ...]]  # the first is the primary one
    average: ClassVar[str] = "Class-weighted"  # how its F1, precision and recall join the classes' own
    class_metrics: ClassVar[tuple[str, ...]] = ()  # those that are given for each class too
    joins_columns: ClassVar[bool] = False  # several 0/1 columns make one such target

    @classmethod
    @abstractmethod
    def of(cls, cells: Cells) -> Self:
        """Refuses labels that do not suit this kind."""

    @abstractmethod
    def parse(self, text: str) -> Label | None: ...

    @abstractmethod
    def cell(self, label: Label) -> str | float:
        """A label as a table shows it."""

    def expected(self) -> str:
        return f"one of {listed(self.classes)}"

    @abstractmethod
    def groups(self, labels: Sequence[Label]) -> tuple[list[str], Array]:
        """A few named groups, and each image's, for pictures and the shortcut audit."""

    def strata(self, labels: Sequence[Label]) -> list[list[int]]:
        """For each image, what splits keep in proportion."""
        return self.groups(labels)[1][:, None].tolist()

    def tally(self, labels: Sequence[Label]) -> dict[str, int]:
        """The images of each class."""
        return {}

    def split_fault(self, part: str, labels: Sequence[Label], whole: Sequence[Label]) -> str:
        """What one part of a split lacks to be trained, validated or tested on."""
        return "has too few images" if len(labels) < 2 else ""

    @abstractmethod
    def describe(self, labels: Sequence[Label]) -> str: ...

    def advice(self, flag: FlagWriter) -> str:
        """A choice that was made for the user, and how to change it."""
        return ""

    def fitted_to(self, training: Array) -> Self:
        """With whatever its goal takes from the training labels."""
        return self

    @abstractmethod
    def goal(self, objective: str) -> Goal: ...

    def balance(self, training: Array) -> Callable[[Array], Array] | None:
        """Labels to the weights of their losses, as [images, 1] or [images, outputs]."""
        return None

    def calibrates(self, objective: str, asked: bool) -> bool:
        """Ridge regression on one-hot targets gives no probabilities until it is calibrated."""
        return asked or (objective == "ridge" and self.goal(objective).loss != "squared")

    @abstractmethod
    def decide(self, outputs: Array, labels: Array, objective: str, calibrate: bool) -> Decider:
        """From held-out images."""

    @abstractmethod
    def decider(self, stored: Json) -> Decider: ...

    @abstractmethod
    def agreed(self, deciders: Sequence[Any], outputs: Sequence[Array]) -> Label:
        """What an ensemble says of one image."""

    def recalibrated(self, decider: Any, outputs: Array, labels: Array) -> Decider:
        """Fully calibrated, which takes as many held-out images as cross-validation gives."""
        return decider

    def with_thresholds(self, decider: Any, thresholds: Mapping[str, float]) -> Decider | None:
        """One that predicts by a threshold for each of its questions. None where those do not settle a label."""
        return None

    def thresholds(self, stored: Json) -> Json:
        """As columns of results.csv."""
        return {}

    def decision_sentence(self, objective: str, held_out: str) -> str:
        return ""

    def stratified_by(self) -> str:
        return "class"

    @property
    def primary(self) -> str:
        return self.metrics[0]

    def title(self, metric: str) -> str:
        """An average over classes says so, or its recall would be read as a sensitivity."""
        name = metric_title(metric)
        is_average = metric in ("f1", "precision", "recall")
        return f"{self.average} {name if metric == 'f1' else metric}" if is_average else name

    def details(self) -> list[str]:
        """Scores that are given beside the metrics."""
        return [f"{metric}_{name}" for metric in self.class_metrics for name in self.classes]

    @abstractmethod
    def scores(self, scored: Scored, weights: Array) -> dict[str, Array]:
        """Each metric and detail under each row of `weights`, which is [weightings, images]."""

    def score(self, scored: Scored) -> dict[str, float]:
        return {name: float(value[0]) for name, value in self.scores(scored, np.ones((1, len(scored.truth)))).items()}

    def baseline(self, training: Array, truth: Array) -> Scored | None:
        """What could be said of these images without looking at them."""
        return None

    def questions(self, scored: Scored, referable: str | None = None) -> dict[str, Answers]:
        """Each yes-or-no question that a clinic could put to it."""
        return {}

    def is_referable(self, name: str) -> bool:
        """Whether it is a class from which a scale can be cut."""
        return False

    def screens(self, referable: str | None) -> bool:
        """Whether its questions are ones that a threshold can be set for."""
        return False

    def detections(self, scored: Scored) -> dict[str, tuple[Array, Array]]:
        """What curves are drawn of: who is positive, and each image's score."""
        return {name: (answers.positive, answers.score) for name, answers in self.questions(scored).items()}
