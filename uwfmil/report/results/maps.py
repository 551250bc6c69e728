"""Which arms and examples the report maps, and how their evidence is shared among the rings of the field."""

from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.iterables import grouped
from uwfmil.imaging.evidence import EvidenceMap, NotMapped
from uwfmil.report.results.collected import ArmResults, TargetResults
from uwfmil.report.results.summary import summarise
from uwfmil.stats.bootstrap import Estimate, Resampler

RING_EDGES = (0.25, 0.5, 0.75)  # as shares of the field's radius


class Rings(NamedTuple):
    """A sample's evidence by ring, from the centre outwards."""

    area: list[float]  # each ring's share of the retina. It is empty, like the next two, where nothing was mapped
    evidence: list[Estimate]  # each ring's share of all the sample's evidence for a higher score
    against: list[Estimate]  # and of that for a lower one
    examples: int  # that were mapped
    fault: str  # why some were not


def mapped_arms(data: TargetResults) -> list[ArmResults]:
    """Those whose maps may be shown: the study's own settings before its variants, and then the best first."""

    def rank(arm: ArmResults) -> tuple[bool, float]:
        score = data.direction(data.primary) * summarise(data, arm, data.primary)["mean"]
        return not arm.is_base, -np.nan_to_num(score, nan=-np.inf)

    return sorted((arm for arm in data.contenders if arm.uses_images and not arm.is_joint), key=rank)


def maps_of(data: TargetResults, arm: ArmResults, row: int) -> list[EvidenceMap]:
    """One for each of an example's images, by the first of the arm's heads that tested it."""
    if data.map_source is None:
        raise NotMapped("No map was made, since report.maps is 0.")
    for run in arm.runs:
        (found,) = np.nonzero(run.tested.rows == row)
        if found.size:
            return data.map_source(arm, run, data.images[row], run.tested.scored.probabilities[found[0]])
    raise NotMapped("The run that tests an example has not finished.")


def sample_rows(data: TargetResults, arm: ArmResults) -> list[int]:
    """The arm's tested examples in a fixed random order, one of each class in turn, the lowest and highest first."""
    tested = np.unique(np.concatenate([run.tested.rows for run in arm.runs]))
    _, class_of = data.groups
    members = grouped((class_of[row], row) for row in np.random.default_rng(0).permutation(tested).tolist())
    lowest, *others = sorted(members)
    turns = zip_longest(*(members[number] for number in [lowest, *reversed(others)]))
    return [row for row in chain.from_iterable(turns) if row is not None]


def evidence_by_ring(data: TargetResults, arm: ArmResults, count: int) -> Rings:
    """Of `count` examples, or of as many of them as could be mapped. The intervals resample their patients."""
    by_row = {}
    fault = ""
    for row in sample_rows(data, arm)[:count]:
        try:
            by_row[row] = np.mean([each.by_ring(RING_EDGES) for each in maps_of(data, arm, row)], axis=0)
        except NotMapped as error:
            fault = str(error)
    if not by_row:
        return Rings([], [], [], 0, fault)

    rows = np.array(list(by_row))
    area, evidence, against = np.stack(list(by_row.values()), axis=1)  # each is [examples, rings]
    resampler = Resampler(np.array(data.audit.groups), rows, data.resamples)

    def shares(amounts: Array) -> list[Estimate]:
        totals = resampler.sums(rows, amounts)  # [1 + resamples, rings]
        with np.errstate(invalid="ignore"):
            return [resampler.interval(of_ring / totals.sum(axis=1)) for of_ring in totals.T]

    return Rings(area.mean(axis=0).tolist(), shares(evidence), shares(against), len(rows), fault)
