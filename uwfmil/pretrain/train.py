"""The one training loop, for one process or many nodes."""

import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor

from uwfmil.core.arrays import write_arrays
from uwfmil.core.errors import Interrupted, WorkError
from uwfmil.core.files import Json, remove_drafts
from uwfmil.core.machine import cores
from uwfmil.core.stop import Stop
from uwfmil.core.tensors import to_arrays, to_tensors
from uwfmil.encoders.sources.pretrained import ENCODER_FILE
from uwfmil.encoders.weights import TILE, Weights
from uwfmil.pretrain.checkpoint import State, diverged
from uwfmil.pretrain.crops import Batch, Crops, load
from uwfmil.pretrain.mae import MaskedAutoencoder, build_mae
from uwfmil.pretrain.monitor import Monitor
from uwfmil.pretrain.ranks import Ranks
from uwfmil.pretrain.schedule import Schedule
from uwfmil.pretrain.self_check import compare_with_plain
from uwfmil.pretrain.settings import Pretraining
from uwfmil.shards.index import SPLITS, Index

SYNC_STEPS = 20  # the loss is read from the device this often
EVALUATION_BATCH = {"cpu": 32, "cuda": 256}


def make_optimiser(model: MaskedAutoencoder, how: Pretraining) -> torch.optim.AdamW:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": how.weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, how.learning_rate, betas=(0.9, 0.95), fused=True)


