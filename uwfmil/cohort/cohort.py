"""A labelled data set: what its table or folders say, before any pixel is read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

from uwfmil.cohort import presets
from uwfmil.cohort.entries import Entry, Listing
from uwfmil.cohort.eyes import EYE
from uwfmil.cohort.folders import list_images, without_suffix
from uwfmil.cohort.listing import read_listing
from uwfmil.cohort.outcomes import Labelled, flagger, read_labels, targets_of
from uwfmil.cohort.settings import Dataset
from uwfmil.core.errors import InputError, listed
from uwfmil.core.files import Json
from uwfmil.imaging.reasons import NO_FILE, Reason, Why
from uwfmil.targets.base import Label, Target
from uwfmil.targets.labels import plain_flag, spelling
from uwfmil.targets.registry import TARGETS


class Sample(NamedTuple):
    name: str
    path: str
    order: str  # what splits are drawn from: the same however the table spells the path, wherever the data is
    row: int
    label: Label  # with several targets, one for each by name; None where a target has none
    patient: str
    split: str
    columns: dict[str, str]
    first_path: str = ""  # where a sweep first saw it, if it has moved since


@dataclass(frozen=True)
class Cohort:
    spec: Dataset
    classes: list[str]
    task: str
    samples: list[Sample]
    left_out: list[tuple[str, str]] = field(default_factory=list)  # image and reason
    notes: list[str] = field(default_factory=list)
    unlisted: list[str] = field(default_factory=list)
    several: dict[str, Json] = field(default_factory=dict)  # each target's task, classes and columns
    columns: list[str] = field(default_factory=list)  # that hold its labels, where they were named as targets
    left_out_patients: dict[str, str] = field(default_factory=dict)  # by image

    @property
    def target(self) -> Target:
        return TARGETS[self.task](self.classes)

    @cached_property
    def by_target(self) -> dict[str, "Cohort"]:
        """Each has all the samples, so that row numbers mean the same in all. A lone target's name is empty."""
        return {name: self._of(name) for name in self.several} or {"": self}

    def _of(self, name: str) -> "Cohort":
        samples = [sample._replace(label=sample.label[name]) for sample in self.samples]
        reason = str(Reason(Why.DROPPED, f"no label for {name}"))
        left_out = [*self.left_out, *((sample.name, reason) for sample in samples if sample.label is None)]
        return replace(self, samples=samples, left_out=left_out, several={}, **self.several[name])

    def labelled(self, rows: Iterable[int] | None = None) -> list[int]:
        every = range(len(self.samples)) if rows is None else rows
        return [row for row in every if self.samples[row].label is not None]

    def labels(self, rows: Iterable[int] | None = None) -> list[Label]:
        return [self.samples[row].label for row in self.labelled(rows)]

    def patients(self, rows: Iterable[int]) -> set[str]:
        """Those that are known."""
        return {self.samples[row].patient.casefold() for row in rows} - {""}

    def describe(self, rows: Sequence[int] | None = None) -> str:
        labels = self.labels(rows)
        return f"{len(labels):,} images, {self.target.describe(labels)}"

    def to_json(self) -> Json:
        content = {name: getattr(self, name) for name in self.__dataclass_fields__}
        # Neither files that are not in the table, nor fields that it has no use for, may make a study look changed.
        optional = ("several", "columns", "left_out_patients")
        content = {name: value for name, value in content.items() if value or name not in optional}
        content["samples"] = [sample if sample.first_path else sample[:-1] for sample in self.samples]
        return {**content, "spec": self.spec.model_dump(), "unlisted": []}

    @classmethod
    def from_json(cls, content: Json) -> "Cohort":
        samples = [Sample(*values) for values in content["samples"]]
        return cls(**{**content, "spec": Dataset(**content["spec"]), "samples": samples})


def read_any_listing(spec: Dataset, *, labelled: bool) -> Listing:
    return presets.read_preset(spec) if spec.preset else read_listing(spec, labelled=labelled)


