"""The time to an event, which for some examples had not happened when they were last seen."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError, listed
from uwfmil.core.files import Json
from uwfmil.core.messages import counted
from uwfmil.stats.metrics import Scored
from uwfmil.stats.ridge import Ridge
from uwfmil.stats.survival.concordance import concordance, has_comparable_pair
from uwfmil.stats.survival.cox import INNER_FOLDS, fit_cox
from uwfmil.stats.survival.horizon import horizon_scores
from uwfmil.stats.survival.likelihood import Baseline, RiskSets, martingale_residuals
from uwfmil.stats.survival.rule import RiskRule, fit_risk_rule
from uwfmil.targets.base import Target
from uwfmil.targets.labels import Cells, distinct_labels, identity
from uwfmil.targets.losses import Loss, SquaredError
from uwfmil.targets.survival_losses import FullLikelihood, PartialLikelihood

# A label is the time, and then 1 for the event or 0 for censoring. What is predicted is one number, the risk.
TimedEvent = list[float]

# These say only whether the column's heading holds, which may be that the example was censored.
YES = {"1", "yes", "y", "true"}
NO = {"0", "no", "n", "false"}
EVENT_WORDS = {"event", "dead", "died", "death", "deceased", "progressed", "progression", "converted", "relapsed"}
CENSORED_WORDS = {"censored", "censor", "no event", "event free", "alive", "living", "stable", "no progression"}
CENSORED_WORDS |= {"lost to follow up"}
_CODE_AND_WORD = re.compile(r"[01] ?: ?(.+)")  # as in 1:DECEASED

HORIZON_TITLES = {
    "auroc": "AUROC",
    "brier": "Brier score",
    "observed": "Observed share",
    "expected": "Expected share",
    "observed_over_expected": "Observed / expected",
}


def event_in(text: str) -> int | None:
    """1 for the event, 0 for censoring, and None where the text could mean either."""
    word = re.sub(r"(?<=[a-z])[-_](?=[a-z])", " ", identity(text))
    coded = _CODE_AND_WORD.fullmatch(word)
    if coded:
        word = coded[1]
    if word in YES | EVENT_WORDS:
        return 1
    if word in NO | CENSORED_WORDS:
        return 0
    return None


@dataclass(frozen=True)
class Survival(Target):
    """A target that is a time to an event, under proportional hazards. `parse` reads the event alone."""

    horizon: float | None = None  # the time by which it gives the probability of the event
    training_baseline: Baseline | None = field(default=None, compare=False)

    task = "survival"
    needs_time = True
    metrics = ("c_index",)

    @classmethod
    def of(cls, cells: Cells) -> Self:
        if cells.declared:
            raise InputError(f"{cells.source} holds events, and has no classes; leave those out, and see --map.")
        names = list(distinct_labels(cells.texts))
        unknown = [name for name in names if event_in(name) is None]
        if set(names) == {"1", "2"}:
            raise InputError(
                f"{cells.source}: the events are coded 1 and 2, and either could be the event; if 2 is, pass "
                f"{cells.flag('map', {'1': 'censored', '2': 'event'})}"
            )
        if unknown:
            raise InputError(
                f"{cells.source}: {listed(unknown, 4)} could be the event or censoring; say which, as in "
                f"{cells.flag('map', {unknown[0]: 'event'})} or {cells.flag('map', {unknown[0]: 'censored'})}, "
                "or check --label-column."
            )
        if not any(map(event_in, names)):
            raise InputError(f"{cells.source} has no events, since every row is censored; check --label-column.")
        return cls([])

    def parse(self, text: str) -> int | None:
        return event_in(text)

    def expected(self) -> str:
        return "1 for the event, or 0 for censored"

    def cell(self, label: TimedEvent | float) -> str | float:
        """Of a label, its event. A prediction is a risk."""
        if isinstance(label, list):
            return str(int(label[1]))
        return float(label)

    def label_cells(self, label: TimedEvent) -> Json:
        return {"time": label[0]}

    def prediction_cells(self, predicted: float, probabilities: Sequence[float]) -> Json:
        if not len(probabilities):
            return {"risk": predicted}
        return {"risk": predicted, "horizon": self.horizon, "event_probability": float(probabilities[0])}

    def describe(self, labels: Sequence[TimedEvent]) -> str:
        times, events = np.array(labels).T
        counts = f"{counted(int(events.sum()), 'event')} and {int((events == 0).sum()):,} censored"
        return f"survival ({counts}; median time {np.median(times):.4g}, longest {times.max():.4g})"

    def groups(self, labels: Sequence[TimedEvent]) -> tuple[list[str], Array]:
        return ["censored", "event"], np.array([event for _, event in labels], dtype=int)

    def stratified_by(self) -> str:
        return "event"

    def tally(self, labels: Sequence[TimedEvent]) -> dict[str, int]:
        names, numbers = self.groups(labels)
        return dict(zip(names, np.bincount(numbers, minlength=2).tolist(), strict=True))

    def split_fault(self, part: str, labels: Sequence[TimedEvent], whole: Sequence[TimedEvent]) -> str:
        if not self.tally(labels)["event"]:
            return "has no event"
        if not has_comparable_pair(np.array(labels)):
            return "has nobody who was followed beyond an event"
        return ""

    def with_horizon(self, horizon: float | None) -> Self:
        return replace(self, horizon=horizon)

    def fitted_to(self, training_labels: Array) -> Self:
        baseline = RiskSets(training_labels).baseline(np.zeros(len(training_labels)))
        return replace(self, training_baseline=baseline)

    def loss(self, *, ordinal: bool = False) -> Loss:
        def events_and_exposures(labels: Array) -> Array:
            assert self.training_baseline is not None, "fitted_to comes first"
            return np.column_stack([labels[:, 1], self.training_baseline.at(labels[:, 0])])

        phrase = "the full likelihood of proportional hazards, with the training set's Nelson–Aalen baseline,"
        return FullLikelihood(1, events_and_exposures, phrase)

    def full_batch_loss(self) -> Loss:
        return PartialLikelihood(1, np.asarray, "Cox's partial likelihood")

    def least_squares_loss(self) -> Loss:
        """To first order, regression on these residuals is a Cox model. `fit_linear` fits the model itself."""
        return SquaredError(1, lambda labels: martingale_residuals(labels)[:, None], "squared martingale residuals")

    def fit_linear(
        self, read: Callable[[Array], Array], labels: Array, groups: Array, *, standardise: bool = True
    ) -> Ridge:
        return fit_cox(read, labels, groups, standardise=standardise)

    def linear_fit_sentence(self, leaving_out: str) -> str:
        return (
            "A Cox model with a ridge penalty and Efron's correction for ties was fitted to the standardised result, "
            "on the training and validation sets. Its penalty was chosen by the partial likelihood of the predictions "
            f"that were left out in a {INNER_FOLDS}-fold cross-validation of those sets, grouped as the splits were."
        )

    def decide(self, outputs: Array, labels: Array, loss: Loss, calibrate: bool) -> RiskRule:
        """With no horizon, so a run's outputs hold no probability that another horizon would outdate."""
        return fit_risk_rule(outputs, labels, horizon=None)

    def recalibrated(self, decision: RiskRule, outputs: Array, labels: Array) -> RiskRule:
        return replace(decision, horizon=self.horizon)

    def stored_rule(self, stored: Json) -> RiskRule:
        return replace(RiskRule(**stored), horizon=self.horizon)

    def ensemble_label(self, decisions: Sequence[RiskRule], outputs: Sequence[Array]) -> float:
        risks = [decision.predicted(output) for decision, output in zip(decisions, outputs, strict=True)]
        return float(np.mean(risks))

    def thresholds(self, stored: Json) -> Json:
        return dict(zip(("middle_risk_above", "high_risk_above"), stored["thirds"], strict=True))

    def decision_sentence(self, loss: Loss, held_out: str) -> str:
        return (
            f"A Cox model of the output alone, fitted to {held_out}, turned it into a log hazard ratio (the risk) "
            "and gave the baseline hazard."
        )

    def doubts(self, scored: Scored) -> Array:
        """The size of the deviance residual, which treats an early event and a long survival alike."""
        events = scored.truth[:, 1]
        _, gradient = RiskSets(scored.truth).loss_and_gradient(scored.predicted)
        expected = events + gradient  # how many events its risk and its follow-up would give
        deviance = 2 * (gradient - events * np.log(np.maximum(expected, np.finfo(float).tiny)))
        return np.sqrt(np.maximum(deviance, 0))

    def kinds_of_mistake(self, scored: Scored) -> dict[str, Array]:
        _, gradient = RiskSets(scored.truth).loss_and_gradient(scored.predicted)
        return {"risk too low": gradient < 0, "risk too high": gradient > 0}

    @property
    def evidence_for(self) -> str:
        return "a higher risk"

    def title(self, metric: str) -> str:
        if metric in HORIZON_TITLES:
            return f"{HORIZON_TITLES[metric]} by {self.horizon:g}"
        return super().title(metric)

    def scores(self, scored: Scored, weights: Array) -> dict[str, Array]:
        """With the figures at the horizon, where there are probabilities for it."""
        scores = {"c_index": concordance(scored.truth, scored.predicted, weights)}
        if self.horizon is not None and scored.probabilities.size:
            scores |= horizon_scores(scored.truth, scored.probabilities[:, 0], self.horizon, weights)
        return scores
