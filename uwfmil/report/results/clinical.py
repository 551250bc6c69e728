"""The figures of clinical.csv. A seed's folds are pooled, so each patient counts once, and seeds are averaged."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.files import Json
from uwfmil.report.results.collected import ArmResults, TargetResults
from uwfmil.report.results.operating import Screened, by_question, levels, shortfall
from uwfmil.report.results.subgroups import tested_subgroups
from uwfmil.stats.bootstrap import mean_of_runs
from uwfmil.stats.calibration import calibration
from uwfmil.stats.screening import PROPORTIONS, Answers, net_benefit, worst_of_each

ALL = "all"
CURVE = np.arange(1, 100) / 100


class Cases(NamedTuple):
    rows: Array  # one image of each case
    answers: Answers


@lru_cache(maxsize=16)
def clinical_rows(data: TargetResults) -> list[Json]:
    return [row for arm in data.every_arm for level in levels(data) for row in _rows(data, arm, level)]


def _rows(data: TargetResults, arm: ArmResults, level: str) -> Iterator[Json]:
    groups: dict[str, list[int] | None] = {ALL: None}
    if arm.fraction == data.fractions[-1] and not arm.is_candidate:
        shown = (each for each in tested_subgroups(data) if (each.column, level) != ("eye", "patient"))
        groups |= {f"{each.column}: {each.value}": each.rows for each in shown}
    for question, runs in by_question(data, arm.runs, level).items():
        note = shortfall(runs)
        for group, rows in groups.items():
            if pools := _pools(runs, levels(data)[level], rows):
                whole = max((pool.answers.positive for pool in pools), key=len)
                keys = {**data.keys, **arm.keys, "level": level, "group": group, "question": question}
                known = {"cases": len(whole), "positives": int(whole.sum()), "note": note}
                yield from (keys | known | figure for figure in pooled_figures(data, pools))


def _pools(runs: list[Screened], units: Array, among: list[int] | None) -> list[Cases]:
    """One for each seed."""
    seeds: dict[int, list[tuple[Array, ...]]] = {}
    for each in runs:
        rows = each.run.tested.rows
        if (kept := np.isin(rows, rows if among is None else among)).any():
            places, answers = worst_of_each(each.answers.take(kept), units[rows[kept]])
            seeds.setdefault(each.run.seed, []).append((rows[kept][places], *answers))
    joined = ([np.concatenate(part) for part in zip(*folds, strict=True)] for folds in seeds.values())
    return [Cases(rows, Answers(*parts)) for rows, *parts in joined]


def pooled_figures(data: TargetResults, pools: list[Cases]) -> Iterator[Json]:
    each = [_resampled(data, pool) for pool in pools]
    for metric in each[0]:
        value, low, high, _ = data.resampler.interval(mean_of_runs([values[metric] for values in each]))
        if metric in PROPORTIONS and value in (0, 1) and not np.isnan(low):
            # No resample can differ, so the interval is Clopper and Pearson's, with a patient as one trial.
            edge = 0.025 ** (1 / _patients_behind(data, pools, metric))
            low, high = (edge, 1.0) if value else (0.0, 1 - edge)
        yield {"metric": metric, "value": value, "low": low, "high": high}


def _patients_behind(data: TargetResults, pools: list[Cases], metric: str) -> int:
    counted = (np.any([answers.cells()[cell] for cell in PROPORTIONS[metric]], axis=0) for _, answers in pools)
    drawn = (data.resampler.place[pool.rows[kept]] for pool, kept in zip(pools, counted, strict=True))
    return min(len(np.unique(patients)) for patients in drawn if len(patients))


def _resampled(data: TargetResults, pool: Cases) -> dict[str, Array]:
    sums, answers = partial(data.resampler.sums, pool.rows), pool.answers
    parts = {**answers.cells(), "error": (answers.score - answers.positive) ** 2, "all": np.ones(len(pool.rows))}
    totals = dict(zip(parts, sums(np.column_stack(list(parts.values()))).T, strict=True))
    with np.errstate(invalid="ignore", divide="ignore"):
        found = {name: totals[own] / (totals[own] + totals[other]) for name, (own, other) in PROPORTIONS.items()}
        return {**found, "brier": totals["error"] / totals["all"], **calibration(answers, sums)}


def decision_curves(data: TargetResults, arm: ArmResults) -> dict[str, tuple[Array, Array]]:
    """By question, at each of CURVE: the net benefit by image of the model, and of acting on everyone."""
    curves = {}
    for question, runs in by_question(data, arm.runs, "image").items():
        seeds = [pool.answers for pool in _pools(runs, levels(data)["image"], None)]
        everyone = [answers._replace(score=np.ones(len(answers.score))) for answers in seeds]
        model, everybody = (np.mean([net_benefit(each, CURVE) for each in side], axis=0) for side in (seeds, everyone))
        curves[question] = model, everybody
    return curves


def decision_rows(data: TargetResults, arm: ArmResults) -> Iterator[Json]:
    for question, curves in decision_curves(data, arm).items():
        for probability, model, everyone in np.c_[CURVE, *curves].tolist():
            values = {"probability": probability, "net_benefit": model, "net_benefit_all": everyone}
            yield {**data.keys, **arm.keys, "question": question, **values}
