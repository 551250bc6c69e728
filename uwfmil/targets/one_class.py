"""What the binary, graded and multiclass targets share."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError, listed
from uwfmil.core.files import Json
from uwfmil.stats.decision import ClassRule, best_threshold, ensemble_class, fit_decision, recalibrated
from uwfmil.stats.metrics import Scored, agreement_scores, auroc_against_rest
from uwfmil.stats.recalibration import refitted_classes
from uwfmil.stats.screening import Answers
from uwfmil.targets.base import Target
from uwfmil.targets.labels import identity
from uwfmil.targets.losses import Loss, SoftmaxCrossEntropy, SquaredError


class OneClass(Target):
    """A target for which each example has exactly one class. A label is the number of that class."""

    has_classes = True
    has_one_class_each = True
    can_be_refitted = True
    separator = ", "  # between the classes, where they are listed

    def parse(self, text: str) -> int | None:
        wanted = identity(text)
        for number, name in enumerate(self.classes):
            if identity(name) == wanted:
                return number
        return None

    def cell(self, label: int) -> str:
        return self.classes[label]

    def describe(self, labels: Sequence[int]) -> str:
        counts = [f"{name} {count:,}" for name, count in self.tally(labels).items()]
        return f"{self.task} ({self.separator.join(counts)})"

    def groups(self, labels: Sequence[int]) -> tuple[list[str], Array]:
        return self.classes, np.array(labels, int)

    def tally(self, labels: Sequence[int]) -> dict[str, int]:
        counts = Counter(labels)
        return {name: counts[number] for number, name in enumerate(self.classes)}

    def split_fault(self, part: str, labels: Sequence[int], whole: Sequence[int]) -> str:
        absent = sorted(set(whole) - set(labels))
        if not absent:
            return ""
        if part == "val" and len(set(labels)) > 1:  # two classes are enough to choose an epoch by
            return ""
        return f"has no image of {self.classes[absent[0]]}: the class is too rare"

    def loss(self, *, ordinal: bool = False) -> Loss:
        one_hot = np.eye(len(self.classes))
        return SoftmaxCrossEntropy(len(self.classes), lambda labels: one_hot[labels], "cross-entropy")

    def loss_weights(self, training_labels: Array) -> Callable[[Array], Array]:
        weights = class_weights(training_labels, len(self.classes))
        return lambda labels: weights[labels, None]

    def decide(self, outputs: Array, labels: Array, loss: Loss, calibrate: bool) -> ClassRule:
        return fit_decision(outputs, labels, len(self.classes), ordinal=not loss.gives_logits, calibrate=calibrate)

    def stored_rule(self, stored: Json) -> ClassRule:
        return ClassRule(**stored)

    def ensemble_label(self, decisions: Sequence[ClassRule], outputs: Sequence[Array]) -> int:
        return ensemble_class(decisions, outputs)

    def recalibrated(self, decision: ClassRule, outputs: Array, labels: Array) -> ClassRule:
        decision = recalibrated(decision, outputs, labels)
        if decision.threshold is None:
            return decision
        positive = decision.probabilities(outputs)[:, 1]
        return replace(decision, threshold=best_threshold(positive, labels))

    def refitted(self, decision: ClassRule, outputs: Array, labels: Array) -> ClassRule:
        decision = refitted_classes(decision, outputs, labels)
        if decision.threshold is None:
            return decision
        return replace(decision, threshold=0.5)  # the most accurate, and steadier than a search among few examples

    def thresholds(self, stored: Json) -> Json:
        return {"threshold": stored["threshold"]}

    def scores(self, scored: Scored, weights: Array) -> dict[str, Array]:
        with np.errstate(invalid="ignore", divide="ignore"):
            values = agreement_scores(scored, weights) | self.ranking_scores(scored, weights)
        return {name: values[name] for name in self.metrics}

    def ranking_scores(self, scored: Scored, weights: Array) -> dict[str, Array]:
        """The metrics that come from the probabilities, and need no threshold."""
        return {"auroc": auroc_against_rest(scored, weights)}

    def questions(self, scored: Scored, referable: str | None = None) -> dict[str, Answers]:
        """Whether an example is of each class in turn."""
        truth, predicted, probabilities = scored
        return {
            name: Answers(truth == number, probabilities[:, number], predicted == number)
            for number, name in enumerate(self.classes)
        }


def squared_error_on_grade(centre: float = 0.0) -> Loss:
    """One output, which is trained towards the class's number less `centre`."""
    return SquaredError(1, lambda labels: labels[:, None] - centre, "squared error on the grade")


def class_weights(labels: Array, classes: int) -> Array:
    """n / (classes × n of the class), over the classes that have examples."""
    counts = np.bincount(labels, minlength=classes)
    return len(labels) / (np.count_nonzero(counts) * np.maximum(counts, 1))


def wrong_count(task: str, classes: list[str]) -> InputError:
    remedy = "change task, or merge classes with map"
    return InputError(f"A {task} task cannot have the {len(classes)} classes {listed(classes)}; {remedy}.")
