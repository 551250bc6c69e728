"""From a head's output to a risk that means the same for every head, and to the probability of the event."""

from dataclasses import dataclass

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.stats.decision import DecisionRule
from uwfmil.stats.survival.likelihood import Baseline, RiskSets

# The log hazard ratio for one standard deviation of the output. It is kept positive, so that a few held-out examples
# cannot turn a head's ranking over, and has a normal prior, so that a few that are ranked perfectly cannot inflate it.
SLOPE_BOUNDS = (0.01, 10.0)
SLOPE_PRIOR = 2.0  # its standard deviation
MIN_SPREAD = 1e-9  # an output that varies less is constant
MAX_STEPS = 500  # of a stored baseline
MAX_RISK = 50.0  # far past certainty, and safe to exponentiate


@dataclass(frozen=True)
class RiskRule(DecisionRule):
    """A Cox model of one variable, the head's output. Its risk is 0 for the mean of the held-out examples."""

    centre: float
    slope: float
    thirds: list[float]  # the two risks that part the held-out examples into thirds
    times: list[float]  # with `hazards`, the baseline
    hazards: list[float]
    horizon: float | None = None  # with none, it gives no probability

    def predicted(self, outputs: Array) -> Array:
        return self.slope * (outputs[:, 0].astype(np.float64) - self.centre)

    def third_of(self, risks: Array) -> Array:
        """0, 1 or 2, from the lowest risk up."""
        return np.searchsorted(self.thirds, risks)

    def probabilities(self, outputs: Array) -> Array:
        return self.probabilities_of(self.predicted(outputs))

    def probabilities_of(self, risks: Array) -> Array:
        """[examples, 1]: of the event by the horizon."""
        if self.horizon is None:
            return np.zeros((len(risks), 0))
        hazard = Baseline(np.array(self.times), np.array(self.hazards)).at(self.horizon)
        return -np.expm1(-hazard * np.exp(np.minimum(risks[:, None], MAX_RISK)))


def fit_risk_rule(outputs: Array, outcomes: Array, horizon: float | None) -> RiskRule:
    """From held-out examples. A head's own scale and level are arbitrary, so without this folds could not be pooled."""
    from scipy.optimize import minimize_scalar

    values = outputs[:, 0].astype(np.float64)
    spread = values.std() if values.std() > MIN_SPREAD else 1.0
    standardised = (values - values.mean()) / spread
    risk_sets = RiskSets(outcomes)

    def loss(slope: float) -> float:
        return risk_sets.loss_and_gradient(slope * standardised)[0] + (slope / SLOPE_PRIOR) ** 2 / 2

    slope = minimize_scalar(loss, bounds=SLOPE_BOUNDS, method="bounded", options={"xatol": 1e-7}).x
    risks = np.minimum(slope * standardised, MAX_RISK)
    baseline = _thinned(risk_sets.baseline(risks))
    return RiskRule(
        centre=float(values.mean()),
        slope=float(slope / spread),
        thirds=np.quantile(risks, [1 / 3, 2 / 3]).tolist(),
        times=baseline.times.tolist(),
        hazards=baseline.hazards.tolist(),
        horizon=horizon,
    )


def _thinned(baseline: Baseline) -> Baseline:
    """Keeps the steps that pass evenly spaced levels, so a large step, such as at a yearly visit, is never moved."""
    if len(baseline.times) <= MAX_STEPS:
        return baseline
    shares = -np.expm1(-baseline.hazards)
    levels = np.linspace(0, shares[-1], MAX_STEPS - 1)
    kept = np.unique(np.r_[np.searchsorted(shares, levels), len(shares) - 1])
    return Baseline(baseline.times[kept], baseline.hazards[kept])
