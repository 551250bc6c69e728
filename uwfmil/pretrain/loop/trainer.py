"""The training loop, for any method, on one process or many nodes. Read `Pretrainer.run` first."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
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
from uwfmil.migrations.pretraining import second_format_start
from uwfmil.pretrain.feed.batches import Feed
from uwfmil.pretrain.feed.fork_server import loader_count
from uwfmil.pretrain.loop.attention import choose_attention
from uwfmil.pretrain.loop.checkpoint import PretrainState, read_progress
from uwfmil.pretrain.loop.evaluation import Evaluation
from uwfmil.pretrain.loop.export import sweep_settings, write_best, write_encoder
from uwfmil.pretrain.loop.monitor import Monitor, Steps
from uwfmil.pretrain.loop.step import Stepper, make_optimiser
from uwfmil.pretrain.methods.pretext import build_pretext
from uwfmil.pretrain.methods.teacher import KEPT_OUTPUTS, Teacher
from uwfmil.pretrain.probe.images import ProbeSet
from uwfmil.pretrain.probe.score import EncoderScore, Prober, gain_over_start
from uwfmil.pretrain.ranks import Ranks
from uwfmil.pretrain.schedule import Schedule
from uwfmil.pretrain.settings import Pretraining
from uwfmil.pretrain.verdicts import collapse_error, has_collapsed
from uwfmil.shards.index import Index

STEPS_BETWEEN_LOSS_READS = 20  # reading the loss makes the host wait for a GPU
MAX_UNREADABLE_SHARE = 0.1


class Pretrainer:
    """One rank of a pretrain run. It resumes from the checkpoint in `folder`, if there is one."""

    def __init__(
        self,
        folder: Path,
        index: Index,
        settings: Pretraining,
        init: Weights | None,
        ranks: Ranks,
        stop: Stop,
        probe: ProbeSet | None = None,
        teacher: Weights | None = None,
    ) -> None:
        self.folder = folder
        self.index = index
        self.settings = settings
        self.ranks = ranks
        self.stop = stop
        self.probe = probe
        self.progress = read_progress(folder)
        self.schedule = Schedule(settings, index.count("train"), self.progress.second_format)
        canvas = settings.canvas(index.canvas)
        if init and self.progress.second_format:
            init = second_format_start(init)

        self.teacher = None
        if teacher:
            kept_in = folder / KEPT_OUTPUTS if settings.keep_teacher else None
            self.teacher = Teacher(teacher, ranks.device, ranks.precision, kept_in)
        torch.manual_seed(settings.seed)
        self.pretext = build_pretext(settings, init, canvas.channels, self.progress.first_format, self.teacher)
        self.pretext.to(ranks.device)

        self.feed = self._feed("train")
        self.val = Evaluation(self._feed("val"), self.schedule, ranks, stop)
        self.test = Evaluation(self._feed("test"), self.schedule, ranks, stop)
        self.prober = None
        if probe:
            self.prober = Prober(probe, canvas, settings.normalise, ranks, stop, self.progress.second_format)
        self.monitor = Monitor(folder, ranks, self.schedule, self.val.feed, probe)
        self.monitor.start()

        self.state = PretrainState(self.pretext, make_optimiser(self.pretext), ranks.accelerator.scaler, self.progress)
        if self.state.restore(folder):
            self.monitor.resumed(self.progress)
        self.progress.ranks = ranks.count
        self.progress.precision = ranks.precision

        choose_attention(self.pretext, ranks)
        with self._explaining_out_of_memory():
            self.stepper = Stepper(self.pretext, self.state.optimiser, self.schedule, ranks)
        self.saved_at = time.monotonic()

    def run(self) -> Json:
        """Trains to the end, exports the best encoder, and returns a summary."""
        progress = self.progress
        if is_whole(self.folder / ENCODER_FILE, "encoder") and not self._has_ended():
            raise would_overwrite(self.folder)
        if self.ranks.rank == 0:
            remove_partial_files(self.folder)  # half a checkpoint for each kill would fill a disk in time

        if progress.epoch == 0 and progress.step == 0 and not self.state.best:
            self.score_the_start()
        while not self._has_ended():
            self.train_epoch()
            self.end_epoch()

        summary = self._finish()
        if progress.collapsed:
            has_start = bool(self.settings.init)
            raise collapse_error(progress.history[-1], progress.start_rank, progress.best_epoch, has_start)
        return summary

    def score_the_start(self) -> None:
        """The start is the best encoder until an epoch beats it."""
        Evaluation(self.feed, self.schedule, self.ranks, self.stop).prepare_method()
        score = self._score_encoder()
        self.progress.start_rank = score.effective_rank
        self.state.scores["start"] = score.probe
        if self.probe:
            line = {"epoch": 0, "train_loss": None, "val_loss": None, **score.metrics()}
            self.progress.history.append(line)
        self._keep_as_best(score)
        self._save()
        if self.probe:
            self.monitor.epoch_ended(self.progress)

    def train_epoch(self) -> None:
        """Takes the steps that this epoch has left."""
        progress = self.progress
        unread_loss = torch.zeros((), dtype=torch.float64, device=self.ranks.device)
        with self.monitor.epoch(progress, self._steps_left()) as steps:
            for passes in steps:
                # In one exchange, the ranks count the step's crops, and agree on whether to save or stop after it.
                usable = sum(batch.usable for batch in passes)
                unreadable = sum(batch.unreadable for batch in passes)
                is_save_due = time.monotonic() - self.saved_at >= self.settings.checkpoint_seconds
                agreed = self.ranks.sum_each([usable, unreadable, self.stop.requested, is_save_due])
                crops, all_unreadable, must_stop, must_save = agreed

                number = progress.epoch * self.schedule.steps + progress.step
                with self._explaining_out_of_memory():
                    unread_loss += self.stepper.step(passes, crops, number)
                progress.step += 1
                progress.crops += crops
                progress.unreadable += round(all_unreadable)

                is_last = progress.step == self.schedule.steps
                if must_stop or must_save or is_last or progress.step % STEPS_BETWEEN_LOSS_READS == 0:
                    progress.loss += unread_loss.item()
                    unread_loss.zero_()
                    if not math.isfinite(progress.loss):
                        raise self._diverged()
                if must_stop or must_save:
                    self._save()
                if must_stop:
                    raise Interrupted

    def end_epoch(self) -> None:
        """Validates, keeps the encoder if it is the best so far, and saves."""
        progress = self.progress
        try:
            line = self._validate()
            score = self._score_encoder()
        except Interrupted:
            self._save()  # with every step of the epoch done, so it resumes at validation
            raise
        line |= score.metrics()
        has_improved = self._has_improved(line)
        progress.history.append(line)
        # An encoder that the probe prefers has not collapsed, whatever its effective rank.
        if not (self.probe and has_improved):
            progress.collapsed = has_collapsed(score.effective_rank, self._healthy_rank(), progress.start_rank)

        progress.start_next_epoch()
        if not progress.collapsed and (has_improved or self._chosen_by() == "nothing"):
            self._keep_as_best(score)
        self._save()
        self.monitor.epoch_ended(progress)

    def _feed(self, split: str) -> Feed:
        return Feed(self.index, split, self.pretext, self.ranks.rank, self.ranks.count, self.progress.first_format)

    def _has_ended(self) -> bool:
        progress = self.progress
        if progress.collapsed or progress.epoch >= self.settings.epochs:
            return True
        return self.schedule.is_out_of_patience(progress.epoch, progress.best_epoch)

    def _steps_left(self) -> Steps:
        numbers = range(self.progress.step, self.schedule.steps)
        steps = [self.schedule.passes(number, self.ranks.count, self.pretext.group_size) for number in numbers]
        spans = list(chain.from_iterable(steps))
        batches = self.feed.batches(self.progress.epoch + 1, spans, loader_count(self.settings), self.ranks.device)
        for passes in steps:
            yield list(islice(batches, len(passes)))

    def _validate(self) -> Json:
        """The first part of the epoch's line in metrics.jsonl."""
        progress = self.progress
        val_loss, other_metrics = self.val.loss()
        self._check_unreadable()
        if val_loss is None or not progress.crops:
            raise WorkError("No crop has enough retina to train or validate on; raise max_black, or check the images.")
        if not math.isfinite(val_loss):
            raise self._diverged()
        last_step = (progress.epoch + 1) * self.schedule.steps - 1
        return {
            "epoch": progress.epoch + 1,
            "train_loss": progress.loss / progress.crops,
            "val_loss": val_loss,
            **other_metrics,
            "learning_rate": self.schedule.learning_rate(last_step),
            **self.monitor.speed(),
        }

    def _check_unreadable(self) -> None:
        count = self.progress.unreadable
        text = f"{count:,} of {self.schedule.images:,} training images are damaged, blank or unsupported"
        if count > max(1, MAX_UNREADABLE_SHARE * self.schedule.images):
            raise WorkError(f"{text}; unpack the tars, and `uwfmil shard` will say which and why.")
        if count:
            self.monitor.say(f"Warning: {text}, and were skipped.")

    def _score_encoder(self) -> EncoderScore:
        if self.prober:
            return self.prober.score(partial(write_encoder, self.pretext, self.index), self.pretext.exported.embed_dim)
        return EncoderScore(self.val.effective_rank(), probe=np.zeros(0))

    def _chosen_by(self) -> str:
        """What picks the best epoch. With `nothing`, it is the latest."""
        if self.probe:
            return "probe"
        return "loss" if self.pretext.loss_ranks_epochs else "nothing"

    def _has_improved(self, line: Json) -> bool:
        best = self.progress.best_line()
        if self.probe:
            return bool(line["probe"] > best["probe"])
        return self.pretext.loss_ranks_epochs and line["val_loss"] < best.get("val_loss", math.inf)

    def _healthy_rank(self) -> float:
        """The start's effective rank. But a new encoder's falls as it learns, so then it is the lowest loss's."""
        if not (self.pretext.is_new and self.pretext.loss_ranks_epochs):
            return self.progress.start_rank
        trained = [line for line in self.progress.history if line["epoch"] > 0]
        return min(trained, key=lambda line: line["val_loss"]).get("effective_rank", 0)

    def _keep_as_best(self, score: EncoderScore) -> None:
        epoch = self.progress.epoch
        self.progress.best_epoch = epoch
        self.state.best = to_arrays(self.pretext.trained_state())
        self.state.scores["best"] = score.probe
        if self.ranks.rank == 0 and (epoch > 0 or self.probe):
            write_best(self.pretext, self.index, self.folder, epoch, self.progress.best_line().get("pooling"))

    def _save(self) -> None:
        if not self.state.is_finite():
            raise self._diverged()
        if self.ranks.rank == 0:
            self.state.save(self.folder)
        self.ranks.barrier()
        self.saved_at = time.monotonic()

    def _finish(self) -> Json:
        progress = self.progress
        best = progress.best_line()
        self.pretext.load_trained_state(to_tensors(self.state.best))
        summary = {
            "epochs": progress.epoch,
            "best_epoch": progress.best_epoch,
            "val_loss": best.get("val_loss"),
            "val_loss_of_mean": best.get("val_loss_of_mean"),
            "test_loss": self.test.loss()[0] if progress.best_epoch else None,
            "chosen_by": self._chosen_by(),
            "sweep_settings": sweep_settings(self.settings, self.index),
            "probe": self._probe_summary(self.probe) if self.probe else None,
        }
        if self.ranks.rank == 0:
            self.monitor.draw(progress)
            if not is_whole(self.folder / ENCODER_FILE, "encoder"):
                write_encoder(self.pretext, self.index, self.folder / ENCODER_FILE, best.get("pooling"))
            if self.teacher:
                self.teacher.delete_kept()
        self.ranks.barrier()
        self.ranks.accelerator.end_training()
        return summary

    def _probe_summary(self, probe: ProbeSet) -> Json:
        start = self.state.scores["start"]
        best = self.state.scores["best"]
        gain = gain_over_start(probe, best, start)
        return {
            "metric": probe.target.primary,
            "images": len(probe.paths),
            "start": start[0],
            "best": best[0],
            "pooling": self.progress.best_line().get("pooling"),
            "end": self.progress.history[-1]["probe"],
            "interval": [None if math.isnan(end) else end for end in (gain.low, gain.high)],
        }

    def _diverged(self) -> WorkError:
        remedy = "start again with a lower learning_rate"
        if self.ranks.precision != "fp32":
            remedy = f"resume with --set precision=fp32, or {remedy}"
        return WorkError(
            f"The loss is not finite in epoch {self.progress.epoch + 1}, and the last checkpoint is left as it was; "
            f"{remedy}."
        )

    @contextmanager
    def _explaining_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            crops = self.schedule.max_crops(self.ranks.count, self.pretext.group_size)
            raise WorkError(
                f"The GPU ran out of memory on {crops} crops at a time; resume with "
                f"--set micro_batch={max(1, crops // 2)}, which gathers the same batch over more passes."
            ) from None
