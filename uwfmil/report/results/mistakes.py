"""The examples that the models get wrong, the likeliest wrong label first: errors.csv, and what a gallery shows."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.migrations.run_outputs import has_arrays
from uwfmil.report.results.collected import ArmResults, RunResult, TargetResults
from uwfmil.stats.bootstrap import pooled
from uwfmil.stats.metrics import Scored

DOUBT_DIGITS = 12  # doubts that agree this far differ only by rounding
WRONG_SHARE = 0.1  # a predicted number is never exactly right, so this share of them, the furthest off, count as wrong


class Ranking(NamedTuple):
    """One arm's tested examples, the likeliest wrong label first. Each field has a value for each example."""

    rows: Array  # in the cohort
    scored: Scored  # the label, with the seeds' joint prediction and their mean probabilities
    doubt: Array  # how far the prediction is from the label
    is_wrong: Array
    seeds: Array  # how many tested it
    seeds_wrong: Array  # how many of those predicted another label

    def take(self, kept: Array) -> "Ranking":
        scored = Scored(*(field[kept] for field in self.scored))
        return Ranking(self.rows[kept], scored, *(field[kept] for field in self[2:]))


def ranking(data: TargetResults, arm: ArmResults) -> Ranking:
    """From each example's out-of-fold predictions in all the seeds. The arm must have a run."""
    return _ranking(data, [id(each) for each in data.every_arm].index(id(arm)))


@lru_cache(maxsize=16)
def _ranking(data: TargetResults, arm_number: int) -> Ranking:
    target = data.cohort.target
    runs = data.every_arm[arm_number].runs
    every_seed = pooled([run.tested for run in runs])
    rows, first, example_of, seeds = np.unique(
        every_seed.rows, return_index=True, return_inverse=True, return_counts=True
    )

    def mean_over_seeds(values: Array) -> Array:
        totals = np.zeros((len(rows), *values.shape[1:]))
        np.add.at(totals, example_of, values)
        return (totals.T / seeds).T

    truth, predicted, probabilities = every_seed.scored
    mean_probabilities = mean_over_seeds(probabilities)
    if target.has_one_class_each:
        votes = mean_over_seeds(np.eye(len(target.classes))[predicted])
        is_most_voted = votes == votes.max(axis=1, keepdims=True)
        joint = np.where(is_most_voted, mean_probabilities, -1).argmax(axis=1)
    elif target.has_classes:
        votes = mean_over_seeds(predicted)
        joint = np.where(votes == 0.5, mean_probabilities >= 0.5, votes > 0.5).astype(int)
    else:
        joint = mean_over_seeds(predicted)
    scored = Scored(truth[first], joint, mean_probabilities)

    doubt = target.doubts(scored)
    if target.has_classes:
        is_wrong = _differs(scored)
        seeds_wrong = np.bincount(example_of, _differs(every_seed.scored))
    else:
        is_wrong = doubt > np.quantile(doubt, 1 - WRONG_SHARE)
        seeds_wrong = np.full(len(rows), np.nan)

    # Probabilities stop at a floor, where the surest examples tie. The outputs behind them go on.
    sureness = mean_over_seeds(np.concatenate([_sureness(run) for run in runs]))
    tie_break = np.where(is_wrong, sureness, -sureness)
    order = np.lexsort((-tie_break, -doubt.round(DOUBT_DIGITS), ~is_wrong))
    return Ranking(rows, scored, doubt, is_wrong, seeds, seeds_wrong).take(order)


def _differs(scored: Scored) -> Array:
    """Whether each prediction is not the label, in any of its findings."""
    return (scored.predicted != scored.truth).reshape(len(scored.truth), -1).any(axis=1)


def _sureness(run: RunResult) -> Array:
    """How far each test example's outputs lie from the run's mean ones. The first release kept no outputs."""
    if not has_arrays(run.outputs, ["outputs"]):
        return np.zeros(len(run.tested.rows))
    outputs = run.array("outputs")
    return np.linalg.norm(outputs - outputs.mean(axis=0), axis=1)


def mistakes_by_kind(data: TargetResults, arm: ArmResults) -> dict[str, Ranking]:
    """The arm's mistakes of each kind, such as "graded too low", the most confident first. A kind can have none."""
    ranked = ranking(data, arm)
    kinds = data.cohort.target.kinds_of_mistake(ranked.scored)
    return {name: ranked.take(is_of_kind & ranked.is_wrong) for name, is_of_kind in kinds.items()}


def wrong_in_every_arm(data: TargetResults, arms: Sequence[ArmResults]) -> Array:
    """The rows of the examples that all of these arms get wrong, by their mean doubt, the highest first."""
    doubts = np.full((len(arms), len(data.cohort.examples)), np.nan)
    for own, arm in zip(doubts, arms, strict=True):
        ranked = ranking(data, arm)
        own[ranked.rows[ranked.is_wrong]] = ranked.doubt[ranked.is_wrong]
    mean_doubt = doubts.mean(axis=0)
    rows = np.flatnonzero(np.isfinite(mean_doubt))
    return rows[np.argsort(-mean_doubt[rows], kind="stable")]
