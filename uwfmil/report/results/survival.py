"""What the report says of a time to an event: the figures at the horizon, and the thirds of risk."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.files import Json
from uwfmil.report.results.clinical import groups_of
from uwfmil.report.results.collected import ArmResults, RunResult, TargetResults
from uwfmil.stats.bootstrap import Estimate, Tested, pooled
from uwfmil.stats.metrics import Scored
from uwfmil.stats.survival.horizon import horizon_scores
from uwfmil.stats.survival.kaplan_meier import event_free_shares
from uwfmil.stats.survival.rule import RiskRule
from uwfmil.targets.survival import Survival

THIRDS = ("low", "middle", "high")
BAND_POINTS = 100  # times at which a curve's interval is computed
EVENTS_IN_A_GROUP = 20  # on average, at least, in the groups of a calibration plot
CALIBRATION_GROUPS = (3, 10)  # the fewest and the most


class Curve(NamedTuple):
    """A Kaplan–Meier curve and its 95% interval. Each holds its value until its next time."""

    times: Array
    shares: Array  # that are free of the event
    band_times: Array
    low: Array
    high: Array


def horizon_of(data: TargetResults) -> float:
    assert data.cohort.horizon is not None
    return data.cohort.horizon


def _rule(data: TargetResults, run: RunResult) -> RiskRule:
    """A run keeps its whole baseline, so that another horizon needs no training."""
    return Survival([], horizon_of(data)).stored_rule(run.about["decision"])


def _with_probabilities(data: TargetResults, runs: Sequence[RunResult]) -> Tested:
    """The runs' test examples together, each with its own run's probability of the event by the horizon."""
    folds = []
    for run in runs:
        rows, scored = run.tested
        if not scored.probabilities.size:
            scored = scored._replace(probabilities=_rule(data, run).probabilities_of(scored.predicted))
        folds.append(Tested(rows, scored))
    return pooled(folds)


def fullest_seed(arm: ArmResults) -> list[RunResult]:
    """The runs that curves are drawn from. With all seeds, each example would count several times."""
    return max(arm.by_seed, key=len)


def horizon_estimates(data: TargetResults, seeds: Sequence[Tested]) -> dict[str, Estimate]:
    """Each figure at the horizon, as a mean over the seeds."""

    def scorer(scored: Scored, weights: Array) -> dict[str, Array]:
        return horizon_scores(scored.truth, scored.probabilities[:, 0], horizon_of(data), weights)

    resampled = [data.resampler.scores(scorer, tested) for tested in seeds]
    return {metric: data.resampler.of_runs([seed[metric] for seed in resampled]) for metric in resampled[0]}


def events_by_horizon(data: TargetResults, tested: Tested) -> int:
    times, is_event = tested.scored.truth.T
    return int(is_event[times <= horizon_of(data)].sum())


@lru_cache(maxsize=16)
def horizon_rows(data: TargetResults) -> list[Json]:
    """A time to an event's rows of clinical.csv."""
    if not data.cohort.target.needs_time:
        return []
    return [row for arm in data.every_arm if arm.runs for row in _rows_of_arm(data, arm)]


def _rows_of_arm(data: TargetResults, arm: ArmResults) -> Iterator[Json]:
    whole = [_with_probabilities(data, runs) for runs in arm.by_seed]
    keys = {**data.keys, **arm.keys, "level": data.cohort.unit, "question": f"event by {horizon_of(data):g}"}
    for group, members in groups_of(data, arm, data.cohort.unit).items():
        every_seed = whole if members is None else [tested.among(members) for tested in whole]
        seeds = [tested for tested in every_seed if len(tested.rows)]
        if not seeds:
            continue
        fullest = max(seeds, key=lambda tested: len(tested.rows))
        counts = {"cases": len(fullest.rows), "positives": events_by_horizon(data, fullest)}
        estimates = horizon_estimates(data, seeds)
        note = "nobody was followed to the horizon" if np.isnan(estimates["observed"].value) else ""
        for metric, estimate in estimates.items():
            figure = {"metric": metric, "value": estimate.value, "low": estimate.low, "high": estimate.high}
            yield {**keys, "group": group, **figure, **counts, "note": note}


def risk_thirds(data: TargetResults, arm: ArmResults) -> dict[str, Tested]:
    """The test examples in each third, by the cuts of the run that tested them. An empty third is left out."""
    runs = fullest_seed(arm)
    tested = _with_probabilities(data, runs)
    third_of = np.concatenate([_rule(data, run).third_of(run.tested.scored.predicted) for run in runs])
    return {THIRDS[third]: tested.among(tested.rows[third_of == third]) for third in np.unique(third_of)}


def kaplan_meier_curve(data: TargetResults, tested: Tested) -> Curve:
    outcomes = tested.scored.truth
    times = np.unique(np.r_[0, outcomes[outcomes[:, 1] == 1, 0], outcomes[:, 0].max()])
    (shares,) = event_free_shares(outcomes, times, np.ones((1, len(outcomes))))

    band_times = np.unique(np.quantile(times, np.linspace(0, 1, BAND_POINTS), method="nearest"))

    def scorer(scored: Scored, weights: Array) -> dict[str, Array]:
        return {"shares": event_free_shares(scored.truth, band_times, weights)}

    resampled = data.resampler.scores(scorer, tested)["shares"]
    _, low, high, _ = np.array([data.resampler.interval(at_one_time) for at_one_time in resampled.T]).T
    return Curve(times, shares, band_times, low, high)


def calibration_groups(data: TargetResults, arm: ArmResults) -> list[dict[str, Estimate]]:
    """The figures at the horizon in quantiles of the predicted probability, from the lowest up."""
    tested = _with_probabilities(data, fullest_seed(arm))
    probabilities = tested.scored.probabilities[:, 0]
    count = int(np.clip(events_by_horizon(data, tested) // EVENTS_IN_A_GROUP, *CALIBRATION_GROUPS))
    group_of = np.searchsorted(np.quantile(probabilities, np.arange(1, count) / count), probabilities)
    return [horizon_estimates(data, [tested.among(tested.rows[group_of == group])]) for group in np.unique(group_of)]
