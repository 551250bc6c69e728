"""From the heads' outputs to probabilities and a label, as each kind of decision rule and its ensemble give them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnxscript import OpBuilder

from uwfmil.commands.bundle.covariates import joint_outputs
from uwfmil.commands.bundle.ops import INT64, Value, constant, length_of
from uwfmil.mil.saved.alignment import has_softmax
from uwfmil.mil.saved.model_file import ModelCard
from uwfmil.stats.decision import ClassRule
from uwfmil.stats.survival.likelihood import Baseline
from uwfmil.stats.survival.rule import MAX_RISK, RiskRule
from uwfmil.targets.multilabel import RuleForEachFinding
from uwfmil.targets.regression import Unscaling


class Answer(NamedTuple):
    """What the graph says of one example."""

    probabilities: Value  # [classes]
    predicted: Value  # a class's number, a number, or 0 or 1 for each finding


def combined_outputs(op: OpBuilder, card: ModelCard, heads: Sequence[Value], covariates: dict[str, Value]) -> Value:
    """From each head's [outputs] to the model's, as in `combine_outputs`."""
    aligned = []
    for member, outputs in zip(card.members, heads, strict=True):
        if member.covariates:
            outputs = joint_outputs(op, member.covariates, covariates, outputs, card.loss)
        if member.scale:
            if has_softmax(card.loss):
                outputs = op.Sub(outputs, op.ReduceMean(outputs))
            outputs = op.Add(op.Mul(outputs, constant(op, member.scale)), constant(op, member.shift))
        aligned.append(outputs)
    return _mean(op, aligned)


def is_referred(op: OpBuilder, card: ModelCard, answer: Answer) -> Value:
    grade = card.referable_grade
    assert grade is not None
    if card.referral_threshold is None:
        return op.GreaterOrEqual(answer.predicted, constant(op, grade, np.int64))
    at_least = op.ReduceSum(op.Slice(answer.probabilities, [grade], [len(card.classes)]), keepdims=0)
    return op.GreaterOrEqual(at_least, constant(op, card.referral_threshold))


def class_limits(rules: Sequence[ClassRule]) -> tuple[list[float], float | None]:
    """An ensemble's cut points and threshold, as in `ensemble_class`. It has one of the two, or neither."""
    if rules[0].cuts:
        return np.median([rule.cuts for rule in rules], axis=0).tolist(), None
    thresholds = [rule.threshold for rule in rules if rule.threshold is not None]
    return [], float(np.mean(thresholds)) if thresholds else None


def _one_class(op: OpBuilder, rules: Sequence[ClassRule], outputs: Sequence[Value]) -> Answer:
    probabilities = _mean(op, [_probabilities(op, rule, own) for rule, own in zip(rules, outputs, strict=True)])
    cuts, threshold = class_limits(rules)
    if cuts:
        is_above = op.Greater(_mean(op, outputs), constant(op, cuts))
        predicted = op.ReduceSum(op.Cast(is_above, to=INT64), keepdims=0)
    elif threshold is not None:
        predicted = op.Cast(op.GreaterOrEqual(op.Gather(probabilities, 1), constant(op, threshold)), to=INT64)
    else:
        predicted = op.ArgMax(probabilities, keepdims=0)
    return Answer(probabilities, predicted)


def _probabilities(op: OpBuilder, rule: ClassRule, outputs: Value) -> Value:
    logits = outputs
    if rule.slopes:
        logits = op.Add(op.Mul(outputs, constant(op, rule.slopes)), constant(op, rule.offsets))
    elif length_of(outputs) == 1:  # the positive class's logit alone
        logits = op.Concat(constant(op, [0]), outputs, axis=0)
    classes = length_of(logits)
    probabilities = op.Softmax(op.Div(logits, constant(op, rule.temperature)))
    return op.Add(constant(op, rule.floor), op.Mul(constant(op, 1 - classes * rule.floor), probabilities))


def _findings(op: OpBuilder, rules: Sequence[RuleForEachFinding], outputs: Sequence[Value]) -> Answer:
    probabilities = []
    flags = []
    for finding in range(len(rules[0].each)):
        own_outputs = [op.Gather(each, [finding]) for each in outputs]
        answer = _one_class(op, [rule.each[finding] for rule in rules], own_outputs)
        probabilities.append(op.Gather(answer.probabilities, [1]))
        flags.append(op.Unsqueeze(answer.predicted, [0]))
    return Answer(op.Concat(*probabilities, axis=0), op.Concat(*flags, axis=0))


def _number(op: OpBuilder, rules: Sequence[Unscaling], outputs: Sequence[Value]) -> Answer:
    values = []
    for rule, own in zip(rules, outputs, strict=True):
        values.append(op.Add(op.Mul(own, constant(op, rule.scale)), constant(op, rule.centre)))
    return Answer(constant(op, []), op.Gather(_mean(op, values), 0))


def _risk(op: OpBuilder, rules: Sequence[RiskRule], outputs: Sequence[Value]) -> Answer:
    risks = []
    probabilities = []
    for rule, own in zip(rules, outputs, strict=True):
        risk = op.Mul(constant(op, rule.slope), op.Sub(own, constant(op, rule.centre)))
        risks.append(risk)
        if rule.horizon is not None:
            baseline = Baseline(np.array(rule.times), np.array(rule.hazards)).at(rule.horizon)
            hazard = op.Mul(constant(op, baseline), op.Exp(op.Min(risk, constant(op, MAX_RISK))))
            probabilities.append(op.Sub(constant(op, 1), op.Exp(op.Neg(hazard))))
    predicted = op.Gather(_mean(op, risks), 0)
    if not probabilities:
        return Answer(constant(op, []), predicted)
    return Answer(_mean(op, probabilities), predicted)


def _mean(op: OpBuilder, values: Sequence[Value]) -> Value:
    return op.Div(op.Sum(*values), constant(op, len(values)))


# By the kind of decision rule. Each takes every model's rule, and its combined [outputs].
ANSWERS: dict[type, Callable[[OpBuilder, Any, Sequence[Value]], Answer]] = {
    ClassRule: _one_class,
    RuleForEachFinding: _findings,
    Unscaling: _number,
    RiskRule: _risk,
}
