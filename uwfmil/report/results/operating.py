"""Each run's operating points: its thresholds from validation, and what it then says of its test examples."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from uwfmil.cohort.eyes import side_of
from uwfmil.core.arrays import Array
from uwfmil.core.files import Json
from uwfmil.report.results.collected import ArmResults, RunResult, TargetResults
from uwfmil.stats.screening import Answers, OperatingPoint, threshold_for, worst_of_each


class Screened(NamedTuple):
    """One run's answers for its test examples, to one question, at the threshold of one level."""

    run: RunResult
    answers: Answers
    point: OperatingPoint | None  # None where no sensitivity or specificity was asked for


@lru_cache(maxsize=4)
def levels(data: TargetResults) -> dict[str, Array]:
    """For each level from an example's own up (image, eye, patient), the number of each example's unit.

    Where the visits are named, an eye or a patient is a unit of its own at each.
    """
    cohort = data.cohort
    patients: list[object] = []
    eyes: list[object] = []
    has_sides = False
    for row, example in enumerate(cohort.examples):
        # An example with no patient or no side is not taken to share one with any other.
        patient = (example.patient.casefold() or row, example.visit if cohort.spec.visit_column else "")
        side = side_of(example.covariates.get("eye", ""))
        patients.append(patient)
        eyes.append((patient, side or row))
        has_sides = has_sides or bool(side)

    found = {cohort.unit: np.arange(len(patients))}
    if data.has_patients:
        if has_sides and cohort.unit == "image":
            found["eye"] = _numbered(eyes)
        found.setdefault("patient", _numbered(patients))
    return found


def larger_levels_text(data: TargetResults) -> str:
    """How the levels above an example's own are scored, for a caption."""
    unit, *larger = levels(data)
    if not larger:
        return ""
    at_a_visit = " at a visit" if data.cohort.spec.visit_column else ""
    return f"Each {' or '.join(larger)}{at_a_visit} counts as its worst {unit}."


def _numbered(names: Sequence[object]) -> Array:
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in names])


def aim_of(data: TargetResults) -> tuple[str, float] | None:
    """What thresholds are set for, such as ("sensitivity", 0.9), if this target can take one."""
    if not data.cohort.target.screens(data.clinical.referable):
        return None
    return data.clinical.aim


def screened(data: TargetResults, run: RunResult, level: str) -> dict[str, Screened]:
    """By question."""
    target = data.cohort.target
    tested = run.answers or target.questions(run.tested.scored, data.clinical.referable)
    aim = aim_of(data)
    if aim is None:
        return {question: Screened(run, answers, None) for question, answers in tested.items()}

    assert run.held_out
    units = levels(data)[level][run.held_out.rows]
    patients = np.array(data.audit.groups)[run.held_out.rows]
    found = {}
    for question, held_out in target.questions(run.held_out.scored, data.clinical.referable).items():
        one_of_each, cases = worst_of_each(held_out, units)
        point = threshold_for(*aim, cases, patients[one_of_each])
        found[question] = Screened(run, tested[question].at(point.threshold), point)
    return found


def by_question(data: TargetResults, runs: list[RunResult], level: str) -> dict[str, list[Screened]]:
    found: dict[str, list[Screened]] = {}
    for run in runs:
        for question, one in screened(data, run, level).items():
            found.setdefault(question, []).append(one)
    return found


def shortfall(runs: list[Screened]) -> str:
    """The note of the run with the fewest validation cases, among those that had too few."""
    noted = [run.point for run in runs if run.point and run.point.note]
    if not noted:
        return ""
    return min(noted, key=lambda point: point.cases).note


def threshold_rows(data: TargetResults, arm: ArmResults) -> Iterator[Json]:
    """The rows of thresholds.csv."""
    if aim_of(data) is None:
        return
    for level in levels(data):
        for question, runs in by_question(data, arm.every_run, level).items():
            for run, _, point in runs:
                assert point
                keys = {**data.keys, **arm.keys, "seed": run.seed, "fold": run.fold}
                yield {**keys, "question": question, "level": level, **point._asdict()}
