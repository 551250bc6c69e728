"""The two things that train: a head on frozen features, and a head with the encoder's last blocks."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from uwfmil.core.arrays import Array
from uwfmil.core.backoff import MemoryBackoff
from uwfmil.encoders.encoder import Tail
from uwfmil.heads.head import Head
from uwfmil.mil.adam import FlatAdam
from uwfmil.mil.bags import Bags, Window, padded, windows_of
from uwfmil.mil.objective import Objective
from uwfmil.mil.replay import Replayer, run_compact
from uwfmil.mil.updates import attention_step, autograd_step

TokenSource = Callable[[Array], Iterator[tuple[Tensor, Array]]]  # rows to each bag's tokens and places
TAIL_BATCH = 64


class Applied(NamedTuple):
    outputs: Array
    vectors: Array
    tiles: list[Array]  # a bag each: what the head's pooling shows, where that was asked for


class Learner(Protocol):
    head: Head
    optimisers: list[FlatAdam]

    def train(self, rows: Array, labels: Array, rng: np.random.Generator) -> Tensor:
        """A step for each of the rows in turn. Returns the sum of their losses."""

    def windows(self, rows: Array) -> Iterable[Window]: ...


def drop_tiles(valid: Array, probability: float, rng: np.random.Generator) -> Array:
    """Draws for real tiles only, so padding changes nothing. A bag's luckiest tile always stays."""
    draws = np.full(valid.shape, -1.0)
    draws[valid] = rng.random(np.count_nonzero(valid))
    return draws >= np.minimum(probability, draws.max(axis=1, keepdims=True))


@torch.no_grad()
def apply_head(
    head: Head, windows: Iterable[Window], *, details: bool = True, step: int = 1, usual: Array | None = None
) -> Applied:
    """With `details`, it keeps the vectors of the first bag and each `step`th after it, and any attention.

    Given the `usual` bag vector, a head with no attention gives its tiles' evidence.
    """
    outputs, vectors, tiles, seen = [], [], [], 0
    for x, valid in windows:
        result = head(x, keep := torch.from_numpy(valid).to(x.device))
        outputs.append(result.outputs.cpu().numpy())
        vectors.append(result.vectors[-seen % step : None if details else 0 : step].cpu().numpy().copy())
        seen += len(x)
        shown = result.attention if usual is None else head.evidence(x, keep, torch.from_numpy(usual).to(x.device))
        if details and shown is not None:
            tiles += [row[kept] for row, kept in zip(shown.cpu().numpy(), valid, strict=True)]
    return Applied(np.concatenate(outputs), np.concatenate(vectors), tiles)


@torch.no_grad()
def through_tail(head: Head, tail: Tail, bags: Iterable[tuple[Tensor, Array]]) -> Iterator[Window]:
    backoff = MemoryBackoff("the tuned encoder", TAIL_BATCH)

    def features(tokens: Tensor, piece: int) -> Tensor:
        return torch.cat([tail(part.to(head.centre.device)) for part in tokens.split(piece)])

    for tokens, places in bags:
        yield padded(head, [(backoff.run(partial(features, tokens), len(tokens)), places)])


class FrozenLearner:
    def __init__(self, head: Head, bags: Bags, objective: Objective, *, fast: bool = True) -> None:
        self.head, self.bags, self.objective = head, bags, objective
        optimiser = FlatAdam(head.parameters(), head.how.learning_rate)
        self.optimisers = [optimiser]
        plain = autograd_step(head, objective, optimiser)
        self.step = attention_step(head, objective, optimiser) if fast and head.how.pooling == "attention" else plain
        self.replayer = Replayer(self.step, plain, optimiser.state()) if head.centre.is_cuda else None
        if self.replayer:
            self.replayer.trusted = fast

    def train(self, rows: Array, labels: Array, rng: np.random.Generator) -> Tensor:
        x, valid = next(self.bags.windows([rows]))
        keep, (targets, weights) = drop_tiles(valid, self.head.how.dropout, rng), self.objective.of(labels)
        if self.replayer:
            outputs = self.replayer((x, torch.from_numpy(keep).to(x.device, non_blocking=True), targets, weights))
        else:
            outputs = run_compact(self.step, x, keep, targets, weights)
        return self.objective.loss(outputs, targets, weights).sum()

    def windows(self, rows: Array) -> Iterable[Window]:
        return self.bags.windows(windows_of(rows))


class TuningLearner:
    def __init__(self, head: Head, tail: Tail, tokens: TokenSource, objective: Objective, learning_rate: float) -> None:
        self.head, self.tail, self.tokens, self.objective = head, tail, tokens, objective
        self.optimisers = [
            FlatAdam(head.parameters(), head.how.learning_rate),
            FlatAdam(tail.blocks.parameters(), learning_rate),
        ]
        self.step = autograd_step(head, objective, *self.optimisers)
        self.backoff = MemoryBackoff("fine-tuning", sys.maxsize)

    def train(self, rows: Array, labels: Array, rng: np.random.Generator) -> Tensor:
        (targets, weights), outputs = self.objective.of(labels), []
        for (tokens, places), target, weight in zip(self.tokens(rows), targets, weights, strict=True):
            # Tiles are dropped first: the blocks need not see those that the head will not.
            keep = drop_tiles(np.ones((1, len(tokens)), bool), self.head.how.dropout, rng)[0]
            step = partial(self._step_on, tokens[torch.from_numpy(keep)], places[keep], target, weight)
            outputs.append(self.backoff.run(step, int(keep.sum())))
        return self.objective.loss(torch.stack(outputs), targets, weights).sum()

    def _step_on(self, tokens: Tensor, places: Array, target: Tensor, weight: Tensor, piece: int) -> Tensor:
        """In pieces, each is run again for its gradient, so the step is still that of the whole bag."""
        device = self.head.centre.device
        if piece == len(tokens):
            features = self.tail(tokens.to(device))
        else:
            again = partial(checkpoint, self.tail, use_reentrant=False, preserve_rng_state=False)
            features = torch.cat([again(part.to(device)) for part in tokens.split(piece)])
        return self.step(self.head.placed(features, torch.from_numpy(places).to(device)), None, target, weight)

    def windows(self, rows: Array) -> Iterable[Window]:
        return through_tail(self.head, self.tail, self.tokens(rows))


def state_of(optimisers: Sequence[FlatAdam]) -> list[Tensor]:
    return [tensor for optimiser in optimisers for tensor in optimiser.state()]
