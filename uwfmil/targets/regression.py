"""A number, such as age."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError
from uwfmil.core.files import Json
from uwfmil.stats.decision import Decider
from uwfmil.stats.metrics import Scored, value_scores
from uwfmil.targets.base import Goal, Target
from uwfmil.targets.labels import Cells

QUANTILES, LEAST_IN_A_QUANTILE = 5, 8
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")  # or three decimals: there is no telling


def number_in(text: str) -> float | None:
    plain = unicodedata.normalize("NFKC", text).replace("−", "-")
    return float(plain.replace(",", ".")) if _NUMBER.fullmatch(plain) and not _THOUSANDS.fullmatch(plain) else None


@dataclass(frozen=True)
class Unscaling(Decider):
    centre: float
    scale: float

    def probabilities(self, outputs: Array) -> Array:
        return np.zeros((len(outputs), 0))

    def predicted(self, outputs: Array) -> Array:
        return outputs[:, 0].astype(np.float64) * self.scale + self.centre


@dataclass(frozen=True)
class Regression(Target):
    centre: float = 0.0
    scale: float = 1.0

    task = "regression"
    metrics = ("mae", "rmse", "r2", "pearson")

    @classmethod
    def of(cls, cells: Cells) -> Self:
        if cells.declared:
            raise InputError(f"{cells.source} is a number to regress, and has no classes; leave those out.")
        if len({number_in(text) for text in set(cells.texts)}) < 2:
            raise InputError(f"{cells.source} has no numbers that differ, so there is nothing to regress; check it.")
        return cls([])

    def parse(self, text: str) -> float | None:
        return number_in(text)

    def cell(self, label: float) -> float:
        return float(label)

    def expected(self) -> str:
        return "a plain number, with no unit or thousands separator"

    def groups(self, labels: Sequence[float]) -> tuple[list[str], Array]:
        count = min(QUANTILES, max(1, len(labels) // LEAST_IN_A_QUANTILE))
        tops = np.unique(np.quantile(labels, np.arange(1, count + 1) / count))
        return [f"up to {top:.3g}" for top in tops], np.searchsorted(tops[:-1], labels)

    def describe(self, labels: Sequence[float]) -> str:
        return f"regression (mean {np.mean(labels):.3g}, standard deviation {np.std(labels):.3g})"

    def stratified_by(self) -> str:
        return "quantile"

    def fitted_to(self, training: Array) -> Self:
        return replace(self, centre=float(training.mean()), scale=float(training.std()) or 1.0)

    def goal(self, objective: str) -> Goal:
        phrase = "squared error on the standardised value"
        return Goal("squared", 1, lambda labels: (labels[:, None] - self.centre) / self.scale, phrase)

    def decide(self, outputs: Array, labels: Array, objective: str, calibrate: bool) -> Unscaling:
        return Unscaling(self.centre, self.scale)

    def decider(self, stored: Json) -> Unscaling:
        return Unscaling(**stored)

    def agreed(self, deciders: Sequence[Unscaling], outputs: Sequence[Array]) -> float:
        return float(np.mean([each.predicted(output) for each, output in zip(deciders, outputs, strict=True)]))

    def scores(self, scored: Scored, weights: Array) -> dict[str, Array]:
        return value_scores(scored.truth, scored.predicted, weights)

    def baseline(self, training: Array, truth: Array) -> Scored:
        return Scored(truth, np.full(len(truth), training.mean()), np.zeros((len(truth), 0)))
