"""What the rest of uwfmil asks of a kind of target.

A new kind must write the abstract methods. The others have answers that suit a target with no classes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.errors import listed
from uwfmil.core.files import Json
from uwfmil.core.messages import metric_title
from uwfmil.stats.decision import DecisionRule
from uwfmil.stats.metrics import Scored
from uwfmil.stats.ridge import Ridge, fit_ridge
from uwfmil.stats.screening import Answers
from uwfmil.targets.labels import Cells, FlagWriter
from uwfmil.targets.losses import Loss

# An example's label, or what is predicted for it: a number, or a list of numbers of one length for every example.
Label = Any


@dataclass(frozen=True)
class Target(ABC):
    """The thing that is predicted: how its labels are read, split, trained on, decided and scored.

    A cohort and a model store only its `task` and `classes`. What else it learns goes in its decision rule.
    """

    classes: list[str]  # each gets a probability

    task: ClassVar[str]  # the kind's name, as --task takes it
    has_classes: ClassVar[bool] = False
    has_one_class_each: ClassVar[bool] = False  # so that a confusion matrix can be drawn
    label_is_number: ClassVar[bool] = False  # in a table of predictions
    joins_columns: ClassVar[bool] = False  # several columns of 0 and 1 make one such target
    needs_time: ClassVar[bool] = False  # a label is [time, event], from two columns, and may be censored
    can_be_refitted: ClassVar[bool] = False  # it has `refitted`, so `uwfmil recalibrate` takes it

    metrics: ClassVar[tuple[str, ...]]  # the first is the primary one
    error_metrics: ClassVar[tuple[str, ...]] = ()  # those of which less is better
    class_metrics: ClassVar[tuple[str, ...]] = ()  # those that are given for each class too
    average: ClassVar[str] = "Class-weighted"  # how its F1, precision and recall join the classes' own

    # Reading labels

    @classmethod
    @abstractmethod
    def of(cls, cells: Cells) -> Self:
        """The target that a column of labels describes. It refuses labels that do not suit this kind."""

    @abstractmethod
    def parse(self, text: str) -> Label | None:
        """The label in a cell, or None if the cell holds no label of this target."""

    @abstractmethod
    def cell(self, label: Label) -> str | float:
        """A label, or a prediction, as a table shows it."""

    def label_cells(self, label: Label) -> Json:
        """What a table shows of a label beside `cell`, by column."""
        return {}

    def prediction_cells(self, predicted: Label, probabilities: Sequence[float]) -> Json:
        """What a table shows of a prediction beside `cell` and each class's probability, by column."""
        return {}

    def expected(self) -> str:
        """What a cell should hold, for the message about one that does not."""
        if self.has_classes:
            return f"one of {listed(self.classes)}"
        return f"a {self.task} label"

    @abstractmethod
    def describe(self, labels: Sequence[Label]) -> str:
        """The kind and a summary of these labels, in a few words."""

    def advice(self, flag: FlagWriter) -> str:
        """A choice that was made for the user, and how to change it."""
        return ""

    def worst(self, labels: Sequence[Label]) -> Label | None:
        """A patient's label, from those of the eyes where they differ. None if no label is worse than another."""
        return None

    # Splitting

    @abstractmethod
    def groups(self, labels: Sequence[Label]) -> tuple[list[str], Array]:
        """The names of a few groups, and the number of each example's group.

        They are the strata, unless `strata` says otherwise. They also colour figures, and label the shortcut audit.
        """

    def strata(self, labels: Sequence[Label]) -> list[list[int]]:
        """For each example, the strata that it counts in. Splits keep each stratum in proportion."""
        _, numbers = self.groups(labels)
        return numbers[:, None].tolist()

    def stratified_by(self) -> str:
        """The word for a stratum."""
        return "class" if self.has_classes else "label"

    def tally(self, labels: Sequence[Label]) -> dict[str, int]:
        """How many examples each class has."""
        return {}

    def split_fault(self, part: str, labels: Sequence[Label], whole: Sequence[Label]) -> str:
        """Why one part of a split cannot be trained, validated or tested on. It is empty if it can."""
        if len(labels) < 2:
            return "has too few images"
        return ""

    # Training

    def fitted_to(self, training_labels: Array) -> Self:
        """The target with whatever its loss takes from the training labels, such as their mean."""
        return self

    @abstractmethod
    def loss(self, *, ordinal: bool = False) -> Loss:
        """What gradient descent minimises. `ordinal` asks to use the order of the classes, if they have one."""

    def full_batch_loss(self) -> Loss:
        """What a fit minimises that sees all its examples at once. Such a loss may compare them with each other."""
        return self.loss(ordinal=True)

    def least_squares_loss(self) -> Loss:
        """What ridge regression fits: it regresses on the loss's `wanted`, and never calls the loss itself.

        Raise an InputError here for a target that least squares would get wrong.
        """
        return self.loss(ordinal=True)

    def fit_linear(
        self, read: Callable[[Array], Array], labels: Array, groups: Array, *, standardise: bool = True
    ) -> Ridge:
        """A penalised linear model on fixed features, which `read` gives for some of the labels' rows."""
        return fit_ridge(read, self.least_squares_loss().wanted(labels), groups, standardise=standardise)

    def linear_fit_sentence(self, leaving_out: str) -> str:
        """What `fit_linear` does, for Methods."""
        return (
            "Ridge regression on the standardised result was fitted to the training and validation images, "
            f"with its penalty chosen by {leaving_out}."
        )

    def loss_weights(self, training_labels: Array) -> Callable[[Array], Array] | None:
        """A function from labels to weights that balance the classes: [examples, 1] or [examples, outputs]."""
        return None

    # From a model's outputs to a prediction

    def with_horizon(self, horizon: float | None) -> Self:
        """The target that gives the probability of its event by this time, if it has such an event."""
        return self

    @abstractmethod
    def decide(self, outputs: Array, labels: Array, loss: Loss, calibrate: bool) -> DecisionRule:
        """Fits the decision rule to the outputs for examples that the model did not train on."""

    @abstractmethod
    def stored_rule(self, stored: Json) -> DecisionRule:
        """The decision rule that a model's file holds."""

    @abstractmethod
    def ensemble_label(self, decisions: Sequence[Any], outputs: Sequence[Array]) -> Label:
        """What an ensemble says of one example, from each member's rule and outputs."""

    def recalibrated(self, decision: Any, outputs: Array, labels: Array) -> DecisionRule:
        """The rule, fully calibrated. That takes as many held-out examples as cross-validation gives."""
        return decision

    def refitted(self, decision: Any, outputs: Array, labels: Array) -> DecisionRule:
        """A trained model's rule, moved to fit a few examples from another site. They may lack some of the classes."""
        raise NotImplementedError

    def with_thresholds(self, decision: Any, thresholds: Mapping[str, float]) -> DecisionRule | None:
        """The rule with a threshold for each of its questions, or None where thresholds do not settle a label."""
        return None

    def thresholds(self, stored: Json) -> Json:
        """A stored rule's thresholds, as columns of results.csv."""
        return {}

    def decision_sentence(self, loss: Loss, held_out: str) -> str:
        """How the rule was fitted, for Methods. `held_out` names the examples that it was fitted to."""
        return ""

    # Scoring

    @property
    def primary(self) -> str:
        """The metric that stops training and ranks encoders."""
        return self.metrics[0]

    def higher_is_better(self, metric: str) -> bool:
        return metric not in self.error_metrics

    def title(self, metric: str) -> str:
        """A metric's heading. An average over classes says so, or its recall would be read as a sensitivity."""
        if metric == "f1":
            return f"{self.average} F1"
        if metric in ("precision", "recall"):
            return f"{self.average} {metric}"
        return metric_title(metric)

    def details(self) -> list[str]:
        """The names of the scores that are given for each class."""
        return [f"{metric}_{name}" for metric in self.class_metrics for name in self.classes]

    @abstractmethod
    def scores(self, scored: Scored, weights: Array) -> dict[str, Array]:
        """Each metric and detail under each row of `weights`, which is [resamples, examples]."""

    def score(self, scored: Scored) -> dict[str, float]:
        """Each metric and detail, with every example counted once."""
        once = np.ones((1, len(scored.truth)))
        return {name: float(values[0]) for name, values in self.scores(scored, once).items()}

    def baseline(self, training_labels: Array, truth: Array) -> Scored | None:
        """The training labels' mean as every example's prediction, for a target that has one."""
        return None

    # Mistakes

    def doubts(self, scored: Scored) -> Array:
        """How far each example's prediction is from its label, which ranks the labels that may be wrong.

        With classes it is the squared error of the probabilities, summed over the questions. For grades that is
        the ranked probability score, which grows with the number of grades between the two.
        """
        if not self.has_classes:
            return np.abs(scored.predicted - scored.truth).reshape(len(scored.truth), -1).sum(axis=1)
        errors = [answers.score - answers.positive for answers in self.questions(scored).values()]
        return np.square(errors).sum(axis=0)

    def kinds_of_mistake(self, scored: Scored) -> dict[str, Array]:
        """For each way to be wrong, which examples are wrong in that way."""
        if self.label_is_number:
            return {"too low": scored.predicted < scored.truth, "too high": scored.predicted > scored.truth}
        kinds = {}
        for question, answers in self.questions(scored).items():
            cells = answers.cells()
            kinds[f"{question} missed"] = cells["fn"]
            kinds[f"{question} called falsely"] = cells["fp"]
        return kinds

    # Evidence maps

    @property
    def evidence_for(self) -> str:
        """What a higher score means, as in "evidence for ..."."""
        return "a higher prediction"

    def evidence_subject(self, probabilities: Array) -> str:
        """The same, for one example with these probabilities."""
        return self.evidence_for

    def evidence_weights(self, outputs: int, probabilities: Array) -> Array:
        """[outputs]: their weights in the score that is mapped, for an example with these probabilities."""
        if outputs == 1:
            return np.ones(1)
        return np.eye(outputs)[probabilities.argmax()]

    # Clinical figures

    def questions(self, scored: Scored, referable: str | None = None) -> dict[str, Answers]:
        """Each yes-or-no question that a clinic could put to the model, with its answers."""
        return {}

    def is_referable(self, name: str) -> bool:
        """Whether the scale can be cut at this class, into those who are referred and those who are not."""
        return False

    def screens(self, referable: str | None) -> bool:
        """Whether a threshold can be set for its questions."""
        return False

    def detections(self, scored: Scored) -> dict[str, tuple[Array, Array]]:
        """What ROC curves are drawn from: who is positive, and each example's score."""
        return {name: (answers.positive, answers.score) for name, answers in self.questions(scored).items()}
