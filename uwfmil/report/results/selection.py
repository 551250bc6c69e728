"""Which runs count: a grid's best on validation, and identical seeds once."""

from dataclasses import replace
from functools import reduce

import numpy as np

from uwfmil.core.iterables import grouped
from uwfmil.report.results.collected import ArmResults, RunResult, TargetResults
from uwfmil.stats.metrics import merit

SELECTED = "selected"


def selected_arms(data: TargetResults) -> list[ArmResults]:
    grids = grouped(((arm.encoder, arm.fraction), arm) for arm in data.every_arm if arm.is_candidate)
    return [_selected(data, arms) for arms in grids.values()]


def _selected(data: TargetResults, arms: list[ArmResults]) -> ArmResults:
    """A seed and fold has no choice until all its candidates have finished."""
    rivals = grouped(((run.seed, run.fold), replace(run, chosen=arm.variant)) for arm in arms for run in arm.runs)
    runs = [_best(data, each) for _, each in sorted(rivals.items()) if len(each) == len(arms)]
    return replace(arms[0], variant=SELECTED, runs=runs, is_candidate=False, is_selected=True)


def _best(data: TargetResults, runs: list[RunResult]) -> RunResult:
    """On the images that all of them held out, since a ridge head holds out more. Of equals, the first."""
    held_out = [run.held_out for run in runs if run.held_out]
    assert len(held_out) == len(runs)
    shared = reduce(np.intersect1d, (each.rows for each in held_out))
    scores = [data.cohort.target.score(each.among(shared).scored)[data.primary] for each in held_out]
    return runs[int(np.argmax(np.nan_to_num(merit(data.primary) * np.array(scores), nan=-np.inf)))]


def counted_once(arm: ArmResults) -> ArmResults:
    """A seed that changes nothing is no second measurement, and would shrink the spread."""
    kept: dict[int, dict[int, RunResult]] = {}
    repeats: list[RunResult] = []
    for runs in sorted(arm.by_seed, key=len, reverse=True):
        if any(all(_is_same(run, other.get(run.fold)) for run in runs) for other in kept.values()):
            repeats += runs
        else:
            kept[runs[0].seed] = {run.fold: run for run in runs}
    distinct = [run for run in arm.runs if run.seed in kept]
    return replace(arm, runs=distinct, repeats=repeats, planned=arm.planned - len(repeats))


def _is_same(run: RunResult, other: RunResult | None) -> bool:
    """But for rounding, which differs between nodes."""
    pairs = zip(run.tested.scored, other.tested.scored, strict=True) if other else ()
    return other is not None and all(np.allclose(one, two, rtol=1e-4, atol=0) for one, two in pairs)
