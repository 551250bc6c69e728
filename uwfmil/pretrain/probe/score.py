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
from uwfmil.core.files import Json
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


class EncoderScore(NamedTuple):
    """How good an encoder is at one moment of a run."""

    effective_rank: float
    probe: Array  # [1 + RESAMPLES]: the metric on the probe's images, then on each resample. Empty with no probe
    by_pooling: dict[str, float] | None = None  # the metric under each pooling that was tried. `probe` is the best's

    def metrics(self) -> Json:
        """Its part of a line of metrics.jsonl."""
        line: Json = {"probe": self.probe[0]} if len(self.probe) else {}
        if self.by_pooling:
            line |= {f"probe_{pooling}": score for pooling, score in self.by_pooling.items()}
            line["pooling"] = max(self.by_pooling, key=self.by_pooling.__getitem__)
        return line | {"effective_rank": self.effective_rank}


class Prober:
    """One rank's share of the probe's images, which it encodes after each epoch."""

    def __init__(
        self, images: ProbeSet, canvas: Images, normalise: str, ranks: Ranks, stop: Stop, keeps_pooling: bool = False
    ) -> None:
        self.images = images
        self.keeps_pooling = keeps_pooling
        self.canvas = canvas
        self.normalise = normalise
        self.ranks = ranks
        self.stop = stop
        self.rows = range(ranks.rank, len(images.paths), ranks.count)

    def score(self, write_encoder: Callable[[Path], None], width: int) -> EncoderScore:
        """It scores the file that would be exported, through the code that a sweep runs."""
        encoder = self._load_exported(write_encoder)
        # Each rank fills its own rows, so a sum over the ranks gathers them.
        shape = (len(self.images.paths), 2 * width)
        vectors = {pooling: torch.zeros(shape, dtype=torch.float64) for pooling in self._poolings(encoder)}
        gram = torch.zeros(width, width, dtype=torch.float64)
        bags = encode_bags(encoder, (cut(pixels, Tiles()) for pixels in self.canvases))
        for row, (features, layout) in zip(self.rows, bags, strict=True):
            if self.stop.requested:
                break
            for pooling, by_image in vectors.items():
                tiles = features[pooling].double()  # [tiles, width]
                by_image[row] = torch.cat([tiles.mean(dim=0), tiles.amax(dim=0)])
            # The frame's tiles are all alike under any encoder.
            retina = features[encoder.pooling][torch.from_numpy(layout.black < 1)].double()
            gram += retina.T @ retina
        if self.ranks.on_any_rank(self.stop.requested):
            raise Interrupted

        (rank_of_features,) = self.ranks.from_first_rank([effective_rank(self.ranks.sum_tensor(gram).numpy())])
        scores = {}
        for pooling, by_image in vectors.items():
            own_scores = ridge_scores(self.images, self.ranks.sum_tensor(by_image).numpy())
            scores[pooling] = np.array(self.ranks.from_first_rank(own_scores.tolist()))
        best = max(scores.values(), key=lambda each: each[0])
        return EncoderScore(rank_of_features, best, {pooling: each[0] for pooling, each in scores.items()})

    def _poolings(self, encoder: Encoder) -> list[str]:
        """A loss can favour the CLS token or the patches, and one pass gives both. Its own is first, to win ties."""
        if self.keeps_pooling:
            return [encoder.pooling]
        others = ["cls", "mean"] if encoder.network.has_cls else ["mean"]
        return list(dict.fromkeys([encoder.pooling, *others]))

    def _load_exported(self, write_encoder: Callable[[Path], None]) -> Encoder:
        device = self.ranks.device
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, ENCODER_FILE)
            write_encoder(path)
            weights = Weights(name="The encoder in training", library=PretrainedSource.library, path=str(path))
            return Encoder(weights, device, resolve_precision("auto", device), self.normalise)

    @cached_property
    def canvases(self) -> list[Array]:
        """Decoded once, and kept for the whole run."""
        return list(map_ahead(self._load_canvas, self.rows, cores()))

    def _load_canvas(self, row: int) -> Array:
        path = Path(self.images.paths[row])
        try:
            if content_hash(path) != self.images.hashes[row]:
                raise WorkError("An image of the probe has changed since the run was planned; put it back.")
            return load_canvas(path, self.canvas).pixels
        except OSError as error:
            raise unreadable_source(error) from None


def effective_rank(gram: Array) -> float:
    """RankMe (Garrido et al., arXiv:2210.02885) of features X. It takes XᵀX, which the ranks can add up."""
    if not np.isfinite(gram).all():
        raise WorkError(
            "The encoder's features are not finite; lower learning_rate, or use a wider precision if there is one."
        )
    singular_values = np.sqrt(np.maximum(np.linalg.eigvalsh(gram), 0))
    shares = singular_values[singular_values > 0] / max(singular_values.sum(), 1e-300)
    entropy = -(shares * np.log(shares)).sum()
    return float(np.exp(entropy))


def ridge_scores(images: ProbeSet, vectors: Array) -> Array:
    """The target's primary metric from [images, features], and then on each resample.

    Each group of images is predicted by a ridge head that did not train on it.
    """
    target = images.target
    labels = np.array(images.labels)
    solver = RidgeRegression()
    loss = solver.loss(target)
    ridge = fit_ridge(lambda rows: vectors[rows], loss.wanted(labels), np.array(images.groups), max_rows=len(labels))
    decision = target.decide(ridge.held_out, labels, loss, solver.calibrates(target, asked=False))
    scored = decision.scored(ridge.held_out, labels)
    return _resampler(images).scores(target.scores, Tested(ridge.rows, scored))[target.primary]


def gain_over_start(images: ProbeSet, scores: Array, start: Array) -> Estimate:
    """Both were scored on the same resamples, so the interval is a paired one."""
    return _resampler(images).difference(scores - start)


def _resampler(images: ProbeSet) -> Resampler:
    return Resampler(np.array(images.groups), np.arange(len(images.groups)), RESAMPLES)
