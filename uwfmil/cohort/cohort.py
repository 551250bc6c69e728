"""A labelled data set: what its table or folders say, before any pixel is read."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from uwfmil.cohort import labels, presets
from uwfmil.cohort.folders import list_images, without_suffix
from uwfmil.cohort.listing import Entry, Listing, read_listing
from uwfmil.core.errors import InputError, listed
from uwfmil.core.files import Json
from uwfmil.core.settings import Dataset, Task


class Sample(NamedTuple):
    name: str
    path: str
    order: str  # what splits are drawn from: the same however the table spells the path, wherever the data is
    row: int
    label: int
    patient: str
    split: str
    columns: dict[str, str]


@dataclass(frozen=True)
class Cohort:
    spec: Dataset
    classes: list[str]
    task: Task
    samples: list[Sample]
    left_out: list[tuple[str, str]] = field(default_factory=list)  # image and reason
    notes: list[str] = field(default_factory=list)
    unlisted: list[str] = field(default_factory=list)

    def describe(self, rows: Sequence[int] | None = None) -> str:
        counts = Counter(self.samples[row].label for row in (range(len(self.samples)) if rows is None else rows))
        named = [f"{name} {counts[index]:,}" for index, name in enumerate(self.classes)]
        positive = f"; {self.classes[1]} is the positive class" if self.task == "binary" else ""
        return (
            f"{counts.total():,} images, {self.task} "
            f"({(' < ' if self.task == 'graded' else ', ').join(named)}){positive}"
        )

    def to_json(self) -> Json:
        # Files that are not in the table must not make a study look changed.
        return {**vars(self), "spec": self.spec.model_dump(), "unlisted": []}

    @classmethod
    def from_json(cls, content: Json) -> "Cohort":
        samples = [Sample(*values) for values in content["samples"]]
        return cls(**{**content, "spec": Dataset(**content["spec"]), "samples": samples})


NO_FILE = "missing: no such file"


def read_any_listing(spec: Dataset, *, labelled: bool) -> Listing:
    return presets.read_preset(spec) if spec.preset else read_listing(spec, labelled=labelled)


def read_cohort(spec: Dataset, *, strict: bool = True) -> Cohort:
    """Unless `strict`, some rows may have no file."""
    spec = presets.with_defaults(spec)
    listing = read_any_listing(spec, labelled=True)
    entries, left_out = _relabelled(listing, spec)
    classes, task = labels.classes_and_task([entry.label for entry in entries], spec)
    numbers = class_numbers(listing, entries, classes)
    missing = [entry for entry in entries if not entry.file]
    if missing and ((strict and "missing" not in spec.allow) or len(missing) == len(entries)):
        raise InputError(
            f"{listing.where(missing[0])}: there is no image {missing[0].name} under {listing.root} "
            f"({len(missing):,} of {len(entries):,} rows have no file); "
            "mend the rows, give --image-root, or leave them out with --allow missing."
        )
    left_out += [(entry.name, NO_FILE) for entry in missing]
    samples = []
    seen: set[tuple[object, ...]] = set()
    for entry, number in sorted(zip(entries, numbers, strict=True), key=lambda pair: (pair[0].file, pair[1])):
        if (said := (entry.file, number, entry.patient, entry.split)) in seen and entry.file:
            left_out.append((entry.name, "repeated: an earlier row says the same"))
        elif entry.file:
            seen.add(said)
            samples.append(_sample(listing, entry, number))
    unlisted = [] if spec.preset else _files_without_rows(listing, bool(spec.image_root))
    return Cohort(spec, classes, task, samples, left_out, listing.notes, unlisted)


def _files_without_rows(listing: Listing, whole_root: bool) -> list[str]:
    """Images that the table does not name, under the image root or else in the folders that it draws from."""
    named = {
        entry.file for entry in listing.entries if entry.file and entry.row and not entry.file.startswith(("/", ".."))
    }
    if whole_root:
        return [file for file in list_images(listing.root) if file not in named] if named else []
    tops = sorted({file[: file.find("/") + 1] for file in named})
    return [
        top + file
        for top in tops
        for file in list_images(listing.root / top, deep=bool(top))
        if top + file not in named
    ]


def _sample(listing: Listing, entry: Entry, label: int) -> Sample:
    order = without_suffix(entry.file)
    return Sample(entry.name, listing.path(entry), order, entry.row, label, entry.patient, entry.split, entry.columns)


def _relabelled(listing: Listing, spec: Dataset) -> tuple[list[Entry], list[tuple[str, str]]]:
    kept, left_out = [], []
    for entry, label in zip(listing.entries, labels.mapped([e.label for e in listing.entries], spec), strict=True):
        if label is None:
            left_out.append((entry.name, f"dropped: label {labels.spelling(entry.label) or 'empty'}"))
        elif not label:
            raise InputError(f"{listing.where(entry)}: the label is empty; fill it in, or pass --drop ''.")
        else:
            kept.append(entry._replace(label=label))
    return kept, left_out


def class_numbers(listing: Listing, entries: list[Entry], classes: list[str]) -> list[int]:
    known = {labels.identity(name): number for number, name in enumerate(classes)}
    numbers = {label: known.get(labels.identity(label), -1) for label in {entry.label for entry in entries}}
    for entry in entries:
        if numbers[entry.label] < 0:
            raise InputError(
                f"{listing.where(entry)}: the label {entry.label} is not one of {listed(classes)}; "
                "correct it, or use --map or --drop."
            )
    return [numbers[entry.label] for entry in entries]


def crossed(spec: Dataset, train: Cohort, test: Cohort) -> Cohort:
    """Trains on one data set and tests on another. Where either has a given split, its sides are kept to."""
    if [labels.identity(name) for name in train.classes] != [labels.identity(name) for name in test.classes]:
        raise InputError(
            f"{spec.train_on} has the classes {listed(train.classes)} and {spec.test_on} has "
            f"{listed(test.classes)}; make them the same with map and classes."
        )

    def moved(sample: Sample, source: str | None, split: str) -> Sample:
        # Two hospitals can both have a patient 1 and an image 1.jpg.
        patient = f"{source}/{sample.patient}" if sample.patient else ""
        return sample._replace(order=f"{source}/{sample.order}", patient=patient, split=split)

    samples = [moved(s, spec.train_on, s.split or "train") for s in train.samples if s.split != "test"]
    samples += [moved(s, spec.test_on, "test") for s in test.samples if s.split in ("", "test")]
    inherited = train.spec.model_dump(include={"validation", "split_seed", "group_repeats", "max_rejected", "allow"})
    spec = spec.model_copy(update={name: v for name, v in inherited.items() if name not in spec.model_fields_set})
    note = f"Trained on {spec.train_on} and tested on {spec.test_on}."
    return replace(
        train, spec=spec, samples=samples, left_out=train.left_out + test.left_out, unlisted=[], notes=[note]
    )
