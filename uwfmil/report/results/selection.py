"""Which runs count: a grid's best on validation, and identical seeds once."""

from dataclasses import replace
from functools import reduce

import numpy as np

from uwfmil.cohort.covariates.variants import joint_name
from uwfmil.core.iterables import grouped
from uwfmil.report.results.collected import ArmResults, RunResult, TargetResults

SELECTED = "selected"  # the name of the variant that is made of a grid's best runs


def selected_arms(data: TargetResults) -> list[ArmResults]:
    """One for each encoder and share of the labels, and with covariates one more."""
    grids = grouped(((arm.encoder, arm.fraction, arm.is_joint), arm) for arm in data.every_arm if arm.is_candidate)
    return [_selected(data, candidates) for candidates in grids.values()]


def _selected(data: TargetResults, candidates: list[ArmResults]) -> ArmResults:
    rivals: dict[tuple[int, int], list[RunResult]] = {}
    for arm in candidates:
        for run in arm.runs:
            rivals.setdefault((run.seed, run.fold), []).append(replace(run, chosen=arm.variant))
    # A seed and fold has no choice until all its candidates have finished.
    complete = [runs for _, runs in sorted(rivals.items()) if len(runs) == len(candidates)]
    best = [_best(data, runs) for runs in complete]
    name = joint_name(SELECTED) if candidates[0].is_joint else SELECTED
    return replace(candidates[0], variant=name, runs=best, is_candidate=False, is_selected=True)


def _best(data: TargetResults, runs: list[RunResult]) -> RunResult:
    """Judged on the examples that all of them held out, since some solvers hold out more. Of equals, the first."""
    held_out = [run.held_out for run in runs if run.held_out]
    assert len(held_out) == len(runs)
    shared = reduce(np.intersect1d, (tested.rows for tested in held_out))
    scores = np.array([data.cohort.target.score(tested.among(shared).scored)[data.primary] for tested in held_out])
    ranked = np.nan_to_num(data.direction(data.primary) * scores, nan=-np.inf)
    return runs[int(np.argmax(ranked))]


def counted_once(arm: ArmResults) -> ArmResults:
    """Sets aside each seed that gave the same as another. It is no second measurement, and would shrink the spread."""
    kept: list[list[RunResult]] = []
    repeats: list[RunResult] = []
    for runs in sorted(arm.by_seed, key=len, reverse=True):
        if any(_repeats(runs, other) for other in kept):
            repeats += runs
        else:
            kept.append(runs)
    kept_seeds = {runs[0].seed for runs in kept}
    distinct = [run for run in arm.runs if run.seed in kept_seeds]
    return replace(arm, runs=distinct, repeats=repeats, planned=arm.planned - len(repeats))


def _repeats(runs: list[RunResult], others: list[RunResult]) -> bool:
    """Whether each of a seed's runs has its like in another seed, but for rounding, which differs between nodes."""
    other_by_fold = {run.fold: run for run in others}
    for run in runs:
        if run.fold not in other_by_fold:
            return False
        pairs = zip(run.tested.scored, other_by_fold[run.fold].tested.scored, strict=True)
        if not all(np.allclose(ours, theirs, rtol=1e-4, atol=0) for ours, theirs in pairs):
            return False
    return True
