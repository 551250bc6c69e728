"""Cox's partial likelihood and the baseline hazard, both with Efron's correction for events at one time."""

from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array

MAX_RISK_GAP = 500  # further below the highest risk, a hazard would round to zero


class Baseline(NamedTuple):
    """The cumulative hazard at a risk of 0. It is a step function, and its last time is the end of follow-up."""

    times: Array
    hazards: Array

    def at(self, times: Array | float) -> Array:
        return np.r_[0, self.hazards][np.searchsorted(self.times, times, side="right")]


class RiskSets:
    """Who was still followed at each event. It depends on the outcomes alone, so it serves any risks."""

    def __init__(self, outcomes: Array) -> None:
        self.times, self.time_of = np.unique(outcomes[:, 0], return_inverse=True)
        events = np.flatnonzero(outcomes[:, 1])
        self.events = events[np.argsort(self.time_of[events], kind="stable")]  # their examples, earliest first
        self.time_of_event = self.time_of[self.events]

        # Of d tied events, Efron has the kth meet a risk set from which a share k / d of each has already gone.
        tied = np.bincount(self.time_of_event)[self.time_of_event]
        place = np.arange(len(events)) - np.searchsorted(self.time_of_event, self.time_of_event)
        self.share_gone = place / tied

    def _total_by_time(self, time_numbers: Array, values: Array) -> Array:
        return np.bincount(time_numbers, values, len(self.times))

    def _hazard_at_risk(self, hazards: Array) -> Array:
        """For each event, the total hazard of its risk set."""
        followed = self._total_by_time(self.time_of, hazards)[::-1].cumsum()[::-1]
        tied = self._total_by_time(self.time_of_event, hazards[self.events])
        return followed[self.time_of_event] - self.share_gone * tied[self.time_of_event]

    def loss_and_gradient(self, risks: Array) -> tuple[float, Array]:
        """The negative log partial likelihood, and its gradient by each risk."""
        risks = np.maximum(risks.astype(np.float64) - risks.max(), -MAX_RISK_GAP)
        hazards = np.exp(risks)
        at_risk = self._hazard_at_risk(hazards)
        loss = np.log(at_risk).sum() - risks[self.events].sum()

        exposure = self._total_by_time(self.time_of_event, 1 / at_risk).cumsum()[self.time_of]
        exposure[self.events] -= self._total_by_time(self.time_of_event, self.share_gone / at_risk)[self.time_of_event]
        gradient = hazards * exposure
        gradient[self.events] -= 1
        return float(loss), gradient

    def baseline(self, risks: Array) -> Baseline:
        """Breslow's estimate. Where every risk is 0, it is Nelson and Aalen's."""
        steps = self._total_by_time(self.time_of_event, 1 / self._hazard_at_risk(np.exp(risks)))
        kept = steps > 0
        kept[-1] = True
        return Baseline(self.times[kept], steps.cumsum()[kept])


def martingale_residuals(outcomes: Array) -> Array:
    """Each example's events, less those expected of anyone who was followed as long."""
    _, gradient = RiskSets(outcomes).loss_and_gradient(np.zeros(len(outcomes)))
    return -gradient
