"""From examples to bags of tiles: read from the feature cache, encoded as they are needed, or left as pixels."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uwfmil.core.arrays import Array
from uwfmil.core.iterables import map_ahead
from uwfmil.core.machine import cores
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.feature_blocks import FeatureBlock
from uwfmil.features.encode import MAX_READERS, encode_prepared, read_bag, read_layout, stored_blocks
from uwfmil.features.node_copy import with_node_copy
from uwfmil.features.prepare import read_pixels
from uwfmil.features.store import ArrayStore
from uwfmil.imaging.settings import Tiles
from uwfmil.imaging.tiles import Layout, cut
from uwfmil.method import Method
from uwfmil.mil.augmentation import augmented

ImageHashes = Sequence[Sequence[str]]  # for each example, the hash of each of its images


class Bag(NamedTuple):
    """The tiles of one example's images, as the frozen part of the encoder leaves them."""

    # Features [tiles, width]. Tuned blocks take tokens [tiles, tokens, width] instead, and an encoder that is tuned
    # whole takes bytes [tiles, channels, size, size].
    tiles: Tensor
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

    def augmented(self, batch: list[Bag], rng: np.random.Generator) -> list[Bag]:
        """A batch as it is trained on. Only pixels can be changed."""
        return batch

    def feature_blocks(self, row: int) -> list[FeatureBlock]:
        """What an example's features are made of, as every other's are. Empty where they are all of one sort."""
        return []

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

    def feature_blocks(self, row: int) -> list[FeatureBlock]:
        return stored_blocks(self.store, self.hashes[row][0])


class CachedTokens(CachedFeatures):
    """Bags of the tokens that enter the tuned blocks. They are large, so threads read ahead through a local copy."""

    def __init__(self, hashes: ImageHashes, store: ArrayStore) -> None:
        super().__init__(hashes, store, "tokens")
        self._read_image = with_node_copy(partial(read_bag, store, kind=self.kind), store.folder)

    def _read_images(self, hashes: list[str]) -> Iterator[tuple[Tensor, Array]]:
        return map_ahead(self._read_image, hashes, threads=2)


class FromPrepared(BagSource):
    """Bags that are cut from the prepared canvases at each read."""

    def __init__(self, hashes: ImageHashes, prepared: ArrayStore, tiling: Tiles) -> None:
        super().__init__(hashes)
        self.prepared = prepared
        self.tiling = tiling

    def _layout(self, sha256: str) -> Layout:
        _, layout = cut(read_pixels(self.prepared, sha256), self.tiling)
        return layout


class ComputedFeatures(FromPrepared):
    """One `kind` of the frozen encoder's outputs that is not cached, as when the disk has no room for tokens."""

    def __init__(self, hashes: ImageHashes, prepared: ArrayStore, tiling: Tiles, encoder: Encoder, kind: str) -> None:
        super().__init__(hashes, prepared, tiling)
        self.encoder = encoder
        self.kind = kind

    def _read_images(self, hashes: list[str]) -> Iterator[tuple[Tensor, Array]]:
        for features, layout in encode_prepared(self.encoder, self.prepared, hashes, self.tiling):
            yield features[self.kind], layout.positions


class Pixels(FromPrepared):
    """Bags of the tiles themselves. The host only reads bytes, and the device augments them."""

    def __init__(self, hashes: ImageHashes, prepared: ArrayStore, method: Method, device: torch.device) -> None:
        super().__init__(hashes, prepared, method.tiles)
        self.method = method
        self.device = device
        self._read_image = with_node_copy(self._cut_image, prepared.folder)

    def _cut_image(self, sha256: str) -> tuple[Tensor, Array]:
        tiles, layout = cut(read_pixels(self.prepared, sha256), self.tiling)
        return torch.from_numpy(np.stack(tiles)), layout.positions

    def _read_images(self, hashes: list[str]) -> Iterator[tuple[Tensor, Array]]:
        if self.device.type == "cpu":  # its cores are all in the network
            return map(self._read_image, hashes)
        return map_ahead(self._read_image, hashes, min(MAX_READERS, cores()))

    def augmented(self, batch: list[Bag], rng: np.random.Generator) -> list[Bag]:
        counts = [len(bag.tiles) for bag in batch]
        shape = (sum(counts), *batch[0].tiles.shape[1:])
        # From pinned memory, the copy does not wait for the GPU to finish the step before.
        on_host = torch.empty(shape, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        tiles = torch.cat([bag.tiles for bag in batch], out=on_host).to(self.device, non_blocking=True)
        kind = self.method.finetune.augment
        if kind != "none":
            tiles = augmented(tiles, rng, upright=kind == "upright", are_whole_images=self.method.uses_whole_images)
        return [bag._replace(tiles=own) for bag, own in zip(batch, tiles.split(counts), strict=True)]


def drop_tiles(bag: Bag, probability: float, rng: np.random.Generator) -> Bag:
    """Instance dropout. The tile with the highest draw always stays."""
    draws = rng.random(len(bag.tiles))
    kept = draws >= min(probability, draws.max())
    if kept.all():
        return bag
    return Bag(bag.tiles[torch.from_numpy(kept)], bag.positions[kept])
