"""Measures a model on the validation or test split, with the same views each time."""

from collections.abc import Iterator

import torch

from uwfmil.core.errors import Interrupted
from uwfmil.core.files import Json
from uwfmil.core.stop import Stop
from uwfmil.pretrain.feed.batches import Feed, loaders
from uwfmil.pretrain.methods.pretext import Batch, Sums, added_up
from uwfmil.pretrain.probe.score import effective_rank
from uwfmil.pretrain.ranks import Ranks, summed_on_device
from uwfmil.pretrain.schedule import Schedule, cut_up

RANK_CROPS = 2048


class Evaluation:
    def __init__(self, feed: Feed, schedule: Schedule, ranks: Ranks, stop: Stop) -> None:
        self.feed, self.pretext, self.ranks, self.stop = feed, feed.pretext, ranks, stop
        self.pass_size = schedule.pass_size(ranks.count, feed.pretext.group)

    def _batches(self, crops: int) -> Iterator[Batch]:
        """Every rank gets as many, so that they can agree to stop after any."""
        spans = cut_up(0, min(crops, self.feed.total), self.pass_size)
        for batch in self.feed.batches(0, spans, loaders(self.pretext.settings), self.ranks.device):
            if self.ranks.total([self.stop.requested])[0]:
                raise Interrupted
            yield batch

    @torch.no_grad()
    def loss(self) -> tuple[float | None, Json]:
        """None if no crop has enough retina. Also the method's other figures."""
        total: Sums = {}
        usable = 0
        for batch in self._batches(self.feed.total):
            with self.ranks.accelerator.autocast():
                total = added_up(total, {name: value.double() for name, value in self.pretext(batch).items()})
            usable += batch.usable
        if not (crops := self.ranks.total([usable])[0]):
            return None, {}
        sums: Json = {name: summed_on_device(value).tolist() for name, value in total.items()}
        return sums["loss"] / crops, self.pretext.figures(sums, crops)

    @torch.no_grad()
    def effective_rank(self) -> float:
        width = self.pretext.exported.embed_dim
        gram = torch.zeros(width, width, dtype=torch.float64, device=self.ranks.device)
        for batch in self._batches(RANK_CROPS):
            with self.ranks.accelerator.autocast():
                features = self.pretext.features(self.pretext.tiles(batch)).double() * batch.weight[:, None]
            gram += features.T @ features
        return self.ranks.first([effective_rank(self.ranks.summed(gram.cpu()).numpy())])[0]
