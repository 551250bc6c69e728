"""What the kinds of target share in which an image has one class of several. A label is its number."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError, listed
from uwfmil.core.files import Json
from uwfmil.stats.calibration import recalibrated
from uwfmil.stats.decision import Decision, agreed_class, best_threshold, fit_decision
from uwfmil.stats.metrics import Scored, agreement_scores, auroc_against_rest
from uwfmil.stats.screening import Answers
from uwfmil.targets.base import Goal, Target
from uwfmil.targets.labels import identity


class OneClass(Target):
    between = ", "

    def parse(self, text: str) -> int | None:
        return next((number for number, name in enumerate(self.classes) if identity(name) == identity(text)), None)

    def cell(self, label: int) -> str:
        return self.classes[label]

    def groups(self, labels: Sequence[int]) -> tuple[list[str], Array]:
        return self.classes, np.array(labels, int)

    def tally(self, labels: Sequence[int]) -> dict[str, int]:
        counts = Counter(labels)
        return {name: counts[number] for number, name in enumerate(self.classes)}

    def split_fault(self, part: str, labels: Sequence[int], whole: Sequence[int]) -> str:
        absent = sorted(set(whole) - set(labels))
        if not absent or (part == "val" and len(set(labels)) > 1):
            return ""
        return f"has no image of {self.classes[absent[0]]}: the class is too rare"

    def describe(self, labels: Sequence[int]) -> str:
        return f"{self.task} ({self.between.join(f'{name} {count:,}' for name, count in self.tally(labels).items())})"

    def goal(self, objective: str) -> Goal:
        return Goal("softmax", count := len(self.classes), lambda labels: np.eye(count)[labels], "cross-entropy")

    def regressed(self, objective: str) -> Goal:
        """One score for the class number. Ridge regression centres its own."""
        middle = 0.0 if objective == "ridge" else (len(self.classes) - 1) / 2
        return Goal("squared", 1, lambda labels: labels[:, None] - middle, "squared error on the grade")

    def balance(self, training: Array) -> Callable[[Array], Array]:
        weights = class_weights(training, len(self.classes))
        return lambda labels: weights[labels, None]

    def decide(self, outputs: Array, labels: Array, objective: str, calibrate: bool) -> Decision:
        ordinal = self.goal(objective).loss == "squared"
        return fit_decision(outputs, labels, len(self.classes), ordinal=ordinal, calibrate=calibrate)

    def decider(self, stored: Json) -> Decision:
        return Decision(**stored)

    def agreed(self, deciders: Sequence[Decision], outputs: Sequence[Array]) -> int:
        return agreed_class(deciders, outputs)

    def recalibrated(self, decider: Decision, outputs: Array, labels: Array) -> Decision:
        decision = recalibrated(decider, outputs, labels)
        if decision.threshold is None:
            return decision
        return replace(decision, threshold=best_threshold(decision.probabilities(outputs)[:, 1], labels))

    def thresholds(self, stored: Json) -> Json:
        return {"threshold": stored["threshold"]}

    def scores(self, scored: Scored, weights: Array) -> dict[str, Array]:
        with np.errstate(invalid="ignore", divide="ignore"):
            values = agreement_scores(scored, weights) | self.ranking_scores(scored, weights)
        return {name: values[name] for name in self.metrics}

    def ranking_scores(self, scored: Scored, weights: Array) -> dict[str, Array]:
        return {"auroc": auroc_against_rest(scored, weights)}

    def questions(self, scored: Scored, referable: str | None = None) -> dict[str, Answers]:
        truth, said, shares = scored
        return {name: Answers(truth == n, shares[:, n], said == n) for n, name in enumerate(self.classes)}


def class_weights(labels: Array, classes: int) -> Array:
    """n / (classes × n of the class), over the classes that have images."""
    counts = np.bincount(labels, minlength=classes)
    return len(labels) / (np.count_nonzero(counts) * np.maximum(counts, 1))


def wrong_count(task: str, classes: list[str]) -> InputError:
    remedy = "change task, or merge classes with map"
    return InputError(f"A {task} task cannot have the {len(classes)} classes {listed(classes)}; {remedy}.")
