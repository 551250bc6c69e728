"""Stratified, grouped splits that depend on names, labels and one seed: not on row order or a library's version."""

from collections import Counter
from collections.abc import Sequence

from uwfmil.cohort.cohort import Cohort
from uwfmil.core.errors import InputError
from uwfmil.core.keys import key_of
from uwfmil.imaging.repeats import members

Fold = dict[str, list[int]]  # train, val and test, as indices of samples
Group = tuple[str, Sequence[int]]  # a name, and the label of each of its images
PARTS = ("train", "val", "test")


def deal(groups: Sequence[Group], shares: Sequence[float], seed: object, least_classes: int) -> list[int]:
    """The part of each (name, labels) group. Large groups go first, each to the part that lacks its classes most.

    This is Webster's apportionment: single images split two ways give round(share × n) of each class.
    """
    totals = Counter(label for _, labels in groups for label in labels)
    filled: list[Counter[int]] = [Counter() for _ in shares]
    sizes, parts = [0] * len(shares), [0] * len(groups)
    order = sorted(range(len(groups)), key=lambda i: (-len(groups[i][1]), key_of(seed, groups[i][0])))
    for index in order:
        counts = Counter(groups[index][1])
        fullness = [
            sum(n * (have[label] + n / 2) / totals[label] for label, n in sorted(counts.items())) / share
            for have, share in zip(filled, shares, strict=True)
        ]
        part = min(range(len(shares)), key=lambda p: (round(fullness[p], 12), sizes[p] / shares[p]))
        filled[part].update(counts)
        sizes[part] += counts.total()
        parts[index] = part
    for part, have in enumerate(filled):
        # Rounding can leave a part without a rare class. The smallest group that can be spared then moves.
        for index in reversed(order):
            if len(have) >= min(least_classes, len(totals)):
                break
            counts, donor = Counter(groups[index][1]), filled[parts[index]]
            if counts.keys() - have.keys() and all(donor[label] > n for label, n in counts.items()):
                donor.subtract(counts)
                have.update(counts)
                parts[index] = part
    return parts


def make_folds(cohort: Cohort, usable: Sequence[int], roots: Sequence[int]) -> list[Fold]:
    """`roots` gives each sample's group, which is never cut."""
    spec = cohort.spec
    given = {part: [i for i in usable if cohort.samples[i].split == part] for part in PARTS}
    if any(given.values()):
        if not given["train"] or not given["test"]:
            raise InputError("The given split needs train and test images; add them, or remove the split column.")
        folds = [given]
    else:
        tests = _cut(cohort, usable, roots, [1 / spec.folds] * spec.folds, "folds", len(cohort.classes))
        folds = [{"train": sorted(set(usable) - set(test)), "val": [], "test": test} for test in tests]
    for number, fold in enumerate(folds):
        if not fold["val"]:
            shares = [1 - spec.validation, spec.validation]
            fold["train"], fold["val"] = _cut(cohort, fold["train"], roots, shares, number, 2)
    return folds


def _cut(
    cohort: Cohort, items: Sequence[int], roots: Sequence[int], shares: list[float], salt: object, least_classes: int
) -> list[list[int]]:
    groups = [[items[i] for i in group] for group in members([roots[item] for item in items])]
    strata = dict(zip(items, cohort.target.strata(cohort.labels(items)), strict=True))
    named = [(min(cohort.samples[i].order for i in group), [strata[i] for i in group]) for group in groups]
    parts: list[list[int]] = [[] for _ in shares]
    for group, part in zip(groups, deal(named, shares, (cohort.spec.split_seed, salt), least_classes), strict=True):
        parts[part] += group
    return [sorted(part) for part in parts]


def check_folds(cohort: Cohort, folds: list[Fold]) -> list[str]:
    """Refuses a split that cannot be trained on, and returns notes on one that leaves a metric undefined."""
    present = {cohort.samples[i].label for part in PARTS for i in folds[0][part]}
    given = bool(cohort.samples[0].split)
    remedy = "add images of it, merge it with --map, or --drop it"
    lacking: dict[tuple[int, str], int] = Counter()
    for number, fold in enumerate(folds):
        for part in PARTS:
            found = {cohort.samples[i].label for i in fold[part]}
            for label in sorted(present - found):
                if part == "train" or (part == "val" and len(found) < 2) or (part == "test" and not given):
                    use = "validate" if part == "val" else part
                    raise InputError(
                        f"The class {cohort.classes[label]} is too rare: fold {number} has none to {use} on; "
                        + (f"use fewer --folds, {remedy}." if part == "test" else f"{remedy}.")
                    )
                lacking[label, part] += 1
    return [
        f"The {part} split has no image of {cohort.classes[label]} in {count} of {len(folds)} folds."
        for (label, part), count in lacking.items()
    ]


def describe_split(cohort: Cohort) -> str:
    spec, splits = cohort.spec, {sample.split for sample in cohort.samples}
    kept = "repeat images of one eye" if spec.group_repeats else "exact copies"
    if any(sample.patient for sample in cohort.samples):
        kept = f"each patient's images and {kept}"
    together = f"keeping {kept} together"
    if "val" in splits:
        return "the given training, validation and test split"
    held = f"{spec.validation:.0%} of the training images held out for validation"
    if "test" in splits:
        return f"the given test split, with {held}, stratified by class and {together}"
    return f"{spec.folds} stratified folds {together}, with {held}"
