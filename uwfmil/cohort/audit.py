"""Checks a data set, and makes its folds. Messages give row numbers, never names: they can end up in a job's log."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.splits import Fold, check_folds, make_folds
from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError, listed
from uwfmil.core.files import Json
from uwfmil.core.iterables import grouped
from uwfmil.core.messages import counted
from uwfmil.imaging.reasons import too_many_rejected
from uwfmil.imaging.repeats import (
    DisjointSets,
    Pair,
    Repeats,
    components,
    equal_pairs,
    find_repeats,
    max_chain,
    members,
)


@dataclass
class Audit:
    """What the checks found, and the folds. Every number in it is an index into the cohort's examples."""

    usable: list[int]
    rejected: list[tuple[str, str]] = field(default_factory=list)  # an image's name, and the reason
    duplicates: list[list[int]] = field(default_factory=list)  # examples with copies or repeats of one eye
    conflicts: list[list[int]] = field(default_factory=list)  # examples with one image and different labels
    groups: list[int] = field(default_factory=list)  # each example's group, which no split or bootstrap of ours cuts
    folds: list[Fold] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # any of which stops a sweep

    def of(self, cohort: Cohort) -> "Audit":
        """For one of several targets: without the examples that have no label for it."""
        folds = []
        for fold in self.folds:
            folds.append({part: cohort.labelled(rows) for part, rows in fold.items()})
        return replace(self, usable=cohort.labelled(self.usable), folds=folds)

    def require_sound(self, name: str) -> None:
        if self.problems:
            raise InputError(f"{name}: {self.problems[0]}")


def audit_table(cohort: Cohort) -> Audit:
    """The checks that need no pixels, for before anything is queued."""
    audit = Audit(usable=list(range(len(cohort.examples))))
    _check_and_split(cohort, audit, copies=_shared_files(cohort), repeats=Repeats([], []))
    return audit


def audit_pixels(cohort: Cohort, facts: Sequence[Json], signatures: Array) -> Audit:
    """All the checks. `facts` and `signatures` have an entry for each of the cohort's images.

    An example is used with whichever of its images are usable, as `predict` would use it.
    """
    owners = cohort.image_owners
    reasons = {image: each["rejected"] for image, each in enumerate(facts) if "rejected" in each}
    usable_images = [image for image in range(len(owners)) if image not in reasons]
    audit = Audit(
        usable=sorted({owners[image] for image in usable_images}),
        rejected=[(cohort.images[image].name, reason) for image, reason in reasons.items()],
    )
    fault = too_many_rejected(list(reasons.values()), len(owners), cohort.spec.max_rejected)
    if fault:
        audit.problems.append(fault)
    incomplete = {owners[image] for image in reasons}.intersection(audit.usable)
    if incomplete:
        audit.notes.append(f"An image cannot be used in {counted(len(incomplete), cohort.unit)}; the others stand in.")

    usable_owners = [owners[image] for image in usable_images]
    copies = equal_pairs([facts[image]["digest"] for image in usable_images])
    repeats = find_repeats(signatures[usable_images])
    _check_and_split(
        cohort,
        audit,
        copies=_between_examples(copies, usable_owners),
        repeats=Repeats(_between_examples(repeats.pairs, usable_owners), _between_examples(repeats.cut, usable_owners)),
    )
    return audit


def _between_examples(image_pairs: Iterable[Pair], owners: Sequence[int]) -> list[Pair]:
    return [(owners[one], owners[other]) for one, other in image_pairs if owners[one] != owners[other]]


def _shared_files(cohort: Cohort) -> list[Pair]:
    return _between_examples(equal_pairs([image.path for image in cohort.images]), cohort.image_owners)


def _check_and_split(cohort: Cohort, audit: Audit, copies: list[Pair], repeats: Repeats) -> None:
    """Fills in the rest of `audit`. `copies` are the pairs of examples that have exactly the same image."""
    count = len(cohort.examples)
    same_patient = equal_pairs([example.patient.casefold() for example in cohort.examples])
    _check_contradictions(cohort, audit, copies, same_patient)

    audit.duplicates = _linked_groups(count, copies + repeats.pairs)
    audit.groups = components(count, same_patient + copies)
    if cohort.spec.group_repeats:
        audit.groups = join_repeats(audit.groups, repeats.pairs)
    try:
        audit.folds = make_folds(cohort, audit.usable, audit.groups)
        audit.notes += check_folds(cohort, audit.folds)
    except InputError as error:
        audit.problems.append(str(error))
    audit.notes += _repeat_notes(cohort, audit, repeats)


