"""Decides which images go into which shard. It needs only their names, so it runs before any file is read."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from uwfmil.cohort.splits import stratified_parts
from uwfmil.core.errors import InputError
from uwfmil.core.iterables import grouped
from uwfmil.core.keys import key_of
from uwfmil.shards.index import SPLITS
from uwfmil.shards.settings import Sharding

SPLIT_SHARES = (0.8, 0.1, 0.1)
# Stock webdataset needs a shard for each worker of each rank, so small sets get smaller shards.
WANTED_SHARDS = 64
MIN_SHARD_SIZE = 16


class SourceFile(NamedTuple):
    """An image file that is to be packed."""

    name: str  # as the table or the folder gives it
    path: str
    patient: str  # or empty
    stamp: str


def lay_out(sources: Sequence[SourceFile], settings: Sharding) -> dict[str, list[int]]:
    """For each tar's name, the rows of `sources` that it holds, shuffled. A patient's images share a split."""
    groups = grouped((source.patient.casefold() or source.name, row) for row, source in enumerate(sources))
    if len(groups) < len(SPLITS):
        raise InputError(f"{len(groups)} images or patients cannot be split three ways; give more.")
    one_class = [(name, [0] * len(rows)) for name, rows in groups.items()]
    parts = stratified_parts(one_class, SPLIT_SHARES, settings.seed, min_classes=1)

    rows_by_split: dict[str, list[int]] = {split: [] for split in SPLITS}
    for rows, part in zip(groups.values(), parts, strict=True):
        rows_by_split[SPLITS[part]] += rows

    shards = {}
    for split, rows in rows_by_split.items():
        rows.sort(key=lambda row: key_of(settings.seed, "order", sources[row].name))
        count = _shard_count(len(rows), settings.shard_size)
        for number in range(count):
            shards[f"{split}-{number:06}.tar"] = rows[number::count]
    return shards


def _shard_count(images: int, shard_size: int) -> int:
    needed = math.ceil(images / shard_size)
    wanted = min(WANTED_SHARDS, images // MIN_SHARD_SIZE)
    return max(needed, wanted)
