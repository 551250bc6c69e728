"""Stratified, grouped splits that depend on names, labels and one seed: not on row order or a library's version."""

import itertools
from collections import Counter
from collections.abc import Sequence
from itertools import islice

from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.given_splits import PARTS
from uwfmil.core.errors import InputError
from uwfmil.core.iterables import grouped
from uwfmil.core.keys import key_of
from uwfmil.imaging.repeats import members

Fold = dict[str, list[int]]  # train, val and test, as indices of examples
Group = tuple[str, Sequence[int]]  # a name, and the label of each of its images


EVERY_STRATUM = 10_000  # more than any target has
MOST_NOTES = 8


def stratified_parts(groups: Sequence[Group], shares: Sequence[float], seed: object, min_classes: int) -> list[int]:
    """The part of each (name, labels) group. Large groups go first, each to the part that lacks its classes most.

    This is Webster's apportionment: single images split two ways give round(share × n) of each class.
    """
    totals = Counter(label for _, labels in groups for label in labels)
    filled: list[Counter[int]] = [Counter() for _ in shares]
    sizes, parts = [0] * len(shares), [0] * len(groups)
    order = sorted(range(len(groups)), key=lambda i: (-len(groups[i][1]), key_of(seed, groups[i][0])))
    tallies = {labels: sorted(Counter(labels).items()) for labels in {tuple(labels) for _, labels in groups}}
    for index in order:
        tally, needs = tallies[tuple(groups[index][1])], []
        for have, size, share in zip(filled, sizes, shares, strict=True):
            fullness = sum([n * (have[label] + n / 2) / totals[label] for label, n in tally]) / share
            needs.append((round(fullness, 12), size / share))
        parts[index] = part = needs.index(min(needs))
        for label, n in tally:
            filled[part][label] += n
            sizes[part] += n
    for part, have in enumerate(filled):
        # Rounding can leave a part without a rare class. The smallest group that can be spared then moves.
        for index in reversed(order):
            if len(have) >= min(min_classes, len(totals)):
                break
            counts, donor = Counter(groups[index][1]), filled[parts[index]]
            if counts.keys() - have.keys() and all(donor[label] > n for label, n in counts.items()):
                donor.subtract(counts)
                have.update(counts)
                parts[index] = part
    return parts


def make_folds(cohort: Cohort, usable: Sequence[int], roots: Sequence[int]) -> list[Fold]:
    """`roots` gives each example's group, which is never cut. All of a cohort's targets share these folds."""
    spec, given = cohort.spec, grouped((cohort.examples[row].split, row) for row in usable)
    if given.keys() & set(PARTS):
        if not {"train", "test"} <= given.keys():
            raise InputError("The given split needs train and test images; add them, or pass --split-column=''")
        folds = [{part: given.get(part, []) for part in PARTS}]
    else:
        if has_given_folds(cohort):
            names = sorted({example.split for example in cohort.examples}, key=lambda name: (len(name), name))
            tests = [given.get(name, []) for name in names]
        else:
            tests = _cut(cohort, usable, roots, [1 / spec.folds] * spec.folds, "folds", EVERY_STRATUM)
        folds = [{"train": sorted(set(usable) - set(test)), "val": [], "test": test} for test in tests]
    for number, fold in enumerate(folds):
        if not fold["val"]:
            shares, least = [1 - spec.validation, spec.validation], EVERY_STRATUM if cohort.several_targets else 2
            fold["train"], fold["val"] = _cut(cohort, fold["train"], roots, shares, number, least)
    return folds


def has_given_folds(cohort: Cohort) -> bool:
    return cohort.examples[0].split not in ("", *PARTS)


def _strata(cohort: Cohort, items: Sequence[int]) -> dict[int, list[int]]:
    """Those of every target, numbered apart."""
    strata: dict[int, list[int]] = {item: [] for item in items}
    for number, each in enumerate(cohort.by_target.values()):
        if rows := each.labelled(items):
            for row, own in zip(rows, each.target.strata(each.labels(rows)), strict=True):
                strata[row] += [number * EVERY_STRATUM + stratum for stratum in own]
    return strata


def _cut(
    cohort: Cohort, items: Sequence[int], roots: Sequence[int], shares: list[float], salt: object, min_classes: int
) -> list[list[int]]:
    groups = [[items[i] for i in group] for group in members([roots[item] for item in items])]
    strata = _strata(cohort, items)
    named = [(min(cohort.examples[i].order for i in group), [s for i in group for s in strata[i]]) for group in groups]
    parts: list[list[int]] = [[] for _ in shares]
    for group, part in zip(
        groups, stratified_parts(named, shares, (cohort.spec.split_seed, salt), min_classes), strict=True
    ):
        parts[part] += group
    return [sorted(part) for part in parts]


def check_folds(cohort: Cohort, folds: list[Fold]) -> list[str]:
    """Refuses a split that cannot be trained on, and returns notes on one that leaves a metric undefined."""
    notes = []
    for name, each in cohort.by_target.items():
        about = f"{name}: " if name else ""
        whole = each.labels(row for part in PARTS for row in folds[0][part])
        present = [label for label, count in each.target.tally(whole).items() if count]
        lacking: Counter[tuple[str, str]] = Counter()
        for (number, fold), part in itertools.product(enumerate(folds), PARTS):
            labels = each.labels(fold[part])
            # A given test set is what it is, as long as there is one.
            is_fixed = part == "test" and cohort.examples[0].split and labels
            if not is_fixed and (fault := each.target.split_fault(part, labels, whole)):
                raise InputError(f"{about}The {part} part of fold {number} {fault}; {_remedy(each, part)}.")
            tally = each.target.tally(labels)
            lacking.update((label, part) for label in present if not tally[label])
        for (label, part), count in islice(lacking.items(), MOST_NOTES):
            notes.append(f"{about}The {part} split has no image of {label} in {count} of {len(folds)} folds.")
        if len(lacking) > MOST_NOTES:
            notes.append(f"{about}There are {len(lacking) - MOST_NOTES} more such gaps.")
    return notes


def _remedy(cohort: Cohort, part: str) -> str:
    fewer = "use fewer --folds, " if part == "test" and not cohort.examples[0].split else ""
    measured = ", or if the labels are measurements, pass --task regression" if len(cohort.classes) > 12 else ""
    return f"{fewer}add images, merge classes with --map, or --drop one{measured}"


def describe_split(cohort: Cohort) -> str:
    spec, splits = cohort.spec, {example.split for example in cohort.examples}
    kept = "repeat images of one eye" if spec.group_repeats else "exact copies"
    if any(example.patient for example in cohort.examples):
        kept = f"each patient's images and {kept}"
    by = " and ".join(dict.fromkeys(each.target.stratified_by() for each in cohort.by_target.values()))
    together, held = f"keeping {kept} together", f"{spec.validation:.0%} of the training images held out for validation"
    if "val" in splits:
        return "the given training, validation and test split"
    if "test" in splits or has_given_folds(cohort):
        given = f"{len(splits)} given folds" if has_given_folds(cohort) else "given test split"
        return f"the {given}, with {held}, stratified by {by} and {together}"
    return f"{spec.folds} stratified folds {together}, with {held}"
