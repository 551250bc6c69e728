"""Any number of findings in one example. A label is a 0 or 1 for each."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError, listed
from uwfmil.core.files import Json
from uwfmil.stats.decision import (
    PROBABILITY_FLOOR,
    ClassRule,
    DecisionRule,
    best_f1_threshold,
    ensemble_class,
    fit_decision,
    recalibrated,
)
from uwfmil.stats.metrics import Scored, label_scores
from uwfmil.stats.recalibration import refitted_classes
from uwfmil.stats.screening import Answers
from uwfmil.targets.base import Label, Target
from uwfmil.targets.labels import Cells, commonest_spellings, identity, spelling
from uwfmil.targets.losses import BinaryCrossEntropy, Loss, SquaredError
from uwfmil.targets.one_class import class_weights
from uwfmil.targets.wording import JOINERS, NAMED_NEGATIVE, negativity

NO_FINDING = "(none)"
_FLAGS = re.compile(r"\[\s*[01](\s*[, ]\s*[01])+\s*\]")  # as MMRDR lists its lesions
_FINDING_ALL_THE_SAME = re.compile(r"(?i)benign|[a-z]?\d+")  # though of two classes it would be the negative
_MISTYPED_FLAGS = re.compile(r"\[.*\b0\b.*\b0\b.*\]")  # a list of findings would not name one twice


@dataclass(frozen=True)
class RuleForEachFinding(DecisionRule):
    """A binary decision rule for each finding. Rule n reads the model's nth output."""

    each: list[ClassRule]

    def probabilities(self, outputs: Array) -> Array:
        columns = [rule.probabilities(outputs[:, [n]])[:, 1] for n, rule in enumerate(self.each)]
        return np.stack(columns, axis=1)

    def predicted(self, outputs: Array) -> Array:
        columns = [rule.predicted(outputs[:, [n]]) for n, rule in enumerate(self.each)]
        return np.stack(columns, axis=1)


def _names_in(text: str, separator: str) -> list[str]:
    names = (spelling(name).strip("'\" ") for name in text.strip("[]").split(separator))
    return [name for name in names if name]


def _is_no_finding(name: str) -> bool:
    is_negative = negativity(name, "") == NAMED_NEGATIVE
    return name == NO_FINDING or (is_negative and not _FINDING_ALL_THE_SAME.fullmatch(name))


def _separator(texts: Collection[str]) -> str:
    """A space parts labels only where the parts turn up elsewhere, since `macular hole` is one."""
    for sign in JOINERS[:-1]:
        if any(sign in text for text in texts):
            return sign
    cells = {tuple(map(identity, _names_in(text, " "))) for text in texts}
    counts = Counter(part for cell in cells for part in set(cell))
    parts = [part for cell in cells if len(cell) > 1 for part in cell]
    one_stands_alone = any((part,) in cells for part in parts)
    all_recur = all(counts[part] > 1 for part in parts)
    if one_stands_alone or all_recur:
        return " "
    return JOINERS[0]


