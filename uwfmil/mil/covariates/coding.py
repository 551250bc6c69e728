"""From a covariate's values to a regression's terms. All that this takes is learnt from training patients alone."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uwfmil.cohort.covariates.cells import MAX_CODES, Covariate, Value, Values, category_key
from uwfmil.core.arrays import Array
from uwfmil.core.config import Settings
from uwfmil.core.keys import key_of
from uwfmil.stats.bootstrap import MIN_GROUPS

LIMIT = 5  # standard deviations. A value beyond it counts as at it, so that no slip of the hand rules a prediction
KNOTS = (-1, -1 / 3, 1 / 3, 1)  # in standard deviations: where a number's effect may bend


class Terms(NamedTuple):
    """The columns that a regression is fitted to."""

    matrix: Array  # [examples, terms]
    is_bend: Array  # [terms]: true for those that only let a number's effect depart from a straight line


class Coding(Settings):
    """How one covariate becomes terms. It holds nothing that fewer than MIN_GROUPS patients share, but for hashes."""

    covariate: Covariate
    centre: float = 0.0
    spread: float = 0.0  # zero for a category, and for a number that too few patients had
    levels: list[str] = []  # the categories, or a number's few codes, that have a term each
    rare_levels: list[str] = []  # short hashes of the others, to tell them from one that was never seen
    marks_missing: bool = False  # whether having no value has a term

    def has_seen(self, value: Value) -> bool:
        key = category_key(value)
        return key in self.levels or _short_hash(key) in self.rare_levels

    def is_beyond_limit(self, number: float) -> bool:
        return 0 < LIMIT * self.spread < abs(number - self.centre)

    def terms(self, examples: Sequence[Values]) -> Terms:
        each = [values[self.covariate.name] for values in examples]
        straight = [np.empty((len(each), 0))]
        bends = [np.empty((len(each), 0))]
        if self.spread:
            numbers = np.array([_mean(own) if own else self.centre for own in each])
            standard = ((numbers - self.centre) / self.spread).clip(-LIMIT, LIMIT)[:, None]
            straight.append(standard)
            bends.append(np.abs(standard - KNOTS))
        if self.covariate.kind == "category":
            straight.append(self._shares(each))
        elif self.levels:
            bends.append(self._shares(each))
        if self.marks_missing:
            straight.append(np.array([[not own] for own in each], float))
        matrix = np.hstack([*straight, *bends])
        return Terms(matrix, np.arange(matrix.shape[1]) >= sum(part.shape[1] for part in straight))

    def _shares(self, each: Sequence[list[Value]]) -> Array:
        """[examples, levels]: the share of an example's images that are of each. A rare or new level is of none."""
        place_of = {level: place for place, level in enumerate(self.levels)}
        key_by_value = {value: category_key(value) for value in set().union(*each)}
        shares = np.zeros((len(each), len(self.levels)))
        for row, own in enumerate(each):
            for value in own:
                if key_by_value[value] in place_of:
                    shares[row, place_of[key_by_value[value]]] += 1 / len(own)
        return shares


def learn_coding(covariate: Covariate, examples: Sequence[Values], patients: Array) -> Coding:
    """`patients` has a number for each of the training `examples`."""
    each = [values[covariate.name] for values in examples]
    has_value = np.array([bool(own) for own in each])
    coding = Coding(covariate=covariate, marks_missing=len(set(patients[~has_value])) >= MIN_GROUPS)
    distinct = set().union(*each)

    if covariate.kind == "number":
        if len(set(patients[has_value])) < MIN_GROUPS or len(distinct) < 2:
            return coding
        numbers = [_mean(own) for own in each if own]
        coding = coding.model_copy(update={"centre": float(np.mean(numbers)), "spread": float(np.std(numbers))})
        if len(distinct) > MAX_CODES or not all(float(number).is_integer() for number in distinct):
            return coding

    key_by_value = {value: category_key(value) for value in distinct}
    held = {
        (key_by_value[value], patient) for own, patient in zip(each, patients.tolist(), strict=True) for value in own
    }
    holders = Counter(key for key, _ in held)
    levels = sorted(key for key, count in holders.items() if count >= MIN_GROUPS)
    rare = []
    if covariate.kind == "category":
        rare = sorted(_short_hash(key) for key in holders if key not in levels)
    return coding.model_copy(update={"levels": levels, "rare_levels": rare})


def terms_of(codings: Sequence[Coding], examples: Sequence[Values]) -> Terms:
    parts = [coding.terms(examples) for coding in codings]
    return Terms(np.hstack([part.matrix for part in parts]), np.concatenate([part.is_bend for part in parts]))


def _mean(numbers: list[Value]) -> float:
    return sum(map(float, numbers)) / len(numbers)


def _short_hash(key: str) -> str:
    """So short that countless texts share it, and long enough that a new category seldom passes for an old one."""
    return key_of(key)[:4]
