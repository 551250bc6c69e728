"""What people see of a run: its progress bar, its log lines, metrics.jsonl, its pictures and its tracker."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from accelerate import Accelerator

from uwfmil.core import messages
from uwfmil.core.files import Json, read_json_if_there, write_text
from uwfmil.core.messages import counted, metric_title, say
from uwfmil.encoders.sources.pretrained import RUN_FILE
from uwfmil.pretrain.feed.batches import FIXED_ORDER, Feed
from uwfmil.pretrain.loop.checkpoint import Progress
from uwfmil.pretrain.methods.pretext import Batch
from uwfmil.pretrain.pictures import draw_curves
from uwfmil.pretrain.probe.images import ProbeSet
from uwfmil.pretrain.ranks import Ranks
from uwfmil.pretrain.schedule import Schedule
from uwfmil.pretrain.settings import Pretraining
from uwfmil.pretrain.verdicts import describe_epoch

PICTURE_SECONDS = 60  # drawing holds up every rank, so short epochs share one drawing
PICTURED_CROPS = 8
TRACKER_PROJECT = "uwfmil"

Steps = Iterator[list[Batch]]  # each step as its passes


class Monitor:
    """The reporter of a run. Every rank has one, and only rank 0's says or writes anything."""

    def __init__(self, folder: Path, ranks: Ranks, schedule: Schedule, val: Feed, probe: ProbeSet | None) -> None:
        self.folder = folder
        self.ranks = ranks
        self.schedule = schedule
        self.settings = schedule.settings
        self.pretext = val.pretext
        self.whole_val = replace(val, rank=0, ranks=1)
        self.probe_title = metric_title(probe.target.primary) if probe else None
        self.drawn_at = time.monotonic()

        # Of this epoch, in this process
        self.steps_timed = 0
        self.seconds = 0.0
        self.seconds_waiting = 0.0

    def say(self, text: str) -> None:
        if self.ranks.rank == 0:
            say(text)

    def start(self) -> None:
        ranks = self.ranks
        schedule = self.schedule
        if self.settings.tracker and ranks.rank == 0:
            start_tracker(ranks.accelerator, self.settings, self.folder)
        self.say(
            f"Pretraining on {counted(ranks.count, 'rank')} ({ranks.device.type}, {ranks.precision}): "
            f"{schedule.images:,} images, {counted(schedule.steps, 'step')} of {schedule.batch:,} crops an epoch, "
            f"with {counted(schedule.remainder, 'image')} left over each time."
        )
        images = schedule.batch // self.settings.crops
        if ranks.count > 1 and images < ranks.count:
            self.say(f"Warning: a step has {counted(images, 'whole image')}, so some ranks idle; raise batch_size.")
        for warning in self.pretext.warnings(schedule.total_steps):
            self.say(f"Warning: {warning}.")

    def resumed(self, progress: Progress) -> None:
        self.say(f"Resuming in epoch {progress.epoch + 1}, after step {progress.step}.")
        if progress.ranks != self.ranks.count or progress.precision != self.ranks.precision:
            self.say(
                f"It was on {counted(progress.ranks, 'rank')} in {progress.precision}, "
                f"and is now on {self.ranks.count} in {self.ranks.precision}. "
                "The batches and the schedule stay the same; rounding will differ."
            )

    @contextmanager
    def epoch(self, progress: Progress, steps: Steps) -> Iterator[Steps]:
        """Yields the same steps, timed and shown on a progress bar."""
        self.steps_timed = 0
        self.seconds = 0.0
        self.seconds_waiting = 0.0
        title = f"Epoch {progress.epoch + 1}/{self.settings.epochs}"
        with messages.progress(title, self.schedule.steps, progress.step, shown=self.ranks.rank == 0) as show:
            yield self._timed(steps, progress, show)

    def _timed(self, steps: Steps, progress: Progress, show: Callable[[int, str], None]) -> Steps:
        started_at = asked_at = time.monotonic()
        for passes in steps:
            self.seconds_waiting += time.monotonic() - asked_at
            yield passes
            asked_at = time.monotonic()
            self.steps_timed += 1
            self.seconds = asked_at - started_at
            show(progress.step, self._describe_speed(progress))

    def speed(self) -> Json:
        if not self.steps_timed:
            return {}
        images = self.steps_timed * self.schedule.batch / self.settings.crops
        return {"images_per_second": images / self.seconds, "data_wait": self.seconds_waiting / self.seconds}

    def _describe_speed(self, progress: Progress) -> str:
        speed = self.speed()
        steps_left = (self.settings.epochs - progress.epoch) * self.schedule.steps - progress.step
        left = timedelta(seconds=round(steps_left * self.seconds / self.steps_timed))
        return (
            f"{speed['images_per_second']:,.1f} images/s, {speed['data_wait']:.0%} waiting for data, up to {left} left"
        )

    def epoch_ended(self, progress: Progress) -> None:
        if self.ranks.rank != 0:
            return
        line = progress.history[-1]
        are_epochs_ranked = self.probe_title or self.pretext.loss_ranks_epochs
        is_best = progress.epoch > 0 and are_epochs_ranked and progress.best_epoch == progress.epoch
        say(f"Epoch {progress.epoch}: {describe_epoch(line)}{' (best)' if is_best else ''}")
        self.ranks.accelerator.log(_without_none(line), step=progress.epoch)
        self._write_metrics(progress)
        if progress.epoch and time.monotonic() - self.drawn_at > PICTURE_SECONDS:
            self.draw(progress)

    def draw(self, progress: Progress) -> None:
        self._write_metrics(progress)
        draw_curves(progress.history, self.pretext.loss_title, self.probe_title, self.folder / "loss.png")

        crops = min(self.whole_val.total_crops, PICTURED_CROPS * self.settings.crops)
        batch = next(self.whole_val.batches(FIXED_ORDER, [(0, crops)], 0, self.ranks.device))
        if batch.usable:
            stride = max(1, batch.usable // PICTURED_CROPS)  # so that they come from different images
            picks = batch.weight.nonzero()[::stride, 0][:PICTURED_CROPS]
            views = {name: values[picks] for name, values in batch.views.items()}
            self.pretext.save_picture(Batch(views, batch.weight[picks], batch.slots[picks], batch.size), self.folder)
        self.drawn_at = time.monotonic()

    def _write_metrics(self, progress: Progress) -> None:
        # Written whole from the checkpoint's history, so a resumed run neither repeats nor loses a line.
        write_text(self.folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in progress.history))


def start_tracker(accelerator: Accelerator, settings: Pretraining, folder: Path) -> None:
    """A resumed run continues its tracker run."""
    # TensorBoard takes a folder for a run, and makes a new one inside it each time that it is given settings.
    has_settings = settings.tracker == "tensorboard" and (folder / TRACKER_PROJECT).exists()
    config = None if has_settings else _without_none(settings.identity())
    wandb = {"id": read_json_if_there(folder / RUN_FILE).get("id"), "resume": "allow"}
    accelerator.init_trackers(TRACKER_PROJECT, config, {"wandb": wandb})


def _without_none(values: Json) -> Json:
    return {name: value for name, value in values.items() if value is not None}
