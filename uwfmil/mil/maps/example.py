"""The evidence maps of one example, as the mean over any number of heads."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uwfmil.core.arrays import Array
from uwfmil.core.backoff import MemoryBackoff
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.tracing import Tracer, tracers_of
from uwfmil.encoders.weights import TILE
from uwfmil.features.encode import EncodedImage
from uwfmil.imaging.canvas import Canvas
from uwfmil.imaging.evidence import EvidenceMap, sharpen
from uwfmil.imaging.tiles import cut
from uwfmil.method import Method
from uwfmil.mil.examples import Bag
from uwfmil.mil.maps.cells import split_among_cells
from uwfmil.mil.maps.tiles import TileParts, split_among_tiles
from uwfmil.mil.model import MilModel
from uwfmil.targets.base import Target

TILES_AT_ONCE = {"cpu": 4, "cuda": 32}  # of the usual size. A gradient needs every layer's output kept


class _Pass(NamedTuple):
    """One trip through an encoder and back, with its share of the score."""

    tracer: Tracer
    of_tiles: TileParts


class Mapper:
    """Makes evidence maps for heads that share a frozen encoder, or each have their own tuned part of it.

    `check` is called before each batch of tiles, and may raise to give a map up.
    """

    def __init__(
        self,
        encoder: Encoder,
        method: Method,
        target: Target,
        models: Sequence[MilModel],
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self.encoder = encoder
        self.method = method
        self.target = target
        self.models = models
        self.check = check
        self.backoff = MemoryBackoff("each evidence map", TILES_AT_ONCE[encoder.device.type])

    def maps(
        self, canvases: Sequence[Canvas], probabilities: Array, encoded: Sequence[EncodedImage] = ()
    ) -> list[EvidenceMap]:
        """One for each of an example's canvases. `probabilities` are those that were predicted for it.

        `encoded` has each canvas's features, where they are at hand. They spare a frozen encoder one of its passes.
        """
        tiled = [cut(canvas.pixels, self.method.tiles) for canvas in canvases]
        every_tile = [tile for tiles, _ in tiled for tile in tiles]
        positions = np.concatenate([layout.positions for _, layout in tiled])
        output_weights = self.target.evidence_weights(self.models[0].head.classifier.out_features, probabilities)
        passes = self._passes(every_tile, positions, output_weights, encoded)
        zoom = self.method.tiles.size / passes[0].tracer.size

        maps = []
        first = 0
        for canvas, (tiles, layout) in zip(canvases, tiled, strict=True):
            own = slice(first, first + len(tiles))
            first = own.stop
            of_image = [_Pass(tracer, of_tiles.of(own)) for tracer, of_tiles in passes]
            blend = partial(self._blend, of_image, tiles, layout.coords, canvas.pixels.shape)
            cells, gradient = self.backoff.run(blend, self.backoff.max_tiles)
            # From each pixel's part to the score of an example that was like that pixel all over.
            area = cells.size * len(canvases)
            maps.append(sharpen(canvas, cells * area, gradient, zoom))
        return maps

    def _passes(
        self, tiles: list[Array], positions: Array, output_weights: Array, encoded: Sequence[EncodedImage]
    ) -> list[_Pass]:
        """Parts and slopes add, so one pass serves all the heads that share an encoder."""
        groups = [self.models]
        if self.method.tunes_encoder:
            groups = [[model] for model in self.models]

        kind = self.method.encode.kind(self.encoder.pooling)
        passes = []
        for models in groups:
            tracers = tracers_of(self.encoder, models[0].tail, kind)
            if encoded and not self.method.tunes_encoder:
                features = torch.cat([by_kind[kind] for by_kind, _ in encoded])
            else:
                features = self.backoff.run(partial(self._features, tracers, tiles), self.backoff.max_tiles)
            bag = Bag(features, positions)
            splits = [split_among_tiles(model, model.head_input([bag]).x, output_weights) for model in models]
            count = len(tracers) * len(self.models)
            share = TileParts(*(torch.stack(field).sum(dim=0) / count for field in zip(*splits, strict=True)))
            passes += [_Pass(tracer, share) for tracer in tracers]
        return passes

    @torch.no_grad()
    def _features(self, tracers: list[Tracer], tiles: list[Array], tiles_at_once: int) -> Tensor:
        """[tiles, width]. The first black tile stands for them all."""
        black = [index for index, tile in enumerate(tiles) if not tile.any()]
        needed = sorted(set(range(len(tiles))) - set(black[1:]))
        features: dict[int, Tensor] = {}
        for indices, pixels in self._batches(tiles, needed, tracers[0], tiles_at_once):
            views = [tracer.run(pixels.float().flip(tracer.flip)).features for tracer in tracers]
            features.update(zip(indices, torch.stack(views).mean(dim=0), strict=True))
        for index in black[1:]:
            features[index] = features[black[0]]
        return torch.stack([features[index] for index in range(len(tiles))])

    def _batches(
        self, tiles: list[Array], wanted: list[int], tracer: Tracer, tiles_at_once: int
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Some of the `wanted` indices at a time, with their tiles on the encoder's device."""
        step = max(1, int(tiles_at_once * (TILE / tracer.size) ** 2))
        for start in range(0, len(wanted), step):
            self.check()
            indices = wanted[start : start + step]
            yield indices, torch.from_numpy(np.stack([tiles[index] for index in indices])).to(self.encoder.device)

    def _blend(
        self, passes: list[_Pass], tiles: list[Array], corners: Array, shape: tuple[int, ...], tiles_at_once: int
    ) -> tuple[Array, Array]:
        """The cells' parts [height, width] and the gradient [channels, height, width], blended where tiles overlap."""
        channels, height, width = shape
        size = self.method.tiles.size
        padded = (max(height, size), max(width, size))  # as `cut` pads a small canvas
        total = np.zeros((1 + channels, *padded), np.float32)
        weight = np.zeros(padded, np.float32)
        # A tile fades towards its edges, so that no seam shows.
        ramp = np.minimum(np.arange(1, size + 1), np.arange(size, 0, -1)).astype(np.float32)
        window = np.outer(ramp, ramp)

        lit = [index for index, tile in enumerate(tiles) if tile.any()]
        for indices, pixels in self._batches(tiles, lit, passes[0].tracer, tiles_at_once):
            planes = []
            for tracer, of_tiles in passes:
                parts = split_among_cells(tracer, pixels, of_tiles.of(indices))
                planes.append(torch.cat([parts.by_pixel()[:, None], parts.gradient], dim=1).cpu().numpy())
            for (left, top), of_tile in zip(corners[indices], np.sum(planes, axis=0), strict=True):
                total[:, top : top + size, left : left + size] += window * of_tile
                weight[top : top + size, left : left + size] += window
        blended = (total / np.maximum(weight, 1))[:, :height, :width]
        return blended[0], blended[1:]
