"""How well the probability of the event by one time, the horizon, agrees with outcomes that may be censored."""

import math

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.stats.metrics import detection_scores
from uwfmil.stats.survival.kaplan_meier import product_limit


def default_horizon(outcomes: Array) -> float:
    """The time to which half of the examples were followed, rounded down to two digits.

    It is later where no event had happened by then.
    """
    times, is_event = outcomes.T
    median = float(np.quantile(times, 0.5, method="lower"))
    event_times = times[(is_event == 1) & (times > 0)]
    earliest = float(event_times.min()) if len(event_times) else float(times.max())
    if median <= 0:
        return earliest
    decimals = 1 - math.floor(math.log10(median))
    rounded = round(math.floor(round(median * 10**decimals, 6)) / 10**decimals, decimals)
    return max(rounded, earliest)


def horizon_scores(outcomes: Array, probabilities: Array, horizon: float, weights: Array) -> dict[str, Array]:
    """Each is [weightings]. All but the expected share are NaN where nobody was followed to the horizon.

    The AUROC is the cumulative, dynamic one of Uno and others, and the Brier score is that of Graf and others.
    The observed share of events equals the Kaplan–Meier estimate.
    """
    times, is_event = outcomes.T
    is_case = (is_event == 1) & (times <= horizon)
    total = weights.sum(axis=1)
    with np.errstate(invalid="ignore", divide="ignore"):
        known = _weights_of_the_known(outcomes, horizon, weights)
        # With nobody left at the horizon, there is no one to stand in for the last who were censored.
        known[~np.isclose(known.sum(axis=1), total, rtol=1e-9)] = np.nan
        observed = known @ is_case / total
        expected = weights @ probabilities / total
        return {
            "auroc": detection_scores(is_case, probabilities, known)["auroc"],
            "brier": known @ (probabilities - is_case) ** 2 / total,
            "observed": observed,
            "expected": expected,
            "observed_over_expected": observed / expected,
        }


def _weights_of_the_known(outcomes: Array, horizon: float, weights: Array) -> Array:
    """An example that was censored before the horizon hands its weight on to those that were followed further.

    That divides each other weight by the chance of not yet being censored, which is estimated for each weighting.
    """
    times, is_event = outcomes.T
    is_lost = (is_event == 0) & (times < horizon)
    order = np.lexsort((is_lost, times))  # at one time, the events come before the losses
    ordered = weights[:, order]
    uncensored = product_limit(ordered, is_lost[order])

    known = np.empty(weights.shape)
    known[:, order] = np.divide(
        ordered * ~is_lost[order], uncensored, out=np.zeros(ordered.shape), where=uncensored > 0
    )
    return known
