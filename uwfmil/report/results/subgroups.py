"""The subgroups of a data set, from the eye and the columns in `by`, and their scores."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from uwfmil.cohort.eyes import side_of
from uwfmil.core.iterables import grouped
from uwfmil.report.results.collected import ArmResults, TargetResults
from uwfmil.stats.bootstrap import MIN_GROUPS, Estimate
from uwfmil.targets.labels import identity, spelling
from uwfmil.targets.regression import number_in

EMPTY = "(empty)"
MAX_CODES = 10  # a column with more different numbers than this holds measurements, and is cut into bins

Names = dict[str, tuple[int, str]]  # for each cell: its subgroup's rank in the table, and that subgroup's name


class Subgroup(NamedTuple):
    """The examples that share a value, or a range of values, in one column."""

    column: str
    value: str
    rows: list[int]


def columns_of(data: TargetResults) -> list[str]:
    """A column that is only a covariate makes no subgroups."""
    cohort = data.cohort
    asked = {"eye", *cohort.spec.by, *cohort.training_spec.get("by", ())}
    unasked = {covariate.name for covariate in cohort.covariates} - asked
    columns = dict.fromkeys(name for example in cohort.examples for name in example.covariates)
    return [name for name in columns if name not in unasked]


@lru_cache(maxsize=4)
def subgroups(data: TargetResults) -> list[Subgroup]:
    """Without those of very few patients, which could identify them and say nothing about the model."""
    found = []
    rows = data.audit.usable
    for column in columns_of(data):
        cells = [spelling(data.cohort.examples[row].covariates.get(column, "")) for row in rows]
        names = _bins(cells, data.clinical.bins.get(column)) or _categories(cells, column)
        members = grouped((names[cell], row) for cell, row in zip(cells, rows, strict=True))
        for (_, name), own in sorted(members.items()):
            if _has_enough_patients(data, own):
                found.append(Subgroup(column, name or EMPTY, own))
    return found


@lru_cache(maxsize=4)
def tested_subgroups(data: TargetResults) -> list[Subgroup]:
    """The same, of the examples that some fold tests."""
    tested = {row for fold in data.audit.folds for row in fold["test"]}
    found = [subgroup._replace(rows=sorted(tested.intersection(subgroup.rows))) for subgroup in subgroups(data)]
    return [subgroup for subgroup in found if _has_enough_patients(data, subgroup.rows)]


def _has_enough_patients(data: TargetResults, rows: Sequence[int]) -> bool:
    return len({data.audit.groups[row] for row in rows}) >= MIN_GROUPS


def _categories(cells: list[str], column: str) -> Names:
    """Spellings of one value are one subgroup, which is named by the commonest."""
    meaning = side_of if column == "eye" else identity
    counts = Counter(cells)
    rarest_first = sorted(counts, key=lambda cell: (counts[cell], cell))
    commonest = {meaning(cell): cell for cell in rarest_first}
    return {cell: (0, commonest[meaning(cell)]) for cell in counts}


def _bins(cells: list[str], given_edges: list[float] | None) -> Names | None:
    """In thirds, unless edges are given. None where the column holds no measurements."""
    number_of = {cell: number_in(cell) for cell in set(cells)}
    numbers = [number for number in map(number_of.get, cells) if number is not None]
    if given_edges:
        edges = sorted(set(given_edges))
    elif len(set(numbers)) > MAX_CODES:
        thirds = np.quantile(numbers, [1 / 3, 2 / 3], method="higher")
        edges = sorted({float(f"{edge:.4g}") for edge in thirds})
    else:
        return None

    middles = [f"{low:g} to under {high:g}" for low, high in pairwise(edges)]
    bin_names = [f"under {edges[0]:g}", *middles, f"{edges[-1]:g} and over"]
    names = {}
    for cell, number in number_of.items():
        if number is None:  # text among the numbers, like 90+, is a subgroup of its own
            names[cell] = len(bin_names), cell
        else:
            rank = int(np.searchsorted(edges, number, side="right"))
            names[cell] = rank, bin_names[rank]
    return names


def pooled_scores(data: TargetResults, arm: ArmResults, rows: Sequence[int] | None = None) -> dict[str, Estimate]:
    """Each metric on a seed's test folds together, as a mean over seeds. `rows` narrows it to those examples.

    One fold holds too few of a subgroup or of a rare label: kappa and F1 read low there, and average precision high.
    """
    seeds = arm.tested_by_seed
    if rows is not None:
        seeds = [tested.among(rows) for tested in seeds]
    resampled = [data.resampled(tested) for tested in seeds if len(tested.rows)]
    metrics = [*data.metrics, *data.cohort.target.details()]
    return {metric: data.resampler.of_runs([seed[metric] for seed in resampled]) for metric in metrics}
