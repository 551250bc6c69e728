"""From examples to bags of tiles: read from the feature cache, or encoded from the pixels as they are needed."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from uwfmil.core.arrays import Array
from uwfmil.core.iterables import map_ahead
from uwfmil.encoders.encoder import Encoder
from uwfmil.features.encode import encode_prepared, read_bag, read_layout
from uwfmil.features.node_copy import with_node_copy
from uwfmil.features.prepare import read_pixels
from uwfmil.features.store import ArrayStore
from uwfmil.imaging.settings import Tiles
from uwfmil.imaging.tiles import Layout, cut

Item = TypeVar("Item")
ImageHashes = Sequence[Sequence[str]]  # for each example, the hash of each of its images


class Bag(NamedTuple):
    """The tiles of one example's images, as the frozen part of the encoder leaves them."""

    tiles: Tensor  # features [tiles, width]; or, where the encoder is tuned, tokens [tiles, tokens, width]
    positions: Array  # [tiles, 2]: each tile's column and row in its image's grid


def bag_of(images: Iterable[tuple[Tensor, Array]]) -> Bag:
    """One bag of an example's images, each given as its tiles and their positions."""
    tiles, positions = zip(*images, strict=True)
    if len(tiles) == 1:  # joining would copy megabytes of tokens
        return Bag(tiles[0], positions[0])
    return Bag(torch.cat(tiles), np.concatenate(positions))


class BagSource(ABC):
    """Where a run's bags come from. A row is an example's number in its cohort."""

    def __init__(self, hashes: ImageHashes) -> None:
        self.hashes = hashes

    @abstractmethod
    def _read_images(self, hashes: list[str]) -> Iterator[tuple[Tensor, Array]]:
        """Each image's tiles, and their positions."""

    @abstractmethod
    def _layout(self, sha256: str) -> Layout: ...

    def read(self, rows: Sequence[int] | Array) -> Iterator[Bag]:
        """A bag for each example, which has the tiles of all its images."""
        images = self._read_images([sha256 for row in rows for sha256 in self.hashes[row]])
        for row in rows:
            yield bag_of(islice(images, len(self.hashes[row])))

    def layouts(self, rows: Sequence[int] | Array) -> list[Layout]:
        """Where the tiles lie on each image of these examples."""
        return [self._layout(sha256) for row in rows for sha256 in self.hashes[row]]


class CachedFeatures(BagSource):
    """Bags of a frozen encoder's features. `kind` says which of the stored ones, such as "cls" or "mean"."""

    def __init__(self, hashes: ImageHashes, store: ArrayStore, kind: str) -> None:
        super().__init__(hashes)
        self.store = store
        self.kind = kind

    def _read_images(self, hashes: list[str]) -> Iterator[tuple[Tensor, Array]]:
        return (read_bag(self.store, sha256, self.kind) for sha256 in hashes)

    def _layout(self, sha256: str) -> Layout:
        return read_layout(self.store, sha256)


class CachedTokens(CachedFeatures):
    """Bags of the tokens that enter the tuned blocks. They are large, so threads read ahead through a local copy."""

    def __init__(self, hashes: ImageHashes, store: ArrayStore) -> None:
        super().__init__(hashes, store, "tokens")
        self._read_image = with_node_copy(partial(read_bag, store, kind=self.kind), store.folder)

    def _read_images(self, hashes: list[str]) -> Iterator[tuple[Tensor, Array]]:
        return map_ahead(self._read_image, hashes, threads=2)


class ComputedTokens(BagSource):
    """The same tokens, computed from the prepared pixels at each read, for a disk with no room to cache them."""

    def __init__(self, hashes: ImageHashes, prepared: ArrayStore, encoder: Encoder, tiling: Tiles) -> None:
        super().__init__(hashes)
        self.prepared = prepared
        self.encoder = encoder
        self.tiling = tiling

    def _read_images(self, hashes: list[str]) -> Iterator[tuple[Tensor, Array]]:
        for features, layout in encode_prepared(self.encoder, self.prepared, hashes, self.tiling):
            yield features["tokens"], layout.positions

    def _layout(self, sha256: str) -> Layout:
        _, layout = cut(read_pixels(self.prepared, sha256), self.tiling)
        return layout


def drop_tiles(bag: Bag, probability: float, rng: np.random.Generator) -> Bag:
    """Instance dropout, the one augmentation of a bag. The tile with the highest draw always stays."""
    draws = rng.random(len(bag.tiles))
    kept = draws >= min(probability, draws.max())
    return Bag(bag.tiles[torch.from_numpy(kept)], bag.positions[kept])


def in_batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Takes only one batch at a time from `items`. The last batch may be short."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
