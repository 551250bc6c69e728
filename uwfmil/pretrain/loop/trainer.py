"""The one training loop, for any method, on one process or many nodes."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from uwfmil.core.arrays import is_whole
from uwfmil.core.errors import Interrupted, WorkError
from uwfmil.core.files import Json, remove_partial_files
from uwfmil.core.stop import Stop
from uwfmil.core.tensors import to_arrays, to_tensors
from uwfmil.encoders.sources.pretrained import ENCODER_FILE, would_overwrite
from uwfmil.encoders.weights import Weights
from uwfmil.pretrain.feed.batches import Feed, loaders
from uwfmil.pretrain.loop.checkpoint import State, began_in_first_format, diverged, too_large_a_pass
from uwfmil.pretrain.loop.evaluation import Evaluation
from uwfmil.pretrain.loop.export import publish_best, sweep_settings, write_encoder
from uwfmil.pretrain.loop.monitor import Monitor
from uwfmil.pretrain.loop.self_check import compare_with_plain
from uwfmil.pretrain.loop.step import Stepper, make_optimiser
from uwfmil.pretrain.methods.pretext import Batch, build_pretext
from uwfmil.pretrain.probe.images import ProbeSet
from uwfmil.pretrain.probe.score import Prober, Reading, gain
from uwfmil.pretrain.ranks import Ranks
from uwfmil.pretrain.schedule import Schedule
from uwfmil.pretrain.settings import Pretraining
from uwfmil.pretrain.verdicts import collapse_error, has_collapsed
from uwfmil.shards.index import SPLITS, Index

SYNC_STEPS = 20  # the loss is read from the device this often


class Pretrainer:
    def __init__(
        self,
        folder: Path,
        index: Index,
        settings: Pretraining,
        init: Weights | None,
        ranks: Ranks,
        stop: Stop,
        probe: ProbeSet | None = None,
    ) -> None:
        self.folder, self.index, self.settings, self.ranks, self.stop, self.probe = (
            folder,
            index,
            settings,
            ranks,
            stop,
            probe,
        )
        first_format = began_in_first_format(folder)
        torch.manual_seed(settings.seed)
        self.pretext = pretext = build_pretext(settings, init, index.canvas.channels, first_format).to(ranks.device)
        self.schedule = Schedule(settings, index.count("train"))
        self.feed, val, test = (Feed(index, split, pretext, ranks.rank, ranks.count, first_format) for split in SPLITS)
        self.val, self.test = (Evaluation(feed, self.schedule, ranks, stop) for feed in (val, test))
        self.prober = Prober(probe, index.canvas, settings.normalise, ranks, stop) if probe else None
        self.write = partial(write_encoder, pretext, index)
        self.state = State(pretext, make_optimiser(pretext), ranks.accelerator.scaler)
        self.monitor = Monitor(folder, ranks, self.schedule, val, probe)
        if self.state.restore(folder):
            self.monitor.resumed(self.state.progress)
        progress = self.state.progress
        progress.ranks, progress.precision, progress.first_format = ranks.count, ranks.precision, first_format
        compare_with_plain(pretext, ranks)
        with self._within_memory():
            self.stepper = Stepper(pretext, self.state.optimiser, self.schedule, ranks)
        self.saved_at = time.monotonic()

    @contextmanager
    def _within_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise too_large_a_pass(self.schedule.max_crops(self.ranks.count, self.pretext.group)) from None

    def run(self) -> Json:
        progress = self.state.progress
        is_finished = is_whole(self.folder / ENCODER_FILE, "encoder")
        if is_finished and not progress.has_ended(self.settings.epochs, self.settings.patience):
            raise would_overwrite(self.folder)
        if self.ranks.rank == 0:
            remove_partial_files(self.folder)  # half a checkpoint for each kill would fill a disk in time
        if progress.epoch == progress.step == 0 and not self.state.best:
            self._read_the_start()
        while not progress.has_ended(self.settings.epochs, self.settings.patience):
            self._train_epoch()
            self._end_epoch()
        summary = self._finish()
        if progress.collapsed:
            raise collapse_error(
                progress.history[-1], progress.start_rank, progress.best_epoch, bool(self.settings.init)
            )
        return summary

    def _steps_left(self) -> Iterator[list[Batch]]:
        """Of this epoch, each as its passes."""
        progress, schedule = self.state.progress, self.schedule
        steps = [schedule.passes(step, self.ranks.count, self.pretext.group) for step in range(schedule.steps)]
        spans = [span for step in steps[progress.step :] for span in step]
        batches = self.feed.batches(progress.epoch + 1, spans, loaders(self.settings), self.ranks.device)
        while passes := list(islice(batches, len(steps[0]))):
            yield passes

    def _train_epoch(self) -> None:
        progress, ranks, steps = self.state.progress, self.ranks, self.schedule.steps
        unread = torch.zeros((), dtype=torch.float64, device=ranks.device)
        with self.monitor.epoch(progress) as timed:
            for passes in timed(self._steps_left()):
                due = time.monotonic() - self.saved_at >= self.settings.checkpoint_seconds
                counts = sum(batch.usable for batch in passes), sum(batch.unreadable for batch in passes)
                crops, unreadable, stopping, saving = ranks.total([*counts, self.stop.requested, due])
                with self._within_memory():
                    unread += self.stepper.step(passes, crops, progress.epoch * steps + progress.step)
                progress.step, progress.crops = progress.step + 1, progress.crops + crops
                progress.unreadable += round(unreadable)
                if stopping or saving or progress.step % SYNC_STEPS == 0 or progress.step == steps:
                    progress.loss += unread.item()
                    unread.zero_()
                    if not math.isfinite(progress.loss):
                        raise diverged(progress)
                if stopping or saving:
                    self._save()
                if stopping:
                    raise Interrupted

    def _read(self) -> Reading:
        if self.prober:
            return self.prober.read(self.write, self.pretext.exported.embed_dim)
        return Reading(self.val.effective_rank(), np.zeros(0))

    def _read_the_start(self) -> None:
        progress, reading = self.state.progress, self._read()
        progress.start_rank, self.state.scores["start"] = reading.rank, reading.scores
        self._keep_as_best(reading)
        if self.probe:
            line = {"epoch": 0, "train_loss": None, "val_loss": None}
            progress.history.append(line | {"probe": reading.scores[0], "effective_rank": reading.rank})
        self._save()
        if self.probe:
            self.monitor.ended(progress)

    def _keep_as_best(self, reading: Reading) -> None:
        progress = self.state.progress
        progress.best_epoch, self.state.best = progress.epoch, to_arrays(self.pretext.learnt())
        self.state.scores["best"] = reading.scores
        if self.ranks.rank == 0 and (progress.epoch or self.probe):
            publish_best(self.write, self.folder, progress.epoch)

    def _end_epoch(self) -> None:
        progress = self.state.progress
        try:
            line, reading = self._line_for_the_epoch()
        except Interrupted:
            self._save()  # with every step of the epoch done, so it resumes at validation
            raise
        improved = self._improves(line)
        progress.history.append(line)
        if not (self.probe and improved):
            progress.collapsed = has_collapsed(reading.rank, self._healthy_rank(), progress.start_rank)
        progress.start_next_epoch()
        if not progress.collapsed and (improved or self._chosen_by() == "nothing"):
            self._keep_as_best(reading)
        self._save()
        self.monitor.ended(progress)

    def _line_for_the_epoch(self) -> tuple[Json, Reading]:
        progress, (loss, figures) = self.state.progress, self.val.loss()
        self.monitor.unreadable(progress)
        if loss is None or not progress.crops:
            raise WorkError("No crop has enough retina to train or validate on; raise max_black, or check the images.")
        if not math.isfinite(loss):
            raise diverged(progress)
        rate, reading = self.schedule.learning_rate((progress.epoch + 1) * self.schedule.steps - 1), self._read()
        line = {"epoch": progress.epoch + 1, "train_loss": progress.loss / progress.crops, "val_loss": loss, **figures}
        line |= {"learning_rate": rate, **self.monitor.speed()}
        return line | ({"probe": reading.scores[0]} if self.probe else {}) | {"effective_rank": reading.rank}, reading

    def _healthy_rank(self) -> float:
        """The start's. But a new encoder's can fall while it learns, and its loss then shows which epoch was sound."""
        progress = self.state.progress
        if not (self.pretext.is_new and self.pretext.loss_ranks_epochs):
            return progress.start_rank
        trained = [line for line in progress.history if line["epoch"]]
        return min(trained, key=lambda line: line["val_loss"]).get("effective_rank", 0)

    def _chosen_by(self) -> str:
        return "probe" if self.probe else "loss" if self.pretext.loss_ranks_epochs else "nothing"

    def _improves(self, line: Json) -> bool:
        best = self.state.progress.best_line()
        if self.probe:
            return bool(line["probe"] > best["probe"])
        return self.pretext.loss_ranks_epochs and line["val_loss"] < best.get("val_loss", math.inf)

    def _save(self) -> None:
        self.state.require_finite()
        if self.ranks.rank == 0:
            self.state.save(self.folder)
        self.ranks.meet()
        self.saved_at = time.monotonic()

    def _finish(self) -> Json:
        progress, best = self.state.progress, self.state.progress.best_line()
        self.pretext.restore(to_tensors(self.state.best))
        summary = {
            "epochs": progress.epoch,
            "best_epoch": progress.best_epoch,
            **{name: best.get(name) for name in ("val_loss", "val_loss_of_mean")},
            "test_loss": self.test.loss()[0] if progress.best_epoch else None,
            "chosen_by": self._chosen_by(),
            "sweep_settings": sweep_settings(self.settings, self.index),
            "probe": self._probe_summary(self.probe) if self.probe else None,
        }
        if self.ranks.rank == 0:
            self.monitor.draw(progress)
            if not is_whole(self.folder / ENCODER_FILE, "encoder"):
                self.write(self.folder / ENCODER_FILE)
        self.ranks.meet()
        self.ranks.accelerator.end_training()
        return summary

    def _probe_summary(self, probe: ProbeSet) -> Json:
        start, best = self.state.scores["start"], self.state.scores["best"]
        estimate = gain(probe, best, start)
        return {
            "metric": probe.target.primary,
            "images": len(probe.paths),
            **{"start": start[0], "best": best[0], "end": self.state.progress.history[-1]["probe"]},
            "interval": [None if math.isnan(end) else end for end in (estimate.low, estimate.high)],
        }
