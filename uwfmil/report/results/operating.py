"""What each run says of each image, eye and patient, at thresholds that its validation images fixed."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from uwfmil.cohort.eyes import side_of
from uwfmil.core.arrays import Array
from uwfmil.core.files import Json
from uwfmil.report.results.collected import ArmResults, RunResult, TargetResults
from uwfmil.stats.screening import Answers, cases_needed, threshold_for, worst_of_each


class Screened(NamedTuple):
    """One run's test images, for one question at one level."""

    run: RunResult
    answers: Answers
    threshold: float | None = None  # where a target set it; NaN where there was no case to set it on
    cases: int = 0


@lru_cache(maxsize=4)
def levels(data: TargetResults) -> dict[str, Array]:
    """For each level that the table allows, a number for each image's unit."""
    examples = data.cohort.examples
    patients = [example.patient.casefold() or row for row, example in enumerate(examples)]
    sides = [side_of(example.covariates.get("eye", "")) for example in examples]
    # An image with no side given is not taken to be of the same eye as any other.
    eyes = [(patient, side or row) for row, (patient, side) in enumerate(zip(patients, sides, strict=True))]
    found = {"image": np.arange(len(examples))}
    if data.has_patients and any(sides):
        found["eye"] = _numbered(eyes)
    return found | ({"patient": _numbered(patients)} if data.has_patients else {})


def _numbered(names: Sequence[object]) -> Array:
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in names])


def aim_of(data: TargetResults) -> tuple[str, float] | None:
    return data.clinical.aim if data.cohort.target.screens(data.clinical.referable) else None


def screened(data: TargetResults, run: RunResult, level: str) -> dict[str, Screened]:
    """By question."""
    target, referable = data.cohort.target, data.clinical.referable
    asked = target.questions(run.tested.scored, referable)
    if not (aim := aim_of(data)):
        return {question: Screened(run, answers) for question, answers in asked.items()}
    assert run.held_out
    found, units = {}, levels(data)[level][run.held_out.rows]
    for question, held_out in target.questions(run.held_out.scored, referable).items():
        threshold, cases = threshold_for(*aim, worst_of_each(held_out, units)[1])
        found[question] = Screened(run, asked[question].at(threshold) if cases else asked[question], threshold, cases)
    return found


def by_question(data: TargetResults, runs: list[RunResult], level: str) -> dict[str, list[Screened]]:
    each = [screened(data, run, level) for run in runs]
    return {question: [one[question] for one in each] for question in each[0]} if each else {}


def shortfall(aim: tuple[str, float] | None, cases: int) -> str:
    """Says so where a validation set is too small to hold the target."""
    if not aim or cases >= cases_needed(aim[1]):
        return ""
    kind = "positive" if aim[0] == "sensitivity" else "negative"
    if not cases:
        return f"a validation set had no {kind} case, so its run kept the default threshold"
    return (
        f"a validation set is too small to hold a {aim[0]} of {aim[1]:g}: "
        f"that takes {cases_needed(aim[1])} {kind} cases, and it has {cases}"
    )


def threshold_rows(data: TargetResults, arm: ArmResults) -> Iterator[Json]:
    for level in levels(data) if aim_of(data) else ():
        for question, each in by_question(data, arm.every_run, level).items():
            for run, _, threshold, cases in each:
                keys = {**data.keys, **arm.keys, "seed": run.seed, "fold": run.fold, "question": question}
                note = shortfall(aim_of(data), cases)
                yield {**keys, "level": level, "threshold": threshold, "cases": cases, "note": note}
