"""Batches of views from the shards.

An epoch is one sequence of crops, image after image, and a pass is a span of it. Each image draws from its own seed.
So what a step sees depends on neither the ranks, the loaders, nor where a run was stopped. The ranks take the images
in turn. Each loader has some of its rank's lanes, and makes its piece of every batch.
"""

import math
import signal
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from uwfmil.core.arrays import Array
from uwfmil.core.errors import WorkError
from uwfmil.core.machine import cores
from uwfmil.imaging.reasons import Rejected
from uwfmil.pretrain.methods.pretext import Batch, Pretext, Views
from uwfmil.pretrain.schedule import Span
from uwfmil.pretrain.settings import Pretraining
from uwfmil.shards.codec import decompressed, foreign_canvas
from uwfmil.shards.index import SPLITS, Index
from uwfmil.shards.order import Order, first_format_order, shuffled_order, stored_order
from uwfmil.shards.stream import stream_images

PIECES_AHEAD = 8  # for each loader. With small batches, many of its pieces are empty
Row = tuple[int, Views | None]  # a crop's number in the epoch, and its views if it has enough retina


def loaders(settings: Pretraining) -> int:
    return min(settings.workers, cores() - 1)


@dataclass(frozen=True)
class Feed:
    """Of one split, to one rank. Epoch 0 is the fixed order of validation and testing."""

    index: Index
    split: str
    pretext: Pretext
    rank: int = 0
    ranks: int = 1
    first_format: bool = False

    @property
    def total(self) -> int:
        return self.index.count(self.split) * self.pretext.settings.crops

    def order(self, epoch: int) -> Order:
        counts = [shard.count for shard in self.index.of(self.split)]
        if epoch == 0:
            return stored_order(counts)
        return (first_format_order if self.first_format else shuffled_order)(counts, self.pretext.settings.seed, epoch)

    def batches(self, epoch: int, spans: Sequence[Span], workers: int, device: torch.device) -> Iterator[Batch]:
        """One for each span, and those must follow one another."""
        if not spans:
            return
        order, each = self.order(epoch), self.pretext.settings.crops
        turns = np.arange(spans[0][0] // each, math.ceil(spans[-1][1] / each))
        turns = turns[turns % self.ranks == self.rank]
        names, lanes = np.unique(order.lanes[turns], return_inverse=True)
        workers = min(workers, len(names))
        shares = [turns[lanes % workers == worker] for worker in range(workers)] or [turns]
        loader = DataLoader(
            _Pieces([self._pieces(epoch, spans, order, share) for share in shares]),
            batch_size=None,
            num_workers=workers,
            pin_memory=device.type == "cuda",
            worker_init_fn=_ignore_signals,
            prefetch_factor=PIECES_AHEAD if workers else None,
            multiprocessing_context="fork" if workers else None,
        )
        pieces = iter(loader)
        for start, end in spans:
            yield self._joined(list(islice(pieces, len(shares))), end - start, device)

    def _joined(self, pieces: list[Batch | str | None], size: int, device: torch.device) -> Batch:
        """A rank with nothing to do gets one crop of no weight, and so keeps step with the others."""
        for piece in pieces:
            if isinstance(piece, str):
                raise WorkError(piece)
        found = [piece for piece in pieces if isinstance(piece, Batch)] or [self._piece([(0, None)], (0, size), 0)]
        order = torch.cat([piece.places for piece in found]).argsort().to(device, non_blocking=True)

        def joined(parts: list[torch.Tensor]) -> torch.Tensor:
            moved = [part.to(device, non_blocking=True) for part in parts]
            return moved[0] if len(moved) == 1 else torch.cat(moved)[order]

        return Batch(
            views={name: joined([piece.views[name] for piece in found]) for name in found[0].views},
            weight=joined([piece.weight for piece in found]),
            places=joined([piece.places for piece in found]),
            size=size,
            usable=sum(piece.usable for piece in found),
            unreadable=sum(piece.unreadable for piece in found),
        )

    def _pieces(self, epoch: int, spans: Sequence[Span], order: Order, turns: Array) -> Iterator[Batch | None]:
        """An image's crops can reach into the next span, and wait for it."""
        each, waiting = self.pretext.settings.crops, deque(turns.tolist())
        contents = stream_images(self.index, self.split, Order(order.images[turns], order.lanes[turns]))
        rows: list[Row] = []
        for start, end in spans:
            unreadable = 0
            while waiting and waiting[0] * each < end:
                turn = waiting.popleft()
                views = self._views(next(contents), epoch, int(order.images[turn]))
                unreadable += views is None and turn * each >= start
                views = views or []
                rows += [(turn * each + crop, views[crop] if crop < len(views) else None) for crop in range(each)]
            due, rows = [row for row in rows if start <= row[0] < end], [row for row in rows if row[0] >= end]
            yield self._piece(due, (start, end), unreadable) if due else None

    def _views(self, content: bytes, epoch: int, image: int) -> list[Views] | None:
        """None for an image that cannot be read, which only another tool's shards can hold."""
        try:
            pixels = foreign_canvas(content, self.index.canvas) if self.index.is_foreign else decompressed(content)
        except Rejected:
            return None
        rng = np.random.default_rng([self.pretext.settings.seed, epoch, SPLITS.index(self.split), 1 + image])
        return self.pretext.draw_views(pixels, rng)

    def _piece(self, rows: list[Row], span: Span, unreadable: int) -> Batch:
        blank, usable = self.pretext.blank(), [views is not None for _, views in rows]
        return Batch(
            views={name: torch.from_numpy(np.stack([(views or blank)[name] for _, views in rows])) for name in blank},
            weight=torch.tensor(usable, dtype=torch.float32),
            places=torch.tensor([number - span[0] for number, _ in rows]),
            size=span[1] - span[0],
            usable=sum(usable),
            unreadable=unreadable,
        )


class _Pieces(IterableDataset[Batch | str | None]):
    """Each loader runs one of these generators, none of which has been started."""

    def __init__(self, shares: list[Iterator[Batch | None]]) -> None:
        self.shares = shares

    def __iter__(self) -> Iterator[Batch | str | None]:
        worker = get_worker_info()
        try:
            yield from self.shares[worker.id if worker else 0]
        except WorkError as error:  # raised in a loader, it would come back wrapped in a traceback
            yield str(error)


def _ignore_signals(_: int) -> None:
    """Slurm signals loaders too, and the rank still needs them to reach the end of its step."""
    for number in (signal.SIGUSR2, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
