"""A list of images, with whatever the user says about each."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Entry(NamedTuple):
    name: str  # as the table gives it, or relative to the folder
    file: str  # relative to the root; empty if there is no such file
    row: int  # 0 in a folder
    label: str = ""
    patient: str = ""
    split: str = ""
    columns: dict[str, str] = {}  # its subgroups
    cells: dict[str, str] = {}  # of the targets' columns
    namesake: str = ""  # of a missing file: one with another extension


@dataclass
class Listing:
    source: Path
    root: Path
    entries: list[Entry]
    notes: list[str] = field(default_factory=list)

    def path(self, entry: Entry) -> str:
        return entry.file if entry.file.startswith("/") else f"{self.root}/{entry.file}"

    def where(self, entry: Entry) -> str:
        return f"{self.source}, row {entry.row}" if entry.row else str(self.source / entry.name)