def read_cohort(spec: Dataset, *, strict: bool = True, name: str = "NAME") -> Cohort:
    """Unless `strict`, some rows may have no file. `name` is the data set's, for the flags that messages give."""
    spec = presets.with_defaults(spec)
    listing = read_any_listing(spec, labelled=True)
    targets, found = targets_of(listing, spec), {}
    for key, how in targets.items():
        source, flag = (f"{spec.source}, {key}", flagger(name, key)) if len(targets) > 1 else (spec.source, plain_flag)
        gaps = bool(how.columns) or EYE in (spec.image_column or "")
        found[key] = read_labels(listing, how, source or "", flag, gaps=gaps)
    pairs, left_out = _with_labels(listing, found)
    missing = [entry for entry, _ in pairs if not entry.file]
    if missing and ((strict and "missing" not in spec.allow) or len(missing) == len(pairs)):
        raise _no_files(listing, missing, len(pairs))
    left_out += [(entry.name, str(_why_missing(entry))) for entry in missing]
    samples, repeated = _samples(listing, [pair for pair in pairs if pair[0].file])
    unlisted = [] if spec.preset else _files_without_rows(listing, bool(spec.image_root))
    gone = {name for name, _ in left_out + repeated}
    cohort = partial(
        Cohort,
        spec,
        samples=samples,
        left_out=left_out + repeated,
        notes=listing.notes,
        unlisted=unlisted,
        left_out_patients={each.name: each.patient for each in listing.entries if each.patient and each.name in gone},
    )
    kinds: dict[str, Json] = {
        key: {"task": each.target.task, "classes": each.target.classes, "columns": targets[key].columns}
        for key, each in found.items()
    }
    return cohort([], "", several=kinds) if len(kinds) > 1 else cohort(**next(iter(kinds.values())))


def _with_labels(
    listing: Listing, found: dict[str, Labelled]
) -> tuple[list[tuple[Entry, Label]], list[tuple[str, str]]]:
    """The entries that have a label for any target, and the reasons of the others."""
    pairs, left_out, first = [], [], next(iter(found.values()))
    for index, entry in enumerate(listing.entries):
        labels = {key: each.labels[index] for key, each in found.items()}
        if all(label is None for label in labels.values()):
            left_out.append((entry.name, str(Reason(Why.DROPPED, f"label {spelling(first.texts[index]) or 'empty'}"))))
        else:
            pairs.append((entry, labels if len(found) > 1 else first.labels[index]))
    return pairs, left_out


def _why_missing(entry: Entry) -> Reason:
    return NO_FILE._replace(remedy=f"for {entry.namesake}, pass --any-extension") if entry.namesake else NO_FILE


def _no_files(listing: Listing, missing: list[Entry], total: int) -> InputError:
    fault = f"{listing.where(missing[0])}: there is no image {missing[0].name} under {listing.root}"
    fault += f" ({len(missing):,} of {total:,} rows have no file)"
    if others := [f"{entry.namesake} for {entry.name}" for entry in missing if entry.namesake]:
        return InputError(f"{fault}, but there is {listed(others, 3)}; to use those, pass --any-extension")
    rest = "" if len(missing) == total else ", or leave them out with --allow missing"
    return InputError(f"{fault}; mend the rows or give --image-root{rest}.")


def _samples(listing: Listing, pairs: list[tuple[Entry, Label]]) -> tuple[list[Sample], list[tuple[str, str]]]:
    samples: dict[tuple[str, ...], Sample] = {}
    repeated = []
    for entry, label in sorted(pairs, key=lambda pair: (pair[0].file, repr(pair[1]))):
        path, order = listing.path(entry), without_suffix(entry.file)
        sample = Sample(entry.name, path, order, entry.row, label, entry.patient, entry.split, entry.columns)
        if samples.setdefault((entry.file, repr(label), entry.patient, entry.split), sample) is not sample:
            repeated.append((entry.name, str(Reason(Why.REPEATED, "an earlier row says the same"))))
    return list(samples.values()), repeated


def _files_without_rows(listing: Listing, whole_root: bool) -> list[str]:
    """Images that the table does not name, under the image root or else in the folders that it draws from."""
    named = {each.file for each in listing.entries if each.file and each.row and not each.file.startswith(("/", ".."))}
    if whole_root:
        return [file for file in list_images(listing.root) if file not in named] if named else []
    tops = sorted({file[: file.find("/") + 1] for file in named})
    found = (top + file for top in tops for file in list_images(listing.root / top, deep=bool(top)))
    return [file for file in found if file not in named]
