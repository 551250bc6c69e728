"""The figures of clinical.csv. A seed's folds are pooled, so each patient counts once, and seeds are averaged."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.files import Json
from uwfmil.report.results.collected import ArmResults, TargetResults
from uwfmil.report.results.operating import Screened, by_question, levels, shortfall
from uwfmil.report.results.subgroups import tested_subgroups
from uwfmil.stats.clinical import Cases, cases_of, clinical_figures
from uwfmil.stats.screening import Answers, net_benefit

ALL = "all"  # the group that is no subgroup
CURVE = np.arange(1, 100) / 100  # the probabilities at which a decision curve is computed


@lru_cache(maxsize=16)
def clinical_rows(data: TargetResults) -> list[Json]:
    """The models' rows of clinical.csv."""
    rows: list[Json] = []
    for arm in data.every_arm:
        for level in levels(data):
            rows += _rows_at_level(data, arm, level)
    return rows


def _rows_at_level(data: TargetResults, arm: ArmResults, level: str) -> Iterator[Json]:
    groups = groups_of(data, arm, level)
    for question, runs in by_question(data, arm.runs, level).items():
        for group, members in groups.items():
            seeds = cases_by_seed(runs, levels(data)[level], members)
            if not seeds:
                continue
            # A seed can lack a fold, so the counts are those of the fullest.
            positive = max((cases.answers.positive for cases in seeds), key=len)
            keys = {**data.keys, **arm.keys, "level": level, "group": group, "question": question}
            counts = {"cases": len(positive), "positives": int(positive.sum()), "note": shortfall(runs)}
            for figure in clinical_figures(data.resampler, seeds):
                yield keys | counts | figure


def groups_of(data: TargetResults, arm: ArmResults, level: str) -> dict[str, list[int] | None]:
    """A grid's candidates, and the lower points of a learning curve, are not scored by subgroup."""
    if arm.is_candidate or arm.fraction != data.fractions[-1]:
        return {ALL: None}
    return groups_at(data, level)


def groups_at(data: TargetResults, level: str) -> dict[str, list[int] | None]:
    """The examples of each group by its name. None is all of them."""
    groups: dict[str, list[int] | None] = {ALL: None}
    for column, value, rows in tested_subgroups(data):
        if column == "eye" and level == "patient":  # a patient has no side
            continue
        groups[f"{column}: {value}"] = rows
    return groups


def cases_by_seed(runs: list[Screened], units: Array, members: list[int] | None) -> list[Cases]:
    """Each seed's folds together. `members` narrows them to those examples, and a seed with none is left out."""
    folds_by_seed: dict[int, list[Cases]] = {}
    for run, answers, _ in runs:
        rows = run.tested.rows
        if members is not None:
            is_member = np.isin(rows, members)
            rows = rows[is_member]
            answers = answers.take(is_member)
        if len(rows):
            folds_by_seed.setdefault(run.seed, []).append(cases_of(rows, answers, units))
    return [_joined(folds) for folds in folds_by_seed.values()]


def _joined(folds: list[Cases]) -> Cases:
    fields = zip(*(fold.answers for fold in folds), strict=True)
    answers = Answers(*(np.concatenate(field) for field in fields))
    return Cases(np.concatenate([fold.rows for fold in folds]), answers)


def answers_by_seed(data: TargetResults, arm: ArmResults) -> dict[str, list[Answers]]:
    """By question: each seed's answers for every tested example."""
    level = finest_level(data)
    answers = {}
    for question, runs in by_question(data, arm.runs, level).items():
        answers[question] = [cases.answers for cases in cases_by_seed(runs, levels(data)[level], None)]
    return answers


def finest_level(data: TargetResults) -> str:
    """The level at which each example is a case of its own."""
    return next(iter(levels(data)))


def decision_curves(data: TargetResults, arm: ArmResults) -> dict[str, tuple[Array, Array]]:
    """By question, at each of CURVE: the net benefit for an example of the model, and of acting on everyone."""
    curves = {}
    for question, seeds in answers_by_seed(data, arm).items():
        model = []
        everyone = []
        for answers in seeds:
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
