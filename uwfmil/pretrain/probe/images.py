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

PROBED_FILE = Path(PRIVATE, "probed.safetensors")


class ProbeSet(Settings):
    """The probe's task, and its images as lists of equal length."""

    task: str
    classes: list[str]
    paths: list[str]
    hashes: list[str]
    labels: list[int]
    groups: list[int]  # a patient's images and an eye's repeats share one, and are held out together

    @property
    def target(self) -> Target:
        return TARGETS[self.task](self.classes)

    def key(self) -> str:
        """It stays the same when the images move."""
        return key_of(self.model_dump(exclude={"paths"}))


class Probed(NamedTuple):
    """The images whose labels helped to choose an encoder: its own probe's, and those of the run it started from."""

    hashes: list[str]
    patients: list[str]
    signatures: Array  # [images, SIGNATURE]

    @classmethod
    def read(cls, run: Path | None) -> "Probed | None":
        if run is None or not (run / PROBED_FILE).is_file():
            return None
        arrays, about = read_arrays(run / PROBED_FILE)
        return cls(about["hashes"], about["patients"], arrays["signatures"])

    def overlaps(self, images: "Probed") -> Array:
        """For each of `images`, whether its file, its patient or its eye is among these."""
        hashes = set(self.hashes)
        patients = {patient.casefold() for patient in self.patients} - {""}
        same_file = np.array([sha256 in hashes for sha256 in images.hashes], bool)
        same_patient = np.array([patient.casefold() in patients for patient in images.patients], bool)
        return same_file | same_patient | found_among(images.signatures, self.signatures)


def record_probed(run: Path, parts: Sequence[Probed]) -> None:
    if not parts:
        (run / PROBED_FILE).unlink(missing_ok=True)
        return
    hashes = []
    patients = []
    for part in parts:
        hashes += part.hashes
        patients += part.patients
    signatures = np.concatenate([part.signatures for part in parts])
    write_arrays(run / PROBED_FILE, {"signatures": signatures}, {"hashes": hashes, "patients": patients})


def probe_behind(run: Path | None) -> tuple[Path, str] | None:
    """The run and the hash of its record, for a sweep's keys."""
    if run is None or not (run / PROBED_FILE).is_file():
        return None
    return run, hash_file(run / PROBED_FILE)


def probe_notes(encoder: str, run: Path, images: Probed, tested: Sequence[int]) -> list[str]:
    """For a sweep of `images`, of which those numbered in `tested` are in some test split."""
    probed = Probed.read(run)
    if probed is None:
        return []
    count = int(probed.overlaps(images)[list(tested)].sum())
    if not count:
        return []
    return [
        f"The probe that chose {encoder} saw the file, patient or eye of {counted(count, 'test image')}, which can "
        "flatter its scores; probe on other images, or give the data a test split, which a probe never reads."
    ]
