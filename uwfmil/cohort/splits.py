"""Stratified, grouped splits of examples.

They depend on names, labels and one seed, and not on the order of rows or on a library's version.
"""

from collections import Counter
from collections.abc import Sequence

from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.given_splits import PARTS
from uwfmil.core.errors import InputError
from uwfmil.core.iterables import grouped
from uwfmil.core.keys import key_of

Fold = dict[str, list[int]]  # train, val and test, as indices of examples
Group = tuple[str, Sequence[int]]  # examples that stay together: a name for them, and their classes

MAX_STRATA = 10_000  # more than any target has
MAX_NOTES = 8


def stratified_parts(groups: Sequence[Group], shares: Sequence[float], seed: object, min_classes: int) -> list[int]:
    """The part that each group goes to. Large groups go first, each to the part that lacks its classes most.

    This is Webster's apportionment: single examples split two ways give round(share × n) of each class.
    """

    def largest_first(index: int) -> tuple[int, str]:
        name, labels = groups[index]
        return -len(labels), key_of(seed, name)

    order = sorted(range(len(groups)), key=largest_first)
    totals = Counter(label for _, labels in groups for label in labels)
    # Most groups have one of a few lists of labels, so each list is counted once.
    distinct = {tuple(labels) for _, labels in groups}
    tallies = {labels: sorted(Counter(labels).items()) for labels in distinct}

    part_of = [0] * len(groups)
    part_classes: list[Counter[int]] = [Counter() for _ in shares]
    part_sizes = [0] * len(shares)
    for index in order:
        tally = tallies[tuple(groups[index][1])]
        fullness = []
        for classes, size, share in zip(part_classes, part_sizes, shares, strict=True):
            by_class = sum([n * (classes[label] + n / 2) / totals[label] for label, n in tally]) / share
            fullness.append((round(by_class, 12), size / share))
        part = fullness.index(min(fullness))
        part_of[index] = part
        for label, n in tally:
            part_classes[part][label] += n
            part_sizes[part] += n

    # Rounding can leave a part without a rare class. The smallest group that can be spared then moves to it.
    for part, classes in enumerate(part_classes):
        for index in reversed(order):
            if len(classes) >= min(min_classes, len(totals)):
                break
            counts = Counter(groups[index][1])
            donor = part_classes[part_of[index]]
            brings_a_class = bool(counts.keys() - classes.keys())
            if brings_a_class and all(donor[label] > n for label, n in counts.items()):
                donor.subtract(counts)
                classes.update(counts)
                part_of[index] = part
    return part_of


def make_folds(cohort: Cohort, usable: Sequence[int], group_of: Sequence[int]) -> list[Fold]:
    """`group_of` gives each example's group, which is never cut. All of a cohort's targets share these folds."""
    spec = cohort.spec
    folds = _given_split(cohort, usable)
    if not folds:
        for test in _test_sets(cohort, usable, group_of):
            folds.append({"train": sorted(set(usable) - set(test)), "val": [], "test": test})

    shares = [1 - spec.validation, spec.validation]
    min_classes = MAX_STRATA if cohort.several_targets else 2
    for number, fold in enumerate(folds):
        if not fold["val"]:
            fold["train"], fold["val"] = _divide(cohort, fold["train"], group_of, shares, number, min_classes)
    return folds


def has_given_folds(cohort: Cohort) -> bool:
    return cohort.examples[0].split not in ("", *PARTS)


def _given_split(cohort: Cohort, usable: Sequence[int]) -> list[Fold]:
    """The one fold of a data set that comes divided into train and test; otherwise none."""
    given = grouped((cohort.examples[row].split, row) for row in usable)
    if given.keys().isdisjoint(PARTS):
        return []
    if "train" not in given or "test" not in given:
        raise InputError("The given split needs train and test images; add them, or pass --split-column=''")
    return [{part: given.get(part, []) for part in PARTS}]


def _test_sets(cohort: Cohort, usable: Sequence[int], group_of: Sequence[int]) -> list[list[int]]:
    if not has_given_folds(cohort):
        shares = [1 / cohort.spec.folds] * cohort.spec.folds
        return _divide(cohort, usable, group_of, shares, "folds", MAX_STRATA)
    given = grouped((cohort.examples[row].split, row) for row in usable)
    names = {example.split for example in cohort.examples}
    in_order = sorted(names, key=lambda name: (len(name), name))  # 10 comes after 9
    return [given.get(name, []) for name in in_order]


