"""What the images add to the covariates: each joint arm against the covariates alone, on the same test examples."""

from typing import NamedTuple

from uwfmil.cohort.covariates.variants import image_variant
from uwfmil.report.results.collected import ArmResults, TargetResults
from uwfmil.report.results.comparisons import compare
from uwfmil.stats.bootstrap import Estimate


class AddedValue(NamedTuple):
    """One encoder and variant's answer to "do the images add to what is known?"."""

    alone: ArmResults  # the covariates
    images: ArmResults | None
    both: ArmResults
    gain: Estimate  # in the primary metric. It is positive where both do better, and its p is Holm-adjusted


def added_values(data: TargetResults) -> list[AddedValue]:
    """In the study's order, and never by score: the first is the one that a report leads with."""
    alone = next((arm for arm in data.contenders if not arm.uses_images), None)
    if alone is None:
        return []
    by_name = {(arm.encoder, arm.variant): arm for arm in data.contenders}
    comparisons = {(row["a"], row["b"]): row for row in compare(data)}
    found = []
    for both in data.contenders:
        ahead = comparisons.get((both.label, alone.label))
        behind = comparisons.get((alone.label, both.label))
        if not both.is_joint:
            continue
        if ahead:
            gain = Estimate(ahead["difference"], ahead["low"], ahead["high"], ahead["p_holm"])
        elif behind:
            gain = Estimate(-behind["difference"], -behind["high"], -behind["low"], behind["p_holm"])
        else:
            continue
        found.append(AddedValue(alone, by_name.get((both.encoder, image_variant(both.variant))), both, gain))
    return found
