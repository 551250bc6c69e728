"""Puts the outputs of a cross-validation's heads on one scale, so that they can be pooled and averaged.

`align_heads` finds each head's map to that scale, and `combine_outputs` gives a new image the mean of the aligned
heads. A mean varies less than its parts, which would move every threshold's place among the scores, so the maps also
widen it to one head's spread.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.mil.saved.model_file import Member
from uwfmil.targets.losses import Loss, SoftmaxCrossEntropy

ALIGNMENT_ROUNDS = 10
MIN_SHARED = 4  # images that a head must share with the others, for a spread or a correlation to be taken from them
MIN_SPREAD = 1e-9  # an output that varies less is constant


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