def _strata(cohort: Cohort, rows: Sequence[int]) -> dict[int, list[int]]:
    """Each example's strata under every target, with each target's numbered apart."""
    strata: dict[int, list[int]] = {row: [] for row in rows}
    for number, one_target in enumerate(cohort.by_target.values()):
        labelled = one_target.labelled(rows)
        if not labelled:
            continue
        for row, row_strata in zip(labelled, one_target.target.strata(one_target.labels(labelled)), strict=True):
            strata[row] += [number * MAX_STRATA + stratum for stratum in row_strata]
    return strata


def _divide(
    cohort: Cohort, rows: Sequence[int], group_of: Sequence[int], shares: list[float], salt: object, min_classes: int
) -> list[list[int]]:
    """The examples in parts of those shares, with each group whole."""
    strata = _strata(cohort, rows)
    rows_by_group = list(grouped((group_of[row], row) for row in rows).values())
    groups: list[Group] = []
    for group_rows in rows_by_group:
        name = min(cohort.examples[row].order for row in group_rows)
        groups.append((name, [stratum for row in group_rows for stratum in strata[row]]))

    part_of = stratified_parts(groups, shares, (cohort.spec.split_seed, salt), min_classes)
    parts: list[list[int]] = [[] for _ in shares]
    for group_rows, part in zip(rows_by_group, part_of, strict=True):
        parts[part] += group_rows
    return [sorted(part) for part in parts]


def check_folds(cohort: Cohort, folds: list[Fold]) -> list[str]:
    """Refuses a split that cannot be trained on, and returns notes on one that leaves a metric undefined."""
    notes = []
    for name, one_target in cohort.by_target.items():
        prefix = f"{name}: " if name else ""
        gaps = _missing_classes(one_target, folds, prefix)
        for (label, part), count in list(gaps.items())[:MAX_NOTES]:
            notes.append(f"{prefix}The {part} split has no image of {label} in {count} of {len(folds)} folds.")
        if len(gaps) > MAX_NOTES:
            notes.append(f"{prefix}There are {len(gaps) - MAX_NOTES} more such gaps.")
    return notes


def _missing_classes(cohort: Cohort, folds: list[Fold], prefix: str) -> Counter[tuple[str, str]]:
    """For each class and part, in how many folds that part lacks the class. Refuses a gap that training cannot bear."""
    target = cohort.target
    all_labels = cohort.labels(row for part in PARTS for row in folds[0][part])
    classes = [label for label, count in target.tally(all_labels).items() if count]
    gaps: Counter[tuple[str, str]] = Counter()
    for number, fold in enumerate(folds):
        for part in PARTS:
            labels = cohort.labels(fold[part])
            # A given test set cannot be mended, so any will do that is not empty.
            is_given_test = part == "test" and cohort.examples[0].split and labels
            fault = target.split_fault(part, labels, all_labels)
            if fault and not is_given_test:
                raise InputError(f"{prefix}The {part} part of fold {number} {fault}; {_remedy(cohort, part)}.")
            tally = target.tally(labels)
            gaps.update((label, part) for label in classes if not tally[label])
    return gaps


def _remedy(cohort: Cohort, part: str) -> str:
    remedy = "add images, merge classes with --map, or --drop one"
    if cohort.target.needs_time:
        remedy = "add patients who had the event"
        if part == "val":
            remedy += ", or raise the data set's `validation`"
    if part == "test" and not cohort.examples[0].split:
        remedy = f"use fewer --folds, {remedy}"
    if len(cohort.classes) > 12:
        remedy += ", or if the labels are measurements, pass --task regression"
    return remedy


def describe_split(cohort: Cohort) -> str:
    """A phrase for messages and for a report's Methods."""
    spec = cohort.spec
    given = {example.split for example in cohort.examples}
    if "val" in given:
        return "the given training, validation and test split"

    kept = "repeat images of one eye" if spec.group_repeats else "exact copies"
    if any(example.patient for example in cohort.examples):
        kept = f"each patient's images and {kept}"
    together = f"keeping {kept} together"
    held_out = f"{spec.validation:.0%} of the training {cohort.unit}s held out for validation"
    if has_given_folds(cohort):
        test_split = f"the {len(given)} given folds"
    elif "test" in given:
        test_split = "the given test split"
    else:
        return f"{spec.folds} stratified folds {together}, with {held_out}"
    strata = dict.fromkeys(one_target.target.stratified_by() for one_target in cohort.by_target.values())
    return f"{test_split}, with {held_out}, stratified by {' and '.join(strata)} and {together}"
