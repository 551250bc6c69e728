"""The order in which an epoch sees a split's images. It follows from the shards' counts and a seed alone.

The shuffled shards are laid end to end, and cut into runs of equal length, called lanes. Each lane is read front to
back through a seeded shuffle buffer, and the epoch takes an image from each lane in turn. Ranks and loaders share
out whole lanes, so their number does not change the order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array

LANE_COUNTS = (96, 48, 24, 8, 4, 2)  # common numbers of ranks divide these, so that each lane has one reader
MIN_LANE_LENGTH = 8
BUFFER = 32  # the images that a lane can hold back


class Order(NamedTuple):
    """A sequence of images, and the lane that delivers each."""

    images: Array  # [images]: numbered through the split, shard after shard
    lanes: Array  # [images]


def stored_order(counts: Sequence[int]) -> Order:
    """The same each time, for validation and testing. `counts` has the images of each shard."""
    total = sum(counts)
    return _through_lanes(np.arange(total), delays=np.zeros(total))


def shuffled_order(counts: Sequence[int], seed: int, epoch: int) -> Order:
    rng = np.random.default_rng([seed, epoch])
    shards = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
    end_to_end = np.concatenate([shards[number] for number in rng.permutation(len(shards))])
    return _through_lanes(end_to_end, delays=rng.uniform(0, BUFFER, len(end_to_end)))


def _through_lanes(end_to_end: Array, delays: Array) -> Order:
    """An image's delay is the number of turns that it waits in its lane's buffer."""
    total = len(end_to_end)
    lane_count = next((count for count in LANE_COUNTS if total >= count * MIN_LANE_LENGTH), 1)
    images = np.empty_like(end_to_end)
    for lane, arrivals in enumerate(np.array_split(np.arange(total), lane_count)):
        departures = np.argsort(arrivals + delays[arrivals])
        images[lane::lane_count] = end_to_end[arrivals[departures]]
    return Order(images, np.arange(total) % lane_count)
