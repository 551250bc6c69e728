"""Fits the rule of a model that is made of a cross-validation's heads, and estimates how it will do on new patients.

1. alignment.py puts the heads' outputs on one scale. Their out-of-fold outputs can then be pooled.
2. `fit_rule` fits the calibration and the thresholds to that pool.
3. `cross_fit` scores each patient under a rule that was fitted without them. The card reports those scores.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.files import Json
from uwfmil.stats.decision import DecisionRule
from uwfmil.stats.metrics import Scored
from uwfmil.stats.screening import Answers, OperatingPoint, threshold_for
from uwfmil.targets.base import Target
from uwfmil.targets.losses import Loss

CROSS_FIT_PARTS = 10


@dataclass(frozen=True)
class RuleSettings:
    """What a model's rule is fitted for."""

    target: Target
    loss: Loss  # that the heads were fitted by
    referable: str | None  # the grade from which an image is referred
    aim: tuple[str, float] | None  # such as ("sensitivity", 0.9)


class Rule(NamedTuple):
    """From a model's outputs to its answers: the calibrated decision, and any thresholds that were set for an aim."""

    decision: DecisionRule
    points: dict[str, OperatingPoint]  # by question


def card_fields(settings: RuleSettings, rule: Rule) -> Json:
    """The rule, as a model's card stores it."""
    decision: Any = rule.decision  # every kind is a dataclass
    fields: Json = {"decision": asdict(decision), "referable": None, "referral_threshold": None}
    # Where a threshold does not settle the label, as with grades, the referral is a second answer beside it.
    if settings.target.is_referable(settings.referable or "") and not settings.target.screens(None):
        fields["referable"] = settings.referable
        fields["referral_threshold"] = next((point.threshold for point in rule.points.values()), None)
    return fields


class CrossFitted(NamedTuple):
    """Each example's prediction, from a head and a rule that had not been fitted to its patient."""

    scored: Scored
    answers: dict[str, Answers]  # by question


def fit_rule(settings: RuleSettings, outputs: Array, labels: Array, patients: Array) -> Rule:
    """From held-out outputs. Thresholds are set by image, since `predict` answers for one image at a time."""
    target = settings.target
    decision = target.decide(outputs, labels, settings.loss, calibrate=False)
    decision = target.recalibrated(decision, outputs, labels)
    return aimed_rule(decision, settings, outputs, labels, patients, threshold_for)


def aimed_rule(
    decision: DecisionRule,
    settings: RuleSettings,
    outputs: Array,
    labels: Array,
    patients: Array,
    find_point: Callable[[str, float, Answers, Array], OperatingPoint],
) -> Rule:
    """The decision, with each question's threshold set for the aim, if there is one."""
    target = settings.target
    if settings.aim is None:
        return Rule(decision, {})

    questions = target.questions(decision.scored(outputs, labels), settings.referable)
    points = {question: find_point(*settings.aim, answers, patients) for question, answers in questions.items()}
    thresholds = {question: point.threshold for question, point in points.items()}
    return Rule(target.with_thresholds(decision, thresholds) or decision, points)


def apply_rule(settings: RuleSettings, rule: Rule, outputs: Array, labels: Array) -> tuple[Scored, dict[str, Answers]]:
    scored = rule.decision.scored(outputs, labels)
    answers = settings.target.questions(scored, settings.referable)
    for question, point in rule.points.items():
        answers[question] = answers[question].at(point.threshold)
    return scored, answers


def cross_fit(
    settings: RuleSettings,
    outputs: Array,
    labels: Array,
    patients: Array,
    fit: Callable[[RuleSettings, Array, Array, Array], Rule] = fit_rule,
) -> CrossFitted:
    """How `fit`'s rule does on new patients. Scoring it on the outputs that chose it would flatter it."""
    parts = deal_patients(patients, settings.target.groups(labels.tolist())[1], CROSS_FIT_PARTS)
    each_scored = []
    each_answers = []
    for part in np.unique(parts):
        rest = parts != part
        rule = fit(settings, outputs[rest], labels[rest], patients[rest])
        scored, answers = apply_rule(settings, rule, outputs[~rest], labels[~rest])
        each_scored.append(scored)
        each_answers.append(answers)

    original_order = np.argsort(np.argsort(parts, kind="stable"))

    def joined(pieces: Sequence[tuple[Array, ...]]) -> list[Array]:
        return [np.concatenate(field)[original_order] for field in zip(*pieces, strict=True)]

    by_question = {}
    for question in each_answers[0]:
        by_question[question] = Answers(*joined([answers[question] for answers in each_answers]))
    return CrossFitted(Scored(*joined(each_scored)), by_question)


def deal_patients(patients: Array, strata: Array, parts: int) -> Array:
    """Each example's part. Patients are dealt out in order of their worst stratum, so that the parts are alike."""
    names, patient_of = np.unique(patients, return_inverse=True)
    worst = np.zeros(len(names), dtype=int)
    np.maximum.at(worst, patient_of, strata)
    rank = np.argsort(np.argsort(worst, kind="stable"))
    return (rank % parts)[patient_of]
