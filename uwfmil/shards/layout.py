"""Which images go into which shard. It needs names alone, so it is settled before any file is read."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from uwfmil.cohort.splits import stratified_parts
from uwfmil.core.errors import InputError
from uwfmil.core.keys import key_of
from uwfmil.imaging.repeats import members
from uwfmil.shards.index import SPLITS
from uwfmil.shards.settings import Sharding

SHARES = (0.8, 0.1, 0.1)
# Stock webdataset needs a shard for each worker of each rank, so small sets get smaller shards.
WANTED_SHARDS = 64
SMALLEST_SHARD = 16


class Original(NamedTuple):
    name: str
    path: str
    patient: str
    stamp: str


def lay_out(sources: Sequence[Original], settings: Sharding) -> dict[str, list[int]]:
    """Each shard's name, and its sources in shuffled order."""
    names = [source.patient.casefold() or source.name for source in sources]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    groups = members([numbers[name] for name in names])
    if len(groups) < len(SPLITS):
        raise InputError(f"{len(groups)} images or patients cannot be split three ways; give more.")
    parts = stratified_parts(
        [(names[group[0]], [0] * len(group)) for group in groups], SHARES, settings.seed, min_classes=1
    )
    shards: dict[str, list[int]] = {}
    for number, split in enumerate(SPLITS):
        items = [item for group, part in zip(groups, parts, strict=True) if part == number for item in group]
        items.sort(key=lambda item: key_of(settings.seed, "order", sources[item].name))
        count = max(math.ceil(len(items) / settings.shard_size), min(WANTED_SHARDS, len(items) // SMALLEST_SHARD))
        shards |= {f"{split}-{shard:06}.tar": items[shard::count] for shard in range(count)}
    return shards
