"""A listing: the images of a table or a folder, before their labels are understood."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from uwfmil.cohort.example import Example, ImageFile
from uwfmil.cohort.folders import without_suffix
from uwfmil.cohort.settings import Dataset
from uwfmil.targets.base import Label


class Entry(NamedTuple):
    """One image, with the text that its row or its folders give for it."""

    name: str  # as the table gives it, or relative to the folder
    file: str  # relative to the listing's root; empty if there is no such file
    row: int  # of the table; 0 in a folder
    label: str = ""
    patient: str = ""
    split: str = ""
    covariates: dict[str, str] = {}  # the columns of `by`, and the eye
    cells: dict[str, str] = {}  # the columns that were named as targets
    namesake: str = ""  # if its file is missing, one that differs only in its extension
    possible_patients: dict[str, str] = {}  # the columns that may be the patient, where none surely is
    eye: str = ""  # as in an Example
    visit: str | None = ""  # likewise
    times: dict[str, str] = {}  # the visit column, or else the columns that may tell visits apart
    view: str = ""
    readings: dict[str, str] = {}  # the graders' columns
    follow_up: dict[str, str] = {}  # the columns that give the time to an event


@dataclass
class Listing:
    """The entries of one table or folder, with notes for the user on how it was read."""

    source: Path
    root: Path  # the folder that the entries' files are relative to
    entries: list[Entry]
    notes: list[str] = field(default_factory=list)
    spec: Dataset = field(default_factory=lambda: Dataset(source=""))  # for `predict`: how its images are grouped

    def path(self, entry: Entry) -> str:
        if entry.file.startswith("/"):
            return entry.file
        return f"{self.root}/{entry.file}"

    def example(self, entry: Entry, label: Label | None) -> Example:
        """The example of this one image. Its path is empty if there is no such file."""
        return Example(
            images=(ImageFile(entry.name, self.path(entry) if entry.file else ""),),
            label=label,
            patient=entry.patient,
            covariates=entry.covariates,
            split=entry.split,
            row=entry.row,
            order=without_suffix(entry.file),
            eye=entry.eye,
            visit=entry.visit,
        )

    def where(self, entry: Entry) -> str:
        """The entry's place, for a message."""
        if entry.row:
            return f"{self.source}, row {entry.row}"
        return str(self.source / entry.name)
