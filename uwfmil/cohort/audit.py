"""What is wrong with a data set. Messages give row numbers, never names: they can end up in a job's log."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.splits import Fold, check_folds, make_folds
from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError, listed
from uwfmil.core.files import Json
from uwfmil.imaging.reasons import too_many_rejected
from uwfmil.imaging.repeats import components, equal_pairs, members, similar_pairs


@dataclass
class Audit:
    usable: list[int]
    rejected: list[tuple[str, str]] = field(default_factory=list)
    duplicates: list[list[int]] = field(default_factory=list)
    conflicts: list[list[int]] = field(default_factory=list)
    groups: list[int] = field(default_factory=list)  # for each example: never cut by our splits or the bootstrap
    folds: list[Fold] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def of(self, cohort: Cohort) -> "Audit":
        """As one of the targets sees it: without the images that have no label for it."""
        folds = [{part: cohort.labelled(rows) for part, rows in fold.items()} for fold in self.folds]
        return replace(self, usable=cohort.labelled(self.usable), folds=folds)

    def require_sound(self, name: str) -> None:
        if self.problems:
            raise InputError(f"{name}: {self.problems[0]}")


def audit_table(cohort: Cohort) -> Audit:
    """The checks that need no pixels, for before anything is queued."""
    return _audit(cohort, Audit(list(range(len(cohort.examples)))), [s.image.path for s in cohort.examples], [])


def audit_pixels(cohort: Cohort, facts: Sequence[Json], signatures: Array) -> Audit:
    usable = [index for index, fact in enumerate(facts) if "rejected" not in fact]
    rejected = [
        (s.name, fact["rejected"]) for s, fact in zip(cohort.examples, facts, strict=True) if "rejected" in fact
    ]
    result = Audit(usable, rejected)
    reasons = [reason for _, reason in rejected]
    if fault := too_many_rejected(reasons, len(facts), cohort.spec.max_rejected):
        result.problems.append(fault)
    near = [(usable[one], usable[other]) for one, other in similar_pairs(signatures[usable])]
    return _audit(cohort, result, [fact.get("digest", "") for fact in facts], near)


def _audit(cohort: Cohort, result: Audit, contents: Sequence[str], near: list[tuple[int, int]]) -> Audit:
    examples, count = cohort.examples, len(cohort.examples)
    copies = equal_pairs(contents)
    patients = equal_pairs([example.patient.casefold() for example in examples])
    result.duplicates = _groups(count, copies + near)
    result.groups = components(count, patients + copies + (near if cohort.spec.group_repeats else []))

    def differing(pairs: list[tuple[int, int]], value: Callable[[int], object]) -> list[list[int]]:
        return [group for group in _groups(count, pairs) if len({value(item) for item in group}) > 1]

    result.conflicts = differing(copies, lambda i: repr(examples[i].label))
    _flag(cohort, result, result.conflicts, "conflicts", "One image has two labels")
    files = differing(
        equal_pairs([example.image.path for example in examples]), lambda i: examples[i].patient.casefold()
    )
    _flag(cohort, result, files, "conflicts", "One file is listed under two patients")
    twins = differing(copies, lambda i: examples[i].patient.casefold())
    if twins := [group for group in twins if group not in files and group not in result.conflicts]:
        result.notes.append(f"{_told(cohort, twins, 'Two patients have copies of one image')}; each copy counts.")
    _flag(cohort, result, differing(patients, lambda i: examples[i].split), "overlap", "A patient is in two splits")
    _flag(cohort, result, differing(copies, lambda i: examples[i].split), "overlap", "One image is in two splits")
    try:
        result.folds = make_folds(cohort, result.usable, result.groups)
        result.notes += check_folds(cohort, result.folds)
    except InputError as error:
        result.problems.append(str(error))
    result.notes += _repeat_notes(cohort, result)
    return result


def _groups(count: int, pairs: list[tuple[int, int]]) -> list[list[int]]:
    return [group for group in members(components(count, pairs)) if len(group) > 1] if pairs else []


def _told(cohort: Cohort, groups: list[list[int]], fault: str) -> str:
    rows = sorted(cohort.examples[item].row for item in groups[0] if cohort.examples[item].row)
    return f"{fault} ({len(groups):,} in all" + (f", first in rows {listed(rows, 6)})" if rows else ")")


def _flag(cohort: Cohort, result: Audit, groups: list[list[int]], allowance: str, fault: str) -> None:
    if not groups:
        return
    text = _told(cohort, groups, fault)
    if allowance in cohort.spec.allow:
        result.notes.append(f"{text}; this was allowed.")
    else:
        result.problems.append(f"{text}; see `uwfmil check` and correct the data, or pass --allow {allowance}.")


def _repeat_notes(cohort: Cohort, result: Audit) -> list[str]:
    if not result.duplicates:
        return []
    tests = [set(fold["test"]) for fold in result.folds]
    cut = sum(any(0 < len(test.intersection(group)) < len(group) for test in tests) for group in result.duplicates)
    note = f"{len(result.duplicates):,} groups of images look like repeats of one eye."
    if cut:
        remedy = "" if cohort.examples[0].split else " Pass --group-repeats to keep each in one fold."
        note += f" {cut:,} of them lie on both sides of a test split, which can flatter scores.{remedy}"
    return [note]
