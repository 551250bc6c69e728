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
from uwfmil.core.files import Json
from uwfmil.core.iterables import map_ahead
from uwfmil.core.machine import cores
from uwfmil.core.messages import progress
from uwfmil.core.stop import Stop
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.feature_blocks import FeatureBlock
from uwfmil.encoders.settings import Encoding
from uwfmil.encoders.sources.base import no_cls
from uwfmil.encoders.weights import Weights
from uwfmil.features.prepare import read_pixels
from uwfmil.features.store import ArrayStore, Keep
from uwfmil.imaging.settings import Tiles
from uwfmil.imaging.tiles import LAYOUT_ARRAYS, Layout, cut

# One shape means one kernel, so a tile's features do not depend on what it shared a batch with.
BATCH = {"cpu": 8, "cuda": 256}
MAX_READERS = 4  # threads that read and cut images for a GPU

# An encoder's outputs by kind: "cls" and "mean" are (tiles, width), and "tokens" is (tiles, tokens, width).
# One that is tuned whole also gives "pixels", which are the tiles themselves.
Features = dict[str, Tensor]
EncodedImage = tuple[Features, Layout]


class _Batcher:
    """Gathers the tiles of any number of images into full batches, and encodes them.

    `add` returns an empty dict, which is filled with that tile's features once its batch has run.
    """

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.size = min(BATCH[encoder.device.type], encoder.max_batch)
        self.backoff = MemoryBackoff(encoder.name, self.size)
        self.queued_tiles: list[Array] = []
        self.queued_results: list[Features] = []
        self.running_outputs: Features = {}  # of the batch that the device may still be working on
        self.running_results: list[Features] = []
        self.flat_results: dict[int, Features] = {}  # of tiles that are all one grey level, by that level

    def add(self, tile: Array) -> Features:
        """`tile` is (channels, height, width)."""
        result: Features = {}
        # The frame of a square export gives several pure black tiles an image. They are encoded once.
        level = int(tile[0, 0, 0])
        if tile.min() == level == tile.max():
            if level in self.flat_results:
                return self.flat_results[level]
            self.flat_results[level] = result
        self.queued_tiles.append(tile)
        self.queued_results.append(result)
        if len(self.queued_tiles) == self.size:
            self._start_batch()
        return result

    def finish(self) -> None:
        if self.queued_tiles:
            self._start_batch()
        self._collect_batch()

    def _start_batch(self) -> None:
        tiles = self.queued_tiles
        is_gpu = self.encoder.device.type == "cuda"
        batch = torch.zeros((self.size, *tiles[0].shape), dtype=torch.uint8, pin_memory=is_gpu)
        np.stack(tiles, out=batch.numpy()[: len(tiles)])  # the last batch is padded with black tiles
        # The batch before is collected only now, so that a GPU computes while the host reads and writes.
        self._collect_batch()
        self.running_outputs = self.backoff.run(partial(self._encode, batch), self.size)
        self.running_results = self.queued_results
        self.queued_tiles = []
        self.queued_results = []

    def _encode(self, batch: Tensor, piece_size: int) -> Features:
        """In several pieces only after the device has run out of memory."""
        pieces = [self.encoder(tiles) for tiles in batch.split(piece_size)]
        if len(pieces) == 1:
            return pieces[0]
        return _joined(pieces)

    def _collect_batch(self) -> None:
        for kind, values in self.running_outputs.items():
            if not values.isfinite().all():
                remedy = 'set encode.precision to "bf16" or "fp32"'
                if self.encoder.dtype == torch.float32:
                    remedy = "check its weights"
                raise WorkError(f"{self.encoder.name} gave features that are not finite; {remedy}.")
            for result, row in zip(self.running_results, values.cpu(), strict=False):  # the padding is left over
                result[kind] = row
        self.running_outputs = {}
        self.running_results = []


def _joined(pieces: list[Features]) -> Features:
    joined = {}
    for kind in pieces[0]:
        joined[kind] = torch.cat([piece[kind] for piece in pieces])
    return joined