class Multilabel(Target):
    """A target of several findings, each of which an example has or lacks."""

    task = "multilabel"
    has_classes = True
    metrics = ("auroc", "aupr", "f1", "accuracy", "precision", "recall")
    class_metrics = ("auroc", "aupr", "f1")
    average = "Mean"
    joins_columns = True
    can_be_refitted = True

    @classmethod
    def of(cls, cells: Cells) -> Self:
        texts = Counter(cells.texts)
        commonest = max(texts, key=texts.__getitem__, default="")
        if cells.declared:
            classes = [spelling(name) for name in cells.declared]
        elif _FLAGS.fullmatch(commonest):
            classes = [str(number + 1) for number in range(len(re.findall("[01]", commonest)))]
        else:
            separator = _separator(texts)
            names = [name for text in cells.texts for name in _names_in(text, separator) if not _is_no_finding(name)]
            classes = commonest_spellings(names, cells.source)
        if len(set(map(identity, classes))) < max(2, len(classes)):
            raise InputError(
                f"{cells.source} has the labels {listed(classes)}; multilabel needs two or more, each once."
            )
        return cls(classes)

    def parse(self, text: str) -> list[int] | None:
        if _FLAGS.fullmatch(text):
            flags = [int(digit) for digit in re.findall("[01]", text)]
            return flags if len(flags) == len(self.classes) else None
        if _MISTYPED_FLAGS.fullmatch(text):
            return None
        known = list(map(identity, self.classes))
        for separator in JOINERS:
            names = {identity(name) for name in _names_in(text, separator)}
            if all(name in known or _is_no_finding(name) for name in names):
                return [int(name in names) for name in known]
        return None

    def worst(self, labels: Sequence[list[int]]) -> list[int]:
        """Each finding that either eye has."""
        return [max(flags) for flags in zip(*labels, strict=True)]

    def cell(self, label: Sequence[int]) -> str:
        return ";".join(name for name, has in zip(self.classes, label, strict=True) if has) or NO_FINDING

    def expected(self) -> str:
        return f"made of {listed(self.classes)}"

    def _flags(self, labels: Sequence[Label]) -> Array:
        return np.array(labels, int).reshape(-1, len(self.classes))

    def groups(self, labels: Sequence[Label]) -> tuple[list[str], Array]:
        """By each example's first finding."""
        flags = self._flags(labels)
        return [NO_FINDING, *self.classes], np.where(flags.any(axis=1), flags.argmax(axis=1) + 1, 0)

    def strata(self, labels: Sequence[Label]) -> list[list[int]]:
        return [(np.flatnonzero(flags) + 1).tolist() or [0] for flags in self._flags(labels)]

    def tally(self, labels: Sequence[Label]) -> dict[str, int]:
        return dict(zip(self.classes, self._flags(labels).sum(axis=0).tolist(), strict=True))

    def split_fault(self, part: str, labels: Sequence[Label], whole: Sequence[Label]) -> str:
        if len({tuple(label) for label in labels}) < 2:
            return "has no two images that differ in their labels"
        return ""

    def describe(self, labels: Sequence[Label]) -> str:
        counts = [f"{name} {count:,}" for name, count in self.tally(labels).items()]
        return f"multilabel ({listed(counts, 20)})"

    def stratified_by(self) -> str:
        return "label"

    def loss(self, *, ordinal: bool = False) -> Loss:
        return BinaryCrossEntropy(len(self.classes), _as_floats, "cross-entropy on each label")

    def least_squares_loss(self) -> Loss:
        return SquaredError(len(self.classes), _as_floats, "squared error on each label")

    def loss_weights(self, training_labels: Array) -> Callable[[Array], Array]:
        weights = np.stack([class_weights(column, 2) for column in training_labels.T])  # [findings, absent or present]
        findings = np.arange(len(weights))
        return lambda labels: weights[findings, labels]

    def decide(self, outputs: Array, labels: Array, loss: Loss, calibrate: bool) -> RuleForEachFinding:
        ordinal = not loss.gives_logits
        return RuleForEachFinding(
            [_decision(outputs[:, [n]], truth, ordinal, calibrate) for n, truth in enumerate(labels.T)]
        )

    def stored_rule(self, stored: Json) -> RuleForEachFinding:
        return RuleForEachFinding([ClassRule(**rule) for rule in stored["each"]])

    def ensemble_label(self, decisions: Sequence[RuleForEachFinding], outputs: Sequence[Array]) -> list[int]:
        flags = []
        for n in range(len(self.classes)):
            rules = [decision.each[n] for decision in decisions]
            flags.append(ensemble_class(rules, [output[:, [n]] for output in outputs]))
        return flags

    def thresholds(self, stored: Json) -> Json:
        return {f"threshold_{name}": one["threshold"] for name, one in zip(self.classes, stored["each"], strict=True)}

    def decision_sentence(self, loss: Loss, held_out: str) -> str:
        return f"Each label's threshold maximised its F1 on {held_out}, and scores are means over the labels."

    def scores(self, scored: Scored, weights: Array) -> dict[str, Array]:
        by_finding = [
            label_scores(answers.positive, scored.predicted[:, n] == 1, answers.score, weights)
            for n, answers in enumerate(self.questions(scored).values())
        ]
        scores = {}
        # A finding is left out of the mean of a score that it does not have here.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            for metric in self.metrics:
                scores[metric] = np.nanmean([own[metric] for own in by_finding], axis=0)
        for metric in self.class_metrics:
            for name, own in zip(self.classes, by_finding, strict=True):
                scores[f"{metric}_{name}"] = own[metric]
        return scores

    @property
    def evidence_for(self) -> str:
        return "the likeliest finding"

    def evidence_subject(self, probabilities: Array) -> str:
        return self.classes[probabilities.argmax()]

    def questions(self, scored: Scored, referable: str | None = None) -> dict[str, Answers]:
        truth, predicted, probabilities = scored
        return {
            name: Answers(truth[:, n] == 1, probabilities[:, n], predicted[:, n] == 1)
            for n, name in enumerate(self.classes)
        }

    def screens(self, referable: str | None) -> bool:
        return True

    def with_thresholds(self, decision: RuleForEachFinding, thresholds: Mapping[str, float]) -> RuleForEachFinding:
        pairs = zip(self.classes, decision.each, strict=True)
        return RuleForEachFinding([replace(one, threshold=thresholds.get(name, one.threshold)) for name, one in pairs])

    def recalibrated(self, decision: RuleForEachFinding, outputs: Array, labels: Array) -> RuleForEachFinding:
        return _each_fitted(recalibrated, decision, outputs, labels)

    def refitted(self, decision: RuleForEachFinding, outputs: Array, labels: Array) -> RuleForEachFinding:
        return _each_fitted(refitted_classes, decision, outputs, labels)


def _as_floats(labels: Array) -> Array:
    return labels.astype(np.float64)


def _decision(outputs: Array, truth: Array, ordinal: bool, calibrate: bool) -> ClassRule:
    """The threshold has the best F1, since for a rare finding the most accurate one finds nobody."""
    if truth.min() == truth.max():  # nothing can be fitted, so the rule cuts half way
        if ordinal:
            return ClassRule(threshold=0.5, slopes=[0, 4], offsets=[0, -2], floor=PROBABILITY_FLOOR)
        return ClassRule(threshold=0.5)
    decision = fit_decision(outputs, truth, 2, ordinal=ordinal, calibrate=calibrate)
    return replace(decision, threshold=best_f1_threshold(decision.probabilities(outputs)[:, 1], truth))


def _each_fitted(
    fit: Callable[[ClassRule, Array, Array], ClassRule], decision: RuleForEachFinding, outputs: Array, labels: Array
) -> RuleForEachFinding:
    """Each finding's rule after `fit`, with a new threshold. One that all have, or all lack, keeps its rule."""
    rules = []
    for n, rule in enumerate(decision.each):
        own_outputs = outputs[:, [n]]
        truth = labels[:, n]
        if truth.min() < truth.max():
            rule = fit(rule, own_outputs, truth)
            rule = replace(rule, threshold=best_f1_threshold(rule.probabilities(own_outputs)[:, 1], truth))
        rules.append(rule)
    return RuleForEachFinding(rules)
