"""The private side of a shard set: the map back to the source files, kept apart from what is shared."""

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
    if not (folder / PRIVATE / SOURCE_MAP).is_file():
        raise InputError(f"There is no {folder / PRIVATE / SOURCE_MAP}; give the folder that `uwfmil shard` wrote.")
    rows = read_csv(folder / PRIVATE / SOURCE_MAP)
    files, people = {row["sha256"] for row in rows}, {row["patient"].casefold() for row in rows} - {""}
    named = [sha256 in files or patient.casefold() in people for sha256, patient in zip(hashes, patients, strict=True)]
    return np.array(named, bool) | found_among(signatures, read_arrays(folder / PRIVATE / SIGNATURES)[0]["signatures"])


def overlap_note(which: str, count: int) -> str:
    return f"{which} has the file, patient or eye of {count:,} of these images; sharding with --exclude keeps them out."
