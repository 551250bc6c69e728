"""The paper's protocol for a headline score: the mean and spread of the runs' own scores."""

from collections.abc import Iterator, Sequence

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.files import Json
from uwfmil.report.results.collected import ArmResults, TargetResults


def summarise(data: TargetResults, arm: ArmResults, metric: str) -> Json:
    """A row of summary.csv."""
    scores = [data.scores(run, metric) for run in arm.runs]
    return {**data.keys, **arm.keys, "metric": metric, **_over_runs(data, scores, arm.planned)}


def summarise_baseline(data: TargetResults, metric: str) -> Json:
    scores = [data.resampled(tested)[metric] for tested in data.baselines]
    return _over_runs(data, scores, planned=len(scores))


def summary_rows(data: TargetResults, arm: ArmResults) -> Iterator[Json]:
    for metric in (*data.metrics, *data.cohort.target.details()):
        yield summarise(data, arm, metric)
    if data.baselines:
        yield {**data.keys, **arm.keys, "metric": f"baseline_{data.primary}", **summarise_baseline(data, data.primary)}


def _over_runs(data: TargetResults, runs: Sequence[Array], planned: int) -> Json:
    """Each of `runs` is a score on that run's test set, and then on the resamples."""
    defined = [run for run in runs if np.isfinite(run[0])]
    mean, low, high, _ = data.resampler.of_runs(defined)
    std = np.nan
    if len(defined) > 1:
        std = float(np.std([run[0] for run in defined], ddof=1))
    return {"mean": mean, "std": std, "low": low, "high": high, "n": len(defined), "planned": planned}
