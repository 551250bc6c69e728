"""The labelled images that a run is scored on, and the record by which a later sweep knows them again."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array, read_arrays, write_arrays
from uwfmil.core.config import Settings
from uwfmil.core.keys import hash_file, key_of
from uwfmil.core.messages import counted
from uwfmil.imaging.repeats import found_among
from uwfmil.shards import PRIVATE
from uwfmil.targets.base import Target
from uwfmil.targets.registry import TARGETS

RECORD = Path(PRIVATE, "probed.safetensors")


class ProbeSet(Settings):
    task: str
    classes: list[str]
    paths: list[str]
    hashes: list[str]
    labels: list[int]
    groups: list[int]  # a patient's images and an eye's repeats, which are left out together

    @property
    def target(self) -> Target:
        return TARGETS[self.task](self.classes)

    def key(self) -> str:
        return key_of(self.model_dump(exclude={"paths"}))


class Probed(NamedTuple):
    """The images whose labels had a say in an encoder: its own probe's, and those of the run that it started from."""

    hashes: list[str]
    patients: list[str]
    signatures: Array

    @classmethod
    def read(cls, run: Path | None) -> "Probed | None":
        if not (run and (run / RECORD).is_file()):
            return None
        arrays, about = read_arrays(run / RECORD)
        return cls(about["hashes"], about["patients"], arrays["signatures"])

    def has(self, hashes: Sequence[str], patients: Sequence[str], signatures: Array) -> Array:
        """For each image, whether its file, its patient or its eye is among these."""
        files, people = set(self.hashes), {patient.casefold() for patient in self.patients} - {""}
        pairs = zip(hashes, patients, strict=True)
        named = [sha256 in files or patient.casefold() in people for sha256, patient in pairs]
        return np.array(named, bool) | found_among(signatures, self.signatures)


def record_probed(run: Path, parts: Sequence[Probed]) -> None:
    if not parts:
        (run / RECORD).unlink(missing_ok=True)
        return
    hashes = [sha256 for part in parts for sha256 in part.hashes]
    patients = [patient for part in parts for patient in part.patients]
    signatures = np.concatenate([part.signatures for part in parts])
    write_arrays(run / RECORD, {"signatures": signatures}, {"hashes": hashes, "patients": patients})


def probe_behind(run: Path | None) -> tuple[Path, str] | None:
    """The run and the hash of its record, for a sweep's keys."""
    return (run, hash_file(run / RECORD)) if run and (run / RECORD).is_file() else None


def probe_notes(encoder: str, run: Path, images: Probed, tested: Sequence[int]) -> list[str]:
    """For a sweep of `images`, of which those numbered in `tested` are in some test split."""
    probed = Probed.read(run)
    if not (count := int(probed.has(*images)[list(tested)].sum()) if probed else 0):
        return []
    return [
        f"The probe that chose {encoder} saw the file, patient or eye of {counted(count, 'test image')}, which can "
        "flatter its scores; probe on other images, or give the data a test split, which a probe never reads."
    ]
