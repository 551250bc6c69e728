"""What the columns of a tile's features are, for a head that chooses among them."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

HALF_SIZE_GREY = "half-size grey"  # a view of a tile
CELL_POOLINGS = ("mean", "max")  # in the order in which a feature map's blocks are stored


class FeatureBlock(NamedTuple):
    """A run of a tile's features that were all made in one way."""

    view: str  # of the tile, such as "colour"
    depth: str  # where in the network, such as "depth 2" or "embedding"
    pooling: str  # over the cells of that depth's feature map
    width: int
    encoder: int = 0  # its place among joined encoders


def block_columns(blocks: Sequence[FeatureBlock]) -> list[slice]:
    """Where each block lies among a tile's features."""
    ends = accumulate((block.width for block in blocks), initial=0)
    return [slice(start, end) for start, end in pairwise(ends)]


def joined_blocks(by_encoder: Sequence[Sequence[FeatureBlock]]) -> list[FeatureBlock]:
    return [block._replace(encoder=number) for number, blocks in enumerate(by_encoder) for block in blocks]
