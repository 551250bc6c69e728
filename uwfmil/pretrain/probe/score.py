"""Scores an encoder on the probe's images, as a sweep with the strong recipe would see it."""

import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from uwfmil.core.arrays import Array
from uwfmil.core.errors import Interrupted, WorkError
from uwfmil.core.iterables import map_ahead
from uwfmil.core.machine import cores, resolve_precision
from uwfmil.core.stop import Stop
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.sources.pretrained import ENCODER_FILE, PretrainedSource
from uwfmil.encoders.weights import Weights
from uwfmil.features.encode import encode_bags
from uwfmil.heads.solvers import RidgeRegression
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.pixels import content_hash, unreadable_source
from uwfmil.imaging.settings import Images, Tiles
from uwfmil.imaging.tiles import cut
from uwfmil.pretrain.probe.images import ProbeSet
from uwfmil.pretrain.ranks import Ranks
from uwfmil.stats.bootstrap import Estimate, Resampler, Tested
from uwfmil.stats.ridge import fit_ridge

RESAMPLES = 500


class Reading(NamedTuple):
    rank: float
    scores: Array  # on the probe's images, and then on each resample of them. Empty with no probe


def effective_rank(gram: Array) -> float:
    """RankMe (Garrido et al., arXiv:2210.02885) of features X, from XᵀX, which ranks can add up."""
    if not np.isfinite(gram).all():
        raise WorkError(
            "The encoder's features are not finite; lower learning_rate, or use a wider precision if there is one."
        )
    values = np.sqrt(np.maximum(np.linalg.eigvalsh(gram), 0))
    shares = values[values > 0] / max(values.sum(), 1e-300)
    return float(np.exp(-(shares * np.log(shares)).sum()))


def ridge_scores(images: ProbeSet, vectors: Array) -> Array:
    """The target's primary metric, with each group of images predicted by a ridge head that did not train on it."""
    target, labels = images.target, np.array(images.labels)
    solver = RidgeRegression()
    loss = solver.loss(target)
    ridge = fit_ridge(lambda rows: vectors[rows], loss.wanted(labels), np.array(images.groups), max_rows=len(labels))
    scored = target.decide(ridge.held_out, labels, loss, solver.calibrates(target, asked=False)).scored(
        ridge.held_out, labels
    )
    return _resampler(images).scores(target.scores, Tested(ridge.rows, scored))[target.primary]


def gain(images: ProbeSet, scores: Array, start: Array) -> Estimate:
    return _resampler(images).difference(scores - start)


def _resampler(images: ProbeSet) -> Resampler:
    return Resampler(np.array(images.groups), np.arange(len(images.groups)), RESAMPLES)


class Prober:
    def __init__(self, images: ProbeSet, canvas: Images, normalise: str, ranks: Ranks, stop: Stop) -> None:
        self.images, self.canvas, self.normalise, self.ranks, self.stop = images, canvas, normalise, ranks, stop
        self.rows = range(ranks.rank, len(images.paths), ranks.count)

    @cached_property
    def canvases(self) -> list[Array]:
        def load(row: int) -> Array:
            try:
                if content_hash(Path(self.images.paths[row])) != self.images.hashes[row]:
                    raise WorkError("An image of the probe has changed since the run was planned; put it back.")
                return load_canvas(Path(self.images.paths[row]), self.canvas).pixels
            except OSError as error:
                raise unreadable_source(error) from None

        return list(map_ahead(load, self.rows, cores()))

    def read(self, write_encoder: Callable[[Path], None], width: int) -> Reading:
        """It scores the file that would be exported, through the code that a sweep runs."""
        with tempfile.TemporaryDirectory() as scratch:
            write_encoder(path := Path(scratch, ENCODER_FILE))
            weights = Weights(name="The encoder in training", library=PretrainedSource.library, path=str(path))
            device = self.ranks.device
            encoder = Encoder(weights, device, resolve_precision("auto", device), self.normalise)
        vectors = torch.zeros(len(self.images.paths), 2 * width, dtype=torch.float64)
        gram = torch.zeros(width, width, dtype=torch.float64)
        bags = encode_bags(encoder, (cut(pixels, Tiles()) for pixels in self.canvases))
        for row, (features, layout) in zip(self.rows, bags, strict=True):
            if self.stop.requested:
                break
            tiles = features[encoder.pooling].double()
            vectors[row] = torch.cat([tiles.mean(dim=0), tiles.amax(dim=0)])
            retina = tiles[torch.from_numpy(layout.black < 1)]  # the frame's tiles are all alike under any encoder
            gram += retina.T @ retina
        if self.ranks.total([self.stop.requested])[0]:
            raise Interrupted
        rank = effective_rank(self.ranks.summed(gram).numpy())
        # Every rank must come to the same verdict, so the first one's arithmetic stands.
        scores = ridge_scores(self.images, self.ranks.summed(vectors).numpy())
        rank, *agreed = self.ranks.first([rank, *scores])
        return Reading(rank, np.array(agreed))
