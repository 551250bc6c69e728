"""Paired differences: between encoders under one variant, and between each variant and the study's own settings.

With covariates, the images and the covariates together are also compared with each of them alone.
"""

from itertools import combinations

import numpy as np

from uwfmil.cohort.covariates.variants import image_variant
from uwfmil.core.arrays import Array
from uwfmil.core.files import Json
from uwfmil.report.results.collected import ArmResults, RunResult, TargetResults
from uwfmil.stats.bootstrap import holm, mean_of_runs, seed_variance

SIGNIFICANCE = 0.05


def compare(data: TargetResults) -> list[Json]:
    """The rows of comparisons.csv: one family of tests, on the primary metric. The better of each pair comes first."""
    rows = []
    for one, other in combinations(data.contenders, 2):
        if _are_comparable(one, other):
            row = _difference(data, one, other)
            if row:
                rows.append(row)
    for row, adjusted in zip(rows, holm([row["p"] for row in rows]), strict=True):
        row["p_holm"] = adjusted
        row["distinguishable"] = _verdict(adjusted)
    return rows


def _are_comparable(one: ArmResults, other: ArmResults) -> bool:
    if one.variant == other.variant:
        return True
    if not (one.uses_images and other.uses_images):
        return any(arm.is_joint or arm.is_base for arm in (one, other))
    if one.is_joint or other.is_joint:  # with the arm whose heads it takes
        return (one.encoder, image_variant(one.variant)) == (other.encoder, image_variant(other.variant))
    return one.encoder == other.encoder and (one.is_base or other.is_base)


def _verdict(p: float) -> str:
    if np.isnan(p):
        return ""
    return "yes" if p < SIGNIFICANCE else "no"


def _difference(data: TargetResults, one: ArmResults, other: ArmResults) -> Json | None:
    # With runs missing, only the folds that both have are the same test examples.
    folds = {run.fold for run in one.runs} & {run.fold for run in other.runs}
    if not folds:
        return None
    ones_runs = [run for run in one.runs if run.fold in folds]
    others_runs = [run for run in other.runs if run.fold in folds]
    gain = data.direction(data.primary) * (_mean_over_folds(data, ones_runs) - _mean_over_folds(data, others_runs))
    if gain[0] < 0:
        one, other = other, one
        gain = -gain
    training_variance = seed_variance(_by_seed(data, ones_runs)) + seed_variance(_by_seed(data, others_runs))
    value, low, high, p = data.resampler.difference(gain, training_variance)
    return {
        **data.keys,
        "metric": data.primary,
        "encoder_a": one.encoder,
        "variant_a": one.variant,
        "encoder_b": other.encoder,
        "variant_b": other.variant,
        "a": one.label,
        "b": other.label,
        "difference": abs(value),  # or a tie could be -0
        "low": low,
        "high": high,
        "p": p,
    }


def _mean_over_folds(data: TargetResults, runs: list[RunResult]) -> Array:
    """Each fold counts once, however many of its seeds have finished."""
    means = []
    for fold in sorted({run.fold for run in runs}):
        means.append(data.mean_scores([run for run in runs if run.fold == fold], data.primary))
    return mean_of_runs(means)


def _by_seed(data: TargetResults, runs: list[RunResult]) -> list[float]:
    means = []
    for seed in sorted({run.seed for run in runs}):
        means.append(data.mean_scores([run for run in runs if run.seed == seed], data.primary)[0])
    return means