def join_repeats(patients: list[int], repeats: Sequence[Pair]) -> list[int]:
    """Each example's group, once the patients who have repeats of one eye are joined.

    `patients` numbers each example's patient. A patient's two eyes can each look like someone else's, so patients make
    chains too. The closest repeats go first, and a chain is cut where it would grow too long.
    """
    eye_of = components(len(patients), repeats)
    links_by_eye = grouped((eye_of[one], (patients[one], patients[other])) for one, other in repeats)
    limit = max_chain(len(set(patients)))
    groups = DisjointSets(len(patients))
    for links in links_by_eye.values():
        linked = {patient for link in links for patient in link}
        joined_size = sum(groups.size(root) for root in {groups.root(patient) for patient in linked})
        if joined_size <= max(limit, len(linked)):
            for one, other in links:
                groups.join(one, other)
    labels = groups.labels()
    return [labels[patient] for patient in patients]


def _check_contradictions(cohort: Cohort, audit: Audit, copies: list[Pair], same_patient: list[Pair]) -> None:
    examples = cohort.examples

    def differing(pairs: list[Pair], value: Callable[[int], object]) -> list[list[int]]:
        """The groups that the pairs link, whose examples do not all have one value."""
        return [group for group in _linked_groups(len(examples), pairs) if len(set(map(value, group))) > 1]

    def label(row: int) -> str:
        return repr(examples[row].label)

    def patient(row: int) -> str:
        return examples[row].patient.casefold()

    def split(row: int) -> str:
        return examples[row].split

    def refuse_unless_allowed(groups: list[list[int]], allowance: str, fault: str) -> None:
        if not groups:
            return
        text = _with_rows(cohort, groups, fault)
        if allowance in cohort.spec.allow:
            audit.notes.append(f"{text}; this was allowed.")
        else:
            audit.problems.append(f"{text}; see `uwfmil check` and correct the data, or pass --allow {allowance}.")

    audit.conflicts = differing(copies, label)
    refuse_unless_allowed(audit.conflicts, "conflicts", "One image has two labels")

    shared_files = differing(_shared_files(cohort), patient)
    refuse_unless_allowed(shared_files, "conflicts", "One file is listed under two patients")

    reported = {tuple(group) for group in shared_files + audit.conflicts}
    shared_copies = [group for group in differing(copies, patient) if tuple(group) not in reported]
    if shared_copies:
        text = _with_rows(cohort, shared_copies, "Two patients have copies of one image")
        audit.notes.append(f"{text}; each copy counts.")

    refuse_unless_allowed(differing(same_patient, split), "overlap", "A patient is in two splits")
    refuse_unless_allowed(differing(copies, split), "overlap", "One image is in two splits")


def _linked_groups(count: int, pairs: list[Pair]) -> list[list[int]]:
    """The groups of two or more that the pairs link."""
    if not pairs:
        return []
    return [group for group in members(components(count, pairs)) if len(group) > 1]


def _with_rows(cohort: Cohort, groups: list[list[int]], fault: str) -> str:
    """The fault, with its count, and the table's rows where it is first found."""
    examples = [cohort.examples[row] for row in groups[0]]
    table_rows = sorted(example.row for example in examples if example.row)
    if table_rows:
        return f"{fault} ({len(groups):,} in all, first in rows {listed(table_rows, 6)})"
    return f"{fault} ({len(groups):,} in all)"


def _repeat_notes(cohort: Cohort, audit: Audit, repeats: Repeats) -> list[str]:
    if not audit.duplicates:
        return []
    note = f"{len(audit.duplicates):,} groups of images look like repeats of one eye."
    across_test = _count_cut(audit, "test")
    if across_test:
        note += f" {across_test:,} of them lie on both sides of a test split, which can flatter scores."
        if cohort.examples[0].split:
            note += " The given split stays as it is."
        elif not cohort.spec.group_repeats:
            note += " Leave out --no-group-repeats to keep each in one fold."
    if any(example.split == "val" for example in cohort.examples):
        across_validation = _count_cut(audit, "val")
        if across_validation:
            note += f" {across_validation:,} lie both in the given validation split and outside it."
    notes = [note]

    apart = sum(audit.groups[one] != audit.groups[other] for one, other in repeats.pairs + repeats.cut)
    if apart and cohort.spec.group_repeats:
        notes.append(
            f"Some look-alikes form chains too long to be one eye. These were cut, so {apart:,} pairs of look-alikes "
            "can lie in different folds."
        )
    return notes


def _count_cut(audit: Audit, part: str) -> int:
    """How many groups of repeats lie partly inside that part of some fold, and partly outside it."""
    parts = [set(fold[part]) for fold in audit.folds]
    count = 0
    for group in audit.duplicates:
        if any(0 < len(rows.intersection(group)) < len(group) for rows in parts):
            count += 1
    return count
