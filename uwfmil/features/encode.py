"""Runs an encoder over bags of tiles, in batches of one fixed size that run across images."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from uwfmil.core.arrays import Array
from uwfmil.core.backoff import MemoryBackoff
from uwfmil.core.errors import WorkError
from uwfmil.core.iterables import map_ahead
from uwfmil.core.machine import cores
from uwfmil.core.stop import Stop
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.settings import Encoding
from uwfmil.encoders.sources.base import no_cls
from uwfmil.encoders.weights import Weights
from uwfmil.features.prepare import read_pixels
from uwfmil.features.store import ArrayStore
from uwfmil.imaging.settings import Tiles
from uwfmil.imaging.tiles import LAYOUT_ARRAYS, Layout, cut

# One shape means one kernel, so a tile's features do not depend on what it shared a batch with.
BATCH = {"cpu": 8, "cuda": 256}

Features = dict[str, Tensor]


class _Batcher:
    """Each distinct tile gets a dict, which is filled with its features once its batch has run."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.size = encoder, BATCH[encoder.device.type]
        self.backoff = MemoryBackoff(encoder.name, self.size)
        self.queue: list[tuple[Features, Array]] = []
        self.running: tuple[list[Features], Features] = [], {}
        self.flat: dict[int, Features] = {}

    def add(self, tile: Array) -> Features:
        # The frame of a square export gives several pure black tiles an image; they are encoded once.
        level = int(tile[0, 0, 0])
        is_flat = tile.min() == level == tile.max()
        if is_flat and level in self.flat:
            return self.flat[level]
        slot: Features = self.flat.setdefault(level, {}) if is_flat else {}
        self.queue.append((slot, tile))
        if len(self.queue) == self.size:
            self._launch()
        return slot

    def _launch(self) -> None:
        """A batch is collected only when the next is ready, so a GPU computes while the host reads and writes."""
        slots, tiles = zip(*self.queue, strict=True)
        pinned = self.encoder.device.type == "cuda"
        batch = torch.zeros((self.size, *tiles[0].shape), dtype=torch.uint8, pin_memory=pinned)
        np.stack(tiles, out=batch.numpy()[: len(tiles)])
        self._collect()
        self.running, self.queue = (list(slots), self.backoff.run(partial(self._encoded, batch), self.size)), []

    def _encoded(self, batch: Tensor, piece: int) -> Features:
        pieces = [self.encoder(tiles) for tiles in batch.split(piece)]
        return pieces[0] if len(pieces) == 1 else {name: torch.cat([p[name] for p in pieces]) for name in pieces[0]}

    def _collect(self) -> None:
        (slots, outputs), self.running = self.running, ([], {})
        for name, values in outputs.items():
            if not values.isfinite().all():
                is_widest = self.encoder.dtype == torch.float32
                remedy = "check its weights" if is_widest else 'set encode.precision to "bf16" or "fp32"'
                raise WorkError(f"{self.encoder.name} gave features that are not finite; {remedy}.")
            for slot, row in zip(slots, values.cpu(), strict=False):
                slot[name] = row

    def finish(self) -> None:
        if self.queue:
            self._launch()
        self._collect()


def encode_bags(encoder: Encoder, bags: Iterable[tuple[list[Array], Layout]]) -> Iterator[tuple[Features, Layout]]:
    batcher = _Batcher(encoder)
    waiting: deque[tuple[list[Features], Layout]] = deque()

    def ready() -> Iterator[tuple[Features, Layout]]:
        while waiting and all(waiting[0][0]):
            slots, layout = waiting.popleft()
            yield {name: torch.stack([slot[name] for slot in slots]) for name in slots[0]}, layout

    for tiles, layout in bags:
        waiting.append(([batcher.add(tile) for tile in tiles], layout))
        yield from ready()
    batcher.finish()
    yield from ready()


def encode_prepared(
    encoder: Encoder, prepared: ArrayStore, hashes: Iterable[str], how: Tiles
) -> Iterator[tuple[Features, Layout]]:
    readers = 1 if encoder.device.type == "cpu" else min(4, cores())
    return encode_bags(encoder, map_ahead(lambda sha256: cut(read_pixels(prepared, sha256), how), hashes, readers))


def encode_to_store(
    encoder: Encoder, prepared: ArrayStore, store: ArrayStore, hashes: Sequence[str], how: Tiles, stop: Stop
) -> None:
    with store.writing() as keep:
        for sha256, (features, layout) in zip(hashes, encode_prepared(encoder, prepared, hashes, how), strict=True):
            # NumPy has no bf16, so its bits travel as integers.
            arrays = {
                name: (v.view(torch.int16) if v.dtype == torch.bfloat16 else v).numpy() for name, v in features.items()
            }
            keep(sha256, arrays | layout.to_arrays(), {"pooling": encoder.network.pooling, "kinds": list(arrays)})
            stop.check()


def stored_kind(store: ArrayStore, sha256: str, how: Encoding, weights: Weights) -> str:
    """Which of an image's arrays the settings mean."""
    about = store.read(sha256, ())[1]
    if (kind := how.kind(weights.pooling or about["pooling"])) not in about["kinds"]:
        raise no_cls(weights.name)
    return kind


def read_bag(store: ArrayStore, sha256: str, kind: str) -> tuple[Tensor, Array]:
    """Features (or tokens), and each tile's place in the grid."""
    arrays, _ = store.read(sha256, (kind, "places"))
    values = torch.from_numpy(arrays[kind])
    return values.view(torch.bfloat16) if values.dtype == torch.int16 else values, arrays["places"]


def read_layout(store: ArrayStore, sha256: str) -> Layout:
    return Layout.from_arrays(store.read(sha256, LAYOUT_ARRAYS)[0])
