"""A labelled data set: what its table or folders say, before any pixel is read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from uwfmil.cohort import presets
from uwfmil.cohort.entries import Entry, Listing
from uwfmil.cohort.example import Example, ImageFile
from uwfmil.cohort.eyes import EYE
from uwfmil.cohort.folders import list_images, without_suffix
from uwfmil.cohort.listing import read_listing
from uwfmil.cohort.outcomes import Labelled, flag_writer, read_labels, targets_of
from uwfmil.cohort.settings import Dataset
from uwfmil.core.errors import InputError, listed
from uwfmil.core.files import Json
from uwfmil.imaging.reasons import NO_FILE, Reason, Why
from uwfmil.targets.base import Label, Target
from uwfmil.targets.labels import plain_flag, spelling
from uwfmil.targets.registry import TARGETS


@dataclass(frozen=True)
class Cohort:
    spec: Dataset
    classes: list[str]
    task: str
    examples: list[Example]
    left_out: list[tuple[str, str]] = field(default_factory=list)  # image and reason
    notes: list[str] = field(default_factory=list)
    unlisted: list[str] = field(default_factory=list)
    several_targets: dict[str, Json] = field(default_factory=dict)  # each target's task, classes and columns
    columns: list[str] = field(default_factory=list)  # that hold its labels, where they were named as targets
    left_out_patients: dict[str, str] = field(default_factory=dict)  # by image

    @property
    def target(self) -> Target:
        return TARGETS[self.task](self.classes)

    @cached_property
    def by_target(self) -> dict[str, "Cohort"]:
        """Each has all the examples, so that row numbers mean the same in all. A lone target's name is empty."""
        return {name: self._of(name) for name in self.several_targets} or {"": self}

    def _of(self, name: str) -> "Cohort":
        examples = [example._replace(label=example.label[name]) for example in self.examples]
        reason = str(Reason(Why.DROPPED, f"no label for {name}"))
        left_out = [*self.left_out, *((example.name, reason) for example in examples if example.label is None)]
        return replace(self, examples=examples, left_out=left_out, several_targets={}, **self.several_targets[name])

    def labelled(self, rows: Iterable[int] | None = None) -> list[int]:
        every = range(len(self.examples)) if rows is None else rows
        return [row for row in every if self.examples[row].label is not None]

    def labels(self, rows: Iterable[int] | None = None) -> list[Label]:
        return [self.examples[row].label for row in self.labelled(rows)]

    def patients(self, rows: Iterable[int]) -> set[str]:
        """Those that are known."""
        return {self.examples[row].patient.casefold() for row in rows} - {""}

    def describe(self, rows: Sequence[int] | None = None) -> str:
        labels = self.labels(rows)
        return f"{len(labels):,} images, {self.target.describe(labels)}"

    def to_json(self) -> Json:
        content = {name: getattr(self, name) for name in self.__dataclass_fields__}
        # Neither files that are not in the table, nor fields that it has no use for, may make a study look changed.
        content["several"] = content.pop("several_targets")
        optional = ("several", "columns", "left_out_patients")
        content = {name: value for name, value in content.items() if value or name not in optional}
        content["samples"] = [example.to_json() for example in content.pop("examples")]
        return {**content, "spec": self.spec.model_dump(), "unlisted": []}

    @classmethod
    def from_json(cls, content: Json) -> "Cohort":
        fields = {**content, "spec": Dataset(**content["spec"])}
        examples = [Example.from_json(values) for values in fields.pop("samples")]
        several_targets = fields.pop("several", {})
        return cls(**fields, examples=examples, several_targets=several_targets)


def read_any_listing(spec: Dataset, *, labelled: bool) -> Listing:
    return presets.read_preset(spec) if spec.preset else read_listing(spec, labelled=labelled)


def read_cohort(spec: Dataset, *, strict: bool = True, name: str = "NAME") -> Cohort:
    """Unless `strict`, some rows may have no file. `name` is the data set's, for the flags that messages give."""
    spec = presets.with_defaults(spec)
    listing = read_any_listing(spec, labelled=True)
    targets, found = targets_of(listing, spec), {}
    for key, how in targets.items():
        source, flag = (
            (f"{spec.source}, {key}", flag_writer(name, key)) if len(targets) > 1 else (spec.source, plain_flag)
        )
        gaps = bool(how.columns) or EYE in (spec.image_column or "")
        found[key] = read_labels(listing, how, source or "", flag, gaps=gaps)
    pairs, left_out = _with_labels(listing, found)
    missing = [entry for entry, _ in pairs if not entry.file]
    if missing and ((strict and "missing" not in spec.allow) or len(missing) == len(pairs)):
        raise _no_files(listing, missing, len(pairs))
    left_out += [(entry.name, str(_why_missing(entry))) for entry in missing]
    examples, repeated = _examples(listing, [pair for pair in pairs if pair[0].file])
    unlisted = [] if spec.preset else _files_without_rows(listing, bool(spec.image_root))
    gone = {name for name, _ in left_out + repeated}
    cohort = partial(
        Cohort,
        spec,
        examples=examples,
        left_out=left_out + repeated,
        notes=listing.notes,
        unlisted=unlisted,
        left_out_patients={each.name: each.patient for each in listing.entries if each.patient and each.name in gone},
    )
    kinds: dict[str, Json] = {
        key: {"task": each.target.task, "classes": each.target.classes, "columns": targets[key].columns}
        for key, each in found.items()
    }
    return cohort([], "", several_targets=kinds) if len(kinds) > 1 else cohort(**next(iter(kinds.values())))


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


def _examples(listing: Listing, pairs: list[tuple[Entry, Label]]) -> tuple[list[Example], list[tuple[str, str]]]:
    examples: dict[tuple[str, ...], Example] = {}
    repeated = []
    for entry, label in sorted(pairs, key=lambda pair: (pair[0].file, repr(pair[1]))):
        example = Example(
            images=(ImageFile(entry.name, listing.path(entry)),),
            label=label,
            patient=entry.patient,
            covariates=entry.columns,
            split=entry.split,
            row=entry.row,
            order=without_suffix(entry.file),
        )
        if examples.setdefault((entry.file, repr(label), entry.patient, entry.split), example) is not example:
            repeated.append((entry.name, str(Reason(Why.REPEATED, "an earlier row says the same"))))
    return list(examples.values()), repeated


def _files_without_rows(listing: Listing, whole_root: bool) -> list[str]:
    """Images that the table does not name, under the image root or else in the folders that it draws from."""
    named = {each.file for each in listing.entries if each.file and each.row and not each.file.startswith(("/", ".."))}
    if whole_root:
        return [file for file in list_images(listing.root) if file not in named] if named else []
    tops = sorted({file[: file.find("/") + 1] for file in named})
    found = (top + file for top in tops for file in list_images(listing.root / top, deep=bool(top)))
    return [file for file in found if file not in named]
