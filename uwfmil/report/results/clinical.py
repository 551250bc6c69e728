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
from uwfmil.stats.calibration import calibration
from uwfmil.stats.screening import PROPORTIONS, Answers, net_benefit, worst_of_each

ALL = "all"  # the group that is no subgroup
CURVE = np.arange(1, 100) / 100  # the probabilities at which a decision curve is computed


class Cases(NamedTuple):
    """The tested images, eyes or patients of one seed, with the answers for them."""

    rows: Array  # one example of each case
    answers: Answers


@lru_cache(maxsize=16)
def clinical_rows(data: TargetResults) -> list[Json]:
    """The rows of clinical.csv."""
    rows: list[Json] = []
    for arm in data.every_arm:
        for level in levels(data):
            rows += _rows_at_level(data, arm, level)
    return rows


def _rows_at_level(data: TargetResults, arm: ArmResults, level: str) -> Iterator[Json]:
    groups = _groups(data, arm, level)
    for question, runs in by_question(data, arm.runs, level).items():
        for group, members in groups.items():
            seeds = _cases_by_seed(runs, levels(data)[level], members)
            if not seeds:
                continue
            # A seed can lack a fold, so the counts are those of the fullest.
            positive = max((cases.answers.positive for cases in seeds), key=len)
            keys = {**data.keys, **arm.keys, "level": level, "group": group, "question": question}
            counts = {"cases": len(positive), "positives": int(positive.sum()), "note": shortfall(runs)}
            for figure in pooled_figures(data, seeds):
                yield keys | counts | figure


def _groups(data: TargetResults, arm: ArmResults, level: str) -> dict[str, list[int] | None]:
    """The examples of each group by its name. None is all of them."""
    groups: dict[str, list[int] | None] = {ALL: None}
    if arm.is_candidate or arm.fraction != data.fractions[-1]:
        return groups
    for column, value, rows in tested_subgroups(data):
        if column == "eye" and level == "patient":  # a patient has no side
            continue
        groups[f"{column}: {value}"] = rows
    return groups


def _cases_by_seed(runs: list[Screened], units: Array, members: list[int] | None) -> list[Cases]:
    folds_by_seed: dict[int, list[Cases]] = {}
    for run, answers, _ in runs:
        rows = run.tested.rows
        if members is not None:
            is_member = np.isin(rows, members)
            rows = rows[is_member]
            answers = answers.take(is_member)
        if len(rows):
            one_of_each, worst = worst_of_each(answers, units[rows])
            folds_by_seed.setdefault(run.seed, []).append(Cases(rows[one_of_each], worst))
    return [_joined(folds) for folds in folds_by_seed.values()]


def _joined(folds: list[Cases]) -> Cases:
    fields = zip(*(fold.answers for fold in folds), strict=True)
    answers = Answers(*(np.concatenate(field) for field in fields))
    return Cases(np.concatenate([fold.rows for fold in folds]), answers)


def pooled_figures(data: TargetResults, seeds: list[Cases]) -> Iterator[Json]:
    """For each metric: its name, its mean over the seeds, and the two ends of its interval."""
    resampled = [_resampled(data, cases) for cases in seeds]
    for metric in resampled[0]:
        value, low, high, _ = data.resampler.of_runs([values[metric] for values in resampled])
        if metric in PROPORTIONS and value in (0, 1) and not np.isnan(low):
            # No resample can differ, so the interval is Clopper and Pearson's, with a patient as one trial.
            edge = 0.025 ** (1 / _patients_in_denominator(data, seeds, metric))
            if value == 1:
                low = edge
            else:
                high = 1 - edge
        yield {"metric": metric, "value": value, "low": low, "high": high}


def _patients_in_denominator(data: TargetResults, seeds: list[Cases], metric: str) -> int:
    """In the seed that has the fewest, of those that have any."""
    counted, other = PROPORTIONS[metric]
    counts = []
    for rows, answers in seeds:
        cells = answers.cells()
        in_denominator = rows[cells[counted] | cells[other]]
        counts.append(len(np.unique(data.resampler.group_of[in_denominator])))
    return min(count for count in counts if count)


def _resampled(data: TargetResults, cases: Cases) -> dict[str, Array]:
    """Each metric on the sample, and then on each resample."""
    answers = cases.answers
    sums = partial(data.resampler.sums, cases.rows)
    columns = answers.cells()
    columns["squared_error"] = (answers.score - answers.positive) ** 2
    columns["cases"] = np.ones(len(cases.rows))
    totals = dict(zip(columns, sums(np.column_stack(list(columns.values()))).T, strict=True))

    metrics = {}
    with np.errstate(invalid="ignore", divide="ignore"):
        for name, (counted, other) in PROPORTIONS.items():
            metrics[name] = totals[counted] / (totals[counted] + totals[other])
        metrics["brier"] = totals["squared_error"] / totals["cases"]
        return metrics | calibration(answers, sums)


def decision_curves(data: TargetResults, arm: ArmResults) -> dict[str, tuple[Array, Array]]:
    """By question, at each of CURVE: the net benefit by image of the model, and of acting on everyone."""
    curves = {}
    for question, runs in by_question(data, arm.runs, "image").items():
        model = []
        everyone = []
        for _, answers in _cases_by_seed(runs, levels(data)["image"], None):
            model.append(net_benefit(answers, CURVE))
            everyone.append(net_benefit(answers._replace(score=np.ones(len(answers.score))), CURVE))
        curves[question] = np.mean(model, axis=0), np.mean(everyone, axis=0)
    return curves


def decision_rows(data: TargetResults, arm: ArmResults) -> Iterator[Json]:
    """The rows of decision-curve.csv."""
    for question, curves in decision_curves(data, arm).items():
        for probability, model, everyone in np.column_stack([CURVE, *curves]).tolist():
            values = {"probability": probability, "net_benefit": model, "net_benefit_all": everyone}
            yield {**data.keys, **arm.keys, "question": question, **values}
