"""Other readers beside the models: their rows of clinical.csv, and the paired differences between the two."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.files import Json
from uwfmil.report.results.clinical import cases_by_seed, finest_level, groups_at
from uwfmil.report.results.collected import ArmResults, TargetResults
from uwfmil.report.results.operating import by_question, levels
from uwfmil.stats.bootstrap import Resampler, Tested, mean_of_runs, seed_variance
from uwfmil.stats.clinical import COUNTS, Cases, cases_of, clinical_figures, resampled_proportions
from uwfmil.stats.metrics import Scored
from uwfmil.stats.screening import PROPORTIONS, Answers
from uwfmil.targets.base import Target

# The first two need probabilities. The others are means over classes, and would be read as a PPV and a sensitivity.
NOT_COMPARED = ("auroc", "aupr", "precision", "recall")

Resampled = Mapping[str, Array]  # by metric: its value on the sample, and then on each resample


class Grader(NamedTuple):
    """One reader's labels for the tested examples that they read."""

    column: str
    tested: Tested  # in the order of its rows
    answers: dict[str, Answers]  # by question
    resampler: Resampler  # of those examples' patients alone, so that a few readings get a wide interval

    @property
    def label(self) -> str:
        return f"grader: {self.column}"

    def cases(self, question: str, rows: Array, units: Array) -> Cases:
        """Their answers for some of the examples that they read."""
        places = np.searchsorted(self.tested.rows, rows)
        return cases_of(rows, self.answers[question].take(places), units)


class Predictions(NamedTuple):
    """What a model said of its test examples, in each seed."""

    tested: Sequence[Tested]
    answers: Mapping[tuple[str, str], Sequence[Cases]]  # by level and question: each example's, at that threshold


@lru_cache(maxsize=4)
def graders(data: TargetResults) -> list[Grader]:
    """Those who read a tested example."""
    target = data.cohort.target
    tested_rows = sorted({row for fold in data.audit.folds for row in fold["test"]})
    found = []
    for column, by_name in data.cohort.readings.get(data.target_name, {}).items():
        readings = {row: by_name.get(data.cohort.examples[row].name) for row in tested_rows}
        rows = np.array([row for row, label in readings.items() if label is not None])
        if not len(rows):
            continue
        said = np.array([readings[row] for row in rows])
        scored = Scored(data.labels(rows), said, _certainties(target, said))
        resampler = Resampler(np.array(data.audit.groups), rows, data.resamples)
        found.append(Grader(column, Tested(rows, scored), target.questions(scored, data.clinical.referable), resampler))
    return found


def _certainties(target: Target, labels: Array) -> Array:
    """Labels as probabilities of 0 and 1, which is the form that a target scores."""
    if target.has_one_class_each:
        return np.eye(len(target.classes))[labels]
    if target.has_classes:
        return labels.astype(np.float64)
    return np.zeros((len(labels), 0))


def grader_rows(data: TargetResults) -> Iterator[Json]:
    """The graders' rows of clinical.csv. They give no probabilities, so they have no AUROC or calibration."""
    for grader in graders(data):
        keys = {**data.keys, "encoder": grader.label, "variant": "", "label_fraction": max(data.fractions, default=1)}
        for level, units in levels(data).items():
            for question in grader.answers:
                for group, members in groups_at(data, level).items():
                    rows = grader.tested.rows if members is None else grader.tested.among(members).rows
                    if not len(rows):
                        continue
                    cases = grader.cases(question, rows, units)
                    counts = {"cases": len(cases.rows), "positives": int(cases.answers.positive.sum()), "note": ""}
                    for figure in clinical_figures(grader.resampler, [cases]):
                        if figure["metric"] in (*PROPORTIONS, *COUNTS):
                            yield keys | {"level": level, "group": group, "question": question} | counts | figure


@lru_cache(maxsize=4)
def grader_comparisons(data: TargetResults) -> list[Json]:
    """The rows of grader-comparisons.csv."""
    rows = []
    for arm in data.contenders if graders(data) else []:
        for row in beside_graders(data, _predictions(data, arm)):
            rows.append({**data.keys, **arm.keys, "model": arm.label, **row})
    return rows


def _predictions(data: TargetResults, arm: ArmResults) -> Predictions:
    each_alone = np.arange(len(data.cohort.examples))
    answers = {}
    for level in levels(data):
        for question, runs in by_question(data, arm.runs, level).items():
            answers[level, question] = cases_by_seed(runs, each_alone, None)
    return Predictions(arm.tested_by_seed, answers)


def beside_graders(data: TargetResults, model: Predictions) -> Iterator[Json]:
    """For each grader and figure: both values and their difference, on the examples that both read."""
    for grader in graders(data):
        for row in _compare_labels(data, grader, model.tested):
            yield {"grader": grader.column, "level": finest_level(data), "question": "", **row}
        for (level, question), seeds in model.answers.items():
            for row in _compare_answers(grader, question, seeds, levels(data)[level]):
                yield {"grader": grader.column, "level": level, "question": question, **row}


def _compare_labels(data: TargetResults, grader: Grader, seeds: Sequence[Tested]) -> Iterator[Json]:
    """By the target's own metrics, such as QWK."""
    shared = [tested.among(grader.tested.rows) for tested in seeds]
    shared = [tested for tested in shared if len(tested.rows)]
    if not shared:
        return
    scorer = data.cohort.target.scores
    of_model = [grader.resampler.scores(scorer, tested) for tested in shared]
    of_grader = [grader.resampler.scores(scorer, grader.tested.among(tested.rows)) for tested in shared]
    cases = max(len(tested.rows) for tested in shared)
    for metric in data.metrics:
        if metric not in NOT_COMPARED:
            yield {"cases": cases, **_difference(grader.resampler, metric, of_model, of_grader)}


def _compare_answers(grader: Grader, question: str, seeds: Sequence[Cases], units: Array) -> Iterator[Json]:
    of_model = []
    of_grader = []
    cases = 0
    for rows, answers in seeds:
        was_read = np.isin(rows, grader.tested.rows)
        if was_read.any():
            models_cases = cases_of(rows[was_read], answers.take(was_read), units)
            of_model.append(resampled_proportions(grader.resampler, models_cases))
            of_grader.append(resampled_proportions(grader.resampler, grader.cases(question, rows[was_read], units)))
            cases = max(cases, len(models_cases.rows))
    for metric in PROPORTIONS if cases else ():
        yield {"cases": cases, **_difference(grader.resampler, metric, of_model, of_grader)}


def _difference(
    resampler: Resampler, metric: str, of_model: Sequence[Resampled], of_grader: Sequence[Resampled]
) -> Json:
    """The model's figure less the grader's. Each has an entry for each seed, since a seed can lack a fold."""
    model = mean_of_runs([seed[metric] for seed in of_model])
    grader = mean_of_runs([seed[metric] for seed in of_grader])
    training_variance = seed_variance([seed[metric][0] for seed in of_model])
    difference, low, high, p = resampler.difference(model - grader, training_variance)
    if low == high:  # no resample differs, which shows too few cases as readily as a sure answer
        low = high = p = np.nan
    values = {"model_value": float(model[0]), "grader_value": float(grader[0])}
    return {"metric": metric, **values, "difference": difference, "low": low, "high": high, "p": p}
