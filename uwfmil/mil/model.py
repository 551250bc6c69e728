"""The model: the whole encoder, its last blocks or none of it, then a pooling and an output layer."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from uwfmil.core.arrays import Array
from uwfmil.core.backoff import MemoryBackoff
from uwfmil.core.growing import GrowingArray
from uwfmil.core.iterables import chunks
from uwfmil.core.tensors import to_arrays, to_tensors
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.tail import TunedPart
from uwfmil.encoders.whole import EVERY_FLIP, NO_FLIPS, WholeNetwork
from uwfmil.heads.head import Head, Pooled
from uwfmil.method import Method
from uwfmil.mil.examples import Bag
from uwfmil.targets.base import Target

PREDICTION_BATCH = 64  # bags through the head at once, and tiles through the tuned blocks
# Names in a model's file.
MEAN_VECTOR = "usual"
OUTPUT_MEAN = "outputs.mean"
OUTPUT_COVARIANCE = "outputs.covariance"


class HeadInput(NamedTuple):
    """A batch of bags as the head takes them: embedded, and padded to one length."""

    x: Tensor  # [bags, tiles, features]
    mask: Array  # [bags, tiles], false for padding. It stays on the host, so reading it never waits for a GPU

    def mask_on_device(self) -> Tensor:
        return torch.from_numpy(self.mask).to(self.x.device, non_blocking=True)


class ModelOutputs(NamedTuple):
    """What a model gives for some bags, before any decision rule."""

    outputs: Array  # [bags, outputs]
    vectors: Array  # [bags that were kept, width]
    tile_scores: list[Array]  # for each bag, its tiles' attention or evidence; empty if the model has neither


class MilModel(nn.Module):
    """All that a run trains. The frozen part of the encoder is not in it: bags come with that work done."""

    def __init__(self, head: Head, tail: TunedPart | None = None) -> None:
        super().__init__()
        self.head = head
        self.tail = tail  # the encoder's last blocks or all of it, where it is tuned
        self.mean_vector: Array | None = None  # of the training bags; evidence is measured from it
        # Of its outputs for held-out examples, which set the scale of its evidence maps. Releases kept neither.
        self.output_mean: Array | None = None
        self.output_covariance: Array | None = None
        self._prediction_backoff = MemoryBackoff("the tuned encoder", PREDICTION_BATCH)

    @classmethod
    def untrained(
        cls, method: Method, target: Target, features: int, encoder: Encoder | None, device: torch.device
    ) -> "MilModel":
        """`features` is the encoder's width. The encoder itself is needed only where it is tuned."""
        outputs = method.head.solver.loss(target).outputs
        head = Head(method.head, features, outputs).to(device)
        if encoder is None or not method.tunes_encoder:
            return cls(head)
        tail = encoder.tail(method.encode.pooling)
        if isinstance(tail, WholeNetwork):
            tail.flips = EVERY_FLIP if method.averages_flips else NO_FLIPS
            # The gradients of a random output layer would undo what the encoder has learnt, before it learns anything.
            nn.init.zeros_(head.classifier.weight)
        return cls(head, tail)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], method: Method, target: Target, encoder: Encoder) -> "MilModel":
        model = cls.untrained(method, target, len(arrays["head.centre"]), encoder, encoder.device)
        model.head.load_state_dict(to_tensors(arrays, "head."))
        if model.tail is not None:
            model.tail.trained.load_state_dict(to_tensors(arrays, model.tail.array_prefix))
        model.mean_vector = arrays.get(MEAN_VECTOR)
        model.output_mean = arrays.get(OUTPUT_MEAN)
        model.output_covariance = arrays.get(OUTPUT_COVARIANCE)
        return model

    def arrays(self) -> dict[str, Array]:
        """What a model's file holds of it."""
        arrays = to_arrays(self.head.state_dict(), "head.")
        if self.tail is not None:
            arrays |= to_arrays(self.tail.trained.state_dict(), self.tail.array_prefix)
        kept = {MEAN_VECTOR: self.mean_vector, OUTPUT_MEAN: self.output_mean, OUTPUT_COVARIANCE: self.output_covariance}
        return arrays | {name: array for name, array in kept.items() if array is not None}

    def describe_outputs(self, held_out: Array) -> None:
        """`held_out` is [examples, outputs]."""
        self.output_mean = held_out.mean(axis=0).astype(np.float32)
        self.output_covariance = np.atleast_2d(np.cov(held_out, rowvar=False, bias=True))

    @property
    def device(self) -> torch.device:
        return self.head.centre.device

    @contextmanager
    def in_training(self) -> Iterator[None]:
        """Outside this, the tuned part is in evaluation mode. The head has no such modes."""
        if self.tail is not None:
            self.tail.train()
        try:
            yield
        finally:
            if self.tail is not None:
                self.tail.eval()

    def forward(self, bags: Sequence[Bag], tiles_at_once: int) -> Pooled:
        batch = self.head_input(self._encode(bags, tiles_at_once))
        return self.head(batch.x, batch.mask_on_device())

    def _encode(self, bags: Sequence[Bag], tiles_at_once: int) -> Sequence[Bag]:
        """Takes bags of tokens or pixels through the tuned part together. Frozen features are already encoded."""
        if self.tail is None:
            return bags
        tiles = bags[0].tiles if len(bags) == 1 else torch.cat([bag.tiles for bag in bags])
        count = math.ceil(len(tiles) / min(tiles_at_once, self.tail.max_tiles))
        pieces = tiles.tensor_split(count)  # even ones, for the batch norms' sake
        if len(pieces) > 1 and torch.is_grad_enabled():
            # Each piece is run again for its gradient, so the step is still that of the whole batch.
            run = partial(checkpoint, self.tail, use_reentrant=False, preserve_rng_state=self.tail.training)
        else:
            run = partial(self.tail)
        features = torch.cat([run(piece.to(self.device)) for piece in pieces])  # [tiles, width]
        by_bag = features.split([len(bag.tiles) for bag in bags])
        return [bag._replace(tiles=own) for bag, own in zip(bags, by_bag, strict=True)]

    def head_input(self, bags: Sequence[Bag]) -> HeadInput:
        """Joins encoded bags into one batch."""
        features = pad_sequence([bag.tiles for bag in bags], batch_first=True)  # [bags, tiles, width]
        positions = pad_sequence([torch.from_numpy(bag.positions) for bag in bags], batch_first=True)
        x = self.head.embed(features.to(self.device), positions.to(self.device, non_blocking=True))
        return HeadInput(x, padding_mask([len(bag.tiles) for bag in bags], x.shape[1]))

    @torch.no_grad()
    def head_inputs(self, bags: Iterable[Bag], together: int = 1) -> Iterator[HeadInput]:
        """Batches for predicting. By default each bag is encoded alone, so its result depends on no other."""
        encoded = (
            bag
            for group in chunks(bags, together)
            for bag in self._prediction_backoff.run(partial(self._encode, group), count_tiles(group))
        )
        for batch in chunks(encoded, PREDICTION_BATCH):
            yield self.head_input(batch)

    @torch.no_grad()
    def outputs(self, batches: Iterable[HeadInput]) -> Array:
        """[bags, outputs]"""
        outputs = GrowingArray()
        for batch in batches:
            outputs.extend(self.head(batch.x, batch.mask_on_device()).outputs.cpu().numpy())
        return outputs.rows

    @torch.no_grad()
    def vectors(self, bags: Iterable[Bag]) -> Array:
        """[bags, width]"""
        vectors = GrowingArray()
        for batch in self.head_inputs(bags):
            vectors.extend(self.head(batch.x, batch.mask_on_device()).vectors.cpu().numpy())
        return vectors.rows

    @torch.no_grad()
    def pool_one(self, bag: Bag) -> Pooled:
        """What the head gives for a batch of this bag alone."""
        (batch,) = self.head_inputs([bag])
        return self.head(batch.x, batch.mask_on_device())

    @torch.no_grad()
    def predict(self, bags: Iterable[Bag], vector_step: int = 1) -> ModelOutputs:
        """It keeps the vector of the first bag, and of every `vector_step`th after it."""
        outputs = GrowingArray()
        vectors = GrowingArray()
        tile_scores = GrowingArray()  # of all the bags, end to end
        tile_counts: list[int] = []
        seen = 0
        for batch in self.head_inputs(bags):
            mask = batch.mask_on_device()
            pooled = self.head(batch.x, mask)
            outputs.extend(pooled.outputs.cpu().numpy())

            first = -seen % vector_step  # the count runs on across batches
            vectors.extend(pooled.vectors[first::vector_step].cpu().numpy())
            seen += len(batch.x)

            scores = pooled.attention
            if self.mean_vector is not None:
                scores = self.head.evidence(batch.x, mask, torch.from_numpy(self.mean_vector).to(self.device))
            if scores is not None:
                tile_scores.extend(scores.cpu().numpy()[batch.mask])
                tile_counts += batch.mask.sum(axis=1).tolist()
        *by_bag, _ = np.split(tile_scores.rows, np.cumsum(tile_counts, dtype=int))
        return ModelOutputs(outputs.rows, vectors.rows, by_bag)

    def standardise_on(self, bags: Iterable[Bag]) -> None:
        """Sets the head's centre and spread from the tiles of these bags."""
        count = 0
        total = torch.zeros(1).double()
        squares = torch.zeros(1).double()
        for batch in chunks(bags, PREDICTION_BATCH):
            tiles = torch.cat([bag.tiles for bag in batch]).double()
            count += len(tiles)
            total = total + tiles.sum(dim=0)
            squares = squares + tiles.square().sum(dim=0)
        mean = total / count
        spread = (squares / count - mean**2).clamp(min=0).sqrt()
        # A feature that barely varies in training would otherwise be magnified without bound on new images.
        floor = max(0.05 * spread.mean().item(), 1e-12)
        self.head.centre.copy_(mean)
        self.head.spread.copy_(spread.clamp(min=floor))


def count_tiles(bags: Iterable[Bag]) -> int:
    return sum(len(bag.tiles) for bag in bags)


def padding_mask(tile_counts: Sequence[int] | Array, length: int) -> Array:
    """[bags, length]: true for a bag's own tiles."""
    return np.arange(length) < np.asarray(tile_counts)[:, None]