def _stacked(tiles: list[Features]) -> Features:
    stacked = {}
    for kind in tiles[0]:
        stacked[kind] = torch.stack([tile[kind] for tile in tiles])
    return stacked


def encode_bags(encoder: Encoder, bags: Iterable[tuple[list[Array], Layout]]) -> Iterator[EncodedImage]:
    """Each bag's features, in order, as soon as its last tile has been encoded."""
    batcher = _Batcher(encoder)
    waiting: deque[tuple[list[Features], Layout]] = deque()

    def finished_bags() -> Iterator[EncodedImage]:
        while waiting:
            results, layout = waiting[0]
            if not all(results):
                return
            waiting.popleft()
            yield _stacked(results), layout

    for tiles, layout in bags:
        waiting.append(([batcher.add(tile) for tile in tiles], layout))
        yield from finished_bags()
    batcher.finish()
    yield from finished_bags()


def encode_prepared(
    encoder: Encoder, prepared: ArrayStore, hashes: Iterable[str], tiling: Tiles
) -> Iterator[EncodedImage]:
    def read_tiles(sha256: str) -> tuple[list[Array], Layout]:
        return cut(read_pixels(prepared, sha256), tiling)

    readers = 1 if encoder.device.type == "cpu" else min(MAX_READERS, cores())
    return encode_bags(encoder, map_ahead(read_tiles, hashes, readers))


def encode_to_store(
    encoder: Encoder, prepared: ArrayStore, store: ArrayStore, hashes: Sequence[str], tiling: Tiles, stop: Stop
) -> None:
    with store.writing() as keep, progress("Encoding images", len(hashes)) as show:
        bags = encode_prepared(encoder, prepared, hashes, tiling)
        for done, (sha256, (features, layout)) in enumerate(zip(hashes, bags, strict=True), start=1):
            write_features(keep, sha256, encoder, features, layout)
            show(done, "")
            stop.check()


def write_features(keep: Keep, sha256: str, encoder: Encoder, features: Features, layout: Layout) -> None:
    arrays = {kind: _to_array(values) for kind, values in features.items()}
    about: Json = {"pooling": encoder.network.pooling, "kinds": list(arrays)}
    if encoder.feature_blocks:
        about["blocks"] = encoder.feature_blocks
    keep(sha256, arrays | layout.to_arrays(), about)


def read_features(store: ArrayStore, sha256: str) -> EncodedImage:
    """Every kind of an image's features, as `encode_bags` gave them."""
    arrays, about = store.read(sha256)
    return {kind: _to_tensor(arrays[kind]) for kind in about["kinds"]}, Layout.from_arrays(arrays)


def _to_array(values: Tensor) -> Array:
    """NumPy has no bf16, so its bits are stored as int16."""
    if values.dtype == torch.bfloat16:
        values = values.view(torch.int16)
    return values.numpy()


def _to_tensor(array: Array) -> Tensor:
    values = torch.from_numpy(array)
    if values.dtype == torch.int16:
        return values.view(torch.bfloat16)
    return values


def stored_kind(store: ArrayStore, sha256: str, settings: Encoding, weights: Weights) -> str:
    """Which of an image's arrays the settings mean."""
    _, about = store.read(sha256, ())
    kind = settings.kind(weights.pooling or about["pooling"])
    if kind not in about["kinds"]:
        raise no_cls(weights.name)
    return kind


def stored_blocks(store: ArrayStore, sha256: str) -> list[FeatureBlock]:
    """Empty where the features are all of one sort."""
    _, about = store.read(sha256, ())
    return [FeatureBlock(*block) for block in about.get("blocks", ())]


def read_bag(store: ArrayStore, sha256: str, kind: str) -> tuple[Tensor, Array]:
    """One kind of an image's features, and each tile's position in the grid (tiles, 2)."""
    arrays, _ = store.read(sha256, (kind, "places"))
    return _to_tensor(arrays[kind]), arrays["places"]


def read_layout(store: ArrayStore, sha256: str) -> Layout:
    arrays, _ = store.read(sha256, LAYOUT_ARRAYS)
    return Layout.from_arrays(arrays)
