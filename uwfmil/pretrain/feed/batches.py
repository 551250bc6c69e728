"""Turns shards into batches of views.

An epoch is one sequence of crops, image after image, and a batch is a span of it. Each image draws its views from its
own seed. So what a step sees depends on neither the ranks, the loaders, nor where a run was stopped.

An image's number in the epoch's order is its turn. The ranks take the turns in rotation. Each loader reads some of
its rank's lanes (see shards/order.py), and makes its own piece of every batch.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from uwfmil.core.arrays import Array
from uwfmil.imaging.reasons import Rejected
from uwfmil.migrations.pretraining import first_format_order
from uwfmil.pretrain.feed.loaders import Pieces, run_in_loaders
from uwfmil.pretrain.methods.pretext import Batch, Pretext, Views, stack_views
from uwfmil.pretrain.schedule import Span
from uwfmil.shards.codec import decompress, foreign_canvas
from uwfmil.shards.index import SPLITS, Index
from uwfmil.shards.order import Order, shuffled_order, stored_order
from uwfmil.shards.stream import stream_images

FIXED_ORDER = 0  # the epoch number for validation and testing. Training counts from 1


class _Crop(NamedTuple):
    """One crop of an epoch."""

    number: int
    views: Views | None  # None if no crop with enough retina was found


@dataclass(frozen=True)
class Feed:
    """The batches of one split, for one rank."""

    index: Index
    split: str
    pretext: Pretext
    rank: int = 0
    ranks: int = 1
    first_format: bool = False  # the run's checkpoint began in that format, and it keeps that order of images

    @property
    def total_crops(self) -> int:
        return self.index.count(self.split) * self.pretext.settings.crops

    def batches(self, epoch: int, spans: Sequence[Span], loaders: int, device: torch.device) -> Iterator[Batch]:
        """One batch for each span. The spans must follow one another."""
        if not spans:
            return
        order = self._order(epoch)
        crops = self.pretext.settings.crops
        turns = np.arange(spans[0][0] // crops, math.ceil(spans[-1][1] / crops))
        turns = turns[turns % self.ranks == self.rank]

        lanes, lane_of_turn = np.unique(order.lanes[turns], return_inverse=True)
        loaders = min(loaders, len(lanes))
        shares = [turns]
        if loaders:
            shares = [turns[lane_of_turn % loaders == loader] for loader in range(loaders)]

        portable = replace(self, pretext=self.pretext.without_weights())
        streams = [partial(portable._pieces, epoch, spans, order, share) for share in shares]
        pieces = run_in_loaders(streams, pin_memory=device.type == "cuda", fork=loaders > 0)
        for span in spans:
            found = [piece for piece in islice(pieces, len(streams)) if piece is not None]
            if not found:
                # A rank with nothing to do gets one crop of no weight, and so keeps step with the others.
                found = [self._piece([_Crop(span[0], None)], span, unreadable=0)]
            yield _join(found, device)

    def _order(self, epoch: int) -> Order:
        counts = [shard.count for shard in self.index.in_split(self.split)]
        seed = self.pretext.settings.seed
        if epoch == FIXED_ORDER:
            return stored_order(counts)
        if self.first_format:
            return Order(*first_format_order(counts, seed, epoch))
        return shuffled_order(counts, seed, epoch)

    def _pieces(self, epoch: int, spans: Sequence[Span], order: Order, turns: Array) -> Pieces:
        """What one loader makes of its turns: a piece for each span."""
        crops_per_image = self.pretext.settings.crops
        contents = stream_images(self.index, self.split, Order(order.images[turns], order.lanes[turns]))
        turns_left = deque(turns.tolist())
        drawn: list[_Crop] = []  # an image's crops can reach into the next span, and wait here for it
        for start, end in spans:
            unreadable = 0
            while turns_left and turns_left[0] * crops_per_image < end:
                turn = turns_left.popleft()
                first_crop = turn * crops_per_image
                views = self._draw_views(next(contents), epoch, int(order.images[turn]))
                if views is None and first_crop >= start:  # an earlier one was counted before the run resumed
                    unreadable += 1
                found = dict(enumerate(views or []))
                drawn += [_Crop(first_crop + crop, found.get(crop)) for crop in range(crops_per_image)]

            due = [crop for crop in drawn if start <= crop.number < end]
            drawn = [crop for crop in drawn if crop.number >= end]
            yield self._piece(due, (start, end), unreadable) if due else None

    def _draw_views(self, content: bytes, epoch: int, image: int) -> list[Views] | None:
        """None for an image that cannot be read, which only another tool's shards can hold."""
        canvas = self.pretext.settings.canvas(self.index.canvas)
        if self.index.is_foreign or canvas != self.index.canvas:
            try:
                pixels = foreign_canvas(content, canvas)
            except Rejected:
                return None
        else:
            pixels = decompress(content)
        rng = np.random.default_rng([self.pretext.settings.seed, epoch, SPLITS.index(self.split), 1 + image])
        return self.pretext.draw_views(pixels, rng)

    def _piece(self, crops: list[_Crop], span: Span, unreadable: int) -> Batch:
        start, end = span
        blank = self.pretext.blank_views()
        is_usable = [crop.views is not None for crop in crops]
        return Batch(
            views=stack_views([crop.views or blank for crop in crops]),
            weight=torch.tensor(is_usable, dtype=torch.float32),
            slots=torch.tensor([crop.number - start for crop in crops]),
            size=end - start,
            usable=sum(is_usable),
            unreadable=unreadable,
        )


def _join(pieces: list[Batch], device: torch.device) -> Batch:
    """One batch on the device, with its crops in the epoch's order."""
    by_slot = torch.cat([piece.slots for piece in pieces]).argsort().to(device, non_blocking=True)

    def joined(parts: list[torch.Tensor]) -> torch.Tensor:
        moved = [part.to(device, non_blocking=True) for part in parts]
        if len(moved) == 1:
            return moved[0]
        return torch.cat(moved)[by_slot]

    views = {}
    for name in pieces[0].views:
        views[name] = joined([piece.views[name] for piece in pieces])
    return Batch(
        views=views,
        weight=joined([piece.weight for piece in pieces]),
        slots=joined([piece.slots for piece in pieces]),
        size=pieces[0].size,
        usable=sum(piece.usable for piece in pieces),
        unreadable=sum(piece.unreadable for piece in pieces),
    )
