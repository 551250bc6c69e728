"""Makes a card's promise from held-out predictions, and judges a site's figures by it."""

import math
from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from uwfmil.core.files import Json
from uwfmil.mil.saved.promise import REFERRAL_RATE, Promise, Promised
from uwfmil.report.results.clinical import ALL, clinical_rows, finest_level
from uwfmil.report.results.collected import TargetResults
from uwfmil.report.results.operating import levels
from uwfmil.stats.bootstrap import UNDEFINED, Estimate, Tested
from uwfmil.stats.clinical import cases_of, clinical_figures
from uwfmil.stats.screening import Answers

# A question's other figures, such as PPV, change with prevalence, so a card cannot promise them.
JUDGED = ("sensitivity", "specificity", "auroc")


class Verdict(StrEnum):
    """Whether a site's figure is as good as the card said. The values are written to NAME-scores.csv."""

    MET = "yes"
    UNSURE = "unsure"  # it is worse, but by no more than chance can explain
    MISSED = "no"
    NONE = ""


class Judged(NamedTuple):
    """A site's figure beside the card's."""

    metric: str
    estimate: Estimate
    promised: Promised | None
    aim: float | None = None  # what the threshold was set for. The figure is held to that, and not to the card's own
    verdict: Verdict = Verdict.NONE
    question: str = ""  # it and the rest are empty for a score of the whole target
    level: str = ""
    group: str = ""
    cases: int | None = None
    positives: int | None = None


def promise_of(
    data: TargetResults, tested: Tested, answers: Mapping[str, Answers], aim: tuple[str, float] | None
) -> Promise:
    """From predictions that no head and no threshold had been fitted to. `answers` is by question."""
    resampler = data.resampler
    rows: list[Json] = []
    for metric, values in data.resampled(tested).items():
        rows.append({"metric": metric, **resampler.interval(values)._asdict()})
    for question, own in answers.items():
        rate = resampler.interval(resampler.means(tested.rows, own.predicted))
        rows.append({"metric": REFERRAL_RATE, "question": question, **rate._asdict()})
        for level, units in levels(data).items():
            figures = clinical_figures(resampler, [cases_of(tested.rows, own, units)])
            rows += [figure | {"question": question, "level": level} for figure in figures]
    defined = [_defined_fields(row) for row in rows if math.isfinite(row["value"])]
    return Promise.model_validate({"aim": aim, "figures": defined})


def _defined_fields(row: Json) -> Json:
    """Without a missing interval, or the p-value that only a difference has."""
    return {name: value for name, value in row.items() if isinstance(value, str) or math.isfinite(value)}


def estimate_of(promised: Promised | None) -> Estimate:
    if promised is None:
        return UNDEFINED
    if promised.low is None or promised.high is None:
        return Estimate(promised.value, math.nan, math.nan)
    return Estimate(promised.value, promised.low, promised.high)


def judged_figures(data: TargetResults, promise: Promise) -> list[Judged]:
    """The target's own scores, and then each question's: for everyone at the finest level first."""
    (run,) = data.arms[0].runs
    figures = []
    for metric, values in data.resampled(run.tested).items():
        figure = Judged(metric, data.resampler.interval(values), promise.figure(metric))
        if metric == data.primary:
            figure = figure._replace(verdict=_verdict(figure, data.direction(metric)))
        figures.append(figure)
    for row in sorted(clinical_rows(data), key=lambda row: row["group"] != ALL):
        figures.append(_judged_row(row, promise, finest_level(data)))
    return figures


def _judged_row(row: Json, promise: Promise, threshold_level: str) -> Judged:
    about = {name: row[name] for name in ("question", "level", "group", "cases", "positives")}
    figure = Judged(row["metric"], Estimate(row["value"], row["low"], row["high"]), None, **about)
    if figure.group != ALL:
        return figure
    figure = figure._replace(promised=promise.figure(figure.metric, figure.question, figure.level))
    if promise.aim and promise.aim[0] == figure.metric and figure.level == threshold_level:
        figure = figure._replace(aim=promise.aim[1])
    if figure.metric in JUDGED:
        figure = figure._replace(verdict=_verdict(figure, direction=1))
    return figure


def _verdict(figure: Judged, direction: int) -> Verdict:
    """`direction` is the sign that makes a better score a higher one."""
    wanted = estimate_of(figure.promised)
    if figure.aim is not None:
        wanted = Estimate(figure.aim, figure.aim, figure.aim)
    if math.isnan(wanted.value) or math.isnan(figure.estimate.value):
        return Verdict.NONE
    if direction * (figure.estimate.value - wanted.value) >= 0:
        return Verdict.MET
    if differ(figure.estimate, wanted):
        return Verdict.MISSED
    return Verdict.UNSURE


def differ(one: Estimate, other: Estimate) -> bool:
    """Whether two cohorts' figures are further apart than chance explains. It is False where an interval is missing.

    The half intervals that face each other add in quadrature, as in Newcombe's interval for a difference.
    """
    lower, higher = sorted([one, other], key=lambda estimate: estimate.value)
    return higher.value - lower.value > math.hypot(lower.high - lower.value, higher.value - higher.low)
