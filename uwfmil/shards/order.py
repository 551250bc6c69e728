"""The order in which an epoch sees a split's images. It follows from the shards' counts and a seed alone.

The shuffled shards are laid end to end and cut into lanes of one length. Each lane is read front to back through a
seeded buffer, and the epoch takes an image from each lane in turn. Ranks and loaders share out the lanes, so their
number has no say in the order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array

LANES = (96, 48, 24, 8, 4, 2)  # what the usual numbers of ranks divide, so that each lane has one reader
SHORTEST_LANE = 8
BUFFER = 32  # the most images that a lane holds back
FIRST_FORMAT_GROUP = 8


class Order(NamedTuple):
    images: Array  # numbered through the split, shard after shard
    lanes: Array  # the one that each of them comes by


def stored_order(counts: Sequence[int]) -> Order:
    """The same each time, for validation and testing."""
    return _through_lanes(np.arange(sum(counts)), np.zeros(sum(counts)))


def shuffled_order(counts: Sequence[int], seed: int, epoch: int) -> Order:
    rng = np.random.default_rng([seed, epoch])
    shards = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
    tape = np.concatenate([shards[number] for number in rng.permutation(len(shards))])
    return _through_lanes(tape, rng.uniform(0, BUFFER, len(tape)))


def _through_lanes(tape: Array, delays: Array) -> Order:
    """An image's delay is how long it waits in its lane's buffer."""
    count = next((lanes for lanes in LANES if len(tape) >= lanes * SHORTEST_LANE), 1)
    images = np.empty_like(tape)
    for lane, places in enumerate(np.array_split(np.arange(len(tape)), count)):
        images[lane::count] = tape[places[np.argsort(places + delays[places])]]
    return Order(images, np.arange(len(tape)) % count)


def first_format_order(counts: Sequence[int], seed: int, epoch: int) -> Order:
    """Of a run that began in that format: it mixed the images of eight shards at a time. Each shard is a lane."""
    rng, shards = np.random.default_rng([seed, epoch]), np.repeat(np.arange(len(counts)), counts)
    turn = rng.permutation(len(counts))[shards] // FIRST_FORMAT_GROUP
    images = np.lexsort((rng.random(len(turn)), turn))
    return Order(images, shards[images])