class Pretrainer:
    def __init__(
        self, folder: Path, index: Index, how: Pretraining, init: Weights | None, ranks: Ranks, stop: Stop
    ) -> None:
        self.folder, self.index, self.how, self.ranks, self.stop = folder, index, how, ranks, stop
        torch.manual_seed(how.seed)
        self.mae, self.recipe = build_mae(how.model, init, how.normalise_targets)
        self.mae.suit_attention_to(ranks.device, ranks.precision)
        self.shown = max(1, int(self.mae.patches * (1 - how.mask_ratio)))
        self.data = {split: Crops(index, split, how, self.mae.patches) for split in SPLITS}
        self.schedule = Schedule(how, index.count("train"))
        self.state = State(self.mae, make_optimiser(self.mae.to(ranks.device), how), ranks.accelerator.scaler)
        self.monitor = Monitor(folder, ranks, how, self.schedule)
        if self.state.restore(folder):
            self.monitor.resumed(self.state.progress)
        self.state.progress.ranks, self.state.progress.precision = ranks.count, ranks.precision
        compare_with_plain(self.mae, self.shown, ranks)
        # The loader stays out of prepare(), which would split what is already split by rank.
        self.model, self.optimiser = ranks.accelerator.prepare(self.mae, self.state.optimiser)
        self.forward = torch.compile(self.model) if how.compile else self.model
        self.unchecked, self.saved_at = how.compile, time.monotonic()

    def run(self) -> Json:
        progress = self.state.progress
        if self.ranks.rank == 0:
            remove_drafts(self.folder)  # half a checkpoint for each kill would fill a disk in time
        while progress.epoch < self.how.epochs and progress.epoch - progress.best_epoch < self.how.patience:
            self._train_epoch()
            self._end_epoch()
        return self._finish()

    def _load(self, split: str, spans: list[tuple[int, int, int]]) -> Iterator[Batch]:
        return load(self.data[split], spans, min(self.how.workers, cores() - 1), self.ranks.device.type == "cuda")

    def _on_device(self, batch: Batch) -> Batch:
        return Batch(*(tensor.to(self.ranks.device, non_blocking=True) for tensor in batch))

    def _train_epoch(self) -> None:
        progress, ranks, steps = self.state.progress, self.ranks, self.schedule.steps
        spans = [
            (progress.epoch + 1, *self.schedule.span(s, ranks.rank, ranks.count)) for s in range(progress.step, steps)
        ]
        self.model.train()
        unread = torch.zeros((), dtype=torch.float64, device=ranks.device)
        with self.monitor.epoch(progress) as timed:
            for batch in timed(self._load("train", spans)):
                due = time.monotonic() - self.saved_at >= self.how.checkpoint_seconds
                crops, stopping, saving = ranks.total([batch.weight.sum().item(), self.stop.asked, due])
                unread += self._step(self._on_device(batch), crops, progress.epoch * steps + progress.step)
                progress.step, progress.crops = progress.step + 1, progress.crops + crops
                if stopping or saving or progress.step % SYNC_STEPS == 0 or progress.step == steps:
                    progress.loss += ranks.total([unread.item()])[0]
                    unread.zero_()
                    if not math.isfinite(progress.loss):
                        raise diverged(progress)
                if stopping or saving:
                    self._save()
                if stopping:
                    raise Interrupted

    def _step(self, batch: Batch, crops: float, number: int) -> Tensor:
        """`crops` counts the usable ones on all ranks. Returns this rank's summed loss."""
        accelerator, total = self.ranks.accelerator, torch.zeros((), device=self.ranks.device)
        for group in self.optimiser.param_groups:
            group["lr"] = self.schedule.learning_rate(number)
        passes = min(self.schedule.passes(self.ranks.count), len(batch.weight))
        for index, (pixels, order, weight) in enumerate(zip(*(t.tensor_split(passes) for t in batch), strict=True)):
            with accelerator.no_sync(self.model) if index < passes - 1 else nullcontext():
                loss = (self.forward(pixels, order, self.shown) * weight).sum()
                if self.unchecked:
                    self._check_compiled(loss, pixels, order, weight)
                # DDP averages over ranks; this makes it the mean over crops.
                accelerator.backward(loss * (self.ranks.count / max(crops, 1)))
            total += loss.detach()
        self.optimiser.step()
        self.optimiser.zero_grad()
        return total

    @torch.no_grad()
    def _check_compiled(self, loss: Tensor, pixels: Tensor, order: Tensor, weight: Tensor) -> None:
        self.unchecked = False
        if not torch.allclose(loss, (self.mae(pixels, order, self.shown) * weight).sum(), rtol=0.02, equal_nan=True):
            raise WorkError("The compiled model does not give the plain one's loss; resume with --set compile=false.")

    @torch.no_grad()
    def evaluate(self, split: str) -> tuple[float, float]:
        """The loss, and that of predicting every masked pixel as their mean. Batches are the same on any ranks."""
        size, data = EVALUATION_BATCH[self.ranks.device.type], self.data[split]
        spans = [(0, start, min(start + size, data.total)) for start in range(0, data.total, size)]
        sums = torch.zeros(4, dtype=torch.float64, device=self.ranks.device)
        self.mae.eval()
        # Empty batches give every rank the same number, so that they can agree to stop after any of them.
        spans += [(0, 0, 0)] * (-len(spans) % self.ranks.count)
        for batch in self._load(split, spans[self.ranks.rank :: self.ranks.count]):
            if self.ranks.total([self.stop.asked])[0]:
                raise Interrupted
            crops, order, weight = self._on_device(batch)
            with self.ranks.accelerator.autocast():
                predicted, target = self.mae.predict(crops, order, self.shown)
            each = [(predicted - target).square(), target, target.square()]
            sums += torch.stack([weight, *(values.mean(dim=(1, 2)) * weight for values in each)]).double().sum(dim=1)
        count, loss, mean, square = self.ranks.total(sums.tolist())
        return (loss / count, square / count - (mean / count) ** 2) if count else (math.inf, math.inf)

    def _end_epoch(self) -> None:
        try:
            progress, (loss, baseline) = self.state.progress, self.evaluate("val")
        except Interrupted:
            self._save()  # with every step of the epoch done, so it resumes at validation
            raise
        if math.isinf(baseline) or not progress.crops:
            raise WorkError("No crop has enough retina to train or validate on; raise max_black, or check the images.")
        if not math.isfinite(loss):
            raise diverged(progress)
        line = {"epoch": progress.epoch + 1, "train_loss": progress.loss / progress.crops, "val_loss": loss}
        rate = self.schedule.learning_rate((progress.epoch + 1) * self.schedule.steps - 1)
        progress.history.append({**line, "val_loss_of_mean": baseline, "learning_rate": rate, **self.monitor.speed()})
        progress.epoch, progress.step, progress.loss, progress.crops = progress.epoch + 1, 0, 0.0, 0.0
        if not progress.best_epoch or loss < progress.history[progress.best_epoch - 1]["val_loss"]:
            progress.best_epoch, self.state.best = progress.epoch, to_arrays(self.mae.state_dict())
        self._save()
        self.monitor.ended(progress, self.mae, self.data["val"], self.shown)

    def _save(self) -> None:
        self.state.require_finite()
        if self.ranks.rank == 0:
            self.state.save(self.folder)
        self.ranks.meet()
        self.saved_at = time.monotonic()

    def _finish(self) -> Json:
        progress = self.state.progress
        self.mae.load_state_dict(to_tensors(self.state.best))
        test_loss = self.evaluate("test")[0] if self.index.count("test") else math.inf
        best = progress.history[progress.best_epoch - 1]
        summary = {
            "epochs": progress.epoch,
            "best_epoch": progress.best_epoch,
            **{name: best[name] for name in ("val_loss", "val_loss_of_mean")},
            "test_loss": test_loss if math.isfinite(test_loss) else None,
        }
        if self.ranks.rank == 0:
            self.monitor.finished(progress, self.mae, self.data["val"], self.shown)
            recipe = {"canvas": self.index.about["size"], "tile": TILE, "channels": 1, "mean": 0.5, "std": 0.5}
            about = {**self.recipe, "input": recipe, "settings": self.how.science(), "shards": self.index.key}
            write_arrays(
                self.folder / ENCODER_FILE, to_arrays(self.mae.encoder.state_dict()), about, "encoder", durable=True
            )
        self.ranks.meet()
        self.ranks.accelerator.end_training()
        return summary
