"""The subgroups of a data set, from the columns in `by` and the eye."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from uwfmil.cohort.eyes import side_of
from uwfmil.core.iterables import grouped
from uwfmil.core.messages import interval_text, metric_title, score_text
from uwfmil.report.results.collected import ArmResults, TargetResults
from uwfmil.report.tables.text_table import TextTable
from uwfmil.stats.bootstrap import MIN_GROUPS, Estimate
from uwfmil.targets.labels import identity, spelling
from uwfmil.targets.regression import number_in

EMPTY = "(empty)"
MOST_CODES = 10  # a column with more numbers than this holds measurements


class Subgroup(NamedTuple):
    column: str
    value: str
    rows: list[int]


def columns_of(data: TargetResults) -> list[str]:
    return list(dict.fromkeys(name for example in data.cohort.examples for name in example.covariates))


@lru_cache(maxsize=4)
def subgroups(data: TargetResults) -> list[Subgroup]:
    """A value that only a few patients share could identify them, and says nothing about the model."""
    found, rows = [], data.audit.usable
    for column in columns_of(data):
        cells = [spelling(data.cohort.examples[row].covariates.get(column, "")) for row in rows]
        name_of = _binning(cells, data.clinical.bins.get(column)) or _merging(cells, column)
        members = grouped(zip(map(name_of, cells), rows, strict=True))
        found += [Subgroup(column, name or EMPTY, own) for (_, name), own in sorted(members.items())]
    return [each for each in found if _patients(data, each.rows) >= MIN_GROUPS]


@lru_cache(maxsize=4)
def tested_subgroups(data: TargetResults) -> list[Subgroup]:
    tested = {row for fold in data.audit.folds for row in fold["test"]}
    found = [each._replace(rows=sorted(tested.intersection(each.rows))) for each in subgroups(data)]
    return [each for each in found if _patients(data, each.rows) >= MIN_GROUPS]


def _patients(data: TargetResults, rows: Sequence[int]) -> int:
    return len({data.audit.groups[row] for row in rows})


Naming = Callable[[str], tuple[int, str]]  # a cell to its subgroup's place in the table, and its name


def _merging(cells: list[str], column: str) -> Naming:
    same, commonest = side_of if column == "eye" else identity, {}
    for cell, _ in sorted(Counter(cells).items(), key=lambda item: (item[1], item[0])):
        commonest[same(cell)] = cell
    return lambda cell: (0, commonest[same(cell)])


def _binning(cells: list[str], given: list[float] | None) -> Naming | None:
    """In thirds, unless edges are given. Text among the numbers, like 90+, is a subgroup of its own."""
    numbers = [number for cell in cells if (number := number_in(cell)) is not None]
    if not given and len(set(numbers)) <= MOST_CODES:
        return None
    edges = sorted(
        set(given or (float(f"{edge:.4g}") for edge in np.quantile(numbers, [1 / 3, 2 / 3], method="higher")))
    )
    middles = (f"{low:g} to under {high:g}" for low, high in pairwise(edges))
    names = [f"under {edges[0]:g}", *middles, f"{edges[-1]:g} and over"]

    def name_of(cell: str) -> tuple[int, str]:
        if (number := number_in(cell)) is None:
            return len(names), cell
        return (place := int(np.searchsorted(edges, number, side="right"))), names[place]

    return name_of


def subgroup_table(data: TargetResults) -> TextTable:
    rows = []
    for arm in data.contenders:
        for column, value, own in tested_subgroups(data):
            score, low, high, _ = subgroup_score(data, arm, own)
            rows.append([arm.label, column, value, f"{len(own):,}", score_text(score), interval_text(low, high)])
    header = ["Encoder", "Column", "Value", "Images", metric_title(data.primary), "95% interval"]
    caption = (
        "As the headline is: the mean over runs, here of those in which the score is defined. A run has few images "
        "of a small subgroup, and a kappa then reads low: compare subgroups of like size, or see clinical.csv. "
        f"Values shared by fewer than {MIN_GROUPS} patients are left out."
    )
    return TextTable("subgroups", "Scores by subgroup", header, rows, caption, labels=3)


def subgroup_score(data: TargetResults, arm: ArmResults, rows: list[int]) -> Estimate:
    scores = [data.resampled(part)[data.primary] for run in arm.runs if len((part := run.tested.among(rows)).rows)]
    return data.resampler.of_runs(scores)
