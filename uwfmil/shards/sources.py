"""The private records of a shard set, which map it back to the source files and are never shared."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from uwfmil.core.arrays import Array, read_arrays
from uwfmil.core.errors import InputError
from uwfmil.core.spreadsheet import read_csv
from uwfmil.imaging.repeats import found_among
from uwfmil.shards import PRIVATE

SOURCE_MAP = "sources.csv"
LEFT_OUT = "left-out.csv"
SIGNATURES = "signatures.safetensors"


def in_shards(folder: Path, hashes: Sequence[str], patients: Sequence[str], signatures: Array) -> Array:
    """For each image, whether the shard set has its file, its patient or its eye."""
    source_map = folder / PRIVATE / SOURCE_MAP
    if not source_map.is_file():
        raise InputError(f"There is no {source_map}; give the folder that `uwfmil shard` wrote.")
    rows = read_csv(source_map)
    stored_hashes = {row["sha256"] for row in rows}
    stored_patients = {row["patient"].casefold() for row in rows} - {""}
    stored_signatures = read_arrays(folder / PRIVATE / SIGNATURES)[0]["signatures"]

    same_file = np.array([sha256 in stored_hashes for sha256 in hashes], bool)
    same_patient = np.array([patient.casefold() in stored_patients for patient in patients], bool)
    return same_file | same_patient | found_among(signatures, stored_signatures)


def overlap_note(which: str, count: int) -> str:
    return f"{which} has the file, patient or eye of {count:,} of these images; sharding with --exclude keeps them out."
