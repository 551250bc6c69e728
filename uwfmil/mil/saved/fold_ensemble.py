"""Makes one model of a cross-validation's heads, and estimates how it will do on new patients.

1. `align_heads` puts the heads' outputs on one scale. Their out-of-fold outputs can then be pooled.
2. `fit_rule` fits the calibration and the thresholds to that pool.
3. `cross_fit` scores each patient under a rule that was fitted without them. The card reports those scores.
4. `combine_outputs` gives a new image the mean of the aligned heads. A mean varies less than its parts, which would
   move every threshold's place among the scores, so the members' maps also widen it to one head's spread.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.files import Json
from uwfmil.mil.saved.model_file import Member
from uwfmil.stats.decision import DecisionRule
from uwfmil.stats.metrics import Scored
from uwfmil.stats.screening import Answers, OperatingPoint, threshold_for
from uwfmil.targets.base import Target
from uwfmil.targets.losses import Loss, SoftmaxCrossEntropy

ALIGNMENT_ROUNDS = 10
MIN_SHARED = 4  # images that a head must share with the others, for a spread or a correlation to be taken from them
MIN_SPREAD = 1e-9  # an output that varies less is constant
CROSS_FIT_PARTS = 10


class FoldOutputs(NamedTuple):
    """What one fold's head gave for the examples that it had not been fitted to. Rows number the cohort's examples."""

    test_rows: Array
    test_outputs: Array  # [test examples, outputs]
    validation_rows: Array  # each is a test example of another fold
    validation_outputs: Array  # [validation examples, outputs]


class Alignment(NamedTuple):
    """The heads as members of one model, and their pooled test outputs on that model's scale."""

    members: list[Member]
    rows: Array
    outputs: Array  # [rows, outputs]


class _Pairs(NamedTuple):
    """The examples that two heads both held out. Each is listed twice, once from the side of each head."""

    head: Array  # [pairs]
    outputs: Array  # [pairs, outputs]
    other_head: Array
    other_outputs: Array


def align_heads(folds: Sequence[FoldOutputs], is_softmax: bool) -> Alignment:
    """Gives each head the mean and the spread that the other heads have on the same held-out examples.

    No label is used, and folds that differ in their cases, such as one for each site, do not bias it.
    """
    tests = [_comparable(fold.test_outputs, is_softmax) for fold in folds]
    validations = [_comparable(fold.validation_outputs, is_softmax) for fold in folds]
    rows = np.concatenate([fold.test_rows for fold in folds])
    heads = np.repeat(np.arange(len(folds)), [len(test) for test in tests])  # the head that tested each of `rows`
    raw = np.concatenate(tests)
    pairs = _shared_examples(folds, validations, rows, heads, raw)

    scales = np.empty((len(folds), raw.shape[1]))
    shifts = np.empty_like(scales)
    for head, test in enumerate(tests):
        scales[head], shifts[head] = _matching(test, raw)

    # Each head is matched to the others in turn, until they have all settled.
    for _ in range(ALIGNMENT_ROUNDS):
        for head in range(len(folds)):
            own = pairs.head == head
            if own.sum() >= MIN_SHARED:
                partners = pairs.other_head[own]
                wanted = pairs.other_outputs[own] * scales[partners] + shifts[partners]
                scales[head], shifts[head] = _matching(pairs.outputs[own], wanted)

    # The common scale is arbitrary so far. It becomes the average of the heads' own, so outputs keep their meaning.
    average_scale = (1 / scales).mean(axis=0)
    scales *= average_scale
    shifts *= average_scale
    shifts += (raw - (raw * scales[heads] + shifts[heads])).mean(axis=0)
    pooled = raw * scales[heads] + shifts[heads]

    widening = _widening(pairs, scales, shifts)
    centre = pooled.mean(axis=0)
    members = []
    for head in range(len(folds)):
        scale = widening * scales[head]
        shift = centre + widening * (shifts[head] - centre)
        members.append(Member(prefix=f"member{head}.", scale=scale.tolist(), shift=shift.tolist()))
    return Alignment(members, rows, pooled)


def combine_outputs(members: Sequence[Member], outputs: Sequence[Array], is_softmax: bool) -> Array:
    """Each head's [examples, outputs] to the model's."""
    if not members[0].scale:
        (only,) = outputs
        return only
    aligned = []
    for member, own in zip(members, outputs, strict=True):
        aligned.append(_comparable(own, is_softmax) * member.scale + member.shift)
    return np.mean(aligned, axis=0)


def has_softmax(loss: Loss) -> bool:
    return isinstance(loss, SoftmaxCrossEntropy)


def _comparable(outputs: Array, is_softmax: bool) -> Array:
    """A softmax ignores what an example's logits have in common, so heads differ in that at random."""
    outputs = outputs.astype(np.float64)
    if is_softmax:
        return outputs - outputs.mean(axis=1, keepdims=True)
    return outputs


def _shared_examples(
    folds: Sequence[FoldOutputs], validations: Sequence[Array], rows: Array, heads: Array, tests: Array
) -> _Pairs:
    index_of_row = {row: index for index, row in enumerate(rows.tolist())}
    validated = np.concatenate([fold.validation_rows for fold in folds]).tolist()
    indices = np.array([index_of_row.get(row, -1) for row in validated], dtype=int)
    is_tested = indices >= 0
    indices = indices[is_tested]

    validators = np.repeat(np.arange(len(folds)), [len(outputs) for outputs in validations])[is_tested]
    validation_outputs = np.concatenate(validations)[is_tested]
    return _Pairs(
        head=np.concatenate([validators, heads[indices]]),
        outputs=np.concatenate([validation_outputs, tests[indices]]),
        other_head=np.concatenate([heads[indices], validators]),
        other_outputs=np.concatenate([tests[indices], validation_outputs]),
    )


def _matching(outputs: Array, wanted: Array) -> tuple[Array, Array]:
    """For each output, the scale and the shift that give `outputs` the mean and the spread of `wanted`."""
    spread = outputs.std(axis=0)
    wanted_spread = wanted.std(axis=0)
    both_vary = (spread > MIN_SPREAD) & (wanted_spread > MIN_SPREAD)
    scale = np.divide(wanted_spread, spread, out=np.ones_like(spread), where=both_vary)
    return scale, wanted.mean(axis=0) - scale * outputs.mean(axis=0)


def _widening(pairs: _Pairs, scales: Array, shifts: Array) -> Array:
    """For each output, one head's spread over that of the heads' mean.

    The mean of k heads with correlation r has (1 + (k - 1) r) / k of the variance of one.
    """
    count, width = scales.shape
    if len(pairs.head) < 2 * MIN_SHARED:
        return np.ones(width)
    own = pairs.outputs * scales[pairs.head] + shifts[pairs.head]
    other = pairs.other_outputs * scales[pairs.other_head] + shifts[pairs.other_head]
    centre = own.mean(axis=0)  # of `other` too, since each pair is listed from both sides
    covariance = ((own - centre) * (other - centre)).mean(axis=0)
    variance = own.var(axis=0)
    correlation = np.divide(covariance, variance, out=np.ones(width), where=variance > MIN_SPREAD**2)
    return np.sqrt(count / (1 + (count - 1) * correlation.clip(0, 1)))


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
