"""Paired differences: between encoders under one variant, and between each variant and the base."""

from itertools import combinations

import numpy as np

from uwfmil.core.files import Json
from uwfmil.core.messages import metric_title
from uwfmil.report.results.collected import ArmResults, RunResult, TargetResults
from uwfmil.stats.bootstrap import holm, mean_of_runs
from uwfmil.stats.metrics import merit

LEVEL = 0.05


def compare(data: TargetResults) -> list[Json]:
    """One family of tests a data set, on its primary metric. The better of each pair comes first."""
    pairs = [
        (one, other)
        for one, other in combinations(data.contenders, 2)
        if one.variant == other.variant or (one.encoder == other.encoder and (one.is_base or other.is_base))
    ]
    rows = [row for pair in pairs if (row := _difference(data, *pair))]
    for row, adjusted in zip(rows, holm([row["p"] for row in rows]), strict=True):
        row |= {
            "p_holm": adjusted,
            "distinguishable": "" if np.isnan(adjusted) else "yes" if adjusted < LEVEL else "no",
        }
    return rows


def _difference(data: TargetResults, one: ArmResults, other: ArmResults) -> Json | None:
    # With runs missing, only the folds that both have are the same test images.
    folds = {run.fold for run in one.runs} & {run.fold for run in other.runs}
    if not folds:
        return None
    sides = [[run for run in arm.runs if run.fold in folds] for arm in (one, other)]
    first, second = (
        mean_of_runs(
            [data.mean_scores([run for run in runs if run.fold == fold], data.primary) for fold in sorted(folds)]
        )
        for runs in sides
    )
    first, second = merit(data.primary) * first, merit(data.primary) * second  # so that a gap is always a gain
    if first[0] < second[0]:
        one, other, first, second = other, one, second, first
    value, low, high, p = data.resampler.difference(first - second, sum(_seed_variance(data, runs) for runs in sides))
    names = {"encoder_a": one.encoder, "variant_a": one.variant, "encoder_b": other.encoder, "variant_b": other.variant}
    figures = {"difference": value, "low": low, "high": high, "p": p}
    return {**data.keys, "metric": data.primary, **names, "a": one.label, "b": other.label, **figures}


def _seed_variance(data: TargetResults, runs: list[RunResult]) -> float:
    """Of the mean over seeds. One seed cannot show it."""
    seeds = sorted({run.seed for run in runs})
    means = [data.mean_scores([run for run in runs if run.seed == seed], data.primary)[0] for seed in seeds]
    return float(np.nan_to_num(np.var(means, ddof=1))) / len(seeds) if len(seeds) > 1 else 0.0


def in_words(row: Json) -> str:
    lead = f"{row['a']} is ahead of {row['b']} by {row['difference']:.3f} {metric_title(row['metric'])}"
    if not row["distinguishable"]:
        return f"{lead}, but there are too few test patients to say whether that is chance."
    evidence = f"(95% interval {row['low']:.3f} to {row['high']:.3f}, adjusted p {p_text(row['p_holm'])})"
    verdict = "distinguishable" if row["distinguishable"] == "yes" else "not distinguishable"
    return f"{lead} {evidence}. This gap is {verdict} from chance."


def p_text(p: float) -> str:
    return "" if np.isnan(p) else "< 0.001" if p < 0.001 else f"{p:.3f}"
