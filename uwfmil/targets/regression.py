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
from uwfmil.stats.decision import DecisionRule
from uwfmil.stats.metrics import Scored, value_scores
from uwfmil.stats.recalibration import refitted_line
from uwfmil.targets.base import Target
from uwfmil.targets.labels import Cells
from uwfmil.targets.losses import Loss, SquaredError

MAX_QUANTILES = 5
MIN_IN_A_QUANTILE = 8
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")  # or three decimals: there is no telling


def number_in(text: str) -> float | None:
    plain = unicodedata.normalize("NFKC", text).replace("−", "-")
    if not _NUMBER.fullmatch(plain) or _THOUSANDS.fullmatch(plain):
        return None
    return float(plain.replace(",", "."))


@dataclass(frozen=True)
class Unscaling(DecisionRule):
    """The rule that turns a standardised output back into the label's own units."""

    centre: float
    scale: float

    def probabilities(self, outputs: Array) -> Array:
        return np.zeros((len(outputs), 0))

    def predicted(self, outputs: Array) -> Array:
        return outputs[:, 0].astype(np.float64) * self.scale + self.centre


@dataclass(frozen=True)
class Regression(Target):
    """A target that is a number. It is learned standardised, by the training labels' `centre` and `scale`."""

    centre: float = 0.0
    scale: float = 1.0

    task = "regression"
    label_is_number = True
    can_be_refitted = True
    metrics = ("mae", "rmse", "r2", "pearson")
    error_metrics = ("mae", "rmse")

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
        count = min(MAX_QUANTILES, max(1, len(labels) // MIN_IN_A_QUANTILE))
        tops = np.unique(np.quantile(labels, np.arange(1, count + 1) / count))
        return [f"up to {top:.3g}" for top in tops], np.searchsorted(tops[:-1], labels)

    def describe(self, labels: Sequence[float]) -> str:
        return f"regression (mean {np.mean(labels):.3g}, standard deviation {np.std(labels):.3g})"

    def stratified_by(self) -> str:
        return "quantile"

    def fitted_to(self, training_labels: Array) -> Self:
        return replace(self, centre=float(training_labels.mean()), scale=float(training_labels.std()) or 1.0)

    def loss(self, *, ordinal: bool = False) -> Loss:
        phrase = "squared error on the standardised value"
        return SquaredError(1, lambda labels: (labels[:, None] - self.centre) / self.scale, phrase)

    def decide(self, outputs: Array, labels: Array, loss: Loss, calibrate: bool) -> Unscaling:
        return Unscaling(self.centre, self.scale)

    def stored_rule(self, stored: Json) -> Unscaling:
        return Unscaling(**stored)

    def refitted(self, decision: Unscaling, outputs: Array, labels: Array) -> Unscaling:
        slope, intercept = refitted_line(decision.predicted(outputs), labels)
        return Unscaling(intercept + slope * decision.centre, slope * decision.scale)

    def ensemble_label(self, decisions: Sequence[Unscaling], outputs: Sequence[Array]) -> float:
        values = [decision.predicted(output) for decision, output in zip(decisions, outputs, strict=True)]
        return float(np.mean(values))

    def scores(self, scored: Scored, weights: Array) -> dict[str, Array]:
        return value_scores(scored.truth, scored.predicted, weights)

    def baseline(self, training_labels: Array, truth: Array) -> Scored:
        return Scored(truth, np.full(len(truth), training_labels.mean()), np.zeros((len(truth), 0)))
