"""What people see of a run: its bar, its lines, metrics.jsonl, pictures and trackers. Only rank 0 speaks."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from uwfmil.core import messages
from uwfmil.core.errors import WorkError
from uwfmil.core.files import Json, write_text
from uwfmil.core.messages import counted, metric_title, say
from uwfmil.pretrain.feed.batches import Feed
from uwfmil.pretrain.loop.checkpoint import Progress
from uwfmil.pretrain.loop.tracking import start_tracker
from uwfmil.pretrain.methods.pretext import Batch
from uwfmil.pretrain.pictures import draw_curves
from uwfmil.pretrain.probe.images import ProbeSet
from uwfmil.pretrain.ranks import Ranks
from uwfmil.pretrain.schedule import Schedule
from uwfmil.pretrain.verdicts import describe_epoch

PICTURE_SECONDS = 60  # drawing holds up every rank, so short epochs share one drawing
EXAMPLES = 8
MOST_UNREADABLE = 0.1

Steps = Iterator[list[Batch]]


class Monitor:
    def __init__(self, folder: Path, ranks: Ranks, schedule: Schedule, val: Feed, probe: ProbeSet | None) -> None:
        self.folder, self.ranks, self.settings, self.schedule = folder, ranks, schedule.settings, schedule
        self.examples, self.speaks = replace(val, rank=0, ranks=1), ranks.rank == 0
        self.probe_title = metric_title(probe.target.primary) if probe else None
        self.steps, self.seconds, self.waited, self.drawn_at = 0, 0.0, 0.0, time.monotonic()
        if self.settings.tracker and self.speaks:
            start_tracker(ranks.accelerator, self.settings, folder)
        self._say(
            f"Pretraining on {counted(ranks.count, 'rank')} ({ranks.device.type}, {ranks.precision}): "
            f"{schedule.images:,} images, {counted(schedule.steps, 'step')} of {schedule.batch:,} crops an epoch, "
            f"with {counted(schedule.remainder, 'image')} left over each time."
        )
        if (images := schedule.batch // self.settings.crops) < ranks.count > 1:
            self._say(f"Warning: a step has {counted(images, 'whole image')}, so some ranks idle; raise batch_size.")
        for caution in val.pretext.cautions(schedule.total):
            self._say(f"Warning: {caution}.")

    def _say(self, text: str) -> None:
        if self.speaks:
            say(text)

    def resumed(self, progress: Progress) -> None:
        self._say(f"Resuming in epoch {progress.epoch + 1}, after step {progress.step}.")
        if (progress.ranks, progress.precision) != (self.ranks.count, self.ranks.precision):
            self._say(
                f"It was on {counted(progress.ranks, 'rank')} in {progress.precision}, and is now on "
                f"{self.ranks.count} in "
                f"{self.ranks.precision}. The batches and the schedule stay the same; rounding will differ."
            )

    @contextmanager
    def epoch(self, progress: Progress) -> Iterator[Callable[[Steps], Steps]]:
        """Yields a wrapper for the loader, which times it."""
        title = f"Epoch {progress.epoch + 1}/{self.settings.epochs}"
        bar = messages.progress(title, self.schedule.steps, progress.step, shown=self.speaks)
        self.steps, self.seconds, self.waited = 0, 0.0, 0.0

        def timed(steps: Steps) -> Steps:
            start = asked = time.monotonic()
            for passes in steps:
                self.waited += time.monotonic() - asked
                yield passes
                asked = time.monotonic()
                self.steps, self.seconds = self.steps + 1, asked - start
                show(progress.step, self._detail(progress))

        with bar as show:
            yield timed

    def speed(self) -> Json:
        if not self.steps:
            return {}
        images = self.steps * self.schedule.batch / self.settings.crops
        return {"images_per_second": images / self.seconds, "data_wait": self.waited / self.seconds}

    def _detail(self, progress: Progress) -> str:
        speed, steps_left = (
            self.speed(),
            (self.settings.epochs - progress.epoch) * self.schedule.steps - progress.step,
        )
        left = timedelta(seconds=round(steps_left * self.seconds / self.steps))
        return (
            f"{speed['images_per_second']:,.1f} images/s, {speed['data_wait']:.0%} waiting for data, up to {left} left"
        )

    def unreadable(self, progress: Progress) -> None:
        text = f"{progress.unreadable:,} of {self.schedule.images:,} training images are damaged, blank or unsupported"
        if progress.unreadable > max(1, MOST_UNREADABLE * self.schedule.images):
            raise WorkError(f"{text}; unpack the tars, and `uwfmil shard` will say which and why.")
        if progress.unreadable:
            self._say(f"Warning: {text}, and were skipped.")

    def ended(self, progress: Progress) -> None:
        if not self.speaks:
            return
        line = progress.history[-1]
        is_ranked = progress.epoch and (self.probe_title or self.examples.pretext.loss_ranks_epochs)
        star = " (best)" if is_ranked and progress.best_epoch == progress.epoch else ""
        say(f"Epoch {progress.epoch}: {describe_epoch(line)}{star}")
        self.ranks.accelerator.log({name: v for name, v in line.items() if v is not None}, step=progress.epoch)
        self._write_metrics(progress)
        if progress.epoch and time.monotonic() - self.drawn_at > PICTURE_SECONDS:
            self.draw(progress)

    def _write_metrics(self, progress: Progress) -> None:
        # Written whole from the checkpoint's history, so a resumed run neither repeats nor loses a line.
        write_text(self.folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in progress.history))

    def draw(self, progress: Progress) -> None:
        feed = self.examples
        self._write_metrics(progress)
        draw_curves(progress.history, feed.pretext.loss_title, self.probe_title, self.folder / "loss.png")
        batch = next(feed.batches(0, [(0, min(feed.total, EXAMPLES * self.settings.crops))], 0, self.ranks.device))
        if batch.usable:
            picks = batch.weight.nonzero()[:: max(1, batch.usable // EXAMPLES), 0][:EXAMPLES]
            views = {name: values[picks] for name, values in batch.views.items()}
            feed.pretext.draw(Batch(views, batch.weight[picks], batch.places[picks], batch.size), self.folder)
        self.drawn_at = time.monotonic()
