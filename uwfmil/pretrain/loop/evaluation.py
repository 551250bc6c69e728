"""Shows a model a split outside its training steps, with the same views each time."""

from collections.abc import Iterator

import torch

from uwfmil.core.errors import Interrupted
from uwfmil.core.files import Json
from uwfmil.core.stop import Stop
from uwfmil.pretrain.feed.batches import FIXED_ORDER, Feed
from uwfmil.pretrain.feed.fork_server import loader_count
from uwfmil.pretrain.methods.pretext import Batch, Sums, add_sums
from uwfmil.pretrain.probe.score import effective_rank
from uwfmil.pretrain.ranks import Ranks, sum_on_device
from uwfmil.pretrain.schedule import Schedule, cut_into_spans

EFFECTIVE_RANK_CROPS = 2048


class Evaluation:
    """One split, shared out among the ranks."""

    def __init__(self, feed: Feed, schedule: Schedule, ranks: Ranks, stop: Stop) -> None:
        self.feed = feed
        self.pretext = feed.pretext
        self.ranks = ranks
        self.stop = stop
        self.pass_size = schedule.pass_size(ranks.count, self.pretext.group_size)

    @torch.no_grad()
    def loss(self) -> tuple[float | None, Json]:
        """The mean loss, which is None if no crop has enough retina, and the method's other metrics."""
        total: Sums = {}
        usable = 0
        for batch in self._batches(self.feed.total_crops):
            with self.ranks.accelerator.autocast():
                sums = self.pretext(batch)
            total = add_sums(total, {name: value.double() for name, value in sums.items()})
            usable += batch.usable

        crops = self.ranks.sum_each([usable])[0]
        if not crops:
            return None, {}
        over_ranks: Json = {name: sum_on_device(value).tolist() for name, value in total.items()}
        return over_ranks["loss"] / crops, self.pretext.validation_metrics(over_ranks, crops)

    @torch.no_grad()
    def effective_rank(self) -> float:
        width = self.pretext.exported.embed_dim
        gram = torch.zeros(width, width, dtype=torch.float64, device=self.ranks.device)
        for batch in self._batches(EFFECTIVE_RANK_CROPS):
            with self.ranks.accelerator.autocast():
                features = self.pretext.features(self.pretext.tiles(batch))  # [crops, width]
            features = features.double() * batch.weight[:, None]
            gram += features.T @ features
        gram = self.ranks.sum_tensor(gram.cpu())
        return self.ranks.from_first_rank([effective_rank(gram.numpy())])[0]

    def prepare_method(self) -> None:
        self.pretext.prepare(self._batches(self.pretext.preparing_crops), self.ranks)

    def _batches(self, max_crops: int) -> Iterator[Batch]:
        """Every rank gets the same number, so that they can agree to stop after any."""
        spans = cut_into_spans(0, min(max_crops, self.feed.total_crops), self.pass_size)
        for batch in self.feed.batches(FIXED_ORDER, spans, loader_count(self.pretext.settings), self.ranks.device):
            if self.ranks.on_any_rank(self.stop.requested):
                raise Interrupted
            yield batch
